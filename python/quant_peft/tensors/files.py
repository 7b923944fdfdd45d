"""Safetensors files that need not fit in memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.query.files import Layout, lay_out, read_header
from quant_peft.support.files import replacing
from quant_peft.tensors.dtypes import find_dtype, name_dtype
from quant_peft.tensors.rearrangement import Rearrangement


@dataclass(frozen=True)
class Deferred:
    """A tensor that is computed only when its turn comes to be written."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], NDArray[Any]]

    def astype(self, dtype: Any, copy: bool = True) -> NDArray[Any]:
        return self.read().astype(dtype, copy=copy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(), dtype)


Tensors = Mapping[str, NDArray[Any] | Deferred]


def read_tensor(tensor: NDArray[Any] | Deferred) -> NDArray[Any]:
    return tensor.read() if isinstance(tensor, Deferred) else tensor


def join_tensors(parts: Sequence[NDArray[Any] | Deferred], shape: Sequence[int]) -> Deferred:
    """The elements of the parts, end to end."""

    def read() -> NDArray[Any]:
        whole, start = np.empty(shape, parts[0].dtype), 0
        for part in map(read_tensor, parts):
            whole.reshape(-1)[start : start + part.size].reshape(part.shape)[...] = part
            start += part.size
        return whole

    found = sum(math.prod(part.shape) for part in parts)
    if found != math.prod(shape) or len({part.dtype for part in parts}) != 1:
        raise Error(f"{len(parts)} tensors do not make up one of the shape {list(shape)}")
    return Deferred(tuple(shape), parts[0].dtype, read)


def _lay_out(tensors: Tensors, metadata: Mapping[str, str]) -> Layout:
    types = {name: (name_dtype(each.dtype).decode(), each.shape) for name, each in tensors.items()}
    return lay_out(types, {"format": "pt", **metadata})


def put_tensors(
    file: IO[bytes], tensors: Tensors, metadata: Mapping[str, str] | None = None
) -> None:
    layout = _lay_out(tensors, metadata or {})
    file.write(layout.start)
    for name in layout.order:
        array = read_tensor(tensors[name])
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    file.flush()


def write_tensors(path: Path, tensors: Tensors, metadata: Mapping[str, str] | None = None) -> None:
    with replacing(path) as file:
        put_tensors(file, tensors, metadata)


def write_hollow(path: Path, shapes: Mapping[str, tuple[int, ...]], dtype: Any) -> None:
    """A file of holes, since external weights need only names and types."""
    zero = np.zeros((), dtype)
    layout = _lay_out({k: np.broadcast_to(zero, v) for k, v in shapes.items()}, {})
    with path.open("wb") as file:
        file.write(layout.start)
        file.truncate(len(layout.start) + layout.data_bytes)


def map_file(path: Path) -> dict[str, NDArray[Any]]:
    """Read-only arrays, whose data stays in the file."""
    tensors, header = {}, read_header(path)
    content = np.asarray(np.memmap(path, mode="r"))
    for name, entry in header.tensors.items():
        try:
            dtype = find_dtype(entry["dtype"].encode())
        except KeyError:
            raise Error(f"'{name}' in {path} has the unknown type {entry['dtype']}") from None
        data = content[entry["begin"] : entry["end"]]
        tensors[name] = data.view(dtype).reshape(entry["shape"])
    return tensors


def read_rearrangement(paths: Iterable[Path]) -> Rearrangement:
    metadata = {key: text for path in paths for key, text in read_header(path).metadata.items()}
    return Rearrangement.from_metadata(metadata)


def map_tensors(paths: Sequence[Path]) -> dict[str, Any]:
    """The tensors as the compiler names them: arrays, and a `Deferred` for each joined one."""
    tensors: dict[str, Any] = {name: x for path in paths for name, x in map_file(path).items()}
    (plan := read_rearrangement(paths)).check_sources(tensors)
    for name, join in plan.joins.items():
        tensors[name] = join_tensors([tensors.pop(part) for part in join.parts], join.shape)
    return tensors


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"
