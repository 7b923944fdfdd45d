"""Calls the one function of a compiled language model, whose cache is made of pages."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from quant_peft.language.limits import Limits
from quant_peft.language.pages import STATE_GROUP, PagePool, PageTable
from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.model import BoundCall, Model

_CPU_WINDOW, _GPU_WINDOW = 256, 4096
"""The tokens of a call. More would leave a CPU's caches, and fewer would leave a GPU idle."""
_KEPT_CALLS = 4
_TABLE_STEP = 8
"""Tables are padded to a multiple of so many pages, so that a call's shapes seldom change."""


_STATE = f"pages/{STATE_GROUP}"


@dataclass
class _Sequence:
    tables: dict[str, PageTable]
    text: list[int] = field(default_factory=list)
    cached: int = 0
    """How much of the text the cache holds. The next call first computes the rest again."""
    is_long: bool = False
    """Whether its keys have the rotary angles of a long text."""
    saved: PageTable = field(default_factory=PageTable)
    saved_at: int = 0
    """The position whose recurrent state is `saved`."""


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
        self._sequences = [
            _Sequence({name: PageTable() for name in self._pools}) for _ in range(self.sequences)
        ]
        self._length = next((name for name in inputs if name.startswith("length/")), None)
        switch = (self._length or "").partition("switch_")[2]
        self._longest_short = int(switch) if switch else self.context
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
        tables = {
            name: [self._sequences[n].tables[name].pages for n in sequences] for name in self._pools
        }
        shapes = {"tokens": (len(sequences), count), "start": (len(sequences),)}
        if self._length:
            shapes[self._length] = shapes["start"]
        for name, rows in tables.items():
            width = max(map(len, rows))
            shapes[name] = len(rows), width if name == _STATE else width + -width % _TABLE_STEP
        call = self._bind(shapes)
        for name, rows in tables.items():
            for row, pages in enumerate(rows):
                call.inputs[name][row, : len(pages)] = pages
        return call

    def _append(
        self, pieces: Mapping[int, Sequence[int]], count: int, more: int = 0
    ) -> NDArray[np.float32]:
        """`pieces` has `count` tokens for each of some sequences, and `more` are to follow."""
        sequences = [self._sequences[number] for number in pieces]
        for own in sequences:
            for name, table in own.tables.items():
                if self._pools[name].cover(
                    table, own.cached, own.cached + count, self._forget_calls
                ):
                    self._last = None
        key, earlier = ([*pieces], count), self._last
        call = earlier[1] if earlier and earlier[0] == key else self._prepare(*key)
        self._last = key, call
        for row, (own, piece) in enumerate(zip(sequences, pieces.values(), strict=True)):
            call.inputs["tokens"][row], call.inputs["start"][row] = piece, own.cached
            if self._length:
                call.inputs[self._length][row] = own.cached + count + more
        try:
            call()
        except BaseException:
            # Some layers' states may have taken the tokens.
            for own in sequences if _STATE in self._pools else ():
                self._fall_back(own, own.cached)
            raise
        for own, piece in zip(sequences, pieces.values(), strict=True):
            own.text[own.cached : own.cached + count] = piece
            own.cached += count
        return call.results["logits"]

    def _fall_back(self, own: _Sequence, position: int) -> None:
        """Empties the cache down to the nearest place, at most `position`, that can go on."""
        own.saved_at *= own.saved_at <= position
        kept = own.saved_at if _STATE in self._pools else position
        pairs = [(pool, own.tables[name]) for name, pool in self._pools.items()]
        # What a sliding window has dropped is computed again.
        own.cached = kept if all(pool.can_resume(table, kept) for pool, table in pairs) else 0
        self._last = None
        for pool, table in pairs:
            pool.truncate(table, own.cached)
        if own.cached and _STATE in self._pools:
            self._pools[_STATE].copy(own.saved, own.tables[_STATE])

    def _is_behind(self, own: _Sequence, count: int) -> bool:
        """Whether earlier tokens must be computed again, before `count` new ones."""
        if (is_long := len(own.text) + count > self._longest_short) != own.is_long:
            self._fall_back(own, 0)
            own.is_long = is_long
        return own.cached < len(own.text)

    def get_position(self, sequence: int) -> int:
        return len(self._sequences[sequence].text)

    def save_state(self, sequence: int) -> None:
        own = self._sequences[sequence]
        if (pool := self._pools.get(_STATE)) and own.cached:
            pool.cover(own.saved, 0, 1, self._forget_calls)
            own.saved_at = 0
            pool.copy(own.tables[_STATE], own.saved)
            own.saved_at = own.cached

    def rewind(self, sequence: int, position: int) -> None:
        own = self._sequences[sequence]
        own.saved_at *= own.saved_at <= position
        del own.text[position:]
        if position < own.cached:
            self._fall_back(own, position)

    def feed(
        self,
        sequence: int,
        tokens: Sequence[int],
        advance: Callable[[int], object] = lambda _: None,
    ) -> NDArray[np.float32]:
        own = self._sequences[sequence]
        if self._is_behind(own, len(tokens)):
            tokens = [*own.text[own.cached :], *tokens]
        for first in range(0, len(tokens), self.window):
            piece = tokens[first : first + self.window]
            logits = self._append({sequence: piece}, len(piece), len(tokens) - first - len(piece))
            advance(len(piece))
        return logits[0]

    def feed_together(self, tokens: Mapping[int, int], logits: NDArray[np.float32]) -> None:
        pieces = {}
        for sequence, token in tokens.items():
            if self._is_batched and not self._is_behind(self._sequences[sequence], 1):
                pieces[sequence] = [token]
            else:
                logits[sequence] = self.feed(sequence, [token])
        if pieces:
            logits[[*pieces]] = self._append(pieces, 1)
