"""Compiled models as the custom op `quant_peft::call`, for PyTorch's tracers and engines."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from quant_peft.errors import Error
from quant_peft.runtime.autograd import find_tracked
from quant_peft.runtime.gradients import Callee, Gradients
from quant_peft.runtime.torch_gradients import give_history, refuse_when_run

_callers: weakref.WeakValueDictionary[int, Callee] = weakref.WeakValueDictionary()

# `torch.library.custom_op` would write the autograd rule, and that one drops tangents.
_library = torch.library.Library("quant_peft", "FRAGMENT")
_library.define("call(SymInt key, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
call_op = torch.ops.quant_peft.call.default


def _find(key: int) -> Callee:
    if (caller := _callers.get(key)) is None:
        raise Error("the quant-peft model of this call was freed, or lives in another process")
    return caller


def _get_device(inputs: list[torch.Tensor]) -> torch.device:
    return inputs[0].device if inputs else torch.device("cpu")


@torch.compiler.disable
def _run(key: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return _find(key).call_torch(inputs, _get_device(inputs))


def _describe(key: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    types, device = _find(key).describe_torch(inputs), _get_device(inputs)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in types]


def _call_below_autograd(key: int, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return call_op(key, inputs)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, key: int, gradients: Gradients, *inputs: torch.Tensor) -> Any:
        context.gradients = gradients
        context.save_for_backward(*inputs)
        return tuple(_call_below_autograd(key, inputs))

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        inputs, needs = context.saved_tensors, context.needs_input_grad[2:]
        try:
            pullback = context.gradients.get_pullback(n for n, need in enumerate(needs) if need)
        except Error as error:
            given = next(each for each in cotangents if each.is_floating_point())
            return None, None, *refuse_when_run(given, inputs, needs, str(error))
        arguments = [*inputs, *(cotangents[number] for number in pullback.outputs)]
        found = dict(zip(pullback.sources, call_as_op(pullback.caller, arguments), strict=True))
        own = (found[n].to(inputs[n].device) if need else None for n, need in enumerate(needs))
        return None, None, *own


@torch.compiler.disable
def _record(key: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if not (tracked := find_tracked(inputs)):
        return _call_below_autograd(key, inputs)
    if gradients := getattr(_find(key), "gradients", None):
        return list(_Call.apply(key, gradients, *inputs))
    return [give_history(result, tracked) for result in _call_below_autograd(key, inputs)]


def _run_each(
    batch: Any, axes: tuple[None, list[int | None]], key: int, inputs: list[torch.Tensor]
) -> tuple[list[torch.Tensor], list[int]]:
    pairs = list(zip(inputs, axes[1], strict=True))
    rows = [
        call_op(key, [x if axis is None else x.select(axis, index) for x, axis in pairs])
        for index in range(batch.batch_size)
    ]
    results = [torch.stack(column) for column in zip(*rows, strict=True)]
    return results, [0] * len(results)


_library.impl("call", _run, "CompositeExplicitAutograd")
_library.impl("call", _record, "Autograd")
torch.library.register_fake(call_op, _describe, lib=_library)
torch.library.register_vmap(call_op, _run_each, lib=_library)


def register(caller: Callee) -> None:
    """Lets the op find `caller` by its key, for as long as it lives."""
    _callers[caller.key] = caller


def call_as_op(caller: Callee, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    register(caller)
    return call_op(caller.key, inputs)
