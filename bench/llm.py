"""Whole models against llama.cpp: the same file, int8 activations and an f16 cache on both sides.

llama.cpp runs with and without its flash attention, and each figure takes the better of the two.
"""

import contextlib
import importlib.metadata
import itertools
import math
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import quant_peft
from llm_engines import Engine, Turn, load_ours, load_peer
from llm_models import CONFIGS, draw_tokens, find_model
from processes import in_own_process
from quant_peft.language import CompileOptions, compile_checkpoint, open_checkpoint
from quant_peft.support.paths import find_built
from timing import SETTLE_SECONDS, THREADS, Row

PEER = f"llama.cpp (llama-cpp-python {importlib.metadata.version('llama_cpp_python')})"
OPTIONS = CompileOptions(activations="int8", cache_type="f16")
GENERATED = 64


@dataclass(frozen=True)
class Workload:
    kind: str
    targets: tuple[float, float]
    """For prefill and for decode."""
    prompt: int = 256
    rounds: int = 5

    def name_case(self, size: str, figure: str) -> str:
        kind = "" if self.kind == "q4_0" else f"-{self.kind}"
        length = "" if self.prompt == Workload.prompt else f"-{self.prompt + GENERATED}"
        return f"{size}{kind}-{figure}{length}"


WORKLOADS = (
    Workload("q4_0", (1.6, 1.25)),
    Workload("q4_0", (1.25, 1.25), 2048 - GENERATED, 3),
    Workload("q4_k_m", (1.9, 1.4)),
    Workload("iq4_xs", (1.5, 1.5)),
)
CASES = (
    *itertools.product(CONFIGS, WORKLOADS),
    *((size, Workload("q4_0", (1.8, 1.3))) for size in ("moe", "hybrid")),
)
SMALL_TARGETS = {"135m-prefill": 2.6, "135m-decode": 2.5}
"""Where the kernels around the matmuls count most."""
RATE_TARGET = 0.75
"""Decoding at this share of the memory's rate is fast enough, whatever the peer does."""
TOLERANCE = 0.05
"""Of the logits' norm. Each side rounds activations and attention in its own way."""
FIGURES = "prefill", "decode", "memory"


def take_turns(compiled: Path, model: Path, tokens: list[int], rounds: int) -> list[list[Turn]]:
    """Ours, and then the peer's in each setting."""
    sides: list[tuple[Any, ...]] = [(load_ours, compiled)]
    sides += [(load_peer, model, len(tokens), flash) for flash in (False, True)]
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(in_own_process(Engine, *side)) for side in sides]
        ours, *peers = (engine.take_turn(tokens[:80], tokens[80:84]).logits for engine in engines)
        turns: list[list[Turn]] = [[] for _ in engines]
        for _ in range(rounds):
            for engine, own in zip(engines, turns, strict=True):
                time.sleep(SETTLE_SECONDS)
                own.append(engine.take_turn(tokens[:-GENERATED], tokens[-GENERATED:]))
    for got, expected in (ours, peers[0]), (turns[0][0].logits, turns[1][0].logits):
        if not (error := np.linalg.norm(got - expected) / np.linalg.norm(expected)) < TOLERANCE:
            raise RuntimeError(f"the logits differ from llama.cpp's by {error:.1%}")
    return turns


def measure_memory_rate() -> float:
    """In bytes per second, as the profile gives it."""
    with tempfile.TemporaryDirectory() as scratch:
        source, model, inputs = (Path(scratch, name) for name in ("m.mlir", "m.qpf", "inputs"))
        source.write_text("func.func @main() { return }")
        quant_peft.compile_files(source, model)
        quant_peft.save_weights({}, inputs)
        flags = ["--inputs", str(inputs), "--profile", f"--threads={THREADS}"]
        profile = subprocess.check_output([find_built("bin/quant-peft-run"), model, *flags])
    return float(re.findall(rb"Memory reads at (\S+) GB/s", profile)[0]) * 1e9


def count_step_bytes(config: dict[str, Any], report: dict[str, Any], positions: int) -> float:
    """The weights that a token needs, and its keys and values. A recurrent state is left out."""
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    kinds = config.get("layer_types") or []
    layers = config["num_hidden_layers"] - kinds.count("linear_attention")
    stored = report["packed_bytes"]
    for stack in (row for row in report["layers"] if row["kind"] == "experts"):
        unread = 1 - config["num_experts_per_tok"] / stack["shape"][0]
        stored -= unread * math.prod(stack["shape"]) * stack["bits_per_weight"] / 8
    return stored + positions * layers * 4 * config["num_key_value_heads"] * head


def measure(size: str, workload: Workload) -> Iterator[Row]:
    model = find_model(size, workload.kind)
    compiled = compile_checkpoint(checkpoint := open_checkpoint(model), OPTIONS)
    length = workload.prompt + GENERATED
    tokens = draw_tokens(size, checkpoint.config["vocab_size"], length)
    turns = take_turns(compiled.path, model, tokens, workload.rounds)
    for figure, target in zip(FIGURES, workload.targets, strict=False):
        ours, *peers = (statistics.median(getattr(t, figure) for t in side) for side in turns)
        peer, case = max(peers), workload.name_case(size, figure)
        target = SMALL_TARGETS.get(case, target)
        if figure == "decode":
            report, positions = compiled.details["report"], length - GENERATED // 2
            limit = measure_memory_rate() / count_step_bytes(checkpoint.config, report, positions)
            yield Row(f"{case}-rate", "tok/s", ours, limit, "memory", ours / limit, None)
            if case in SMALL_TARGETS:
                target = min(target, round(RATE_TARGET * limit / peer, 2))
        yield Row(case, "tok/s", ours, peer, PEER, ours / peer, target)
    ours, *peers = (side[-1].megabytes for side in turns)
    yield Row(
        workload.name_case(size, "memory"), "MB", ours, min(peers), PEER, min(peers) / ours, 1.0
    )


def run(only: re.Pattern[str]) -> Iterator[Row]:
    for size, workload in CASES:
        if any(only.search(workload.name_case(size, figure)) for figure in FIGURES):
            yield from (row for row in measure(size, workload) if only.search(row.case))
