"""The windows of a run, and what the user is told about them."""

import functools
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.training.compilation import DEFAULT_CONTEXT
from quant_peft.training.data.documents import MARKS, mark_targets
from quant_peft.training.data.reading import DataFile, Reading, read_files
from quant_peft.training.windows import IGNORED, Window, cut_windows, digest_windows, hold_out

HELD_OUT_WINDOWS = 16
LONGEST_TEXT = 2048
"""A record of text lengthens the window up to this. Beyond, it goes on in the next."""


@dataclass(frozen=True)
class TrainingData:
    context: int
    windows: list[Window]
    held_out: list[Window]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def choose_batch(self, tokens: int) -> int:
        """So many windows have about so many `tokens`."""
        total = sum(len(each.tokens) for each in self.windows)
        return min(max(round(tokens * len(self.windows) / total), 1), len(self.windows))

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        return {"data": digest_windows(self.windows), "held_out": digest_windows(self.held_out)}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _list_lengths(reading: Reading) -> list[int]:
    """Of the records that must each fit into one window."""
    return [each.positions for each in reading.documents if not each.can_be_cut]


def _choose_context(checkpoint: Checkpoint, readings: Sequence[Reading]) -> int:
    limit = checkpoint.max_context or sys.maxsize
    lengths = (
        min(each.positions, LONGEST_TEXT, limit) if each.can_be_cut else each.positions
        for reading in readings
        if reading.kinds
        for each in reading.documents
    )
    return min(limit, max([DEFAULT_CONTEXT, *(length for length in lengths if length <= limit)]))


def _describe_misfits(checkpoint: Checkpoint, reading: Reading, context: int) -> str | None:
    if not (lengths := [length for length in _list_lengths(reading) if length > context]):
        return None
    records, longest = _count(len(reading.documents), "record"), max(lengths)
    verb = "does" if len(lengths) == 1 else "do"
    cause = f"{len(lengths):,} of {records} {verb} not fit into a window of {context} tokens"
    if longest > (checkpoint.max_context or longest):
        limit = f"{checkpoint.name} has only {checkpoint.max_context} positions"
        return f"{reading.name}: {cause}; the longest needs {longest}, and {limit}"
    return f"{reading.name}: {cause}; the longest needs --context {longest}"


def _describe_counts(reading: Reading, windows: Sequence[Window]) -> str:
    tokens = sum(len(each.tokens) for each in windows)
    targets = sum(np.count_nonzero(each.targets != IGNORED) for each in windows)
    records = f"{_count(len(reading.documents), 'record')}, read as {' and '.join(reading.kinds)}"
    counts = f"{_count(tokens, 'token')} and {_count(int(targets), 'target')}"
    return f"{reading.name}: {records if reading.kinds else 'one plain text'}; {counts}"


def _show_window(checkpoint: Checkpoint, window: Window) -> str:
    # This needs the optional packages, which opening the checkpoint has found.
    from quant_peft.checkpoints.text import load_tokenizer

    tokens = np.append(window.tokens, window.targets[-1:])
    is_target = np.append(False, window.targets != IGNORED)
    length = len(tokens) - (not is_target[-1])
    decode = functools.partial(load_tokenizer(checkpoint).decode, skip_special_tokens=False)
    text = textwrap.indent(mark_targets(tokens[:length], is_target[:length], decode), "    ")
    return f"The first window, with the targets between {' and '.join(MARKS)}:\n{text}"


def _split(windows: Sequence[list[Window]], context: int, held_out_windows: int) -> TrainingData:
    if len(windows) == 1:
        return TrainingData(context, *hold_out(windows[0], held_out_windows))
    return TrainingData(context, windows[0], windows[1][:held_out_windows])


def prepare_data(
    checkpoint: Checkpoint, files: Sequence[DataFile], context: int | None, held_out_windows: int
) -> TrainingData:
    """`files` are the data, and perhaps a file to hold out."""
    readings = read_files(checkpoint, files)
    context = context or _choose_context(checkpoint, readings)
    windows, notes, warnings = [], [], []
    for reading in readings:
        windows.append(cut_windows(reading.documents, context))
        misfits = _describe_misfits(checkpoint, reading, context)
        if not windows[-1]:
            raise Error(misfits or f"{reading.name} has no token to learn from")
        if misfits:
            warnings.append(f"{misfits}. A record that does not fit is left out.")
        if reading.incomplete:
            count = _count(len(reading.incomplete), "record")
            cause = f"left out {count} with an empty question or answer"
            warnings.append(f"{reading.name}: {cause}; the first is {reading.incomplete[0]}")
        notes.append(_describe_counts(reading, windows[-1]))
        if reading.unused:
            notes.append(f"Not used: {'; '.join(reading.unused)}")
    data = _split(windows, context, held_out_windows)
    shares = f"{len(data.windows):,} to train on and {len(data.held_out):,} held out"
    notes += [
        f"Windows of up to {context} tokens: {shares}",
        _show_window(checkpoint, data.windows[0]),
    ]
    return replace(data, notes=notes, warnings=warnings)


def migrate_data(
    checkpoint: Checkpoint,
    files: Sequence[DataFile],
    context: int,
    held_out_windows: int,
    stored: Mapping[str, Any],
) -> TrainingData:
    """For a run of the first version with these `stored` settings, which finishes as it began."""
    from quant_peft.training.data.first_version import read_as_first_version

    documents = (read_as_first_version(checkpoint, file) or [] for file in files)
    old = _split([cut_windows(each, context) for each in documents], context, held_out_windows)
    if any(stored.get(key) != digest for key, digest in old.digests.items()):
        return prepare_data(checkpoint, files, context, held_out_windows)
    try:
        if (
            new := prepare_data(checkpoint, files, context, held_out_windows)
        ).digests == old.digests:
            return new
        change = "read the data differently"
    except Error as error:
        change = f"refuse the data ({error})"
    cause = "an earlier version began this run, and it goes on with the tokens that it had then"
    warning = f"{cause}; a new run would {change}"
    return replace(old, notes=[_show_window(checkpoint, old.windows[0])], warnings=[warning])
