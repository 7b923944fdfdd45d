"""The linear layers of a language model, and the compiler's names for them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

STACKS = "gate_up_proj", "up_proj", "down_proj"
"""The parameters in which transformers stacks experts, in the order in which it defines them."""


@dataclass(frozen=True)
class Layer:
    name: str
    """Its module in transformers, such as `model.layers.0.mlp.up_proj`, or a stack's parameter."""
    weight: str
    """Its tensor in the checkpoint."""
    contracted_axis: int
    inputs: int
    outputs: int
    is_head: bool
    tied_to: Sequence[str]
    """The other parameters that are stored as the same tensor."""
    is_lookup: bool = False
    """Whether it is an embedding, whose `inputs` are the rows of its table."""
    experts: int = 0
    """For a stack, the number of its matrices, each of which has `inputs` and `outputs`."""
    rows_per_token: int = 1
    """For a stack, the number of experts that a token is sent to."""

    @property
    def parameter(self) -> str:
        return self.name if self.experts else f"{self.name}.weight"


def list_stacks(model: Any) -> dict[str, Any]:
    """For each stack of experts in a PyTorch module, the module that holds it."""
    return {
        f"{path}.{name}": module
        for path, module in model.named_modules()
        for name in STACKS
        if hasattr(module, "is_transposed") and getattr(getattr(module, name, 0), "ndim", 0) == 3
    }


def name_routers(stacks: Iterable[str]) -> list[str]:
    """The modules that may choose among these experts. transformers puts them side by side."""
    blocks = dict.fromkeys(name.rsplit(".", 2)[0] for name in stacks)
    return [f"{block}.{name}" for block in blocks for name in ("gate", "router")]


def drop_routers(names: Iterable[str], stacks: Iterable[str]) -> list[str]:
    routers = tuple(f"{name}." for name in name_routers(stacks))
    return [name for name in names if not f"{name}.".startswith(routers)]


def index_adapters(report: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The compiler's adapters by module. A layer's path starts with the model's class."""
    return {
        each["layer"].partition("/")[2].replace("/", "."): each
        for each in report.get("adapters", [])
    }


def name_factor(adapter: Mapping[str, Any], factor: str) -> str:
    """The input that takes `a`, `b` or `magnitude` of an adapter in the compiler's report."""
    return f"adapters/{adapter['name']}/lora/{factor}"


def name_copy(parameter: str) -> str:
    """For a parameter that an adapter has its own copy of. No checkpoint has such a name."""
    return f"adapters/{parameter}/saved"
