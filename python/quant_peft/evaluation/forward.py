"""A compiled pass that gives the logits after every token of a window."""

from pathlib import Path
from typing import Any

import numpy as np

from quant_peft.compiler import compile_files
from quant_peft.errors import Error
from quant_peft.evaluation.scores import Logits
from quant_peft.language import Checkpoint, CompileOptions, cache
from quant_peft.language.corpus import Tokens
from quant_peft.language.exporting import export_pass
from quant_peft.language.fingerprint import fingerprint
from quant_peft.language.progress import progress_bar
from quant_peft.language.quantization import find_weights
from quant_peft.runtime import load


def prepare_pass(
    checkpoint: Checkpoint, options: CompileOptions, window: int
) -> tuple[Path, dict[str, Any]]:
    """The source and the other arguments for `compile_files`. The options are settled."""
    weights = find_weights(checkpoint, options)
    with progress_bar(f"Exporting {checkpoint.name}", 1, "step"):
        exported = export_pass(checkpoint, window)
    arguments = options.to_arguments(exported.details["table_layers"], checkpoint.is_quantized)
    return exported.path, {**arguments, "weights": weights}


class Forward:
    """It is compiled unless it is cached. The options are settled."""

    def __init__(
        self, checkpoint: Checkpoint, options: CompileOptions, window: int, threads: int = 0
    ) -> None:
        def write(output: Path) -> dict[str, Any]:
            source, arguments = prepare_pass(checkpoint, options, window)
            with progress_bar(f"Compiling {checkpoint.name}", 1, "step"):
                return {"report": compile_files(source, output, **arguments)}

        entry = cache.find_or_fill(fingerprint(checkpoint, options, window, "pass"), write)
        self.report: dict[str, Any] = entry.details["report"]
        self.call = load(entry.path, threads)["main"].bind(tokens=np.zeros(window, np.int32))
        self.vocabulary: int = self.call.results["logits"].shape[1]
        self.window, self._name = window, checkpoint.name

    def __call__(self, tokens: Tokens) -> Logits:
        """They last until the next call. No earlier position sees what pads a short window."""
        if (token := tokens.max()) >= self.vocabulary:
            raise Error(f"token {token} is outside the {self.vocabulary} tokens of {self._name}")
        self.call.inputs["tokens"][: len(tokens)] = tokens
        return self.call()["logits"]
