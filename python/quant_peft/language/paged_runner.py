"""Gets logits from the engine, for a language model whose cache is made of pages."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.language.limits import Limits
from quant_peft.runtime.engine import Engine
from quant_peft.runtime.model import Model


class PagedRunner:
    def __init__(self, model: Model, adapters: Mapping[str, Any], limits: Limits) -> None:
        self.context, self.sequences = limits.context, limits.sequences
        self.engine = Engine(model, context=limits.context)
        self.vocabulary = self.engine.read_status()["vocabulary"]
        adapter = self.engine.load_adapter(adapters) if adapters else 0
        self._texts = [self.engine.open_text(adapter) for _ in range(self.sequences)]
        self._positions = [0] * self.sequences
        self._logits = np.empty((self.sequences, self.vocabulary), np.float32)

    def get_position(self, sequence: int) -> int:
        return self._positions[sequence]

    def save_state(self, sequence: int) -> None:
        self.engine.save_state(self._texts[sequence])

    def rewind(self, sequence: int, position: int) -> None:
        self._positions[sequence] = position
        self.engine.rewind(self._texts[sequence], position)

    def _append(self, pieces: Mapping[int, Sequence[int]]) -> NDArray[np.float32]:
        try:
            self.engine.feed({self._texts[n]: piece for n, piece in pieces.items()}, self._logits)
        except KeyboardInterrupt:  # It may come just after the engine has taken the tokens.
            for sequence in pieces:
                self.rewind(sequence, self._positions[sequence])
            raise
        for sequence, piece in pieces.items():
            self._positions[sequence] += len(piece)
        return self._logits[: len(pieces)]

    def feed(self, sequence: int, tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._append({sequence: tokens})[0]

    def feed_together(self, tokens: Mapping[int, int], logits: NDArray[np.float32]) -> None:
        logits[[*tokens]] = self._append({n: [token] for n, token in tokens.items()})
