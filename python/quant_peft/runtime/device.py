"""Arrays that stay where a model's kernels run."""

import copy
import math
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from quant_peft.errors import Error
from quant_peft.runtime import capi
from quant_peft.runtime.autograd import check_untracked
from quant_peft.tensors.dlpack import to_numpy


class _Model(Protocol):
    _handles: capi.Handles

    @property
    def target(self) -> str: ...


class DeviceArray:
    """Row-major elements in a GPU's memory, or for the cpu target in the host's.

    Calls use it in place. It holds nothing until it is written.
    """

    def __init__(self, model: _Model, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype, self._handles = tuple(shape), np.dtype(dtype), model._handles
        self.target: str = model.target
        self._owner: DeviceArray | None = None
        if min(self.shape, default=0) < 0 or self.nbytes >= 1 << 63 or self.dtype.hasobject:
            raise Error(f"there is no array of {self.dtype} with the shape {self.shape}")
        self.address: int = capi.library().qpf_device_allocate(self._handles.context, self.nbytes)
        if not self.address:
            raise capi.last_error()
        weakref.finalize(self, self._handles.free, self.address).atexit = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def _copy(self, target: int, source: int) -> None:
        if capi.library().qpf_device_copy(self._handles.context, target, source, self.nbytes):
            raise capi.last_error()

    def write(self, values: ArrayLike) -> None:
        """Takes an array of the same shape and type."""
        check_untracked([values], "a DeviceArray")
        array = to_numpy(values)
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise Error(f"cannot write {array.dtype}{array.shape} to {self.dtype}{self.shape}")
        self._copy(self.address, array.ctypes.data)

    def read(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        self._copy(array.ctypes.data, self.address)
        return array

    def fill_from(self, parts: "Sequence[DeviceArray]") -> None:
        """Takes the bytes of these arrays of the same model, one after another."""
        is_foreign = any(part._handles is not self._handles for part in parts)
        if is_foreign or sum(part.nbytes for part in parts) != self.nbytes:
            raise Error(f"cannot fill {self!r} from {parts!r}")
        address = self.address
        for part in parts:
            part._copy(address, part.address)
            address += part.nbytes

    def get_part(self, index: int) -> "DeviceArray":
        """A view of the elements with this index on the first axis."""
        if not self.shape or not 0 <= index < self.shape[0]:
            raise IndexError(f"{self!r} has no part {index}")
        part = copy.copy(self)
        part.shape, part._owner = self.shape[1:], self
        part.address += index * part.nbytes
        return part

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{self.shape})"
