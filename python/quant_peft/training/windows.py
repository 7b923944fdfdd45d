"""Cuts documents into the windows that a model trains on, and orders them."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.runtime.model import Function
from quant_peft.training.data.documents import Document
from quant_peft.training.data.reading import DataFile, read_files

IGNORED = -1
_SHORT_CALL = 512
_HELD_OUT_SHARE = 10
"""Without a file of its own, at most one window in so many is held out."""


@dataclass(frozen=True)
class Window:
    tokens: NDArray[np.int32]
    targets: NDArray[np.int32]
    """The token after each, or IGNORED."""


def cut_windows(documents: Iterable[Document], context: int) -> list[Window]:
    """Each document starts a window, so that none attends to another.

    One that neither fits nor can be cut is left out.
    """
    windows = []
    for document in documents:
        if not document.can_be_cut and document.positions > context:
            continue
        tokens = document.tokens[:-1]
        targets = np.where(document.is_target, document.tokens, IGNORED)[1:]
        parts = (slice(start, start + context) for start in range(0, len(tokens), context))
        windows += [Window(tokens[at], targets[at]) for at in parts if targets[at].max() >= 0]
    return windows


def limit_call(context: int) -> int:
    """The tokens of a call. A step that is a little over a short context should need only one."""
    return max(context, min(2 * context, _SHORT_CALL))


def pack_windows(
    windows: Iterable[Window], limit: int, function: Function
) -> Iterator[dict[str, NDArray[np.int32]]]:
    """The inputs for calls of `function`, each with whole windows of at most `limit` tokens.

    A longer window goes alone, and so does each if the function cannot keep them apart.
    """
    takes_several = any(each.name == "positions" for each in function.inputs)
    calls: list[list[Window]] = []
    lengths: list[int] = []
    for window in windows:
        room = limit - len(window.tokens) if takes_several else -1
        if (place := next((n for n, used in enumerate(lengths) if used <= room), None)) is None:
            calls.append([window])
            lengths.append(len(window.tokens))
        else:
            calls[place].append(window)
            lengths[place] += len(window.tokens)
    for call in calls:
        parts = {
            "tokens": [each.tokens for each in call],
            "targets": [each.targets for each in call],
        }
        if takes_several:
            parts["positions"] = [np.arange(len(each.tokens), dtype=np.int32) for each in call]
        yield {name: np.concatenate(arrays, dtype=np.int32) for name, arrays in parts.items()}


def read_windows(checkpoint: Checkpoint, path: Path, context: int) -> list[Window]:
    """Those that a run makes of a file, before it holds any out."""
    (reading,) = read_files(checkpoint, [DataFile.read(path)])
    return cut_windows(reading.documents, context)


def hold_out(windows: list[Window], limit: int) -> tuple[list[Window], list[Window]]:
    """Splits off the last ones, and leaves at least one to train on."""
    kept = max(1, len(windows) - min(limit, -(-len(windows) // _HELD_OUT_SHARE)))
    return windows[:kept], windows[kept:]


def digest_windows(windows: Iterable[Window]) -> str:
    digest = hashlib.sha256()
    for window in windows:
        for part in np.int32(len(window.tokens)), window.tokens, window.targets:
            digest.update(part.tobytes())
    return digest.hexdigest()


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """NumPy promises the same raw bits in every version, but not the same permutations."""
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(count), kind="stable")


def choose_batch(windows: Sequence[Window], step: int, batch: int, seed: int) -> list[Window]:
    """Each pass over the data has an order of its own."""
    places = (divmod(index, len(windows)) for index in range(step * batch, (step + 1) * batch))
    return [windows[_shuffle(len(windows), seed, epoch)[at]] for epoch, at in places]
