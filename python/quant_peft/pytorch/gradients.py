"""Makes `backward` fail at a compiled graph, which it would otherwise skip without a word."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from quant_peft.errors import Error


def refuse_gradient(*_: Any) -> NoReturn:
    raise Error("the quant_peft backend is for inference, and computes no gradient")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        # As the result of an in-place op it keeps its memory, and may be changed later.
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        refuse_gradient()


def give_history(result: torch.Tensor, arguments: Sequence[Any] = ()) -> torch.Tensor:
    """Makes `result`, which must be no view, depend on the arguments that require a gradient."""
    sources = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
    with torch.enable_grad():
        return _NoGradient.apply(result, *(sources or [torch.empty(0, requires_grad=True)]))
