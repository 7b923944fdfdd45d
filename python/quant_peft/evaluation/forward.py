"""A compiled pass that gives the logits after every token of a window."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.corpus import Tokens
from quant_peft.compiler import compile_files
from quant_peft.errors import Error
from quant_peft.evaluation.scores import Logits
from quant_peft.language.adapting import describe_adapted
from quant_peft.language.decoder import derive_gains
from quant_peft.language.fingerprint import fingerprint
from quant_peft.language.graphs import export_pass
from quant_peft.language.options import CompileOptions
from quant_peft.runtime.compiled import load
from quant_peft.support import cache
from quant_peft.support.progress import progress_bar


def prepare_pass(
    checkpoint: Checkpoint,
    options: CompileOptions,
    window: int,
    scratch: Path,
    adapter: Adapter | None = None,
) -> dict[str, Any]:
    """The arguments for `compile_files`. The options are settled."""
    export = functools.partial(export_pass, checkpoint, window, False)
    return describe_adapted(checkpoint, options, adapter, export, scratch)


class Forward:
    """It is compiled unless it is cached. The options are settled, and `adapter` stays apart."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: CompileOptions,
        window: int,
        threads: int = 0,
        adapter: Adapter | None = None,
    ) -> None:
        def write(output: Path) -> dict[str, Any]:
            arguments = prepare_pass(checkpoint, options, window, output.parent, adapter)
            with progress_bar(f"Compiling {checkpoint.name}", 1, "part"):
                report = compile_files(output=output, **arguments)
            return {"model": checkpoint.name, "report": report}

        key = fingerprint(checkpoint, options, window, "pass", adapter and adapter.structure)
        entry = cache.find_or_fill(key, write)
        self.report: dict[str, Any] = entry.details["report"]
        model = load(entry.path, threads)
        factors = derive_gains(model, adapter.to_inputs(self.report)) if adapter else {}
        self.call = model["main"].bind({"tokens": np.zeros(window, np.int32), **factors})
        self.vocabulary: int = self.call.results["logits"].shape[1]
        self.window, self._name = window, checkpoint.name

    def __call__(self, tokens: Tokens) -> Logits:
        """They last until the next call. No earlier position sees what pads a short window."""
        if (token := tokens.max()) >= self.vocabulary:
            raise Error(f"token {token} is outside the {self.vocabulary} tokens of {self._name}")
        window = self.call.inputs["tokens"]
        window[: len(tokens)], window[len(tokens) :] = tokens, -1
        return self.call()["logits"]
