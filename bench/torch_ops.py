"""PyTorch's forms of the ops. Each allocates its large tensors once, and returns the call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]


def round_to_codes(w: Tensor, out: Tensor, top: int, axis: int) -> Tensor:
    """Returns the scale."""
    scale = top * (1 / torch.maximum(w.amax(axis, keepdim=True), -w.amin(axis, keepdim=True)))
    torch.mul(w, scale, out=out).round_().clamp_(-top - 1, top)
    return scale


def fake_integer(w: Tensor, top: int, shape: tuple[int, ...]) -> Call:
    groups, out = w.view(shape), torch.empty_like(w).view(shape)
    return lambda: out.div_(round_to_codes(groups, out, top, 1))


def quantize_int4(w: Tensor) -> Call:
    out, codes = torch.empty_like(w), torch.empty_like(w, dtype=torch.int8)
    return lambda: (round_to_codes(w, out, 7, 0), codes.copy_(out))


def round_to_q4_0(blocks: Tensor, out: Tensor) -> Tensor:
    """Blocks run along axis 1. Returns their steps."""
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    step = torch.where(-low > high, low, high) / -8
    torch.mul(blocks, torch.where(step == 0, 0, 1 / step), out=out).add_(8.5).trunc_().clamp_(0, 15)
    return step.half()


def fake_q4_0(w: Tensor, shape: tuple[int, ...]) -> Call:
    blocks, out = w.view(shape), torch.empty_like(w).view(shape)

    def call() -> Tensor:
        step = round_to_q4_0(blocks, out)
        return out.sub_(8).mul_(step.float())

    return call


def pack_q4_0(w: Tensor) -> Call:
    blocks = w.view(-1, 32)
    out, codes = torch.empty_like(blocks), torch.empty_like(blocks, dtype=torch.uint8)
    packed = codes.new_empty(len(blocks), 18)

    def call() -> Tensor:
        packed[:, :2] = round_to_q4_0(blocks, out).view(torch.uint8)
        codes.copy_(out)
        return torch.add(codes[:, :16], codes[:, 16:], alpha=16, out=packed[:, 2:])

    return call


def unpack_q4_0(packed: Tensor) -> Call:
    packed = packed.view(torch.uint8).view(-1, 18)
    codes, out = (
        packed.new_empty(len(packed), 32),
        packed.new_empty(len(packed), 32, dtype=torch.float32),
    )

    def call() -> Tensor:
        torch.bitwise_and(packed[:, 2:], 15, out=codes[:, :16])
        torch.bitwise_right_shift(packed[:, 2:], 4, out=codes[:, 16:])
        return out.copy_(codes).sub_(8).mul_(packed.view(torch.float16)[:, :1].float())

    return call


def fake_sfp8(w: Tensor) -> Call:
    size, step = torch.empty_like(w), torch.empty_like(w)

    def call() -> Tensor:
        scale = 1.875 / torch.abs(w, out=size).amax(0, keepdim=True).clamp(min=1e-6)
        torch.clamp(size.mul_(scale), min=1e-6, out=step).view(torch.int32).bitwise_and_(0x7F800000)
        step.mul_(torch.where(step >= 2**-7, 0.125, 0.25))
        underflows, is_tiny = size < 15 * 2**-27, size < 5 * 2**-25
        size.div_(step).round_().mul_(step).masked_fill_(is_tiny, 5 * 2**-25)
        return size.masked_fill_(underflows, 0).copysign_(w).div_(scale)

    return call


def affine(x: Tensor, scale: float, offset: float) -> Call:
    out, codes = torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)
    return lambda: codes.copy_(torch.mul(x, scale, out=out).add_(offset).round_().clamp_(-128, 127))


def affine_inverse(codes: Tensor, scale: Any, offset: float) -> Call:
    divisor = torch.from_numpy(scale)
    out = torch.empty_like(codes, dtype=divisor.dtype)
    return lambda: out.copy_(codes).sub_(offset).div_(divisor)


def scatter(data: Tensor, indices: Tensor, updates: Tensor, axis: int, add: bool) -> Call:
    out, op = torch.empty_like(data), torch.scatter_add if add else torch.scatter
    return lambda: op(data, axis, indices, updates, out=out)


def fill(key: Tensor, shape: tuple[int, ...], dtype: torch.dtype, fill: Callable[..., Any]) -> Call:
    """From PyTorch's own generator, which cannot give the same numbers."""
    out = torch.empty(shape, dtype=dtype, device=key.device)
    return lambda: fill(out)


def dropout(x: Tensor, _key: Tensor) -> Call:
    out = torch.empty_like(x)
    return lambda: out.bernoulli_(0.9).div_(0.9).mul_(x)


def prune_at_random(x: Tensor, _key: Tensor) -> Call:
    out = torch.empty_like(x)
    return lambda: out.uniform_().gt_(0.9).mul_(x)


def prune_by_quantile(x: Tensor) -> Call:
    out = torch.empty_like(x)
    return lambda: out.gt_(torch.quantile(torch.abs(x, out=out).flatten(), 0.9)).mul_(x)


def prune_by_kth(x: Tensor) -> Call:
    out, rank = torch.empty_like(x), int(0.9 * (x.numel() - 1)) + 1
    return lambda: out.gt_(torch.abs(x, out=out).flatten().kthvalue(rank).values).mul_(x)
