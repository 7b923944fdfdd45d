"""A model that is called as the Python function or module that it came from."""

import copy
import dataclasses
import functools
import json
import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from quant_peft.errors import Error
from quant_peft.runtime import capi
from quant_peft.runtime.calls import Caller
from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.dynamic_calls import DynamicCaller
from quant_peft.runtime.gradients import Gradients, Pullback
from quant_peft.runtime.model import Function, Model
from quant_peft.signatures.constants import Opaque
from quant_peft.signatures.results import make_builder
from quant_peft.signatures.signature import Signature, read_signature
from quant_peft.support.extras import require
from quant_peft.tensors.files import is_float

if TYPE_CHECKING:
    import torch

_METADATA_KEY = "quant_peft.Compiled"
_GRADIENT_FUNCTION = "main_grad"
_Built = TypeVar("_Built")


def _refuse_to_save(value: Any) -> NoReturn:
    raise TypeError(f"a file cannot hold {value.value if isinstance(value, Opaque) else value!r}")


def refuse_gradient(cause: str = "it was compiled without one") -> NoReturn:
    raise Error(f"the model computes no gradient: {cause}; compile it with differentiable=True")


def _make_caller(
    function: Function, signature: Signature, key: int, gradients: Gradients | None = None
) -> Caller | DynamicCaller:
    """The function may take further inputs after the model's own."""
    further = (each.name for each in function.inputs[len(signature.inputs) :])
    signature = dataclasses.replace(signature, inputs=(*signature.inputs, *further))
    return (DynamicCaller if signature.axes else Caller)(function, signature, key, gradients)


def _find_pullback(model: Model, signature: Signature, compile: Callable[[], Model]) -> Pullback:
    forward = model["main"]
    function = (model if _GRADIENT_FUNCTION in model.function_names else compile())[
        _GRADIENT_FUNCTION
    ]
    numbers = {f"gradients/{each.name}": number for number, each in enumerate(forward.inputs)}
    return Pullback(
        _make_caller(function, signature, secrets.randbits(63)),
        [number for number, each in enumerate(forward.results) if is_float(each.dtype)],
        [numbers[each.name] for each in function.results],
    )


class Compiled(Model):
    """What `quant_peft.compile` gives. It takes NumPy, JAX and PyTorch arrays."""

    def __init__(
        self,
        handles: capi.Handles,
        signature: Signature,
        report: dict[str, Any],
        unflatten: Callable[[Sequence[Any]], Any] | None = None,
        compile_gradient: Callable[[], Model] = refuse_gradient,
    ) -> None:
        """`compile_gradient` serves if the file holds none."""
        self._compile_gradient = compile_gradient
        self._attach(handles)
        self.report = report
        """The layers, as in the compiler's `--report`."""
        self._signature = signature
        if unflatten is None or signature.results == 0:
            unflatten = make_builder(signature.results)
        self._unflatten = unflatten
        # Traced programs name the model by this, and must not find another in a later process.
        self._key = secrets.randbits(63)
        # A function of `self` would make a cycle, and so delay the freeing of threads and memory.
        plain = Model.__new__(Model)
        plain._attach(handles)
        find = functools.partial(_find_pullback, plain, signature, compile_gradient)
        self._caller = _make_caller(
            plain["main"], signature, self._key, Gradients(signature.inputs, find)
        )
        self._flat_count = signature.count_flat()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = not kwargs and len(args) == self._flat_count
        return self._unflatten(
            self._caller(args if is_flat else self._signature.order(args, kwargs))
        )

    def __copy__(self) -> "Compiled":
        return self

    def _rebuild(self, handles: capi.Handles) -> "Compiled":
        report = copy.deepcopy(self.report)
        return Compiled(handles, self._signature, report, self._unflatten, self._compile_gradient)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        """The copy has its own threads, arena and binding of weights."""
        with tempfile.TemporaryDirectory() as scratch:
            self._write(path := Path(scratch, "model.qpf"), b"")
            handles = capi.Handles(path, self._handles.threads)
        twin = self._rebuild(handles)
        if (bound := self._bound_weights) is not None:
            twin.bind_weights(bound.read() if isinstance(bound, DeviceArray) else bound.copy())
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a compiled model cannot be pickled; "
            "write it with its save(), and read it with quant_peft.load"
        )

    def _write(self, path: str | os.PathLike[str], metadata: bytes) -> None:
        if capi.library().qpf_module_save(self._module, os.fsencode(path), metadata):
            raise capi.last_error()

    def _describe(self) -> dict[str, Any]:
        return {_METADATA_KEY: {"signature": vars(self._signature), "report": self.report}}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.qpf` file for `load`. External weights stay out of it."""
        if self._bound_weights is not None and "pack_weights" not in self.function_names:
            raise Error(
                "the file would lack the weights that bind_weights gave this model; "
                "save the model that they came from"
            )
        try:
            metadata = json.dumps(self._describe(), default=_refuse_to_save).encode()
        except TypeError as error:
            raise Error(f"cannot save the structure of the arguments or results: {error}") from None
        self._write(path, metadata)

    @staticmethod
    def load(path: str | os.PathLike[str], threads: int = 0) -> "Compiled":
        """Reads what `save` wrote. It holds machine code."""
        model = load(path, threads)
        if not isinstance(model, Compiled):
            raise Error(f"{path} was not written by Compiled.save; use quant_peft.load")
        return model

    def as_torch_module(self) -> "torch.nn.Module":
        """A module whose `forward` is one custom op, which PyTorch's tracers keep whole."""
        require("torch", "a PyTorch module")
        from quant_peft.runtime.torch_module import CompiledModule

        return CompiledModule(self)


def read_metadata(model: Model, key: str, build: Callable[[Any], _Built]) -> _Built | None:
    """What `build` makes of the fields that were saved under `key`, if any were."""
    if not (metadata := model.metadata).startswith(f'{{"{key}"'):
        return None
    try:
        return build(json.loads(metadata)[key])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"the model's metadata is malformed: {error}") from None


def load(path: str | os.PathLike[str], threads: int = 0) -> Model:
    """Loads a `.qpf` file, which holds machine code. 0 threads means one per usable CPU.

    A file that `Compiled.save` wrote gives a `Compiled`.
    """
    model = Model(path, threads)

    def rebuild(fields: dict[str, Any]) -> Compiled:
        return Compiled(model._handles, read_signature(fields["signature"]), fields["report"])

    return read_metadata(model, _METADATA_KEY, rebuild) or model
