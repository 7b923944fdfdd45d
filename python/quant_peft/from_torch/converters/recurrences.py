"""`quant_peft.recurrence` as an op of PyTorch. A trace would unroll its loop."""

import torch

from quant_peft.from_torch.converters.registry import CONVERTERS, Call
from quant_peft.from_torch.values import Value


@torch.library.custom_op("quant_peft::recurrence", mutates_args=())
def recurrence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    state: torch.Tensor,
    erasure: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """docs/dialect.md defines it."""
    raise NotImplementedError("a recurrence runs only in a compiled model")


@recurrence.register_fake
def _describe(*operands: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    value, state = operands[2], operands[4]
    return value.new_empty(value.shape), state.new_empty(state.shape)


def _convert(call: Call, *given: Value | None) -> list[Value]:
    operands = [each for each in given if each is not None]
    names, types = ([getattr(each, key) for each in operands] for key in ("name", "type"))
    text = (
        f'"quant_peft.recurrence"({", ".join(names)})'
        f" : ({', '.join(types)}) -> ({types[2]}, {types[4]})"
    )
    results = call.function.add_results(text, names, [types[2], types[4]])
    likes = operands[2], operands[4]
    return [
        Value(call.function, name, x.shape, x.dtype) for name, x in zip(results, likes, strict=True)
    ]


CONVERTERS[torch.ops.quant_peft.recurrence.default] = _convert
