"""What our attention and recurrences need to know, and no model passes on to them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from quant_peft.architectures.paging import PagedCache


@dataclass(frozen=True)
class Context:
    cache: PagedCache | None = None
    positions: torch.Tensor | None = None
    """For one sequence of several records, they count the tokens within each."""
    lengths: torch.Tensor | None = None
    """[sequence, token or 1]. Of the whole texts, for rotary angles that depend on them."""


_context: ContextVar[Context] = ContextVar("context")


def get_context() -> Context:
    return _context.get(Context())


@contextlib.contextmanager
def tracing_in(context: Context) -> Iterator[None]:
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)
