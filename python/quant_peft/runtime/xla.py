"""Calls of compiled functions from JAX's programs, through XLA's FFI."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from quant_peft.errors import Error
from quant_peft.runtime import capi
from quant_peft.runtime.gradients import Gradients
from quant_peft.runtime.jax_gradients import Call, make_differentiable
from quant_peft.runtime.model import Function

_TARGET = "quant_peft"

jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(capi.library().qpf_xla_handler), "cpu")
jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(capi.library().qpf_xla_cuda_handler), "CUDA")


def _withdraw(key: int, handles: capi.Handles) -> None:
    """Takes `handles` so that they last until then."""
    capi.library().qpf_xla_bind(key, None, None)


class XlaCall:
    """XLA can find the function for as long as this object lives."""

    def __init__(self, function: Function, key: int, gradients: Gradients | None) -> None:
        handles = function._model._handles
        for result in function.results:
            if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
                raise Error(f"result '{result.name}' is {result.dtype}; JAX needs jax_enable_x64")
        capi.library().qpf_xla_bind(key, handles.context, function._native)
        weakref.finalize(self, _withdraw, key, handles).atexit = False
        types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in function.results]
        call = jax.ffi.ffi_call(_TARGET, types, vmap_method="sequential")
        self._jitted: Call = jax.jit(lambda *inputs: call(*inputs, key=np.int64(key)))
        self.traced = make_differentiable(self._jitted, gradients) if gradients else self._jitted

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Waits, so that a failure is raised here."""
        try:
            return [result.block_until_ready() for result in self._jitted(*inputs)]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            capi.raise_if_interrupted()
            raise Error(str(error).removeprefix("INVALID_ARGUMENT: ")) from None
