"""A compiled model as a `torch.nn.Module`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from quant_peft.runtime.gradients import Callee
from quant_peft.runtime.torch_op import call_op, register
from quant_peft.signatures.signature import Signature


class _Compiled(Protocol):
    _key: int
    _signature: Signature
    _unflatten: Callable[[Sequence[Any]], Any]

    @property
    def _caller(self) -> Callee: ...


class CompiledModule(torch.nn.Module):
    """Has no parameters. `backward` flows through it to its inputs."""

    def __init__(self, compiled: _Compiled) -> None:
        super().__init__()
        self.compiled = compiled
        register(compiled._caller)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy has its own model."""
        super().__setstate__(state)
        register(self.compiled._caller)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self.compiled._signature.order(args, kwargs)
        return self.compiled._unflatten(call_op(self.compiled._key, inputs))
