"""Ops that move elements to places that are known when compiling."""

import math

import jax.numpy as jnp
from jax import lax

from differential.extents import is_static, least
from differential.values import ANY, NUMBERS, Promise, largest_whole


def reshape(b):
    x = b.operand(ANY, is_moved=True)
    factors = []
    for extent in x.shape:
        divisors = [n for n in (2, 3, 4, 5, 8) if is_static(extent) and extent % n == 0]
        divisor = b.choose([1, *divisors])
        factors += [divisor, extent // divisor]
    factors = b.shuffle(factors) if b.chance(0.5) else factors
    cuts = [0, *sorted(b.between(0, len(factors)) for _ in range(b.between(0, 3))), len(factors)]
    shape = [math.prod(factors[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
    b.apply(lambda x: lax.reshape(x, shape), x)


def transpose(b):
    x = b.operand(ANY, 2, is_moved=True)
    order = b.shuffle(range(x.rank))
    b.apply(lambda x: lax.transpose(x, order), x)


def broadcast(b):
    x = b.operand(ANY, is_moved=True)
    shape = [b.extents.draw(4) if extent == 1 else extent for extent in x.shape]
    at = b.between(0, x.rank)
    shape.insert(at, b.choose([b.extents.draw(9), *b.extents.symbols[:1]]))
    axes = [axis + (axis >= at) for axis in range(x.rank)]
    b.apply(lambda x: lax.broadcast_in_dim(x, shape, axes), x)


def strided_slice(b):
    x = b.operand(ANY, 1, is_moved=True)
    starts = [b.between(0, least(extent) // 2) for extent in x.shape]
    ends = [extent - b.between(0, (least(extent) + 1) // 3) for extent in x.shape]
    strides = [b.choose([1, 1, 2, 3]) for _ in x.shape]
    b.apply(lambda x: lax.slice(x, starts, ends, strides), x)


def reverse(b):
    x = b.operand(ANY, 1, is_moved=True)
    axes = b.subset(range(x.rank), 0.7)
    b.apply(lambda x: lax.rev(x, axes), x)


def concatenate(b):
    x = b.operand(ANY, 1, is_moved=True)
    axis, parts = b.between(0, x.rank - 1), [x]
    for _ in range(b.between(1, 3)):
        extent = b.choose([x.shape[axis], b.extents.draw(9)])
        parts.append(b.like((*x.shape[:axis], extent, *x.shape[axis + 1 :]), x.dtype))
    b.apply(lambda *parts: lax.concatenate(parts, axis), *b.shuffle(parts))


def pad(b):
    x = b.operand(ANY, 1, is_moved=True)
    widths = []
    for extent in x.shape:
        low = b.between(-min(least(extent), 2), 3)
        high = b.between(-min(least(extent) + low, 2), 3)
        widths.append((low, high, b.choose([0, 0, 1, 2])) if b.chance(0.6) else (0, 0, 0))
    b.apply(lambda x, filler: lax.pad(x, filler, widths), x, b.like((), x.dtype))


def iota(b):
    shape, dtype = b.operand(ANY, 1, is_moved=True).shape, b.draw_dtype(NUMBERS)
    axis = b.between(0, len(shape) - 1)
    length = b.extents.count([shape[axis]])
    is_float = jnp.issubdtype(dtype, jnp.floating)
    b.require(length <= (largest_whole(dtype) if is_float else jnp.iinfo(dtype).max))
    b.apply(lambda: lax.broadcasted_iota(dtype, shape, axis), promise=Promise(length))


def barrier(b):
    b.apply(lambda *values: lax.optimization_barrier(values), b.operand(), b.operand())


OPS = [reshape, transpose, broadcast, strided_slice, reverse, concatenate, pad, iota, barrier]
