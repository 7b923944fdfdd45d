"""Calls the one function of a compiled language model, whose cache is made of pages."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from quant_peft.language.limits import Limits
from quant_peft.language.pages import PagePool, PageTable
from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.model import BoundCall, Model

_CPU_WINDOW, _GPU_WINDOW = 256, 4096
"""The tokens of a call. More would leave a CPU's caches, and fewer would leave a GPU idle."""
_KEPT_CALLS = 4
_TABLE_STEP = 8
"""Tables are padded to a multiple of so many pages, so that a call's shapes seldom change."""


class PagedRunner:
    def __init__(self, model: Model, adapters: Mapping[str, DeviceArray], limits: Limits) -> None:
        self._function, self._adapters = model["main"], adapters
        self.context, self.sequences = limits.context, limits.sequences
        self.window = _GPU_WINDOW if model.target == "cuda" else _CPU_WINDOW
        inputs = {each.name: each for each in self._function.inputs}
        self.vocabulary = self._function.results[0].shape[1]
        self._is_batched = inputs["tokens"].shape[0] != 1
        self._pools = {
            name: PagePool(model, name.removeprefix("pages/"), self._function.inputs)
            for name in inputs
            if name.startswith("pages/")
        }
        self._tables = [{name: PageTable() for name in self._pools} for _ in range(self.sequences)]
        self._texts: list[list[int]] = [[] for _ in range(self.sequences)]
        self._calls: dict[Hashable, BoundCall] = {}
        """By their shapes. Binding takes longer than a small model's step."""
        self._last: tuple[object, BoundCall] | None = None
        """Serves again while no table changes."""

    def _forget_calls(self) -> None:
        """They would keep a whole cache alive while it is copied into a larger one."""
        self._calls, self._last = {}, None

    def _bind(self, shapes: Mapping[str, tuple[int, ...]]) -> BoundCall:
        key = tuple(shapes.values())
        if (call := self._calls.pop(key, None)) is None:
            inputs = {name: np.zeros(shape, np.int32) for name, shape in shapes.items()}
            cache = {name: x for pool in self._pools.values() for name, x in pool.arrays.items()}
            call = self._function.bind({**inputs, **cache, **self._adapters})
        self._calls[key] = call
        if len(self._calls) > _KEPT_CALLS:
            del self._calls[next(iter(self._calls))]
        return call

    def _prepare(self, sequences: Sequence[int], count: int) -> BoundCall:
        """A call that has the tables of `sequences`."""
        tables = {name: [self._tables[n][name].pages for n in sequences] for name in self._pools}
        shapes = {"tokens": (len(sequences), count), "start": (len(sequences),)}
        for name, rows in tables.items():
            width = max(map(len, rows))
            shapes[name] = len(rows), width + -width % _TABLE_STEP
        call = self._bind(shapes)
        for name, rows in tables.items():
            for row, pages in enumerate(rows):
                call.inputs[name][row, : len(pages)] = pages
        return call

    def _append(self, pieces: Mapping[int, Sequence[int]], count: int) -> NDArray[np.float32]:
        """`pieces` has `count` tokens for each of some sequences."""
        for sequence in pieces:
            start = len(self._texts[sequence])
            for name, table in self._tables[sequence].items():
                if self._pools[name].cover(table, start, start + count, self._forget_calls):
                    self._last = None
        key, earlier = ([*pieces], count), self._last
        call = earlier[1] if earlier and earlier[0] == key else self._prepare(*key)
        self._last = key, call
        for row, (sequence, piece) in enumerate(pieces.items()):
            call.inputs["tokens"][row] = piece
            call.inputs["start"][row] = len(self._texts[sequence])
        call()
        for sequence, piece in pieces.items():
            self._texts[sequence].extend(piece)
        return call.results["logits"]

    def get_position(self, sequence: int) -> int:
        return len(self._texts[sequence])

    def rewind(self, sequence: int, position: int) -> None:
        pairs = [(pool, self._tables[sequence][name]) for name, pool in self._pools.items()]
        text = self._texts[sequence][:position]
        # What a sliding window has dropped is computed again.
        kept = position if all(pool.can_resume(table, position) for pool, table in pairs) else 0
        self._texts[sequence], self._last = text[:kept], None
        for pool, table in pairs:
            pool.truncate(table, kept)
        if kept < position:
            self.feed(sequence, text)

    def feed(self, sequence: int, tokens: Sequence[int]) -> NDArray[np.float32]:
        for first in range(0, len(tokens), self.window):
            piece = tokens[first : first + self.window]
            logits = self._append({sequence: piece}, len(piece))
        return logits[0]

    def feed_together(self, tokens: Mapping[int, int], logits: NDArray[np.float32]) -> None:
        pieces = {sequence: [token] for sequence, token in tokens.items()}
        for part in [pieces] if self._is_batched else ({n: x} for n, x in pieces.items()):
            logits[[*part]] = self._append(part, 1)
