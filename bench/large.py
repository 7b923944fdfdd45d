"""The memory that a model of eight billion weights takes, against the project's own limits.

It is a Qwen3 mixture with random bf16 weights, stored expert by expert. It needs 21 GB of disk.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import quant_peft
from timing import Row

WIDTH, INNER, LAYERS, EXPERTS, VOCABULARY, HEAD, CONTEXT = 2048, 1792, 22, 32, 65536, 128, 512
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "moe_intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": HEAD,
    "tie_word_embeddings": True,
}
CACHE_BYTES = LAYERS * 2 * 4 * HEAD * CONTEXT * 4
CASES = "8b-compile-memory", "8b-run-memory"
# Random tokens, so that every expert is read.
_RUNNING = f"""
import sys, numpy, quant_peft.language
decoder = quant_peft.language.Decoder(quant_peft.load(sys.argv[1]))
tokens = numpy.random.default_rng(0).integers({VOCABULARY}, size={CONTEXT}).tolist()
for piece in tokens[:-1], tokens[-1:]:
    assert numpy.isfinite(decoder.feed(piece)).all()
"""


def _list_layer_shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from ((f"{name}_layernorm", (WIDTH,)) for name in ("input", "post_attention"))
    yield from ((f"self_attn.{name}_norm", (HEAD,)) for name in "qk")
    yield from ((f"self_attn.{name}_proj", (WIDTH, WIDTH)) for name in "qo")
    yield from ((f"self_attn.{name}_proj", (4 * HEAD, WIDTH)) for name in "kv")
    yield "mlp.gate", (EXPERTS, WIDTH)
    for expert in range(EXPERTS):
        yield from ((f"mlp.experts.{expert}.{x}_proj", (INNER, WIDTH)) for x in ("gate", "up"))
        yield f"mlp.experts.{expert}.down_proj", (WIDTH, INNER)


def write_checkpoint(folder: Path) -> None:
    random = np.random.default_rng(0)
    # Each matrix is a window of one pool, since drawing them all would take minutes.
    pool = random.standard_normal(VOCABULARY * WIDTH + 1, np.float32) / 50
    pool = pool.astype(ml_dtypes.bfloat16)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, pool.dtype)
        start = random.integers(len(pool) - np.prod(shape))
        return pool[start : start + np.prod(shape)].reshape(shape)

    shards = [{"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}] + [
        {f"layers.{n}.{name}": shape for name, shape in _list_layer_shapes()} for n in range(LAYERS)
    ]
    places: dict[str, str] = {}
    for number, shapes in enumerate(shards):
        tensors = {f"model.{name}.weight": draw(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        places |= dict.fromkeys(tensors, f"{number}.safetensors")
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def _measure_peak(folder: Path, *arguments: str | Path) -> float:
    """In megabytes, of the largest process."""
    command = ["/usr/bin/time", "--format=%M", sys.executable, *map(str, arguments)]
    settings = os.environ | {"QUANT_PEFT_CACHE": str(folder / "cache")}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return int(done.stderr.split()[-1]) * 1024 / 1e6


def run(only: re.Pattern[str]) -> Iterator[Row]:
    if not any(map(only.search, CASES)):
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_checkpoint(folder)
        command = "-m", quant_peft.__name__, "compile", folder, f"--context={CONTEXT}"
        compiling = _measure_peak(folder, *command)
        output = max(folder.glob("cache/models/*.qpf"), key=os.path.getsize)
        running = _measure_peak(folder, "-c", _RUNNING, output)
        packed = output.stat().st_size / 1e6
    figures = [
        (compiling, 2 * packed, "twice the packed size"),
        (running, 1.15 * packed + CACHE_BYTES / 1e6, "1.15 x the packed size + cache"),
    ]
    for case, (ours, limit, name) in zip(CASES, figures, strict=True):
        if only.search(case):
            yield Row(case, "MB", ours, limit, name, limit / ours, 1.0)
