"""Steps that make a value fit an op."""

import math

import jax.numpy as jnp
from jax import lax

from differential.extents import is_static
from differential.values import BF16, EXACT, F16, F32, KINDS, Promise, largest_whole


def make_whole(builder, value, bound):
    """Floats become whole numbers within `bound`. Integers wrap, so they stay as they are."""
    if value.kind != "f" or value.promise.bound <= bound:
        return value
    builder.require(bound >= 1)
    bound = min(math.floor(bound), 9)
    return builder.apply(
        lambda x: jnp.where(x == x, jnp.clip(jnp.floor(x), -bound, bound), 1),
        value,
        promise=Promise(bound),
        name="make_whole",
    )


def find_room(value, terms, factors=1):
    """How large the factors may be, for an exact sum of so many products."""
    room = largest_whole(value.dtype) if value.kind == "f" else math.inf
    return (room / max(terms, 1)) ** (1 / factors)


def settle_bits(builder, value):
    """Leaves one kind of zero and of NaN."""
    if value.kind != "f" or value.promise.same_bits:
        return value
    return builder.apply(
        lambda x: jnp.where(x == 0, 0, jnp.where(x == x, x, jnp.nan)),
        value,
        promise=Promise(value.promise.bound, same_bits=True),
        name="settle_bits",
    )


def convert(builder, value, dtype):
    if value.dtype == dtype:
        return value
    if dtype in (F16, BF16) and value.dtype.itemsize >= 4:
        # XLA goes through f32, and so rounds twice.
        value = convert(builder, value, F32)
    bound = {"f": value.promise.bound, "b": 1, "n": 15}.get(value.kind, 256**value.dtype.itemsize)
    is_whole = KINDS[dtype] == "f" and bound <= largest_whole(dtype)
    return builder.apply(
        lambda x: lax.convert_element_type(x, dtype),
        value,
        promise=Promise(bound) if is_whole else EXACT,
        name="convert",
    )


def conform(builder, value, shape, dtype):
    """Repeats or cuts the elements, of which there must be some."""

    def resize(x):
        if is_static(*x.shape, *shape):
            return jnp.tile(x.ravel(), math.prod(shape) // x.size + 1)[: math.prod(shape)]
        return x.ravel().at[jnp.arange(math.prod(shape)) % x.size].get(mode="clip")

    if value.shape != shape:
        value = builder.apply(lambda x: resize(x).reshape(shape), value, name="resize")
    return convert(builder, value, dtype)
