"""Fine-tuning SmolLM2-135M, against PyTorch with PEFT in f32 on the same threads.

Both train adapters of rank 8 on all linear layers of the blocks, with AdamW, on this project's
docs. Our layers are in q4_0 and our vocabulary table in int8, with the default arithmetic. The peer
has the same values as floats. Memory is the peak resident size of a process that loads and trains.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

import quant_peft
import train_steps
from quant_peft.checkpoints.layers import index_adapters, name_factor
from quant_peft.checkpoints.text import load_tokenizer
from quant_peft.language import Checkpoint, CompileOptions, open_checkpoint
from quant_peft.training import TrainingProgram, compile_training
from quant_peft.training.windows import Window, limit_call, pack_windows
from timing import THREADS, Row, time_interleaved
from train_steps import TOKENS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = "PyTorch with PEFT, f32"
SPEED_TARGET, MEMORY_TARGET, PACKING_TARGET, MOST_GROWTH = 2.3, 2.5, 0.85, 10
CHECKED_STEPS, TOLERANCE = 50, 0.01
LONG = 4096


@dataclass(frozen=True)
class Figures:
    megabytes: float
    rate: float
    losses: list[float]


def write_dequantized(checkpoint: Checkpoint, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32
    )
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if "embed_tokens" in name:
            scale = 127 * (1 / abs(weight).max(1, keepdims=True))
            weight[...] = np.rint(weight * scale) / scale
        elif weight.ndim == 2:
            weight[...] = gguf.dequantize(gguf.quantize(weight, q4_0), q4_0)
    model.save_pretrained(folder)


def compare_losses(got: Sequence[float], expected: Sequence[float], tolerance: float) -> float:
    """Returns the largest relative difference."""
    worst = float(np.abs(np.divide(got, expected) - 1).max())
    if not worst <= tolerance:
        raise RuntimeError(f"the losses are {got}, and should be {expected}")
    return worst


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.checkpoint, self.scratch, self.peer = open_checkpoint(MODEL), scratch, scratch / "peer"
        pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
        text = "".join(page.read_text(encoding="utf-8") for page in pages)
        self.text = np.array(load_tokenizer(self.checkpoint).encode(text).ids, np.int32)
        write_dequantized(self.checkpoint, self.peer)

    def compile(self, context: int) -> TrainingProgram:
        recipe = dataclasses.replace(train_steps.RECIPE, context=context)
        return compile_training(self.checkpoint, CompileOptions("q4_0"), recipe)

    def start(self) -> quant_peft.Trainer:
        return quant_peft.Trainer(quant_peft.load(self.compile(TOKENS).path, THREADS))

    def cut(self, lengths: Sequence[int]) -> list[NDArray[np.int32]]:
        """Each piece has one more token, which is only a target."""
        ends = np.cumsum(lengths)
        return [self.text[end - n : end + 1] for end, n in zip(ends, lengths, strict=True)]

    def measure_apart(self, model: Path, tokens: int, steps: int, *flags: str) -> Figures:
        np.save(path := self.scratch / "text.npy", self.text[: tokens + 1])
        command = sys.executable, train_steps.__file__, *map(str, (model, path, steps, *flags))
        return Figures(**json.loads(subprocess.check_output(command)))

    def speed(self) -> Iterator[Row]:
        trainer, model = self.start(), train_steps.load_peer(self.peer)
        for name, site in index_adapters(self.compile(TOKENS).report).items():
            first = model.get_parameter(f"base_model.model.{name}.lora_A.default.weight")
            first.data.copy_(torch.from_numpy(trainer.parameters[name_factor(site, "a")].read().T))
        steps = train_steps.bind_ours(trainer), train_steps.bind_peer(model)
        texts = self.cut([TOKENS] * CHECKED_STEPS)
        got, expected = ([step(text) for text in texts] for step in steps)
        note = f"{CHECKED_STEPS} losses within {compare_losses(got, expected, TOLERANCE):.2%}"
        seconds = time_interleaved(*([partial(step, text) for text in texts] for step in steps))
        ours, peer = (TOKENS / each for each in seconds)
        yield Row("speed", "tok/s", ours, peer, PEER, ours / peer, SPEED_TARGET, note)

    def memory(self) -> Iterator[Row]:
        models = self.compile(TOKENS).path, self.peer
        ours, peer = (self.measure_apart(model, TOKENS, 3).megabytes for model in models)
        yield Row("memory", "MB", ours, peer, PEER, peer / ours, MEMORY_TARGET)

    def long_context(self) -> Iterator[Row]:
        """The peer has its best setting for each figure."""
        ours = self.measure_apart(self.compile(LONG).path, LONG, 2)
        peers = {
            PEER: self.measure_apart(self.peer, LONG, 2),
            f"{PEER}, gradient checkpointing": self.measure_apart(
                self.peer, LONG, 2, "--recompute"
            ),
        }
        compare_losses(ours.losses, peers[PEER].losses, TOLERANCE)
        peer, name = min((each.megabytes, name) for name, each in peers.items())
        own = ours.megabytes
        yield Row(f"memory-{LONG}", "MB", own, peer, name, peer / own, MEMORY_TARGET)
        peer, name = max((each.rate, name) for name, each in peers.items())
        yield Row(f"speed-{LONG}", "tok/s", ours.rate, peer, name, ours.rate / peer, 1)

    def growth(self) -> Iterator[Row]:
        """With one program, so that recomputing does not count."""
        path = self.compile(8000).path
        short, long = (self.measure_apart(path, tokens, 1).megabytes for tokens in (800, 8000))
        yield Row("growth-8000", "MB", long, short, "800 tokens", short / long, 1 / MOST_GROWTH)

    def packing(self) -> Iterator[Row]:
        """Records of 8 to 120 tokens, as many in a step as `finetune` takes."""
        lengths = np.random.default_rng(0).integers(8, 121, (9, TOKENS // 64))
        records = iter(Window(text[:-1], text[1:]) for text in self.cut(lengths.ravel().tolist()))
        batches = [[next(records) for _ in row] for row in lengths]

        def step(trainer: quant_peft.Trainer, limit: int, batch: list[Window]) -> float:
            for inputs in pack_windows(batch, limit, trainer.model["accumulate"]):
                trainer.accumulate(inputs)
            return trainer.update().loss

        packed, alone = (
            partial(step, self.start(), limit_call(TOKENS)),
            partial(step, self.start(), 0),
        )
        worst = compare_losses([*map(packed, batches)], [*map(alone, batches)], TOLERANCE)
        whole = partial(train_steps.bind_ours(self.start()), self.text[: TOKENS + 1])
        seconds = time_interleaved([lambda: [*map(packed, batches)]], [whole])
        ours, peer = lengths.sum() / seconds[0], TOKENS / seconds[1]
        note = f"losses within {worst:.2%} of unpacked ones"
        yield Row("packing", "tok/s", ours, peer, "full windows", ours / peer, PACKING_TARGET, note)


CASES = {
    ("speed",): Bench.speed,
    ("memory",): Bench.memory,
    (f"memory-{LONG}", f"speed-{LONG}"): Bench.long_context,
    ("growth-8000",): Bench.growth,
    ("packing",): Bench.packing,
}


def run(only: re.Pattern[str]) -> Iterator[Row]:
    if chosen := [case for names, case in CASES.items() if any(map(only.search, names))]:
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(Path(scratch))
            for case in chosen:
                yield from (row for row in case(bench) if only.search(row.case))
