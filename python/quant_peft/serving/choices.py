"""What chat completions and completions share."""

from collections.abc import Iterator
from typing import Any, Protocol

from quant_peft.language.generation import Generation
from quant_peft.language.sampling import Sampling
from quant_peft.serving.bodies import GenerationBody
from quant_peft.serving.jobs import Update

_IMPOSSIBLE = -9999.0
"""The API's log-probability for minus infinity, which JSON lacks."""


class Choice(Protocol):
    """One generation, and how it appears in a response. The results lack only their index."""

    generation: Generation

    def describe_piece(self, update: Update) -> Iterator[dict[str, Any]]:
        """The entries of `choices` for a stream, each in a chunk of its own."""

    def describe_whole(self, update: Update) -> dict[str, Any]:
        """For the only update of a generation that is not streamed."""


def find_finish_reason(update: Update) -> str | None:
    if update.stop_reason is None:
        return None
    return "length" if update.stop_reason in ("tokens", "context") else "stop"


def to_finite(logprob: float) -> float:
    return float(logprob) if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def read_sampling(body: GenerationBody, choice: int) -> Sampling:
    """Each of the `n` choices has a seed of its own, or they would all be alike."""
    return Sampling(
        temperature=0.0 if body.top_p == 0 else body.temperature,
        top_k=0 if body.top_k == -1 else body.top_k,
        top_p=body.top_p or None,
        min_p=body.min_p,
        repeat_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=None if body.seed is None else (body.seed + choice) % 2**63,
    )


def read_bias(body: GenerationBody) -> dict[int, float] | None:
    return {int(token): bias for token, bias in body.logit_bias.items()} or None
