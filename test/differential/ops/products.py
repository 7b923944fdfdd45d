"""Contractions and convolutions."""

import math

from jax import lax

from differential.adapt import find_room, make_whole
from differential.extents import is_static, least
from differential.values import BF16, F32, I32, NUMBERS, Promise


def _apply(b, function, x, other_shape, terms):
    """`function` also takes the type of its result, which may be wider."""
    other = b.like(other_shape, x.dtype, is_whole=True)
    x, other = (make_whole(b, each, find_room(x, terms, 2)) for each in (x, other))
    # XLA cannot always widen bf16. The random layers do.
    widens = b.chance(0.5) and x.dtype.itemsize < 4 and x.dtype != BF16
    wider = {"f": F32, "i": I32}.get(x.kind) if widens else None
    promise = Promise(max(x.promise.bound * other.promise.bound, 1) * max(terms, 1))
    b.apply(lambda x, other: function(x, other, wider), x, other, promise=promise)


def contract(b):
    x = b.operand(NUMBERS)
    axes = b.shuffle(range(x.rank))
    count = min(b.choose([0, 1, 1, 1, 2]), x.rank)
    summed, batch = axes[:count], b.subset(axes[count:], 0.3)
    free = [(None, b.extents.draw(most)) for most in b.subset([33, 3], 0.6)]
    layout = b.shuffle([(axis, x.shape[axis]) for axis in summed + batch] + free)
    places = [axis for axis, _ in layout]
    numbers = [(own, [places.index(axis) for axis in own]) for own in (summed, batch)]
    is_left = b.chance(0.7)

    def dot(x, other, wider):
        if is_left:
            return lax.dot_general(x, other, numbers, preferred_element_type=wider)
        return lax.dot_general(other, x, [n[::-1] for n in numbers], preferred_element_type=wider)

    terms = b.extents.count([x.shape[axis] for axis in summed])
    _apply(b, dot, x, [extent for _, extent in layout], terms)


def _draw_groups(b, extent):
    return b.choose(n for n in (1, 2, 3, 4, extent) if n and extent % n == 0)


def convolve(b):
    x = b.operand("ffffi", b.between(2, 4))
    own, kernel, result = (tuple(b.shuffle(range(x.rank))) for _ in range(3))
    batch, features, *space = (x.shape[axis] for axis in own)
    b.require(is_static(features) and features)
    groups = _draw_groups(b, features) if b.chance(0.4) else 1
    splits_batch = b.chance(0.2) and groups == 1 and is_static(batch)
    batch_groups = _draw_groups(b, batch) if splits_batch else 1
    outputs = groups * batch_groups * max(b.extents.draw(17 if groups * batch_groups < 4 else 2), 1)
    extents = [outputs, features // groups, *(b.between(1, 3) for _ in space)]
    # With the batch first XLA may call Eigen, which gets negative padding wrong.
    crops = own[0] != 0 or x.kind != "f"
    options = {
        "window_strides": [b.choose([1, 1, 2, 3]) for _ in space],
        "padding": [
            tuple(b.between(-(crops and least(n) > 2), 2) for _ in range(2)) for n in space
        ],
        "lhs_dilation": [b.choose([1, 1, 1, 2, 3]) for _ in space],
        "rhs_dilation": [b.choose([1, 1, 2]) for _ in space],
        "dimension_numbers": lax.ConvDimensionNumbers(own, kernel, result),
        "feature_group_count": groups,
        "batch_group_count": batch_groups,
    }
    _apply(
        b,
        lambda x, w, wider: lax.conv_general_dilated(x, w, **options, preferred_element_type=wider),
        x,
        [extents[kernel.index(axis)] for axis in range(x.rank)],
        math.prod(extents[1:]),
    )


OPS = [contract, contract, convolve, convolve]
