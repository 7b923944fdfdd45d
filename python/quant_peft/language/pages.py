"""Hands out the pages of a key-value cache, which grows as they run out."""

import heapq
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.model import Model, Parameter

_FEWEST_PAGES = {"cpu": 4, "cuda": 32}
"""That a pool grows by. On a GPU, growing takes as long as some tokens do."""


@dataclass
class PageTable:
    """The pages that one sequence has, after the `dropped` ones that no token can see any more."""

    pages: list[int] = field(default_factory=list)
    dropped: int = 0


STATE_GROUP = "state"


class PagePool:
    """For the layers that see equally far back. A page's number is the same in all of them."""

    def __init__(self, model: Model, group: str, inputs: Sequence[Parameter]) -> None:
        self._model = model
        self._layers = [each for each in inputs if each.name.startswith(f"cache/{group}/")]
        self._window = int(group.removeprefix("last_")) if group.startswith("last_") else None
        # A recurrent state is one page, however long its sequence is.
        holds_keys = group != STATE_GROUP and self._layers
        self._page_size = self._layers[0].shape[2] if holds_keys else sys.maxsize
        self._fewest = _FEWEST_PAGES.get(model.target, 1) if holds_keys else 1
        self._free: list[int] = []
        """A heap, so that a lone sequence lies in consecutive memory."""
        self.capacity = 0
        self.arrays: dict[str, DeviceArray] = {}

    def _count_dropped(self, position: int) -> int:
        """The pages that the token at `position` does not see."""
        return max(position - self._window + 1, 0) // self._page_size if self._window else 0

    def _count_pages(self, positions: int) -> int:
        return -(-positions // self._page_size)

    def _grow(self, capacity: int) -> None:
        for layer in self._layers:
            heads, _, *page = layer.shape
            grown = DeviceArray(self._model, (heads, capacity, *page), layer.dtype)
            # A masked value is multiplied by zero, so it must be a number.
            fresh = self._model.upload(np.zeros((capacity - self.capacity, *page), layer.dtype))
            for head in range(heads):
                kept = [self.arrays[layer.name].get_part(head)] if self.capacity else []
                grown.get_part(head).fill_from([*kept, fresh])
            self.arrays[layer.name] = grown
        self._free += range(self.capacity, capacity)
        self.capacity = capacity

    def _release(self, table: PageTable, part: slice) -> None:
        pages, table.pages[part] = table.pages[part], []
        for page in pages:
            heapq.heappush(self._free, page)

    def cover(
        self, table: PageTable, start: int, end: int, before_growing: Callable[[], None]
    ) -> bool:
        """Gives `table` just the pages that these tokens see or fill. Says if that is a change."""
        unseen = self._count_dropped(start) - table.dropped
        missing = self._count_pages(end) - table.dropped - len(table.pages)
        if unseen == 0 and missing <= 0:
            return False
        self._release(table, slice(unseen))
        table.dropped += unseen
        if (lacking := missing - len(self._free)) > 0:
            before_growing()
            # Small steps waste little memory, and a copy costs no more than a token's attention.
            self._grow(self.capacity + max(lacking, self.capacity // 4, self._fewest))
        table.pages += [heapq.heappop(self._free) for _ in range(missing)]
        return True

    def copy(self, source: PageTable, target: PageTable) -> None:
        for array in self.arrays.values():
            for head in map(array.get_part, range(array.shape[0])):
                for old, new in zip(source.pages, target.pages, strict=True):
                    head.get_part(new).fill_from([head.get_part(old)])

    def can_resume(self, table: PageTable, position: int) -> bool:
        return table.dropped <= self._count_dropped(position)

    def truncate(self, table: PageTable, position: int) -> None:
        """`position` is 0, or one at which the table can resume."""
        table.dropped = table.dropped if position else 0
        self._release(table, slice(self._count_pages(position) - table.dropped, None))
