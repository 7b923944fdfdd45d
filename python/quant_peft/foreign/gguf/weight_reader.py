"""From the tensors of a GGUF file to a weight of transformers'."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.foreign.gguf.blocks import SCHEMES, unpack_codes, unpack_scale
from quant_peft.foreign.gguf.file import GgufTensor
from quant_peft.foreign.gguf.link import Link, from_matrix, move_columns
from quant_peft.tensors.codes import Coded, Weight, check_finite
from quant_peft.tensors.dtypes import find_dtype
from quant_peft.tensors.files import Deferred

FLOATS = Type.F32, Type.F16, Type.BF16, Type.F64


@dataclass(frozen=True)
class Part:
    tensor: GgufTensor
    link: Link
    place: str
    """What messages call it."""


def read_floats(tensor: GgufTensor, place: str) -> NDArray[Any]:
    if tensor.type in FLOATS:
        values = tensor.rows.view(find_dtype(tensor.type.name.encode()))
    else:
        try:
            values = gguf.dequantize(tensor.rows, tensor.type)
        except NotImplementedError:
            raise Error(f"{place} has the type {tensor.type.name}, which cannot be read") from None
    values = values.reshape(tensor.shape)
    return values if tensor.factor == 1 else values.astype(np.float32) * np.float32(tensor.factor)


def _join(parts: Sequence[Part], matrices: list[NDArray[Any]], moves: bool = True) -> NDArray[Any]:
    """Undoes what each link picks. Without `moves`, the columns stay in llama.cpp's order."""
    joined = np.concatenate(matrices) if matrices[1:] else matrices[0]
    if orders := [part.link.rows() for part in parts if part.link.rows]:
        joined = joined[np.argsort(np.concatenate(orders))]
    columns = parts[0].link.columns
    return move_columns(joined, np.argsort(columns())) if columns and moves else joined


def _list_rows(part: Part) -> NDArray[np.uint8]:
    return part.tensor.rows.reshape(-1, part.tensor.rows.shape[-1])


def _read_codes(parts: Sequence[Part], shape: tuple[int, ...]) -> Coded:
    kind, link = parts[0].tensor.type, parts[0].link
    # A block that spans several heads cannot be taken apart, so the layer reorders its input.
    order = link.columns() if link.columns and link.run % gguf.GGML_QUANT_SIZES[kind][0] else None

    def read_scale(part: Part, rows: NDArray[np.uint8]) -> NDArray[Any]:
        scale = unpack_scale(rows, kind, part.tensor.factor)
        check_finite(scale, f"the scale of {part.place}")
        return scale

    def read_scales() -> NDArray[Any]:
        return _join(parts, [read_scale(x, _list_rows(x)) for x in parts], order is None)

    def read_codes() -> NDArray[Any]:
        return _join(parts, [unpack_codes(_list_rows(x), kind) for x in parts], order is None)

    rows = parts[0].tensor.rows
    first = read_scale(parts[0], rows[(0,) * (rows.ndim - 1)][None])
    scale = Deferred((shape[0], *first.shape[1:]), first.dtype, read_scales)
    return Coded(SCHEMES[kind], (1,), Deferred(shape, np.dtype(np.int8), read_codes), scale, order)


def _read_values(parts: Sequence[Part], dtype: np.dtype[Any]) -> NDArray[Any]:
    matrices = [read_floats(x.tensor, x.place).reshape(-1, *x.link.row_shape) for x in parts]
    return _join(parts, [each.astype(dtype, copy=False) for each in matrices])


def read_weight(parts: Sequence[Part]) -> Weight:
    """Codes are kept if all parts have the same type."""
    link, kinds = parts[0].link, {part.tensor.type for part in parts}
    kind, factors = parts[0].tensor.type, {part.tensor.factor for part in parts}
    is_plain = kinds == {kind} and factors == {1} and not (link.shift or link.is_logarithm)
    dtype = find_dtype(kind.name.encode() if kind in FLOATS and is_plain else b"F32")
    if link.is_layer:
        shape = sum(math.prod(part.link.shape[:-1]) for part in parts), link.shape[-1]
        if kind in SCHEMES and (is_plain or (kinds == {Type.NVFP4} and len(factors) == 1)):
            return from_matrix(_read_codes(parts, shape), link)
        return from_matrix(Deferred(shape, dtype, lambda: _read_values(parts, dtype)), link)
    values = _read_values(parts, dtype).reshape(link.own_shape)
    if link.is_logarithm:
        if not (values < 0).all():
            raise Error(f"{parts[0].place} holds {values.max()}, and must be negative")
        return np.log(-values)
    return values - link.shift if link.shift else values
