"""Quantized weights, and the safetensors files in which the compiler reads and writes them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.query.files import Storage, list_codes
from quant_peft.query.schemes import Scheme, compute_values, parse_scheme
from quant_peft.tensors.dtypes import find_dtype, spell_type
from quant_peft.tensors.files import (
    Deferred,
    join_tensors,
    map_file,
    read_rearrangement,
    read_tensor,
    write_tensors,
)
from quant_peft.tensors.rearrangement import Join, Rearrangement, View


@dataclass(frozen=True)
class Coded:
    """A weight as signed codes, one in each byte once they are read."""

    scheme_name: str
    axes: tuple[int, ...]
    """Those along which codes share a scale."""
    codes: NDArray[Any] | Deferred
    scale: NDArray[Any] | Deferred
    order: NDArray[Any] | None = None
    """Position j along the axis holds the code of the weight's index `order[j]`."""

    @property
    def scheme(self) -> Scheme:
        return parse_scheme(self.scheme_name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def _read_scale(self) -> NDArray[np.float32]:
        """With a last axis for the parts, also if there is only one."""
        scale = read_tensor(self.scale).astype(np.float32)
        return scale if self.scheme.scale_parts > 1 else scale[..., None]

    def read_parameters(self) -> list[NDArray[np.float32]]:
        """The scale or step of each group, and then any zero point or minimum."""
        assert not self.scheme.has_block_scales
        return list(np.moveaxis(self._read_scale(), -1, 0))

    def dequantize(self) -> NDArray[np.float32]:
        scale = self._read_scale()
        # Without groups, a scale may have any shape that broadcasts to that of the codes.
        repeated = tuple(axis for axis, extent in enumerate(scale.shape[:-1]) if extent == 1)
        shared = self.axes if self.scheme.group else repeated
        kept = tuple(axis for axis in range(len(self.shape)) if axis not in shared)
        codes = read_tensor(self.codes).transpose(kept + shared)
        scale = scale.transpose(*kept, *shared, -1)
        outer, inner = codes.shape[: len(kept)], scale.shape[len(kept) :]
        rows, depth = math.prod(outer), math.prod(codes.shape[len(kept) :])
        scales = np.broadcast_to(scale, outer + inner).reshape(
            rows, math.prod(inner[:-1]), inner[-1]
        )
        values = compute_values(self.scheme, codes.reshape(rows, depth), scales)
        values = values.reshape(codes.shape).transpose(np.argsort(kept + shared))
        return values if self.order is None else values.take(np.argsort(self.order), self.axes[-1])


Weight = NDArray[Any] | Deferred | Coded


def _swap_axes(tensor: NDArray[Any] | Deferred) -> NDArray[Any] | Deferred:
    if not isinstance(tensor, Deferred):
        return tensor.swapaxes(0, 1)
    shape = *tensor.shape[1::-1], *tensor.shape[2:]
    return Deferred(shape, tensor.dtype, lambda: tensor.read().swapaxes(0, 1))


def transpose(weight: Weight) -> Weight:
    """Of a matrix. Nothing is read."""
    if not isinstance(weight, Coded):
        return _swap_axes(weight)
    axes = tuple(sorted(1 - axis for axis in weight.axes))
    codes, scale = _swap_axes(weight.codes), _swap_axes(weight.scale)
    return dataclasses.replace(weight, axes=axes, codes=codes, scale=scale)


def _cut(
    tensor: NDArray[Any] | Deferred, order: Sequence[int], box: tuple[slice, ...]
) -> NDArray[Any] | Deferred:
    """Any further axes stay as they are."""
    order = [*order, *range(len(order), len(tensor.shape))]
    if not isinstance(tensor, Deferred):
        return tensor.transpose(order)[box]
    shape = np.broadcast_to(False, tensor.shape).transpose(order)[box].shape
    return Deferred(shape, tensor.dtype, lambda: tensor.read().transpose(order)[box])


def _view(weight: Weight, view: View) -> Weight:
    order = view.permutation
    if not isinstance(weight, Coded):
        return _cut(weight, order, view.box)
    axes = tuple(sorted(map(order.index, weight.axes)))
    is_whole = [size == weight.shape[axis] for size, axis in zip(view.shape, order, strict=True)]
    if not all(is_whole[axis] for axis in axes):
        raise Error(f"'{view.source}' cannot be split along the axis on which it is quantized")
    box = tuple(
        slice(None) if weight.scale.shape[axis] == 1 else part
        for axis, part in zip(order, view.box, strict=True)
    )
    codes, scale = _cut(weight.codes, order, view.box), _cut(weight.scale, order, box)
    return dataclasses.replace(weight, axes=axes, codes=codes, scale=scale)


def _join(weights: Mapping[str, Weight], join: Join) -> Weight:
    """Codes are joined as rows, each with its own scales."""
    first, coded, floats = weights[join.parts[0]], list[Coded](), []
    for name in join.parts:
        part, pair = weights[name], f"'{join.parts[0]}' and '{name}' cannot be stacked"
        kinds = [*count_elements([first, part])]
        if len(kinds) > 1:
            raise Error(f"{pair}, because one is {kinds[0]} and the other {kinds[1]}")
        if not isinstance(part, Coded):
            floats.append(part)
            continue
        coded.append(part)
        if part.axes != (1,) or len(part.shape) != 2 or part.scale.shape[0] != part.shape[0]:
            raise Error(f"'{name}' cannot be stacked, because it is not quantized row by row")
        if not np.array_equal(np.asarray(part.order), np.asarray(coded[0].order)):
            raise Error(f"{pair}, because they group their inputs in different orders (g_idx)")
    if floats:
        return join_tensors(floats, join.shape)
    shape = *join.shape[:-1], *coded[0].scale.shape[1:]
    return dataclasses.replace(
        coded[0],
        axes=(len(join.shape) - 1,),
        codes=join_tensors([part.codes for part in coded], join.shape),
        scale=join_tensors([part.scale for part in coded], shape),
    )


def rearrange(weights: Mapping[str, Weight], plan: Rearrangement) -> dict[str, Weight]:
    """Nothing is read. A joined weight that is there already, as codes, stays."""
    plan.check_sources(weights)
    sources = plan.list_sources()
    joined = {name: _join(weights, join) for name, join in plan.joins.items()}
    views = {name: _view(weights[view.source], view) for name, view in plan.views.items()}
    return joined | {name: x for name, x in weights.items() if name not in sources} | views


def read_values(weight: Weight) -> NDArray[Any]:
    return weight.dequantize() if isinstance(weight, Coded) else read_tensor(weight)


def check_finite(values: NDArray[Any], place: str) -> None:
    if not (is_finite := np.isfinite(values)).all():
        index = np.argwhere(~is_finite)[0].tolist()
        raise Error(f"{place} is {values[tuple(index)]} at {index}")


def count_elements(weights: Iterable[Weight]) -> dict[str, int]:
    """By scheme, or by type."""
    counts: dict[str, int] = {}
    for weight in weights:
        kind = weight.scheme_name if isinstance(weight, Coded) else spell_type(weight.dtype)
        counts[kind] = counts.get(kind, 0) + math.prod(weight.shape)
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def _describe_part(
    storage: Storage, part: str, scheme: str
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Once it is unpacked."""
    dtype = find_dtype(b"I8" if part == "codes" else parse_scheme(scheme).scale_type.encode())
    return storage.shapes[part], dtype


def _pack(storage: Storage, part: str, weight: Coded) -> NDArray[Any] | Deferred:
    tensor = weight.codes if part == "codes" else weight.scale
    if (size := storage.packed_bytes[part]) is None:
        return tensor

    def read() -> NDArray[Any]:
        plain = read_tensor(tensor)
        assert (plain.shape, plain.dtype) == _describe_part(storage, part, weight.scheme_name)
        return storage.repack(f"pack {part}", plain, np.zeros(size, np.uint8))

    return Deferred((size,), np.dtype(np.uint8), read)


def _unpack(
    storage: Storage, part: str, scheme: str, stored: NDArray[Any]
) -> NDArray[Any] | Deferred:
    if storage.packed_bytes[part] is None:
        return stored
    shape, dtype = _describe_part(storage, part, scheme)
    return Deferred(
        shape, dtype, lambda: storage.repack(f"unpack {part}", stored, np.zeros(shape, dtype))
    )


def write_weights(path: Path, weights: Mapping[str, Weight], metadata: Mapping[str, str]) -> None:
    """Codes of fewer than 8 bits are packed."""
    tensors, entries = {}, dict(metadata)
    for name, weight in weights.items():
        if not isinstance(weight, Coded):
            tensors[name] = weight
            continue
        is_packed = weight.scheme.bits < 8 and bool(weight.axes) and 0 not in weight.shape
        storage = Storage(name, weight.scheme_name, weight.axes, weight.shape, is_packed)
        tensors |= {
            storage.names[part]: _pack(storage, part, weight) for part in ("codes", "scale")
        }
        if weight.order is not None:
            tensors[storage.names["order"]] = weight.order.astype(np.int32)
        entries |= storage.metadata
    write_tensors(path, tensors, entries)


def map_unpacked(path: Path) -> dict[str, NDArray[Any] | Deferred]:
    """The tensors of a file, with codes and scales in the form that layers take."""
    stored = map_file(path)
    tensors: dict[str, NDArray[Any] | Deferred] = {**stored}
    for entry in list_codes(path):
        storage = Storage(entry.weight, entry.scheme, entry.axes, entry.shape, entry.is_packed)
        for part, name in ("codes", entry.codes), ("scale", entry.scale):
            tensors[name] = _unpack(storage, part, entry.scheme, stored[name])
    return tensors


def read_weights(paths: Sequence[Path]) -> dict[str, Weight]:
    """Codes take the place of floats, and later files that of earlier ones.

    The weights are joined and split as the files' metadata says.
    """
    weights: dict[str, Weight] = {}
    for path in paths:
        tensors, coded = map_unpacked(path), dict[str, Coded]()
        for entry in list_codes(path):
            if entry.view or entry.weight in coded:
                raise Error(
                    f"'{entry.weight}' is quantized in several ways, or not as it is stored"
                )
            codes, scale = tensors.pop(entry.codes), tensors.pop(entry.scale)
            order = read_tensor(tensors.pop(entry.order)) if entry.order else None
            coded[entry.weight] = Coded(entry.scheme, tuple(entry.axes), codes, scale, order)
        weights |= tensors | coded
    return rearrange(weights, read_rearrangement(paths))
