"""Keeps each side of a comparison in a process of its own, with its own memory and threads."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

Side = TypeVar("Side")


def _answer_calls(pipe: Connection, make: Callable[..., object], *arguments: Any) -> None:
    side = make(*arguments)
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(side, method)(*arguments))


class _Proxy:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._pipe.send((method, arguments))
            return self._pipe.recv()

        return call


@contextlib.contextmanager
def in_own_process(make: Callable[..., Side], *arguments: Any) -> Iterator[Side]:
    """Stands for `make(*arguments)`. Its methods can be called, with positional arguments."""
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    process = context.Process(target=_answer_calls, args=(other_end, make, *arguments), daemon=True)
    process.start()
    try:
        other_end.close()
        pipe.recv()
        yield cast(Side, _Proxy(pipe))
    finally:
        process.kill()
        process.join()
