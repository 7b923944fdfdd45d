"""Tensors that are made from stored ones, and the metadata that describes them."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from quant_peft.errors import Error
from quant_peft.support.files import parse_json

_JOINED, _VIEW = "quant_peft.joined:", "quant_peft.view:"
_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Join:
    """The elements of the `parts`, end to end. The compiler reads this too."""

    shape: Sequence[int]
    parts: Sequence[str]


@dataclass(frozen=True)
class View:
    """A box in a transposed tensor. For the compiler, it is part of the traced graph."""

    shape: Sequence[int]
    source: str
    source_shape: Sequence[int]
    permutation: Sequence[int]
    start: Sequence[int]

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.start, self.shape, strict=True))


def _parse(kind: type[_Kind], prefix: str, metadata: Mapping[str, str]) -> dict[str, _Kind]:
    found = {}
    for key in filter(lambda key: key.startswith(prefix), metadata):
        try:
            found[key.removeprefix(prefix)] = kind(**parse_json(metadata[key]))
        except (TypeError, ValueError) as error:
            raise Error(f"the metadata '{key}' is malformed: {error}") from None
    return found


@dataclass(frozen=True)
class Rearrangement:
    joins: dict[str, Join] = field(default_factory=dict)
    views: dict[str, View] = field(default_factory=dict)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Rearrangement":
        return cls(_parse(Join, _JOINED, metadata), _parse(View, _VIEW, metadata))

    def to_metadata(self) -> dict[str, str]:
        entries: dict[str, Any] = {_JOINED + name: each for name, each in self.joins.items()}
        entries |= {_VIEW + name: each for name, each in self.views.items()}
        return {key: json.dumps(dataclasses.asdict(entries[key])) for key in sorted(entries)}

    def list_sources(self) -> set[str]:
        """The stored tensors that it replaces."""
        parts = {part for each in self.joins.values() for part in each.parts}
        return parts | {each.source for each in self.views.values()}

    def check_sources(self, stored: Mapping[str, Any]) -> None:
        if missing := self.list_sources() - stored.keys():
            raise Error(f"the weights files lack '{min(missing)}', a part of another tensor")
