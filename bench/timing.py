"""How every suite measures."""

import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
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


def print_heading() -> None:
    print(f"{'Case':<34}{'Unit':<6}{'Ours':>10}{'Peer':>10}{'Ratio':>8}{'Target':>8}  Peer")


def print_row(row: Row) -> None:
    target = "-" if row.target is None else f"{row.target:g}"
    verdict = "  MISSED" if row.target is not None and row.ratio < row.target else ""
    figures = f"{row.ours:>10.4g}{row.peer:>10.4g}{row.ratio:>8.2f}{target:>8}"
    peer = f"{row.peer_name}; {row.note}" if row.note else row.peer_name
    print(f"{row.case:<34}{row.unit:<6}{figures}  {peer}{verdict}", flush=True)


def write_json(rows: Iterable[Row], path: Path) -> None:
    fields = [{key: value for key, value in asdict(row).items() if key != "note"} for row in rows]
    path.write_text(json.dumps(fields, indent=2) + "\n")


def largest_cache() -> int:
    """In bytes."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip("K\n")) for path in sizes), default=64 << 10) << 10


def time_interleaved(
    *sides: Sequence[Callable[[], object]],
    turn_seconds: float = TURN_SECONDS,
    settle_seconds: float = SETTLE_SECONDS,
) -> list[float]:
    """The seconds per call of each side, as the median of turns that the sides take in rotation.

    Each side goes round its calls, so none meets its weights again before it has read all others.
    """
    turns: list[list[float]] = [[] for _ in sides]
    made = [0] * len(sides)
    for _ in range(ROUNDS):
        for side, calls in enumerate(sides):
            time.sleep(settle_seconds)
            first, started = made[side], time.perf_counter()
            while (elapsed := time.perf_counter() - started) < turn_seconds:
                calls[made[side] % len(calls)]()
                made[side] += 1
            turns[side].append(elapsed / (made[side] - first))
    return [statistics.median(times) for times in turns]
