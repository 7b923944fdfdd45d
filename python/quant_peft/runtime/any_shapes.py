"""Calls a function on PyTorch's tensors, whose shapes may differ in every call."""

import sys
from collections.abc import Sequence
from typing import Any

from quant_peft.runtime import capi
from quant_peft.runtime.calls import find_gpu, get_stream
from quant_peft.runtime.model import Function, declare_tensors


class ShapeCaller:
    """Keeps nothing for a set of shapes, since a growing cache never has the same one twice."""

    def __init__(self, function: Function) -> None:
        self._function, self._torch = function, sys.modules["torch"]
        self._tensors = declare_tensors(function.inputs), declare_tensors(function.results)
        self._inputs, self._results = ([(x, x.shape) for x in side] for side in self._tensors)
        self._dtypes = [getattr(self._torch, each.dtype.name) for each in function.results]

    def try_call(self, inputs: Sequence[Any]) -> list[Any] | None:
        """None if the function does not take these shapes. Types and ranks must be right."""
        library, model, native = capi.library(), self._function._model, self._function._native
        gpu = find_gpu(inputs) if model.target == "cuda" else None
        inputs = [(each if gpu else each.cpu()).resolve_neg().contiguous() for each in inputs]
        with model._lock:
            for (slot, extents), tensor in zip(self._inputs, inputs, strict=True):
                slot.data = tensor.data_ptr()
                for axis, extent in enumerate(tensor.shape):
                    extents[axis] = extent
            if library.qpf_infer_results(native, *self._tensors):
                return None
            results = []
            for (slot, extents), dtype in zip(self._results, self._dtypes, strict=True):
                shape = extents[: slot.rank]
                results.append(self._torch.empty(shape, dtype=dtype, device=gpu or "cpu"))
                slot.data = results[-1].data_ptr()
            call = model._context, native, *self._tensors
            if (
                library.qpf_call_on_stream(*call, get_stream(gpu))
                if gpu
                else library.qpf_call(*call)
            ):
                raise capi.last_error()
        return results
