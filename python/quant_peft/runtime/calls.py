"""Calls of a function with static shapes on each framework's arrays, with little work in Python."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from quant_peft.errors import Error
from quant_peft.runtime import capi
from quant_peft.runtime.autograd import check_untracked, is_watched
from quant_peft.runtime.gradients import Gradients
from quant_peft.runtime.model import Function, _as_array, declare_tensors
from quant_peft.signatures.signature import Signature

if TYPE_CHECKING:
    from quant_peft.runtime.xla import XlaCall


def spell_type(dtype: Any, shape: Sequence[int]) -> str:
    extents = ", ".join("?" if extent == -1 else str(extent) for extent in shape)
    return f"{str(dtype).removeprefix('torch.')}[{extents}]"


def find_gpu(inputs: Sequence[Any]) -> Any:
    """The device of the first of PyTorch's CUDA tensors, or None."""
    return next((value.device for value in inputs if getattr(value, "is_cuda", False)), None)


def get_stream(device: Any) -> int:
    return sys.modules["torch"].cuda.current_stream(device).cuda_stream


class Caller:
    def __init__(
        self, function: Function, signature: Signature, key: int, gradients: Gradients | None = None
    ) -> None:
        """`key` stands for the function in the programs of XLA and PyTorch."""
        self.gradients = gradients
        self.function, self._names, self.key = function, signature.inputs, key
        self._wide_types = {
            number: np.dtype(f"{function.inputs[number].dtype.kind}8")
            for number in signature.narrowed
        }
        self._tensors = declare_tensors(function.inputs), declare_tensors(function.results)
        self._slots = [*self._tensors[0], *self._tensors[1]]
        self._native = function._model._context, ctypes.pointer(function._native), *self._tensors
        self._lock = capi.make_lock()
        self._call_native = capi.library().qpf_call
        self._is_on_gpu = function._model.target == "cuda"
        self._xla: XlaCall | None = None
        self._usable_sharding: object = None
        """Of the last JAX array that XLA could pass as it is: to ask for the device is slow."""

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results belong to the framework of the first input that is not NumPy's."""
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        for value in inputs:
            if type(value) is np.ndarray:
                continue
            if torch and isinstance(value, torch.Tensor):
                if is_watched(torch, inputs):
                    return self._call_torch_op(inputs, value.device)
                return self.call_torch(inputs, value.device)
            if jax and isinstance(value, jax.Array):
                return self._call_jax(inputs, jax)
        return self._call_numpy(inputs)

    def _refuse(self, number: int, value: Any) -> Error:
        wanted = self.function.inputs[number]
        found = "None" if value is None else spell_type(value.dtype, value.shape)
        return Error(
            f"argument '{self._names[number]}' is {found}, "
            f"but the model was compiled for {spell_type(wanted.dtype, wanted.shape)}"
        )

    def _run(self, addresses: Sequence[int], stream: int | None = None) -> None:
        with self._lock:
            for slot, address in zip(self._slots, addresses, strict=True):
                slot.data = address
            if (
                self._call_native(*self._native)
                if stream is None
                else capi.library().qpf_call_on_stream(*self._native, stream)
            ):
                raise capi.last_error()

    def _narrow(self, number: int, value: Any) -> Any:
        narrow = value.astype(self.function.inputs[number].dtype)
        if narrow.dtype.kind != "f" and (narrow != value).any():
            raise Error(
                f"argument '{self._names[number]}' has values that {narrow.dtype} cannot hold; "
                "compile the model with jax_enable_x64"
            )
        return narrow

    def _take_array(self, number: int, value: Any) -> Any:
        wanted = self.function.inputs[number]
        if type(value) is not np.ndarray or not value.flags.c_contiguous:
            if value is None:
                raise self._refuse(number, value)
            value = _as_array(value, wanted)
            value = value if isinstance(value, np.ndarray) else value.read()
        if value.dtype == wanted.dtype and value.shape == wanted.shape:
            return value
        is_wide = number in self._wide_types and value.dtype == self._wide_types[number]
        if is_wide and value.shape == wanted.shape:
            return self._narrow(number, value)
        raise self._refuse(number, value)

    def _call_numpy(self, inputs: Sequence[Any]) -> Sequence[Any]:
        arrays = [self._take_array(number, value) for number, value in enumerate(inputs)]
        results = [np.empty(result.shape, result.dtype) for result in self.function.results]
        self._run([array.ctypes.data for array in arrays + results])
        return results

    @cached_property
    def torch_types(self) -> list[list[tuple[tuple[int, ...], Any]]]:
        """The shapes and types of the inputs, and of the results."""
        sides = self.function.inputs, self.function.results
        return [[(p.shape, getattr(sys.modules["torch"], p.dtype.name)) for p in s] for s in sides]

    @cached_property
    def _torch_allocators(self) -> list[Callable[..., Any]]:
        torch = sys.modules["torch"]
        empty = partial(torch.empty, device=torch.device("cpu"))
        # PyTorch parses separate extents twice as fast as a tuple.
        return [partial(empty, *shape or [()], dtype=dtype) for shape, dtype in self.torch_types[1]]

    def describe_torch(self, inputs: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
        """The results for tensors that have no data. Refuses what `call_torch` would."""
        if len(inputs) != len(self._names):
            raise Error(f"the model takes {len(self._names)} tensors, not {len(inputs)}")
        for number, (shape, dtype) in enumerate(self.torch_types[0]):
            value, wide = inputs[number], self._wide_types.get(number, dtype)
            is_typed = value.dtype == dtype or str(value.dtype) == f"torch.{wide}"
            if not is_typed or value.shape != shape:
                raise self._refuse(number, value)
        return self.torch_types[1]

    def _call_torch_op(self, inputs: Sequence[Any], device: Any) -> list[Any]:
        from quant_peft.runtime.torch_gradients import copy_to_tensor, make_readable
        from quant_peft.runtime.torch_op import call_as_op

        tensors = [
            value
            if isinstance(value, sys.modules["torch"].Tensor)
            else copy_to_tensor(self._take_array(number, value)).to(device)
            for number, value in enumerate(inputs)
        ]
        return [make_readable(result) for result in call_as_op(self, tensors)]

    def _call_torch_on_gpu(self, inputs: Sequence[Any], gpu: Any, device: Any) -> list[Any]:
        """PyTorch reuses the memory of a copy only for later work on the same stream."""
        kept, addresses = [], []
        for number, value in enumerate(inputs):
            wanted = self.torch_types[0][number]
            if getattr(value, "is_cuda", False) and (value.shape, value.dtype) == wanted:
                kept.append(value.resolve_neg().contiguous())
                addresses.append(kept[-1].data_ptr())
            else:
                kept.append(self._take_array(number, value))
                addresses.append(kept[-1].ctypes.data)
        results = [allocate(device=device) for allocate in self._torch_allocators]
        self._run(addresses + [result.data_ptr() for result in results], get_stream(gpu))
        return results

    def call_torch(self, inputs: Sequence[Any], device: Any) -> list[Any]:
        """Autograd does not see this call."""
        if self._is_on_gpu and (gpu := find_gpu(inputs)):
            return self._call_torch_on_gpu(inputs, gpu, device)
        torch = sys.modules["torch"]
        kept, addresses = [], []
        for number, value in enumerate(inputs):
            is_ready = type(value) is torch.Tensor and value.is_cpu and value.is_contiguous()
            if (
                is_ready
                and not value.is_neg()
                and (value.shape, value.dtype) == self.torch_types[0][number]
            ):
                addresses.append(value.data_ptr())
            else:
                kept.append(self._take_array(number, value))
                addresses.append(kept[-1].ctypes.data)
        results = [allocate() for allocate in self._torch_allocators]
        self._run(addresses + [result.data_ptr() for result in results])
        return results if device.type == "cpu" else [result.to(device) for result in results]

    def _register_with_xla(self) -> "XlaCall":
        """Only once, whatever the threads: a second would withdraw the key as it is collected."""
        from quant_peft.runtime.xla import XlaCall

        with self._lock:
            self._xla = self._xla or XlaCall(self.function, self.key, self.gradients)
            return self._xla

    def _share_a_platform(self, inputs: Sequence[Any], jax: Any) -> bool:
        platforms = {
            getattr(value.device, "platform", None)
            for value in inputs
            if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        }
        return platforms == {"cpu"} or (platforms == {"gpu"} and self._is_on_gpu)

    def _call_jax(self, inputs: Sequence[Any], jax: Any) -> Sequence[Any]:
        arrays, is_traced, is_local = [], False, True
        for number, (value, wanted) in enumerate(zip(inputs, self.function.inputs, strict=True)):
            if not isinstance(value, jax.Array):
                check_untracked([value], "a call that returns JAX's arrays")
                value = self._take_array(number, value)
            elif value.dtype != wanted.dtype or value.shape != wanted.shape:
                raise self._refuse(number, value)
            elif isinstance(value, jax.core.Tracer):
                is_traced = True
            elif value.sharding is not self._usable_sharding:
                is_local = self._share_a_platform(inputs, jax)
                self._usable_sharding = value.sharding if is_local else None
            arrays.append(value)
        if is_traced or is_local:
            xla = self._xla or self._register_with_xla()
            return xla.traced(*arrays) if is_traced else xla.run(arrays)
        return [jax.numpy.asarray(result) for result in self._call_numpy(arrays)]
