"""Reads any framework's arrays in place, through DLPack. NumPy's own reader lacks bfloat16."""

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft._dtypes import find_dtype
from quant_peft.errors import Error

_HOST_DEVICES = (1, 3)
"""Ordinary and pinned memory."""
_KINDS = {0: "I", 1: "U", 2: "F", 4: "BF"}
_BOOLEAN = 6


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class _Loan:
    """The capsule keeps the memory alive, and gives it back when it is collected."""

    capsule: object
    __array_interface__: dict[str, Any]


def _borrow(capsule: object) -> NDArray[Any]:
    tensor = _open_capsule(capsule, b"dltensor").contents
    name = "BOOL" if tensor.kind == _BOOLEAN else f"{_KINDS.get(tensor.kind)}{tensor.bits}"
    try:
        dtype = find_dtype(name.encode())
    except KeyError:
        raise Error(f"no input can have DLPack's type {tensor.kind}:{tensor.bits}") from None
    shape = tuple(tensor.shape[: tensor.rank])
    if not math.prod(shape):
        return np.empty(shape, dtype)
    steps = tensor.strides[: tensor.rank] if tensor.strides else None
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.offset, True),
        "shape": shape,
        "strides": tuple(step * dtype.itemsize for step in steps) if steps else None,
        "typestr": f"<u{dtype.itemsize}",
    }
    return np.asarray(_Loan(capsule, interface)).view(dtype)


def to_numpy(value: Any) -> NDArray[Any]:
    """Row-major elements in the host's memory. Another framework's array is only read."""
    if hasattr(value, "resolve_neg"):
        # PyTorch lends no tensor with a gradient, and would lend one without its pending sign.
        value = value.detach().resolve_neg().cpu()
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    try:
        if is_foreign and value.__dlpack_device__()[0] in _HOST_DEVICES:
            value = _borrow(value.__dlpack__())
    except BufferError:
        pass  # An array that is spread over devices can still copy itself.
    return np.asarray(value, order="C")
