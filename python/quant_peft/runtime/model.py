"""Loads and calls `.qpf` files through the runtime's C API."""

import copy
import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quant_peft.errors import Error
from quant_peft.runtime import capi
from quant_peft.runtime.autograd import check_untracked, find_tracked, list_tensors
from quant_peft.runtime.device import DeviceArray
from quant_peft.tensors.codes import map_unpacked
from quant_peft.tensors.dlpack import to_numpy
from quant_peft.tensors.dtypes import find_dtype, name_dtype
from quant_peft.tensors.files import read_tensor
from quant_peft.tensors.trees import flatten, nest

Array = NDArray[Any] | DeviceArray


@dataclass(frozen=True)
class Parameter:
    """An input or a result. -1 in `shape` is an extent that is chosen at run time."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    donor: str | None
    """For a result, the input that it updates in place."""


def _describe(parameter: capi.Parameter, function: capi.Function) -> Parameter:
    donor = function.inputs[parameter.donor].name.decode() if parameter.donor >= 0 else None
    shape = tuple(parameter.shape[: parameter.rank])
    return Parameter(parameter.name.decode(), find_dtype(parameter.dtype), shape, donor)


def _get_address(array: Array, model: "Model") -> int:
    if not isinstance(array, DeviceArray):
        return array.ctypes.data
    if model.target != "cuda" and array.target == "cuda":
        raise Error("a model for the cpu cannot use an array on a GPU; read() it first")
    return array.address


def as_tensor(array: Array, model: "Model") -> capi.Tensor:
    shape = (ctypes.c_int64 * len(array.shape))(*array.shape)
    return capi.Tensor(name_dtype(array.dtype), len(array.shape), shape, _get_address(array, model))


def declare_tensors(parameters: Sequence[Parameter]) -> "ctypes.Array[capi.Tensor]":
    tensors = (
        capi.Tensor(name_dtype(p.dtype), len(p.shape), (ctypes.c_int64 * len(p.shape))(*p.shape))
        for p in parameters
    )
    return (capi.Tensor * len(parameters))(*tensors)


def _infer_results(
    function: "Function", inputs: "ctypes.Array[capi.Tensor]"
) -> "ctypes.Array[capi.Tensor]":
    results = declare_tensors(function.results)
    if capi.library().qpf_infer_results(function._native, inputs, results):
        raise capi.last_error()
    return results


def _as_array(value: Any, parameter: Parameter) -> Array:
    if isinstance(value, DeviceArray):
        return value
    # Only Python's own numbers adapt. An array of another type is an error, not a conversion.
    if (
        type(value) in (bool, int, float)
        and np.result_type(value, parameter.dtype) == parameter.dtype
    ):
        return np.asarray(value, parameter.dtype)
    return to_numpy(value)


def _build_tree(results: Mapping[str, Any]) -> Any:
    return results["output"] if [*results] == ["output"] else nest(results)


class Model:
    """A loaded `.qpf` file, with its threads and its arena. Index it by a function's name."""

    def __init__(self, path: str | os.PathLike[str], threads: int = 0) -> None:
        self._attach(capi.Handles(path, threads))

    def _attach(self, handles: capi.Handles) -> None:
        self._handles = handles
        self._module, self._context = self._handles.module, self._handles.context
        self._lock = capi.make_lock()
        self._bound_weights: Array | None = None

    @property
    def target(self) -> str:
        return capi.library().qpf_module_target(self._module).decode()

    @property
    def metadata(self) -> str:
        """The text that the file holds for its users."""
        return capi.library().qpf_module_metadata(self._module).decode(errors="replace")

    def upload(self, values: ArrayLike) -> DeviceArray:
        """A copy that stays where the kernels run, as state such as a cache should."""
        check_untracked([values], "a DeviceArray")
        array = to_numpy(values)
        uploaded = DeviceArray(self, array.shape, array.dtype)
        uploaded.write(array)
        return uploaded

    @property
    def function_names(self) -> list[str]:
        library = capi.library()
        count = library.qpf_module_function_count(self._module)
        functions = (library.qpf_module_function(self._module, index) for index in range(count))
        return [function.contents.name.decode() for function in functions]

    @property
    def arena_size(self) -> int:
        """The bytes of scratch memory that calls have needed so far."""
        return capi.library().qpf_context_arena_size(self._context)

    def copy_weights(self) -> NDArray[np.uint8]:
        """The packed weights in the file."""
        size = ctypes.c_size_t()
        address = capi.library().qpf_module_weights(self._module, ctypes.byref(size))
        if size.value and not address:
            raise Error("the model's weights are external")
        return np.ctypeslib.as_array((ctypes.c_uint8 * size.value).from_address(address)).copy()

    def bind_weights(self, packed: NDArray[np.uint8] | DeviceArray) -> None:
        """Uses the packed weights of another file that was compiled the same way."""
        if not isinstance(packed, DeviceArray):
            packed = to_numpy(packed)
        with self._lock:
            if capi.library().qpf_context_bind_weights(
                self._context, _get_address(packed, self), packed.nbytes
            ):
                raise capi.last_error()
            self._bound_weights = packed

    def pack_weights(self, weights: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Quantizes, packs and binds the weights of a file compiled with `--external-weights`.

        `weights` are arrays by their names, or the safetensors file that holds them.
        """
        packer = self["pack_weights"]
        if not isinstance(weights, Mapping):
            stored, wanted = map_unpacked(Path(weights)), {each.name for each in packer.inputs}
            weights = {name: read_tensor(stored[name]) for name in stored.keys() & wanted}
        arrays = packer._match(dict(flatten(weights)))
        if self.target == "cuda":
            self.bind_weights(packer.bind_on_device(arrays)())
        else:
            # Weights that are mapped from a file stay there.
            self.bind_weights(BoundCall(packer, arrays, on_device=True)())

    def _find_function(self, name: bytes | None) -> "Function":
        native = capi.library().qpf_module_find_function(self._module, name)
        if not native:
            raise capi.last_error()
        return Function(self, native.contents)

    def __getitem__(self, name: str) -> "Function":
        return self._find_function(name.encode())

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """Calls the only function, or else `main`."""
        return self._find_function(None)(inputs, **named)


class Function:
    """One function of a model. Its inputs are passed by name, as arrays or trees of arrays."""

    def __init__(self, model: Model, native: capi.Function) -> None:
        self._model, self._native = model, native
        self.name: str = native.name.decode()
        self.inputs = [_describe(p, native) for p in native.inputs[: native.input_count]]
        self.results = [_describe(p, native) for p in native.results[: native.result_count]]

    def bind(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> "BoundCall":
        """Checks the inputs and allocates the results once, for a call that is repeated."""
        if not isinstance(inputs, Mapping | None):
            names = ", ".join(parameter.name for parameter in self.inputs)
            raise TypeError(f"'{self.name}' takes its inputs by name: {names}")
        given = dict(flatten({**(inputs or {}), **named}))
        return BoundCall(self, self._match(given), sources=list_tensors(given.values()))

    def bind_on_device(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> "BoundCall":
        """`bind` with a `DeviceArray` for every input and result, so that a call copies nothing."""
        given = dict(flatten({**(inputs or {}), **named}))
        check_untracked(given.values(), "a DeviceArray")
        uploaded: dict[str, Array] = {
            name: array if isinstance(array, DeviceArray) else self._model.upload(array)
            for name, array in self._match(given).items()
        }
        return BoundCall(self, uploaded, on_device=True)

    def fix_shapes(self, shapes: Sequence[tuple[int, ...]]) -> "Function":
        """The same function, described as it is for inputs of these shapes."""
        fixed = copy.copy(self)
        fixed.inputs = [replace(p, shape=s) for p, s in zip(self.inputs, shapes, strict=True)]
        results = _infer_results(self, declare_tensors(fixed.inputs))
        fixed.results = [
            replace(result, shape=tuple(tensor.shape[: tensor.rank]))
            for result, tensor in zip(self.results, results, strict=True)
        ]
        return fixed

    def count_arena_bytes(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """The scratch memory of a call in which the dynamic inputs have these shapes."""
        inputs = [replace(each, shape=shapes.get(each.name, each.shape)) for each in self.inputs]
        size = ctypes.c_size_t()
        if capi.library().qpf_infer_arena_size(self._native, declare_tensors(inputs), size):
            raise capi.last_error()
        return size.value

    def _match(self, given: Mapping[str, Any]) -> dict[str, Array]:
        names = [parameter.name for parameter in self.inputs]
        for name in sorted(given.keys() ^ set(names)):
            problem = "takes no input" if name in given else "needs the input"
            raise Error(f"'{self.name}' {problem} '{name}'")
        return {p.name: _as_array(given[p.name], p) for p in self.inputs}

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """Returns a lone unnamed result as an array, and others in nested dictionaries.

        A donated input is updated in place if it is a `DeviceArray`, or a writable, contiguous
        NumPy array.
        """
        return self.bind(inputs, **named)()


class BoundCall:
    """A function with its buffers. Change `inputs` in place; each call overwrites `results`."""

    def __init__(
        self,
        function: Function,
        inputs: dict[str, Any],
        on_device: bool = False,
        sources: Sequence[Any] = (),
    ) -> None:
        """`sources` are the tensors of PyTorch that `inputs` came from."""
        self._model, self._native, self._sources = function._model, function._native, sources
        for name in (result.donor for result in function.results):
            if name is None or isinstance(inputs[name], DeviceArray):
                continue
            if not inputs[name].flags.writeable:
                inputs[name] = inputs[name].copy()
        self.inputs = inputs
        tensors = (as_tensor(array, self._model) for array in inputs.values())
        self._inputs = (capi.Tensor * len(inputs))(*tensors)

        self._results = _infer_results(function, self._inputs)
        self.results: dict[str, Any] = {}
        for result, tensor in zip(function.results, self._results, strict=True):
            shape = tuple(tensor.shape[: tensor.rank])
            array: Array
            if result.donor is not None:
                array = inputs[result.donor]
            elif on_device:
                array = DeviceArray(self._model, shape, result.dtype)
            else:
                array = np.empty(shape, result.dtype)
            self.results[result.name] = array
            tensor.data = _get_address(array, self._model)
        # The runtime has their addresses, whatever becomes of the dictionaries.
        self._arrays = [*inputs.values(), *self.results.values()]
        self._tree = _build_tree(self.results)

    def __call__(self) -> Any:
        tracked = self._sources and find_tracked(self._sources)
        with self._model._lock:
            if capi.library().qpf_call(
                self._model._context, self._native, self._inputs, self._results
            ):
                raise capi.last_error()
        return self._join_autograd(tracked) if tracked else self._tree

    def _join_autograd(self, tracked: Sequence[Any]) -> Any:
        """NumPy's arrays could not stop a `backward` that needs this call's gradient."""
        from quant_peft.runtime.torch_gradients import copy_to_tensor, give_history, make_readable

        tensors = {
            name: make_readable(give_history(copy_to_tensor(array), tracked))
            for name, array in self.results.items()
            if not isinstance(array, DeviceArray)
        }
        return _build_tree(self.results | tensors)
