"""How every suite measures."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))
ROUNDS = 9
TURN_SECONDS = 0.1
SETTLE_SECONDS = 0.03
"""Long enough for the other side's threads to stop spinning."""


@dataclass
class Row:
    case: str
    unit: str
    ours: float
    peer: float
    peer_name: str
    ratio: float
    """Above 1 where we are better."""
    target: float | None
    note: str = ""
    """For the table alone."""


def largest_cache() -> int:
    """In bytes."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip("K\n")) for path in sizes), default=64 << 10) << 10


def time_interleaved(*sides: Sequence[Callable[[], object]]) -> list[float]:
    """The seconds per call of each side, as the median of turns that the sides take in rotation.

    Each side goes round its calls, so none meets its weights again before it has read all others.
    """
    turns: list[list[float]] = [[] for _ in sides]
    made = [0] * len(sides)
    for _ in range(ROUNDS):
        for side, calls in enumerate(sides):
            time.sleep(SETTLE_SECONDS)
            first, started = made[side], time.perf_counter()
            while (elapsed := time.perf_counter() - started) < TURN_SECONDS:
                calls[made[side] % len(calls)]()
                made[side] += 1
            turns[side].append(elapsed / (made[side] - first))
    return [statistics.median(times) for times in turns]
