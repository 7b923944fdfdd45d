"""Feeds tokens to a compiled language model."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quant_peft.runtime import BoundCall, Function, Model


class Decoder:
    """One sequence, for a model whose `prefill` and `decode` update the same cache in place.

    Both take `tokens`, the position `start` of the first, the index `last` of the one whose
    `logits` they return, and a `cache` of [head, position, feature] arrays. `adapters` are any
    further inputs.
    """

    def __init__(self, model: Model, adapters: Mapping[str, ArrayLike] | None = None) -> None:
        cache = {
            p.name: model.upload(np.zeros(p.shape, p.dtype))
            for p in model["decode"].inputs
            if p.name.startswith("cache/")
        }
        shared = cache | {name: model.upload(values) for name, values in (adapters or {}).items()}

        def bind(function: Function) -> BoundCall:
            others = (p for p in function.inputs if p.name not in shared)
            return function.bind(shared | {p.name: np.zeros(p.shape, p.dtype) for p in others})

        self._prefill, self._decode = bind(model["prefill"]), bind(model["decode"])
        self.position = 0
        self.context = next(iter(cache.values())).shape[1]
        self.window = len(self._prefill.inputs["tokens"])
        """The most tokens that one call takes."""

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Appends `tokens`, and returns the logits of the next one, until the next call."""
        vocabulary = len(self._decode.results["logits"])
        if len(tokens) == 0:
            raise ValueError("there is no token to feed")
        if self.position + len(tokens) > self.context:
            raise ValueError(f"the cache holds only {self.context} positions")
        for token in min(tokens), max(tokens):
            if not 0 <= token < vocabulary:
                raise ValueError(f"token {token} is outside the model's {vocabulary} tokens")
        while len(tokens):
            # Padding lands after the last token, where it is masked and later overwritten.
            has_room = self.position + self.window <= self.context
            call = self._prefill if len(tokens) > 1 and has_room else self._decode
            window = call.inputs["tokens"]
            piece, tokens = tokens[: len(window)], tokens[len(window) :]
            window[: len(piece)] = piece
            call.inputs["start"][()] = self.position
            call.inputs["last"][()] = len(piece) - 1
            call()
            self.position += len(piece)
        return call.results["logits"]
