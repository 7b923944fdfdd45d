"""Products of matrices, and attention. A weight reaches its product as it is stored."""

import math
from typing import Any

import torch

from quant_peft.from_torch.converters.norms import softmax
from quant_peft.from_torch.converters.registry import Call, converts
from quant_peft.from_torch.text import Unsupported
from quant_peft.from_torch.values import Number, Value, broadcast_shapes, iota, widen


@converts("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    dtype = call.dtype if bias is None else widen(call.dtype)
    product = x.dot(weight, [], (x.rank - 1, weight.rank - 1), dtype)
    return product if bias is None else product + bias.to(dtype)


@converts("addmm")
def _add_product(call: Call, bias: Value, x: Value, y: Value, beta: Number, alpha: Number) -> Value:
    product = x.dot(y, [], (1, 0), widen(call.dtype))
    product = product if alpha == 1 else product * alpha
    bias = bias.to(product.dtype)
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@converts("matmul mm bmm mv dot")
def _matmul(call: Call, x: Value, y: Value) -> Value:
    """A batch axis that only one side has is no batch of the product, so nothing is repeated."""
    if x.rank == 1 or y.rank <= 2:
        return x.dot(y, [], (x.rank - 1, max(y.rank - 2, 0)), call.dtype)
    rank = max(x.rank, y.rank)
    left, right = (
        [rank - side.rank + axis for axis in range(side.rank - 2) if side.shape[axis] != 1]
        for side in (x, y)
    )
    x = x.reshape([*(x.shape[axis - rank] for axis in left), *x.shape[-2:]])
    y = y.reshape([*(y.shape[axis - rank] for axis in right), *y.shape[-2:]])
    shared = [axis for axis in left if axis in right]
    batches = [(left.index(axis), right.index(axis)) for axis in shared]
    product = x.dot(y, batches, (x.rank - 1, y.rank - 2), call.dtype)
    axes = shared + [axis for axis in (*left, rank - 2, *right, rank - 1) if axis not in shared]
    return product.transpose([axes.index(axis) for axis in sorted(axes)])


@converts("_int_mm")
def _integer_product(call: Call, x: Value, y: Value) -> Value:
    return x.to(call.dtype).dot(y.to(call.dtype), [], (1, 0), call.dtype)


@converts("_grouped_mm")
def grouped_product(
    call: Call, x: Value, experts: Value, ends: Value | None, bias: Value | None = None, *_: Any
) -> Value:
    """The rows up to each of `ends` belong to one expert."""
    if (x.rank, experts.rank) != (2, 3) or ends is None or bias is not None:
        raise Unsupported("it needs groups of rows, a stack of matrices and no bias")
    rows = x.shape[0]
    has_ended = ends.to(torch.int64) <= call.positions(rows).reshape([rows, 1])
    owners = has_ended.to(torch.int64).reduce("add", [1])
    products = x.dot(experts.take(0, owners.reshape([rows])), [(0, 0)], (1, 1), call.dtype)
    return products.where(owners < experts.shape[0], 0)


def _without_repeated_heads(x: Value) -> Value:
    """What `x` was made from, if that was by repeating each head, as for grouped queries."""
    repeated = x.reshaped_from
    source = repeated and repeated.broadcast_from
    if repeated is None or source is None or not source.rank == repeated.rank == x.rank + 1:
        return x
    heads = x.rank - 3
    is_repeat = source.shape == repeated.resized(heads + 1, 1)
    if not is_repeat or repeated.shape != x.resized(heads, *repeated.shape[heads : heads + 2]):
        return x
    return source.reshape(x.resized(heads, source.shape[heads]))


@converts("scaled_dot_product_attention")
def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    _is_grouped: bool,
) -> Value:
    """Spelled so that the compiler can raise it: the heads of one group are rows of the query."""
    if dropout:
        raise Unsupported("dropout is active; call eval() on the module")
    if key.shape[-2] == 0:
        return query.like(0, call.shape)
    *batch, heads, rows, _ = broadcast_shapes(call.shape, (1, 1, 1))
    key, value = (
        _without_repeated_heads(x.reshape(broadcast_shapes(x.shape, (1, 1, 1))))
        for x in (key, value)
    )
    groups = math.lcm(key.shape[-3], value.shape[-3])
    key, value = (
        x.repeat_each(x.rank - 3, groups).broadcast((*batch, groups, *x.shape[-2:]))
        for x in (key, value)
    )

    def split_heads(x: Value) -> Value:
        x = x.reshape(broadcast_shapes(x.shape, (1, 1, 1)))
        split = (1, 1) if x.shape[-3] == 1 else (groups, heads // groups)
        return x.reshape(x.resized(x.rank - 3, *split))

    depth = query.shape[-1]
    query = split_heads(query.broadcast((*batch, heads, rows, depth)))
    batches, last = [(axis, axis) for axis in range(len(batch) + 1)], query.rank - 1
    scores = query.dot(key, batches, (last, last - 1), widen(call.dtype))
    scores = scores * (max(depth, 1) ** -0.5 if scale is None else scale)

    visible = None
    if mask is not None and mask.is_float:
        scores = scores + split_heads(mask).to(scores.dtype)
        visible = split_heads(mask).compare("NE", -math.inf)
    elif mask is not None:
        visible = split_heads(mask)
        scores = scores.where(visible, -math.inf)
    if is_causal:
        area = scores.shape[-2:]
        is_past = iota(call.function, area, 1) <= iota(call.function, area, 0)
        scores = scores.where(is_past, -math.inf)
        visible = visible and visible & is_past

    shares = softmax(scores, [last]).to(value.dtype)
    mixed = shares.dot(value, batches, (last, last - 2), call.dtype)
    # A row that sees no key gives zeros in PyTorch, and NaN in a plain softmax.
    if visible is not None and (is_causal or not _has_no_blind_row(mask)):
        mixed = mixed.where(visible.reduce("maximum", [visible.rank - 1]), 0)
    return mixed.reshape(call.shape)


def _has_no_blind_row(mask: Value | None) -> bool:
    if mask is None or mask.known is None:
        return False
    visible = mask.known if mask.dtype == torch.bool else mask.known != -math.inf
    return bool(visible.any(-1).all())
