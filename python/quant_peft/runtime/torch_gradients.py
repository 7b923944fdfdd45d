"""Makes `backward` fail at a compiled call, which it would otherwise skip without a word."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.runtime.autograd import NO_GRADIENT


@torch.library.custom_op("quant_peft::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor, message: str) -> torch.Tensor:
    """An op, because `torch.compile` traces `backward` even if it is never called."""
    raise Error(message)


_refuse.register_fake(lambda gradient, message: gradient.new_empty(()))


def refuse_when_run(
    gradient: torch.Tensor, sources: Sequence[Any], needs: Sequence[bool], message: str
) -> list[torch.Tensor | None]:
    """Stands in for the gradients of those `sources` that need one."""
    refusal = _refuse(gradient, message)
    return [
        refusal.to(each.device, each.dtype).expand(each.shape) if need else None
        for each, need in zip(sources, needs, strict=True)
    ]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        # As the result of an in-place op it keeps its memory, and may be changed later.
        context.mark_dirty(result)
        context.types = [
            SimpleNamespace(device=x.device, dtype=x.dtype, shape=x.shape) for x in sources
        ]
        return result

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        needs = [True] * len(context.types)
        return None, *refuse_when_run(gradients[0], context.types, needs, NO_GRADIENT)


def give_history(result: torch.Tensor, arguments: Sequence[Any] = ()) -> torch.Tensor:
    """Makes `result`, which must be no view, depend on the arguments that require a gradient."""
    if not result.is_floating_point():
        return result
    sources = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
    with torch.enable_grad():
        return _NoGradient.apply(result, *(sources or [torch.empty(0, requires_grad=True)]))


class CompiledResult(torch.Tensor):
    """It is read and saved without `detach()`, as the result of a call for inference would be."""

    # Ops on it give ordinary tensors, as they do on a parameter.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        return self.detach().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.detach().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def make_readable(result: torch.Tensor) -> torch.Tensor:
    has_history = type(result) is torch.Tensor and result.requires_grad
    return result.as_subclass(CompiledResult) if has_history else result


def copy_to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Goes by the bits, since PyTorch does not know NumPy's bfloat16."""
    bits = torch.from_numpy(array.view(f"u{array.itemsize}").copy())
    return bits.view(getattr(torch, array.dtype.name))
