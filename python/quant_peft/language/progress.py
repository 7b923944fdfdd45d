"""Progress bars, for a person at a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


def shows_progress() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def progress_bar(
    title: str, total: int, unit: str, delay: float = 0
) -> Iterator[Callable[[int], object]]:
    """Gives the function that advances it. It appears after `delay` seconds, and leaves no line."""
    if not shows_progress():
        yield lambda count: None
        return

    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit=unit, delay=delay, leave=False) as bar:
        yield bar.update
