"""What either side of `bench/run serve` gives its clients, and the figures that follow from it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

Texts = Sequence[Sequence[int]]


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    """When each token came, in seconds since the requests arrived."""
    cached_tokens: int = 0
    text: str = ""


def compute_total_rate(answers: Sequence[Answer]) -> float:
    return sum(len(each.tokens) for each in answers) / max(each.times[-1] for each in answers)


def compute_wait(answers: Sequence[Answer]) -> float:
    """The mean for the first token, in milliseconds."""
    return 1e3 * statistics.mean(each.times[0] for each in answers)


def compute_decode_rate(answers: Sequence[Answer]) -> float:
    """While every client has its first token, and none is finished."""
    start, end = max(each.times[0] for each in answers), min(each.times[-1] for each in answers)
    return sum(start < time <= end for each in answers for time in each.times) / (end - start)
