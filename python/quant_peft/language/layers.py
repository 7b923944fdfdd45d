"""The linear layers of a language model, and the compiler's names for them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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


def write_patterns(names: Iterable[str]) -> list[str]:
    """Patterns for just these modules or weights: one for each kind, however many blocks."""
    indices: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        numbered = re.fullmatch(r"(.*?\.)(\d+)(\..*)", name)
        before, index, after = numbered.groups() if numbered else ("", name, "")
        indices[before, after].append(index)

    def escape(text: str) -> str:
        return "[./]".join(map(re.escape, text.split(".")))

    return [
        f"{escape(before)}({'|'.join(map(escape, each))}){escape(after)}"
        for (before, after), each in indices.items()
    ]


def write_rank_rules(ranks: Iterable[tuple[str, int]]) -> list[str]:
    """The `layers` of `--lora` that give each named module its rank."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name, rank in ranks:
        names[rank].append(name)
    return [f"{text}={rank}" for rank, each in names.items() for text in write_patterns(each)]


def index_adapters(report: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The compiler's adapters by module. A layer's path starts with the model's class."""
    return {
        each["layer"].partition("/")[2].replace("/", "."): each
        for each in report.get("adapters", [])
    }


def name_factor(adapter: Mapping[str, Any], factor: str) -> str:
    """The input that takes `a` or `b` of an adapter in the compiler's report."""
    return f"adapters/{adapter['name']}/lora/{factor}"
