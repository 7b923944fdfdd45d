"""Feeds tokens to a compiled language model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quant_peft.language.fixed_runner import FixedRunner
from quant_peft.language.limits import Limits
from quant_peft.language.paged_runner import PagedRunner
from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.model import Model

Adapters = Mapping[str, ArrayLike] | None


def derive_gains(model: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An adapter's inputs, with DoRA's gains in place of its magnitudes if `model` takes those."""
    if "find_gains" not in model.function_names or not any(
        name.endswith("/magnitude") for name in inputs
    ):
        return dict(inputs)
    call = model["find_gains"].bind(inputs)
    call()
    return {name: x for name, x in inputs.items() if not name.endswith("/magnitude")} | call.results


def _make_runner(
    model: Model, adapters: Adapters, context: int | None, sequences: int | None, is_batch: bool
) -> PagedRunner | FixedRunner:
    inputs = derive_gains(model, adapters or {})
    if limits := Limits.read(model):
        return PagedRunner(model, inputs, limits.narrow(context, sequences))
    uploaded = {
        name: array if isinstance(array, DeviceArray) else model.upload(array)
        for name, array in inputs.items()
    }
    runner = FixedRunner(model, uploaded, is_batch)
    if context not in (None, runner.context) or sequences not in (None, runner.sequences):
        raise ValueError("the model was compiled for one context and one number of sequences")
    return runner


class Decoder:
    """One sequence. `adapters` are the model's further inputs, and `context` a lower limit."""

    def __init__(
        self, model: Model, adapters: Adapters = None, *, context: int | None = None
    ) -> None:
        self._attach(_make_runner(model, adapters, context, 1, is_batch=False), 0)

    def _attach(self, runner: PagedRunner | FixedRunner, sequence: int) -> "Decoder":
        self._runner, self._sequence = runner, sequence
        self.context, self.vocabulary = runner.context, runner.vocabulary
        return self

    @property
    def position(self) -> int:
        """That of the next token. Set it back to forget the later ones."""
        return self._runner.get_position(self._sequence)

    @position.setter
    def position(self, position: int) -> None:
        if not 0 <= position <= self.position:
            raise ValueError(f"the position must be from 0 to {self.position}, not {position}")
        if position < self.position:
            self._runner.rewind(self._sequence, position)

    def save_state(self) -> None:
        """Keeps the recurrent state, so that going back to this position computes nothing again."""
        if isinstance(self._runner, PagedRunner):
            self._runner.save_state(self._sequence)

    def check(self, tokens: Sequence[int]) -> None:
        """Raises what `feed` would."""
        if len(tokens) == 0:
            raise ValueError("there is no token to feed")
        if self.position + len(tokens) > self.context:
            raise ValueError(f"the cache holds only {self.context} positions")
        for token in min(tokens), max(tokens):
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token {token} is outside the model's {self.vocabulary} tokens")

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Appends `tokens`, and returns the logits of the next one, until the next call."""
        self.check(tokens)
        return self._runner.feed(self._sequence, tokens)


class BatchDecoder:
    """Several sequences: by default, as many as the option `sequences` gave the model.

    Each of `sequences` takes its own prompt, and starts anew when its `position` is set to 0.
    """

    def __init__(
        self,
        model: Model,
        adapters: Adapters = None,
        *,
        context: int | None = None,
        sequences: int | None = None,
    ) -> None:
        self._runner = runner = _make_runner(model, adapters, context, sequences, is_batch=True)
        numbers = range(runner.sequences)
        self.sequences = [Decoder.__new__(Decoder)._attach(runner, number) for number in numbers]
        self._logits = np.zeros((runner.sequences, runner.vocabulary), np.float32)

    def feed(self, tokens: Sequence[int | None]) -> NDArray[np.float32]:
        """Appends a token to each sequence, or None, and returns a row of logits for each."""
        if len(tokens) != len(self.sequences):
            raise ValueError(f"there are {len(self.sequences)} sequences, not {len(tokens)}")
        given = {number: token for number, token in enumerate(tokens) if token is not None}
        for number, token in given.items():
            self.sequences[number].check([token])
        if given:
            self._runner.feed_together(given, self._logits)
        return self._logits
