"""Flax layers whose parameters have the names and layouts of Hugging Face checkpoints.

The compiler therefore reads `model.safetensors` as it is. Weights keep their stored type, and all
arithmetic is in float32.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

Config = dict[str, Any]
LayerCache = dict[str, jax.Array]
Cache = list[LayerCache]


def weight(module: nn.Module, name: str, *shape: int) -> jax.Array:
    return module.param(name, nn.initializers.normal(0.05), shape).astype(jnp.float32)


class Embedding(nn.Module):
    rows: int
    features: int

    def setup(self) -> None:
        self.table = self.param("weight", nn.initializers.normal(0.05), (self.rows, self.features))

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.table.astype(jnp.float32)[ids]


def tied_head(x: jax.Array, embedding: Embedding) -> jax.Array:
    """Scoped apart from the lookup, so that a rule can select either."""
    with jax.named_scope("lm_head"):
        return x @ embedding.table.astype(jnp.float32).T


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array, cache: LayerCache
) -> tuple[jax.Array, LayerCache]:
    """Causal attention for [token, head, feature] arrays whose first token is at `start`."""
    cache = {
        name: jax.lax.dynamic_update_slice(cache[name], new.swapaxes(0, 1), (0, start, 0))
        for name, new in (("k", k), ("v", v))
    }
    tokens, _, features = q.shape
    groups, context, _ = cache["k"].shape
    q = q.reshape(tokens, groups, -1, features) * features**-0.5
    scores = jnp.einsum("tgqf,gsf->gqts", q, cache["k"])
    visible = jnp.arange(context) <= start + jnp.arange(tokens)[:, None]
    shares = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("gqts,gsf->tgqf", shares, cache["v"]).reshape(tokens, -1), cache


def cache_shapes(layers: int, heads: int, context: int, features: int) -> Any:
    shape = jax.ShapeDtypeStruct((heads, context, features), jnp.float32)
    return [{"k": shape, "v": shape} for _ in range(layers)]


def require(config: Config, **supported: Any) -> None:
    """Refuses a checkpoint that uses an option which the definition lacks."""
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} = {config[key]!r} is not supported, only {value!r}")
