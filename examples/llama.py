"""Llama in Flax, which also covers SmolLM2."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from layers import (
    Cache,
    Config,
    Embedding,
    LayerCache,
    attend,
    cache_shapes,
    require,
    tied_head,
    weight,
)


def head_size(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def rotary_frequencies(config: Config) -> NDArray[np.float32]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = np.float32(rope.get("rope_theta", config.get("rope_theta", 10000.0)))
    size = head_size(config)
    frequencies = 1 / base ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if rope.get("rope_type") != "llama3":
        require(rope, rope_type="default", type="default")
        return frequencies.astype(np.float32)
    # Long waves are slowed by `factor`, short ones kept, and those between blended.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (frequencies * (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    front, back = jnp.split(x, 2, -1)
    return jnp.concatenate([front * cos - back * sin, back * cos + front * sin], -1)


class Linear(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ weight(self, "weight", self.features, x.shape[-1]).T


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return x * weight(self, "weight", x.shape[-1])


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, x: jax.Array, angles: jax.Array, start: jax.Array, cache: LayerCache
    ) -> tuple[jax.Array, LayerCache]:
        config, size = self.config, head_size(self.config)
        width, inner = config["hidden_size"], config["intermediate_size"]
        normed = RMSNorm(config["rms_norm_eps"], name="input_layernorm")(x)

        def project(name: str, heads: int) -> jax.Array:
            return Linear(heads * size, name=f"self_attn/{name}")(normed).reshape(-1, heads, size)

        q = rotate(project("q_proj", config["num_attention_heads"]), angles)
        k = rotate(project("k_proj", config["num_key_value_heads"]), angles)
        mixed, cache = attend(q, k, project("v_proj", config["num_key_value_heads"]), start, cache)
        x = x + Linear(width, name="self_attn/o_proj")(mixed)

        normed = RMSNorm(config["rms_norm_eps"], name="post_attention_layernorm")(x)
        gate = nn.silu(Linear(inner, name="mlp/gate_proj")(normed))
        return x + Linear(width, name="mlp/down_proj")(
            gate * Linear(inner, name="mlp/up_proj")(normed)
        ), cache


class Llama(nn.Module):
    config: Config

    @nn.nowrap
    def max_context(self) -> int:
        return self.config["max_position_embeddings"]

    @nn.nowrap
    def cache_shapes(self, context: int) -> Any:
        config = self.config
        return cache_shapes(
            config["num_hidden_layers"], config["num_key_value_heads"], context, head_size(config)
        )

    @nn.compact
    def __call__(
        self, tokens: jax.Array, start: jax.Array, last: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """The logits after `tokens[last]`, where `tokens[0]` is at position `start`."""
        config = self.config
        require(config, hidden_act="silu", attention_bias=False, mlp_bias=False)
        words = Embedding(config["vocab_size"], config["hidden_size"], name="model/embed_tokens")
        angles = (start + jnp.arange(len(tokens)))[:, None] * rotary_frequencies(config)
        x = words(tokens)
        updated = []
        for index, layer_cache in enumerate(cache):
            x, layer_cache = Block(config, name=f"model/layers.{index}")(
                x, angles, start, layer_cache
            )
            updated.append(layer_cache)
        x = RMSNorm(config["rms_norm_eps"], name="model/norm")(x[last])
        if config.get("tie_word_embeddings"):
            return tied_head(x, words), updated
        return Linear(config["vocab_size"], name="lm_head")(x), updated
