"""Calls a language model whose functions each take a fixed number of tokens.

docs/generate.md has their signature. They share one cache of a fixed size.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.model import BoundCall, Function, Model

_BATCH_FUNCTION = "decode_batch"


def _bind(function: Function, shared: Mapping[str, DeviceArray]) -> BoundCall:
    others = (p for p in function.inputs if p.name not in shared)
    return function.bind({**shared, **{p.name: np.zeros(p.shape, p.dtype) for p in others}})


class FixedRunner:
    def __init__(self, model: Model, adapters: Mapping[str, DeviceArray], is_batch: bool) -> None:
        if is_batch and _BATCH_FUNCTION not in model.function_names:
            raise ValueError("the model was compiled for one sequence")
        step = model[_BATCH_FUNCTION if is_batch else "decode"]
        layers = (p for p in step.inputs if p.name.startswith("cache/"))
        cache = {p.name: model.upload(np.zeros(p.shape, p.dtype)) for p in layers}
        self._step = _bind(step, {**cache, **adapters})
        self.sequences = len(self._step.inputs["tokens"])
        self._caches = [
            {name: whole.get_part(number) if is_batch else whole for name, whole in cache.items()}
            for number in range(self.sequences)
        ]
        names = [name for name in model.function_names if name.startswith("prefill")] + ["decode"]
        self._calls = [
            {
                len(x.inputs["tokens"]): x
                for x in (_bind(model[n], {**own, **adapters}) for n in names)
            }
            for own in self._caches
        ]
        self._positions = [0] * self.sequences
        self.context = next(iter(self._caches[0].values())).shape[1]
        self.vocabulary = self._step.results["logits"].shape[-1]

    def get_position(self, sequence: int) -> int:
        return self._positions[sequence]

    def rewind(self, sequence: int, position: int) -> None:
        # A hidden value has a share of 0, which does not cancel an infinity.
        for layer in self._caches[sequence].values():
            values = layer.read() if position else np.zeros(layer.shape, layer.dtype)
            values[:, position:] = 0
            layer.write(values)
        self._positions[sequence] = position

    def _choose_call(self, sequence: int, count: int) -> BoundCall:
        """The longest that the tokens nearly fill, or else the shortest that takes several."""
        calls, room = self._calls[sequence], self.context - self._positions[sequence]
        fitting = [size for size in calls if size <= room]
        size = max(size for size in fitting if count >= size * 7 // 8)
        if size == 1 and count > 1:
            size = min((size for size in fitting if size > 1), default=1)
        return calls[size]

    def feed(self, sequence: int, tokens: Sequence[int]) -> NDArray[np.float32]:
        while len(tokens):
            # Padding lands after the last token, where it is masked and later overwritten.
            call = self._choose_call(sequence, len(tokens))
            window = call.inputs["tokens"]
            piece, tokens = tokens[: len(window)], tokens[len(window) :]
            window[: len(piece)], window[len(piece) :] = piece, piece[-1]
            call.inputs["start"][()] = self._positions[sequence]
            call.inputs["last"][()] = len(piece) - 1
            call()
            self._positions[sequence] += len(piece)
        return call.results["logits"]

    def feed_together(self, tokens: Mapping[int, int], logits: NDArray[np.float32]) -> None:
        # A sequence that rests gets padding; a full one has no more use for its last position.
        self._step.inputs["tokens"][:] = [tokens.get(n, 0) for n in range(self.sequences)]
        self._step.inputs["start"][:] = [min(each, self.context - 1) for each in self._positions]
        self._step()
        for sequence in tokens:
            self._positions[sequence] += 1
        logits[:] = self._step.results["logits"]
