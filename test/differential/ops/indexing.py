"""Ops that move elements to places that come from data."""

from functools import partial

import jax
from jax import lax

from differential.adapt import find_room, make_whole
from differential.extents import is_static, least
from differential.values import ANY, USUAL, Promise, computed


def _draw_size(b, extent):
    size = b.between(min(least(extent), 1), least(extent))
    return extent if b.chance(0.3) else size


def _draw_window(b, x):
    """The sizes of a window, and its corner."""
    sizes = [_draw_size(b, extent) for extent in x.shape]
    lengths = [b.extents.count([extent]) for extent in x.shape]
    dtype = b.draw_index_type(max(lengths, default=0))
    return sizes, [b.indices((), length, dtype) for length in lengths]


def dynamic_slice(b):
    x = b.operand(ANY, 1, is_moved=True)
    (sizes, corner), wraps = _draw_window(b, x), b.chance(0.3)
    b.apply(
        lambda x, *at: lax.dynamic_slice(x, at, sizes, allow_negative_indices=wraps), x, *corner
    )


def dynamic_update(b, x=None):
    x = x or b.operand(ANY, 1, is_moved=True)
    (sizes, corner), wraps = _draw_window(b, x), b.chance(0.3)
    return b.apply(
        lambda x, new, *at: lax.dynamic_update_slice(x, new, at, allow_negative_indices=wraps),
        *(x, b.like(sizes, x.dtype), *corner),
        name="dynamic_update",
    )


def _draw_windows(b, x):
    """Indices, with the dimension numbers and the sizes of a gather from `x`."""
    axes = b.shuffle(range(x.rank))
    batching = sorted(axis for axis in b.subset(axes[1:], 0.3) if least(x.shape[axis]))
    others = [axis for axis in axes if axis not in batching]
    indexed = b.shuffle([others[0], *b.subset(others[1:])])
    collapsed = sorted(axis for axis in b.subset(others) if least(x.shape[axis]))
    sizes = [
        1 if axis in batching + collapsed else _draw_size(b, extent)
        for axis, extent in enumerate(x.shape)
    ]
    free = [(None, b.extents.draw(5)) for _ in range(b.between(0, 2))]
    free += [(None, symbol) for symbol in b.subset(b.extents.symbols[:1], 0.3)]
    batch = b.shuffle(free + [(axis, x.shape[axis]) for axis in batching])
    window_rank = len(others) - len(collapsed)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(sorted(b.shuffle(range(len(batch) + window_rank))[:window_rank])),
        collapsed_slice_dims=tuple(collapsed),
        start_index_map=tuple(indexed),
        operand_batching_dims=tuple(batching),
        start_indices_batching_dims=tuple([a for a, _ in batch].index(a) for a in batching),
    )
    shape = [extent for _, extent in batch]
    b.require(b.extents.count(shape + sizes) <= 10_000)
    last = min(b.extents.count([x.shape[axis] - sizes[axis]]) for axis in indexed)
    dtype = b.draw_index_type(max(b.extents.count([extent]) for extent in x.shape))
    return b.indices((*shape, len(indexed)), last, dtype), numbers, tuple(sizes)


def gather(b):
    x = b.operand(ANY, 1, is_moved=True)
    indices, numbers, sizes = _draw_windows(b, x)
    mode = b.choose(["clip", "clip", "fill"])
    b.apply(
        lambda x, i: lax.gather(x, i, numbers, sizes, mode=mode, fill_value=x.dtype.type(1).item()),
        *(x, indices),
        promise=x.promise | Promise(1, same_bits=True),
    )


def _draw_scatter(b, x):
    """Indices, the options of a scatter, and the gather that reads the same windows."""
    indices, numbers, sizes = _draw_windows(b, x)
    options = {
        "dimension_numbers": lax.ScatterDimensionNumbers(*numbers),
        "mode": b.choose(["drop", "drop", "clip"]),
    }
    read = partial(lax.gather, dimension_numbers=numbers, slice_sizes=sizes, mode="clip")
    return indices, options, read


def _find_shape(function, *operands):
    return jax.eval_shape(function, *(jax.ShapeDtypeStruct(*x.type) for x in operands)).shape


def scatter_replace(b):
    """Updates of one element are equal, since their order is not specified."""
    x = b.operand(USUAL, 1, is_moved=True)
    indices, options, read = _draw_scatter(b, x)
    b.apply(lambda x, i, y: lax.scatter(x, i, read(y, i), **options), x, indices, b.like(*x.type))


def scatter_combine(b):
    x = b.operand("fffiiu", 1)
    indices, options, read = _draw_scatter(b, x)
    updates = b.like(_find_shape(read, x, indices), x.dtype, is_whole=True)
    adding = [lax.scatter_add, lax.scatter_sub]
    function = b.choose([*adding, lax.scatter_mul, lax.scatter_min, lax.scatter_max])
    terms = 1 + b.extents.count(indices.shape[:-1]) if function in adding else 1
    if function in (*adding, lax.scatter_mul):
        room = find_room(x, terms) if function in adding else 1
        x, updates = make_whole(b, x, room), make_whole(b, updates, room)
    promise = Promise(computed(x, updates).bound * terms)
    b.apply(
        partial(function, **options), x, indices, updates, promise=promise, name=function.__name__
    )


def scatter_apply(b):
    x = b.operand("iu", 1, accept=lambda x: is_static(*x.shape))
    indices, options, read = _draw_scatter(b, x)
    shape = _find_shape(read, x, indices)
    function = partial(lax.scatter_apply, func=lambda x: x * 3 + 1, update_shape=shape, **options)
    b.apply(function, x, indices)


OPS = [
    *(dynamic_slice, dynamic_update, gather, gather),
    *(scatter_replace, scatter_combine, scatter_combine, scatter_apply),
]
