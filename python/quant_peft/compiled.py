"""A model that is called as the Python function or module that it came from."""

import dataclasses
import functools
import json
import os
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from quant_peft import _capi
from quant_peft._calls import Caller
from quant_peft._extras import require
from quant_peft._signature import Signature, fill
from quant_peft.errors import Error
from quant_peft.runtime import Model, load

if TYPE_CHECKING:
    import torch

_METADATA_KEY = "quant_peft.Compiled"


class Compiled(Model):
    """What `quant_peft.compile` gives. It takes NumPy, JAX and PyTorch arrays."""

    def __init__(
        self,
        handles: _capi.Handles,
        signature: Signature,
        report: dict[str, Any],
        unflatten: Callable[[Sequence[Any]], Any] | None = None,
    ) -> None:
        self._attach(handles)
        self.report = report
        """The layers, as in the compiler's `--report`."""
        self._signature = signature
        if unflatten is None or signature.results == 0:
            unflatten = functools.partial(fill, signature.results)
        self._unflatten = unflatten
        # Traced programs name the model by this, and must not find another in a later process.
        self._key = secrets.randbits(63)
        # A function of `self` would make a cycle, and so delay the freeing of threads and memory.
        plain = Model.__new__(Model)
        plain._attach(handles)
        self._caller = Caller(plain["main"], signature.inputs, self._key)
        is_flat = signature.inputs == signature.positions[: len(signature.inputs)]
        self._flat_count = len(signature.inputs) if is_flat else -1

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_flat = not kwargs and len(args) == self._flat_count
        return self._unflatten(
            self._caller(args if is_flat else self._signature.order(args, kwargs))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.qpf` file with the weights that the model was compiled with."""
        fields = {"signature": dataclasses.asdict(self._signature), "report": self.report}
        try:
            metadata = json.dumps({_METADATA_KEY: fields}).encode()
        except TypeError as error:
            raise Error(f"cannot save the structure of the arguments or results: {error}") from None
        if _capi.library().qpf_module_save(self._module, os.fsencode(path), metadata):
            raise _capi.last_error()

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
        from quant_peft.pytorch.custom_op import CompiledModule

        return CompiledModule(self)


def restore(model: Model) -> Model:
    """A `Compiled` for the same file, if it was saved as one."""
    metadata = _capi.library().qpf_module_metadata(model._module)
    if not metadata.startswith(f'{{"{_METADATA_KEY}"'.encode()):
        return model
    try:
        fields = json.loads(metadata)[_METADATA_KEY]
        return Compiled(model._handles, Signature(**fields["signature"]), fields["report"])
    except (ValueError, LookupError, TypeError) as error:
        raise Error(f"the model's metadata is malformed: {error}") from None
