"""Files that are whole or absent, and safetensors files that need not fit in memory."""

import contextlib
import json
import math
import os
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from quant_peft._dtypes import find_dtype, name_dtype
from quant_peft.errors import Error

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64


@dataclass(frozen=True)
class Deferred:
    """A tensor that is computed only when its turn comes to be written."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], NDArray[Any]]


Tensors = Mapping[str, NDArray[Any] | Deferred]


def read_tensor(tensor: NDArray[Any] | Deferred) -> NDArray[Any]:
    return tensor.read() if isinstance(tensor, Deferred) else tensor


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Gives a file that becomes `path` once it is on the disk. Until then an older one stays."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def check_output(path: Path, is_folder: bool = False) -> None:
    """For use before the slow part. A folder must be new or empty."""
    if is_folder and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise Error(f"{path} exists, and is not an empty folder")
    if not is_folder and path.exists() and not path.is_file():
        raise Error(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise Error(f"cannot write {path}: {path.parent} is not a writable folder")


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives the name for a file or a folder, which becomes `path` if all goes well."""
    with tempfile.TemporaryDirectory(".partial", f"{path.name}.", path.parent) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _order(tensors: Tensors) -> list[str]:
    """With the widest types first, every tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))


def _make_header(tensors: Tensors, metadata: Mapping[str, str]) -> tuple[bytes, int]:
    """Also gives the size of the data."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in _order(tensors):
        shape, dtype = tensors[name].shape, tensors[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        kind = name_dtype(dtype).decode()
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    return _LENGTH.pack(len(text)) + text, end


def write_tensors(path: Path, tensors: Tensors, metadata: Mapping[str, str] | None = None) -> None:
    with replacing(path) as file:
        file.write(_make_header(tensors, metadata or {})[0])
        for name in _order(tensors):
            array = read_tensor(tensors[name])
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def write_hollow(path: Path, shapes: Mapping[str, tuple[int, ...]], dtype: Any) -> None:
    """A file of holes, since external weights need only names and types."""
    zero = np.zeros((), dtype)
    header, size = _make_header({k: np.broadcast_to(zero, v) for k, v in shapes.items()}, {})
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)


def read_metadata(path: Path) -> dict[str, str]:
    """Also checks that the file is whole."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise Error(f"{path} is not a whole safetensors file: {error}") from error


def map_tensors(paths: Iterable[Path]) -> dict[str, NDArray[Any]]:
    """Read-only arrays, whose data stays in the files."""
    tensors = {}
    for path in paths:
        read_metadata(path)
        content = np.asarray(np.memmap(path, mode="r"))
        start = _LENGTH.size + _LENGTH.unpack_from(content.data)[0]
        header = json.loads(content[_LENGTH.size : start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            try:
                dtype = find_dtype(entry["dtype"].encode())
            except KeyError:
                raise Error(f"'{name}' in {path} has the unknown type {entry['dtype']}") from None
            data = content[start:][slice(*entry["data_offsets"])]
            tensors[name] = data.view(dtype).reshape(entry["shape"])
    return tensors


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"
