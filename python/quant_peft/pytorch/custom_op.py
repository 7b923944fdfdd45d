"""Compiled models as the custom op `quant_peft::call`, for PyTorch's tracers and engines."""

import weakref
from typing import Any

import torch

from quant_peft._calls import Caller
from quant_peft.compiled import Compiled
from quant_peft.errors import Error

_callers: weakref.WeakValueDictionary[int, Caller] = weakref.WeakValueDictionary()


def _find(key: int) -> Caller:
    if (caller := _callers.get(key)) is None:
        raise Error("the quant-peft model of this call was freed, or lives in another process")
    return caller


def _get_device(inputs: list[torch.Tensor]) -> torch.device:
    return inputs[0].device if inputs else torch.device("cpu")


@torch.library.custom_op("quant_peft::call", mutates_args=())
def _call(key: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return _find(key).call_torch(inputs, _get_device(inputs))


@_call.register_fake
def _describe(key: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    caller = _find(key)
    caller.check_torch(inputs)
    types, device = caller.torch_types[1], _get_device(inputs)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in types]


class CompiledModule(torch.nn.Module):
    """Has no parameters, and no gradient: `backward` through it raises."""

    def __init__(self, compiled: Compiled) -> None:
        super().__init__()
        self.compiled = compiled
        _callers[compiled._key] = compiled._caller

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy has its own model."""
        super().__setstate__(state)
        _callers[self.compiled._key] = self.compiled._caller

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self.compiled._signature.order(args, kwargs)
        return self.compiled._unflatten(_call(self.compiled._key, inputs))
