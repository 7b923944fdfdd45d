"""What transformers does to a checkpoint's tensors as it loads them, as joins and views."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quant_peft.errors import Error
from quant_peft.tensors.rearrangement import Join, Rearrangement, View

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Match:
    stored: str
    name: str
    """In the model. If the tensor is split, this is its first piece."""
    converter: Any = None
    pattern: str | None = None
    """The converter's pattern that it matches."""


def match_names(model: PreTrainedModel, stored_names: Iterable[str]) -> Iterator[Match]:
    """The tensors that the model takes, in the order in which transformers loads them."""
    state, rules = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for stored in sorted(stored_names, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            stored, renamings, converters, model.base_model_prefix, state
        )
        if name in state:
            yield Match(stored, name, by_pattern.get(pattern or ""), pattern)
        elif stored in state:
            yield Match(stored, stored)


def _spell(converter: Any) -> list[tuple[str, int | None]]:
    return [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]


class _Planner:
    def __init__(self, model: PreTrainedModel, model_name: str, stored: Shapes) -> None:
        self._name, self._stored = model_name, stored
        self._wanted = {name: tuple(each.shape) for name, each in model.state_dict().items()}
        self.plan = Rearrangement()

    def _check_shape(self, stored: str, shape: Sequence[int]) -> None:
        if stored not in self._stored:
            raise Error(f"{self._name} has no tensor '{stored}'")
        if (found := list(self._stored[stored])) != list(shape):
            raise Error(
                f"'{stored}' in {self._name} has the shape {found}, "
                f"but config.json calls for {list(shape)}"
            )

    def _group(self, matches: Sequence[Match]) -> list[list[str]]:
        """By the converter's patterns, in their order."""
        patterns = matches[0].converter.source_patterns
        groups = [[each.stored for each in matches if each.pattern == x] for x in patterns]
        if [] in groups:
            lacking = patterns[groups.index([])].replace("\\", "")
            raise Error(f"{self._name} has '{matches[0].stored}', but no '{lacking}' beside it")
        return groups

    def _stack(self, name: str, matches: Sequence[Match]) -> None:
        """The groups are concatenated within each expert."""
        (count, rows, *rest), columns = self._wanted[name], []
        for group in (groups := self._group(matches)):
            if not (numbered := re.fullmatch(r"(.*\.)\d+(\..*)", group[0])):
                return
            columns.append([f"{numbered[1]}{number}{numbered[2]}" for number in range(count)])
            for part in columns[-1]:
                self._check_shape(part, [rows // len(groups), *rest])
            if extra := set(group) - set(columns[-1]):
                raise Error(
                    f"{self._name} has '{min(extra)}', but config.json calls for {count} experts"
                )
        parts = [part for expert in zip(*columns, strict=True) for part in expert]
        self.plan.joins[name] = Join(self._wanted[name], parts)

    def _concatenate(self, name: str, matches: Sequence[Match]) -> None:
        parts = [part for group in self._group(matches) for part in group]
        rows, *rest = self._wanted[name]
        for part in parts:
            self._check_shape(part, [*(self._stored[part][:1] or [1]), *rest])
        if (found := sum(self._stored[part][0] for part in parts)) != rows:
            raise Error(
                f"'{parts[0]}' to '{parts[-1]}' in {self._name} have {found} rows, "
                f"but config.json calls for {rows}"
            )
        self.plan.joins[name] = Join(self._wanted[name], parts)

    def _split(self, match: Match, axis: int) -> None:
        targets = match.converter.target_patterns
        names = [match.name.replace(targets[0], target) for target in targets]
        if len(names) < 2 or not self._wanted.keys() >= set(names):
            return
        whole = list(self._wanted[match.name])
        whole[axis] = sum(self._wanted[name][axis] for name in names)
        self._check_shape(match.stored, whole)
        start, same = [0] * len(whole), list(range(len(whole)))
        for name in names:
            self.plan.views[name] = View(self._wanted[name], match.stored, whole, same, [*start])
            start[axis] += self._wanted[name][axis]

    def _transpose(self, match: Match, op: Any) -> None:
        shape = self._wanted[match.name]
        order = list(range(len(shape)))
        if not (op.check_dims and self._stored[match.stored] == shape):
            order[op.dim0], order[op.dim1] = order[op.dim1], order[op.dim0]
        elif match.stored == match.name:
            return
        self._check_shape(match.stored, whole := [shape[axis] for axis in order])
        self.plan.views[match.name] = View(shape, match.stored, whole, order, [0] * len(shape))

    def add(self, name: str, matches: Sequence[Match]) -> None:
        """Leaves out any other conversion, which is refused when the weights are bound."""
        match _spell(converter := matches[0].converter):
            case [("MergeModulelist", 0)] | [("MergeModulelist", 0), ("Concatenate", 1)]:
                self._stack(name, matches)
            case [("Concatenate", 0)]:
                self._concatenate(name, matches)
            case [("Chunk" | "Split", int(axis))] if len(matches) == 1:
                self._split(matches[0], axis)
            case [("Transpose", _)] if len(matches) == 1:
                self._transpose(matches[0], converter.operations[0])


def plan_rearrangement(model: PreTrainedModel, model_name: str, stored: Shapes) -> Rearrangement:
    """Its tensors have the model's own names."""
    converted, plain = defaultdict[str, list[Match]](list), dict[str, str]()
    for match in match_names(model, stored):
        if match.converter:
            converted[match.name].append(match)
        else:
            plain[match.name] = match.stored
    planner = _Planner(model, model_name, stored)
    for name, matches in converted.items():
        planner.add(name, matches)
    made = {**planner.plan.joins, **planner.plan.views}
    if twice := made.keys() & plain.keys():
        raise Error(f"{model_name} holds '{plain[min(twice)]}' both whole and in another form")
    # The new names go through transformers' renaming once more, when the weights are bound.
    for match in match_names(model, made):
        if match.name != match.stored:
            raise Error(f"transformers would rename '{match.stored}' of {model_name} twice")
    return planner.plan


def check_is_unconverted(match: Match) -> None:
    """A tensor that keeps its name may still be converted, unless its shape is what decides."""
    ops = match.converter.operations if match.converter else []
    if not all(getattr(op, "check_dims", False) for op in ops):
        steps = " and ".join(type(op).__name__ for op in ops)
        raise NotImplementedError(
            f"transformers converts '{match.stored}' with {steps} as it loads it, and only "
            "stacking, splitting, transposing and concatenating rows are followed"
        )
