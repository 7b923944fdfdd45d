"""Calls of a function with dynamic extents. Each set of shapes is checked only once."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from quant_peft.errors import Error
from quant_peft.runtime.calls import Caller, spell_type
from quant_peft.runtime.gradients import Gradients
from quant_peft.runtime.model import Function
from quant_peft.signatures.axes import check_extents
from quant_peft.signatures.signature import Signature

Shapes = tuple[tuple[int, ...], ...]


class DynamicCaller:
    def __init__(
        self, function: Function, signature: Signature, key: int, gradients: Gradients | None = None
    ) -> None:
        self.gradients = gradients
        self.function, self._signature, self.key = function, signature, key
        self._callers: dict[Shapes, Caller] = {}
        """None is dropped, since a traced program may call it by its key."""

    def _specialize(self, shapes: Shapes, inputs: Sequence[Any]) -> Caller:
        names = self._signature.inputs
        if len(inputs) != len(names):
            raise Error(f"the model takes {len(names)} tensors, not {len(inputs)}")
        for name, shape, wanted in zip(names, shapes, self.function.inputs, strict=True):
            pairs = zip(shape, wanted.shape, strict=False)
            if len(shape) != len(wanted.shape) or any(to not in (n, -1) for n, to in pairs):
                raise Error(
                    f"argument '{name}' has the shape {list(shape)}, "
                    f"but the model was compiled for {spell_type(wanted.dtype, wanted.shape)}"
                )
        check_extents(self._signature.axes, names, shapes)
        fixed = self.function.fix_shapes(shapes)
        return Caller(fixed, self._signature, secrets.randbits(63), self.gradients)

    def _find(self, inputs: Sequence[Any]) -> Caller:
        shapes = tuple(tuple(map(int, np.shape(value))) for value in inputs)
        if (caller := self._callers.get(shapes)) is None:
            caller = self._callers.setdefault(shapes, self._specialize(shapes, inputs))
        return caller

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._find(inputs)(inputs)

    def describe_torch(self, inputs: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
        return self._find(inputs).describe_torch(inputs)

    def call_torch(self, inputs: Sequence[Any], device: Any) -> list[Any]:
        return self._find(inputs).call_torch(inputs, device)
