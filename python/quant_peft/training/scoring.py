"""The loss of a model on data that an adapter was not trained on."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.compiler import compile_files
from quant_peft.errors import Error
from quant_peft.language.adapting import describe_adapted
from quant_peft.language.compilation import compile_checkpoint
from quant_peft.language.decoder import Decoder
from quant_peft.language.graphs import export_pass
from quant_peft.language.options import CompileOptions
from quant_peft.language.quantization import settle_options
from quant_peft.runtime.compiled import load
from quant_peft.support.progress import announcing
from quant_peft.training.data.reading import DataFile
from quant_peft.training.merge_sample import WrittenText
from quant_peft.training.preparation import HELD_OUT_WINDOWS, prepare_data
from quant_peft.training.run_folder import StoredRun
from quant_peft.training.windows import IGNORED, Window, digest_windows, pack_windows


@dataclass(frozen=True)
class Sample:
    description: str
    windows: Sequence[Window]


def read_sample(checkpoint: Checkpoint, path: Path) -> Sample:
    """The first windows of a file of any kind that `finetune` takes."""
    windows = prepare_data(checkpoint, [DataFile.read(path)], None, 0).windows
    return Sample(str(path), windows[:HELD_OUT_WINDOWS])


def recall_sample(checkpoint: Checkpoint, run: StoredRun) -> Sample | None:
    """What the run held out, if its files are still as they were.

    The run's folder holds none of its data, since people publish such folders.
    """
    if not run.files or not all(Path(path).is_file() for path in run.files):
        return None
    try:
        files = [DataFile.read(path) for path in run.files]
        data = prepare_data(checkpoint, files, run.settings["context"], run.held_out_windows)
    except (Error, OSError):
        return None
    is_same = data.held_out and digest_windows(data.held_out) == run.settings["held_out"]
    return Sample(f"the run's held-out part of {run.files[-1]}", data.held_out) if is_same else None


class _Writer:
    """Keeps the tokens that `WrittenText` draws."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.vocabulary = decoder, decoder.vocabulary
        self._texts: list[tuple[int, list[int]]] = []

    def start(self, prompt: Sequence[int]) -> None:
        self._texts.append((len(prompt), list(prompt)))
        self._decoder.position = 0
        if prompt:
            self._decoder.feed(prompt)

    def score(self, token: int) -> NDArray[np.float64]:
        self._texts[-1][1].append(token)
        logits = self._decoder.feed([token]).astype(np.float64)
        if not np.isfinite(logits).all():
            raise Error("the logits of the model with the adapter are not finite")
        shares = np.exp(logits - logits.max())
        return shares / shares.sum()

    def list_windows(self) -> list[Window]:
        texts = [(given, np.array(text, np.int32)) for given, text in self._texts]
        return [
            Window(text[:-1], np.where(np.arange(len(text) - 1) < given, IGNORED, text[1:]))
            for given, text in texts
            if len(text) > given + 1
        ]


def write_sample(
    checkpoint: Checkpoint, options: CompileOptions, adapter: Adapter, threads: int
) -> Sample:
    """What the adapted model writes, which is where any adapter shows what it has learned."""
    entry = compile_checkpoint(checkpoint, options, adapter=adapter)
    writer = _Writer(Decoder(load(entry.path, threads), adapter.to_inputs(entry.details["report"])))
    text = WrittenText(checkpoint)
    text.feed(writer)
    if not (windows := writer.list_windows()):
        raise Error("the model with the adapter writes nothing to judge on; give --held-out")
    return Sample(text.description, windows)


def measure_loss(
    checkpoint: Checkpoint,
    options: CompileOptions,
    sample: Sample,
    adapter: Adapter | None = None,
    threads: int = 0,
) -> float:
    """In nats for each target."""
    options = settle_options(checkpoint, options)
    export = functools.partial(export_pass, checkpoint, None, False)
    with tempfile.TemporaryDirectory() as scratch, announcing("Measuring the held-out loss"):
        arguments = describe_adapted(checkpoint, options, adapter, export, Path(scratch))
        arguments.get("lora", {}).pop("stored_gains", None)  # Few calls would share them.
        output = Path(scratch, "loss.qpf")
        report = compile_files(output=output, train={"only_evaluate": True}, **arguments)
        model = load(output, threads)
        function, total, count = model["evaluate"], 0.0, 0.0
        factors = adapter.to_inputs(report) if adapter else {}
        for inputs in pack_windows(sample.windows, 0, function):
            sums = function(inputs | factors)
            total, count = total + float(sums["loss"]), count + float(sums["count"])
    return total / count
