"""Exports a model with its adapter merged, unless that would lose what the adapter learned."""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.language.default_scheme import EIGHT_BITS
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.options import MIXES, CompileOptions
from quant_peft.query.rules import write_patterns
from quant_peft.support.progress import LOG
from quant_peft.training.merge_layout import MergedLayout, merge_layer
from quant_peft.training.merging import THRESHOLD
from quant_peft.training.run_folder import read_stored_run
from quant_peft.training.scoring import measure_loss, read_sample, recall_sample, write_sample

_AMPLE = 0.8
"""If the usual scheme keeps less, and the user has named none, a finer one is taken."""
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class HeldOutLosses:
    """In nats for each target."""

    sample: str
    """What they were measured on."""
    base: float
    adapter: float
    """Of the base with the adapter kept apart."""
    file: float

    @property
    def kept(self) -> float:
        """The share of the adapter's gain that the file has, or 1 if there was no gain."""
        if not math.isfinite(self.file):
            return 0.0
        gain = self.base - self.adapter
        return min(max((self.base - self.file) / gain, 0.0), 1.0) if gain > 0 else 1.0

    def describe(self) -> str:
        losses = f"{self.base:.4f} for the base, {self.adapter:.4f} with the adapter"
        return f"on {self.sample}, the loss is {losses}, and {self.file:.4f} for the exported model"


class LossyExportError(Error):
    """Most of what the adapter learned would be lost."""

    def __init__(self, losses: HeldOutLosses) -> None:
        super().__init__(
            f"the export would keep only {losses.kept:.0%} of what the adapter learned: "
            f"{losses.describe()}; choose a finer --quantize, keep the adapter apart with "
            "--adapter-only, or write it anyway with --force"
        )
        self.losses = losses


class Judge:
    """Has the first two losses. All three are taken with float activations."""

    def __init__(
        self,
        base: Checkpoint,
        adapter: Adapter,
        folder: Path | None,
        held_out: Path | None,
        threads: int,
        is_float: bool,
    ) -> None:
        """`folder` is where the adapter came from, which may be that of a run.

        The base is rounded to 8 bits, unless the export `is_float`.
        """
        run = read_stored_run(folder) if folder else None
        sample = read_sample(base, held_out) if held_out else run and recall_sample(base, run)
        # In a text that it wrote itself, a coarser base's noise would pass for learning.
        scheme = None if base.is_quantized else "none" if is_float else EIGHT_BITS
        options = CompileOptions(scheme, activations="float")
        if run and sample and not base.is_quantized and run.settings.get("quantize"):
            schemes = {name: run.settings[name] for name in ("quantize", "table", "rules")}
            options = dataclasses.replace(options, **schemes)
        self._sample = sample or write_sample(base, options, adapter, threads)
        self._measure = functools.partial(measure_loss, sample=self._sample, threads=threads)
        self._before = self._measure(base, options), self._measure(base, options, adapter=adapter)

    def score(self, path: Path) -> HeldOutLosses:
        written = open_checkpoint(path)
        options = CompileOptions(None if written.is_quantized else "none", activations="float")
        return HeldOutLosses(
            self._sample.description, *self._before, self._measure(written, options)
        )


def _list_attempts(
    base: Checkpoint, merged: Checkpoint, layout: MergedLayout, options: CompileOptions
) -> list[CompileOptions]:
    if base.is_quantized:
        # In their old scheme, the merged weights would be rounded back to their old codes.
        scheme = MIXES.get(options.quantize or "", options.quantize) or EIGHT_BITS
        patterns = write_patterns(layer.name for layer in layout.changed_layers)
        rules = [*options.list_rules(), *(f"{pattern}={scheme}" for pattern in patterns)]
        rest = None if merged.is_quantized else "none"
        return [dataclasses.replace(options, quantize=rest, rules=rules, rules_file=None)]
    if options.quantize is None and options.budget is None:
        return [options, dataclasses.replace(options, quantize=EIGHT_BITS)]
    return [options]


def export_tuned(
    base: Checkpoint,
    adapter: Adapter,
    options: CompileOptions,
    beside: Path,
    make_judge: Callable[[], Judge],
    force: bool,
    export: Callable[[Checkpoint, CompileOptions, Callable[[Path], None]], _Result],
) -> tuple[_Result, HeldOutLosses]:
    """`export` writes a checkpoint, and shows its draft to a function that may refuse it."""
    layout, find_judge = MergedLayout(base, adapter, keep_type=False), functools.cache(make_judge)
    scores: list[HeldOutLosses] = []

    def require(share: float, draft: Path) -> None:
        scores.append(find_judge().score(draft))
        if scores[-1].kept < share:
            raise LossyExportError(scores[-1])

    # The merged weights may be too large for the folder of temporary files.
    with tempfile.TemporaryDirectory(dir=beside, prefix=".merged") as scratch:
        merged = layout.write(
            Path(scratch, "model"), lambda layer, weight: merge_layer(adapter, layer, weight).weight
        )
        *usual, last = _list_attempts(base, merged, layout, options)
        for attempt in usual:
            try:
                return export(merged, attempt, functools.partial(require, _AMPLE)), scores[-1]
            except LossyExportError as error:
                note = "That scheme keeps only %.0f%% of what was learned, so the file gets %s"
                LOG.info(note, 100 * error.losses.kept, last.quantize)
        check = functools.partial(require, 0 if force else THRESHOLD)
        return export(merged, last, check), scores[-1]
