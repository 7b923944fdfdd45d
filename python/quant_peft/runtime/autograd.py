"""What PyTorch's autograd expects of a call. PyTorch is not imported to find out."""

import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from quant_peft.errors import Error

NO_GRADIENT = (
    "this call of quant_peft is for inference, and computes no gradient; only the result of "
    "quant_peft.compile has one, of the first order and for backward(). To treat the results as "
    "constants, call it on detached inputs under torch.no_grad()"
)


def refuse_gradient(*_: Any) -> NoReturn:
    raise Error(NO_GRADIENT)


def list_tensors(values: Iterable[Any]) -> list[Any]:
    torch = sys.modules.get("torch")
    return [value for value in values if isinstance(value, torch.Tensor)] if torch else []


def refuse_tangents(values: Iterable[Any]) -> None:
    """Forward mode has no later `backward` that could fail."""
    for tensor in list_tensors(values):
        if sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            refuse_gradient()


def find_tracked(values: Iterable[Any]) -> list[Any]:
    """The tensors that a later `backward` may want the gradient of.

    Forward mode and `torch.func` ask for a derivative in advance, and so are refused at once.
    """
    tensors, torch = list_tensors(values), sys.modules.get("torch")
    refuse_tangents(tensors)
    if torch is None or not torch.is_grad_enabled():
        return []
    tracked = [tensor for tensor in tensors if tensor.requires_grad]
    if any(map(torch._C._functorch.is_gradtrackingtensor, tracked)):
        refuse_gradient()
    return tracked


def check_untracked(values: Iterable[Any], destination: str) -> None:
    """For tensors that go where no `backward` could report their lost gradient."""
    if find_tracked(values):
        raise Error(
            f"a tensor that requires a gradient would lose it in {destination}; "
            "detach() it, or use torch.no_grad()"
        )


def is_watched(torch: Any, values: Iterable[Any]) -> bool:
    """Whether autograd, a transform or a tracer has to see a call. Every call pays for this."""
    state = torch._C
    if (
        torch.autograd.forward_ad._current_level >= 0
        or state._are_functorch_transforms_active()
        or state._len_torch_dispatch_stack()
    ):
        return True
    for value in values:
        if getattr(value, "requires_grad", False):
            return torch.is_grad_enabled()
    return False
