"""ggml's repacked Q4_0 matmul, from llama.cpp's libraries as built for this CPU."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from timing import THREADS

F32, Q4_0 = 0, 2
DEPTH_MULTIPLE, COLUMN_MULTIPLE = 32, 8
"""The repacked kernel takes only such shapes."""


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
    "cpu_has_avx2": (c_int,),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class Ggml:
    """Use it in a `with` block, which frees its tensors."""

    name = f"ggml repacked Q4_0 (llama-cpp-python {importlib.metadata.version('llama_cpp_python')})"

    def __init__(self) -> None:
        package = importlib.util.find_spec("llama_cpp")
        assert package and package.origin
        self._library = ctypes.CDLL(str(Path(package.origin).parent / "lib/libggml-cpu.so"))
        if platform.machine() == "x86_64" and not self._call("cpu_has_avx2"):
            raise RuntimeError("this llama.cpp has no AVX2 code, so it is no baseline")
        self._call("log_set", _SILENCE, None)
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, THREADS)
        self._owned: list[tuple[str, int]] = []

    def __enter__(self) -> "Ggml":
        return self

    def __exit__(self, *_: object) -> None:
        for free, handle in reversed(self._owned):
            self._call(free, handle)

    def _call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *types = _SIGNATURES[name]
        function.argtypes = types
        return function(*arguments)

    def _repacking_buffer_type(self) -> int:
        registry = self._call("backend_cpu_reg")
        address = self._call(
            "backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
        )
        for kind in ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(None):
            if not kind:
                break
            if self._call("backend_buft_name", kind) == b"CPU_REPACK":
                return kind
        raise RuntimeError("this llama.cpp does not repack weights, so it is no baseline")

    def _new_context(self) -> int:
        self._owned.append(("free", self._call("init", _InitParams(1 << 20, None, True))))
        return self._owned[-1][1]

    def _allocate(self, context: int, kind: int) -> None:
        buffer = self._call("backend_alloc_ctx_tensors_from_buft", context, kind)
        self._owned.append(("backend_buffer_free", buffer))

    def _fill(self, tensors: Sequence[int], data: NDArray[Any]) -> None:
        for tensor in tensors:
            self._call("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)

    def load_weights(self, blocks: NDArray[np.uint8], depth: int, copies: int) -> list[int]:
        """Separate copies of one matrix, given as a row of Q4_0 blocks per column."""
        context = self._new_context()
        weights = [
            self._call("new_tensor_2d", context, Q4_0, depth, len(blocks)) for _ in range(copies)
        ]
        self._allocate(context, self._repacking_buffer_type())
        self._fill(weights, blocks)
        return weights

    def bind(
        self, x: NDArray[np.float32], columns: int, groups: Sequence[Sequence[int]]
    ) -> tuple[list[Callable[[], object]], NDArray[np.float32]]:
        """A call that multiplies `x` by each group of weights, and the first product."""
        calls: list[Callable[[], object]] = []
        shared = self._new_context()
        inputs = [self._call("new_tensor_2d", shared, F32, x.shape[1], len(x)) for _ in groups[0]]
        self._allocate(shared, self._call("backend_cpu_buffer_type"))
        self._fill(inputs, x)
        for group in groups:
            context = self._new_context()
            graph = self._call("new_graph", context)
            products = [
                self._call("mul_mat", context, *pair) for pair in zip(group, inputs, strict=True)
            ]
            for product in products:
                self._call("build_forward_expand", graph, product)
            self._allocate(context, self._call("backend_cpu_buffer_type"))
            calls.append(
                functools.partial(self._call, "backend_graph_compute", self._backend, graph)
            )
            calls[-1]()
        result = np.empty((len(x), columns), np.float32)
        self._call("backend_tensor_get", products[0], result.ctypes.data, 0, result.nbytes)
        return calls, result
