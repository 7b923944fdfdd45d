"""Compiles a model before and after a merge, to compare their predictions."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.adapters.factors import Factors
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.compiler import compile_files
from quant_peft.language.adapting import describe_adapted
from quant_peft.language.decoder import Decoder
from quant_peft.language.graphs import export_step
from quant_peft.language.options import CompileOptions
from quant_peft.runtime.compiled import load
from quant_peft.runtime.model import Model
from quant_peft.support.progress import progress_bar
from quant_peft.training.merge_effect import Comparison, Verdict
from quant_peft.training.merge_sample import GivenText, WrittenText


class Trial:
    """`unmerged` has the values of the base, under the merged model's names and types.

    So one export serves both, and codes that the merge leaves alone give the very same logits.
    Its files may go once this is made.
    """

    def __init__(
        self,
        unmerged: Checkpoint,
        adapter: Adapter,
        options: CompileOptions,
        sample: GivenText | WrittenText,
        threads: int,
    ) -> None:
        self._sample, self._threads = sample, threads
        # Rounded activations would add noise of their own to the adapter's effect.
        self._options = dataclasses.replace(options, activations="float")
        plain = {name: Factors(each.a, each.b) for name, each in adapter.layers.items()}
        self._plain = Adapter(plain)
        self._base, report = self._adapted, own = self._compile(unmerged, self._plain)
        if adapter.structure != self._plain.structure:
            self._adapted, own = self._compile(unmerged, adapter)
        self._factors = adapter.to_inputs(own)
        self._zeros = {name: 0 * x for name, x in self._plain.to_inputs(report).items()}

    def _compile(self, checkpoint: Checkpoint, adapter: Adapter) -> tuple[Model, Mapping[str, Any]]:
        """Beside the weights, where there is room, and not into the cache."""
        with (
            tempfile.TemporaryDirectory(dir=checkpoint.weight_files[0].parent) as scratch,
            progress_bar(f"Compiling {checkpoint.name}", 1, "part"),
        ):
            export, output = (
                functools.partial(export_step, checkpoint, None),
                Path(scratch, "trial.qpf"),
            )
            arguments = describe_adapted(checkpoint, self._options, adapter, export, Path(scratch))
            report = compile_files(output=output, **arguments)
            return load(output, self._threads), report

    def judge(self, merged: Checkpoint) -> Verdict:
        model, _ = self._compile(merged, self._plain)
        comparison = Comparison(
            base=Decoder(self._base, self._zeros),
            adapted=Decoder(self._adapted, self._factors),
            merged=Decoder(model, self._zeros),
        )
        self._sample.feed(comparison)
        return comparison.conclude(self._sample.description)
