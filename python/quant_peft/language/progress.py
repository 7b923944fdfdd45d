"""Progress bars, for a person at a terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Protocol


class Advance(Protocol):
    def __call__(self, count: int, note: str = "", /) -> None: ...


def shows_progress() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def progress_bar(
    title: str, total: int, unit: str, delay: float = 0, done: int = 0
) -> Iterator[Advance]:
    """Gives the function that advances it. It appears after `delay` seconds, and leaves no line."""
    if not shows_progress():
        yield lambda count, note="": None
        return

    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit=unit, delay=delay, initial=done, leave=False) as bar:

        def advance(count: int, note: str = "") -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(count)

        yield advance
