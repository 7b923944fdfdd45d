"""Reductions, windows and sorting. Each reducer starts from its identity, and commutes."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from differential.adapt import find_room, make_whole, settle_bits
from differential.extents import is_static, least
from differential.values import EXACT, I32, NUMBERS, Promise, computed


def _find_extremes(x):
    if x.kind == "f":
        return -np.inf, np.inf
    return (False, True) if x.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _draw_monoid(b, x, terms):
    """An operand, a reducer, its identity and the promise for a reduction of so many terms."""
    lowest, highest = _find_extremes(x)
    identities = {lax.max: lowest, lax.min: highest}
    if x.kind != "b":
        identities |= {lax.add: 0, lax.mul: 1}
    if x.kind != "f":
        identities |= {lax.bitwise_or: 0, lax.bitwise_xor: 0, lax.bitwise_and: ~x.dtype.type(0)}
    function = lax.add if b.chance(0.3) and x.kind != "b" else b.choose(identities)
    promise = EXACT
    if function in (lax.add, lax.mul):
        x = make_whole(b, x, find_room(x, terms) if function is lax.add else 1)
        promise = Promise(max(x.promise.bound, 1) * max(terms, 1))
    return x, function, np.array(identities[function], x.dtype), promise


def _draw_reduction(b, x, terms):
    """The same for one to three operands at once."""
    # XLA refuses floats of two widths in one reduction.
    dtypes = [x.dtype if x.kind == "f" else b.draw_dtype("f"), b.draw_dtype("iub")]
    operands = [x] + [b.like(x.shape, b.choose(dtypes)) for _ in range(b.choose([0, 0, 1, 2]))]
    monoids = [_draw_monoid(b, operand, terms) for operand in operands]
    operands, functions, identities, promises = zip(*monoids, strict=True)
    if len(operands) == 1:
        return operands, functions[0], identities[0], promises[0]

    def combine(left, right):
        return tuple(f(*pair) for f, *pair in zip(functions, left, right, strict=True))

    return operands, combine, identities, EXACT


def _unwrap(operands):
    return operands if len(operands) > 1 else operands[0]


def reduce(b):
    x = b.operand()
    axes = b.subset(range(x.rank), 0.6)
    terms = b.extents.count([x.shape[axis] for axis in axes])
    operands, function, start, promise = _draw_reduction(b, x, terms)
    b.apply(lambda *x: lax.reduce(_unwrap(x), start, function, axes), *operands, promise=promise)


def find_extreme(b):
    x = b.operand(rank=1)
    axis, function = b.between(0, x.rank - 1), b.choose([lax.argmax, lax.argmin])
    b.require(least(x.shape[axis]))
    b.apply(lambda x: function(x, axis, I32), x, name=function.__name__)


def accumulate(b):
    x = b.operand(NUMBERS, 1)
    axis, reverse = b.between(0, x.rank - 1), b.chance(0.3)
    function, terms = b.choose([lax.cumsum, lax.cummax, lax.cummin]), 1
    b.require(b.extents.count([x.shape[axis]]) <= 300)
    if function is lax.cumsum:
        terms = max(b.extents.count([x.shape[axis]]), 1)
        x = make_whole(b, x, find_room(x, terms))
    promise = Promise(x.promise.bound * terms)
    b.apply(lambda x: function(x, axis, reverse), x, promise=promise, name=function.__name__)


def reduce_window(b):
    x = b.operand(rank=1)
    windows = []
    for extent in x.shape:
        padding = b.between(-(least(extent) > 2), 2), b.between(-(least(extent) > 2), 2)
        # Size, stride, padding, and the dilation of the operand and of the window.
        drawn = b.between(1, 3), b.between(1, 3), padding, b.choose([1, 1, 2]), b.choose([1, 1, 2])
        windows.append(drawn if b.chance(1.5 / x.rank) else (1, 1, (0, 0), 1, 1))
    options = list(zip(*windows, strict=True))
    operands, function, start, promise = _draw_reduction(b, x, int(np.prod(options[0])))
    b.apply(
        lambda *x: lax.reduce_window(_unwrap(x), start, function, *options),
        *operands,
        promise=promise,
    )


def sort(b):
    x = b.operand(rank=1)
    axis = b.between(0, x.rank - 1)
    operands = [x] + [b.like(x.shape, b.draw_dtype("fiub")) for _ in range(b.between(0, 2))]
    keys = b.between(1, len(operands))
    # Where all operands are keys, ties differ only in the signs of zeros.
    is_stable = b.chance(0.5) or keys < len(operands)
    promise = None if is_stable else computed(*operands)
    b.apply(lambda *x: lax.sort(x, axis, is_stable, keys), *operands, promise=promise)


def argsort(b):
    x = b.operand(NUMBERS, 1)
    axis, descending = b.between(0, x.rank - 1), b.chance(0.5)
    b.apply(lambda x: jnp.argsort(x, axis, descending=descending), x)


def top_k(b):
    x = settle_bits(b, b.operand(NUMBERS, 1))
    length = x.shape[-1]
    k = b.between(min(least(length), 1), least(length))
    k = length if b.chance(0.3) and not is_static(length) else k
    b.apply(lambda x: lax.top_k(x, k), x)


OPS = [
    *(reduce, reduce, find_extreme, accumulate, reduce_window, reduce_window),
    *(sort, argsort, top_k),
]
