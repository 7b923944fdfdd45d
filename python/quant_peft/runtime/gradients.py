"""Finds the gradient of a compiled function when a framework first asks for it."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from quant_peft.errors import Error


class Callee(Protocol):
    key: int

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]: ...

    def describe_torch(self, inputs: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]: ...

    def call_torch(self, inputs: Sequence[Any], device: Any) -> list[Any]: ...


@dataclass(frozen=True)
class Pullback:
    """It computes the function again, so nothing is kept between a call and its gradient."""

    caller: Callee
    """Takes the function's inputs, and then the cotangents."""
    outputs: Sequence[int]
    """The number of the result that each cotangent belongs to."""
    sources: Sequence[int]
    """The number of the input that each gradient belongs to."""


class Gradients:
    def __init__(self, names: Sequence[str], find: Callable[[], Pullback]) -> None:
        """`names` are those of the model's own inputs."""
        self._names, self._find = names, find
        self._lock, self._found = threading.Lock(), list[Pullback]()

    def get_pullback(self, wanted: Iterable[int]) -> Pullback:
        """One that gives the gradients of these inputs."""
        with self._lock:
            self._found = self._found or [self._find()]
        for number in sorted({*wanted} - {*self._found[0].sources}):
            cause = "an op between the model's arguments and its parameters has no gradient rule"
            raise Error(f"the argument '{self._names[number]}' has no gradient: {cause}")
        return self._found[0]
