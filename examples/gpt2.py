"""GPT-2 in Flax."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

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


class Conv1D(nn.Module):
    """GPT-2's name for a dense layer with an [in, out] weight."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ weight(self, "weight", x.shape[-1], self.features) + weight(
            self, "bias", self.features
        )


class LayerNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return x * weight(self, "weight", x.shape[-1]) + weight(self, "bias", x.shape[-1])


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, x: jax.Array, start: jax.Array, cache: LayerCache
    ) -> tuple[jax.Array, LayerCache]:
        width, epsilon = self.config["n_embd"], self.config["layer_norm_epsilon"]
        qkv = Conv1D(3 * width, name="attn/c_attn")(LayerNorm(epsilon, name="ln_1")(x))
        q, k, v = (
            part.reshape(len(x), self.config["n_head"], -1) for part in jnp.split(qkv, 3, -1)
        )
        mixed, cache = attend(q, k, v, start, cache)
        x = x + Conv1D(width, name="attn/c_proj")(mixed)

        inner = self.config.get("n_inner") or 4 * width
        hidden = Conv1D(inner, name="mlp/c_fc")(LayerNorm(epsilon, name="ln_2")(x))
        return x + Conv1D(width, name="mlp/c_proj")(nn.gelu(hidden)), cache


class GPT2(nn.Module):
    config: Config

    @nn.nowrap
    def max_context(self) -> int:
        return self.config["n_positions"]

    @nn.nowrap
    def cache_shapes(self, context: int) -> Any:
        heads = self.config["n_head"]
        return cache_shapes(self.config["n_layer"], heads, context, self.config["n_embd"] // heads)

    @nn.compact
    def __call__(
        self, tokens: jax.Array, start: jax.Array, last: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """The logits after `tokens[last]`, where `tokens[0]` is at position `start`."""
        config = self.config
        require(
            config,
            activation_function="gelu_new",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            tie_word_embeddings=True,
        )
        words = Embedding(config["vocab_size"], config["n_embd"], name="wte")
        places = Embedding(config["n_positions"], config["n_embd"], name="wpe")
        x = words(tokens) + places(start + jnp.arange(len(tokens)))
        updated = []
        for index, layer_cache in enumerate(cache):
            x, layer_cache = Block(config, name=f"h.{index}")(x, start, layer_cache)
            updated.append(layer_cache)
        x = LayerNorm(config["layer_norm_epsilon"], name="ln_f")(x[last])
        return tied_head(x, words), updated
