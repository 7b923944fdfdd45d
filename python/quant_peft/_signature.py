"""How a model's Python arguments and results map to those of its compiled function."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quant_peft._trees import flatten
from quant_peft.errors import Error

Outline = Any
"""JSON for a tree: a result's position, or a pair of a container's kind and its content."""


class Record(dict[str, Any]):
    """Stands in for a class of results, such as a dataclass, in a model that was loaded."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class Slot:
    """The place of a result in a tree."""

    position: int


def outline(tree: Any) -> Outline:
    """For a tree whose arrays are `Slot`s. What is no container must be JSON."""
    if isinstance(tree, Slot):
        return tree.position
    if isinstance(tree, Mapping):
        items = [[key, outline(child)] for key, child in tree.items()]
        return ["dict" if type(tree) is dict else "record", items]
    if hasattr(tree, "_fields") or dataclasses.is_dataclass(tree):
        names = getattr(tree, "_fields", None) or [each.name for each in dataclasses.fields(tree)]
        return ["record", [[name, outline(getattr(tree, name))] for name in names]]
    if isinstance(tree, list | tuple):
        return ["list" if isinstance(tree, list) else "tuple", [outline(child) for child in tree]]
    return ["constant", tree]


def fill(shape: Outline, results: Sequence[Any]) -> Any:
    if isinstance(shape, int):
        return results[shape]
    kind, content = shape
    if kind == "constant":
        return content
    if kind in ("list", "tuple"):
        children = [fill(child, results) for child in content]
        return children if kind == "list" else tuple(children)
    items = {key: fill(child, results) for key, child in content}
    return items if kind == "dict" else Record(items)


def name_positions(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the parameters that `function` takes by position, at least `count`."""
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}/{index}" for index in range(count - len(names))]
        elif parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            names.append(parameter.name)
    return names


def name_arguments(
    positions: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Each leaf under its path, such as `cache/0/k`."""
    if len(args) > len(positions):
        raise Error(f"the model takes {len(positions)} positional arguments, not {len(args)}")
    named = dict(zip(positions, args, strict=False))
    for name in kwargs:
        if name in named:
            raise Error(f"the model got two values for '{name}'")
    return dict(flatten({**named, **kwargs}))


@dataclass(frozen=True)
class Signature:
    positions: list[str]
    inputs: list[str]
    """The path of each input of the compiled function."""
    constants: dict[str, Any]
    """The arguments that are no arrays, whose values were compiled in."""
    results: Outline

    def order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The inputs of the compiled function."""
        given = name_arguments(self.positions, args, kwargs)
        for name, fixed in self.constants.items():
            value = given.pop(name, fixed)
            if type(value) is not type(fixed) or value != fixed:
                raise Error(f"'{name}' was {fixed!r} when the model was compiled, not {value!r}")
        for name in self.inputs:
            if name not in given:
                raise Error(f"the model needs the argument '{name}'")
        inputs = [given.pop(name) for name in self.inputs]
        for name in given:
            raise Error(f"the model was compiled without the argument '{name}'")
        return inputs
