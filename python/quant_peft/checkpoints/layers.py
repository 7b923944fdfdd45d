"""The linear layers of a language model, and the compiler's names for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layer:
    name: str
    """Its module in transformers, such as `model.layers.0.mlp.up_proj`."""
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
