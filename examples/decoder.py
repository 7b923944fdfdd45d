"""Feeds tokens to a compiled language model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import quant_peft


class Decoder:
    """One sequence. Prefill and decode update the same cache in place."""

    def __init__(self, model: quant_peft.Model) -> None:
        self.position = 0
        cache = {
            p.name: model.upload(np.zeros(p.shape, p.dtype))
            for p in model["decode"].inputs
            if p.name.startswith("cache/")
        }
        self._context = next(iter(cache.values())).shape[1]
        self._prefill, self._decode = (
            function.bind(
                cache
                | {
                    p.name: np.zeros(p.shape, p.dtype)
                    for p in function.inputs
                    if p.name not in cache
                }
            )
            for function in (model["prefill"], model["decode"])
        )

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Appends `tokens`, and returns the logits of the next one."""
        call = self._decode if len(tokens) == 1 else self._prefill
        window = call.inputs["tokens"]
        for first in range(0, len(tokens), len(window)):
            piece = tokens[first : first + len(window)]
            if self.position + len(window) > self._context:
                raise ValueError(f"the cache holds only {self._context} positions")
            # Padding lands after the last token, where it is masked and later overwritten.
            window[: len(piece)] = piece
            call.inputs["start"][()] = self.position
            call.inputs["last"][()] = len(piece) - 1
            call()
            self.position += len(piece)
        return call.results["logits"]
