"""How the compiler's CPU time and peak memory grow with the depth of a model.

The model is a narrow transformer with a cache, so that the number of ops decides the cost, and not
the size of the weights. Its layers are unrolled in Python, or stacked for `scan`.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import quant_peft
from footprint import Usage, measure
from layers import LayerCache, attend, cache_shapes
from timing import Row

DEPTHS = 30, 100, 300
WIDTH, INNER, HEADS, TOKENS, CONTEXT = 64, 128, 4, 8, 32
SHAPES = {
    **dict.fromkeys(["q", "k", "v", "o"], (WIDTH, WIDTH)),
    **dict.fromkeys(["gate", "up"], (WIDTH, INNER)),
    "down": (INNER, WIDTH),
    **dict.fromkeys(["attention_norm", "mlp_norm"], (WIDTH,)),
}
TARGET = 0.8
"""A layer of a deep model may cost a quarter more than one of a shallow model."""


def normalize(x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def block(x: jax.Array, w: Any, start: jax.Array, cache: LayerCache) -> tuple[jax.Array, Any]:
    normed = normalize(x, w["attention_norm"])
    q, k, v = ((normed @ w[name]).reshape(TOKENS, HEADS, -1) for name in "qkv")
    mixed, cache = attend(q, k, v, start, cache)
    x += mixed @ w["o"]
    normed = normalize(x, w["mlp_norm"])
    return x + (jax.nn.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"], cache


def unrolled(params: Any, x: jax.Array, start: jax.Array, cache: Any) -> Any:
    updated = []
    for weights, layer_cache in zip(params["layers"], cache, strict=True):
        x, layer_cache = block(x, weights, start, layer_cache)
        updated.append(layer_cache)
    return x, updated


def stacked(params: Any, x: jax.Array, start: jax.Array, cache: Any) -> Any:
    return jax.lax.scan(lambda x, at: block(x, at[0], start, at[1]), x, (params["layers"], cache))


FORMS = {"unrolled": unrolled, "stacked": stacked}


def write_model(folder: Path, form: str, depth: int) -> tuple[Path, Path]:
    """The program and its weights."""
    random = np.random.default_rng(0)
    layers: Any = [
        {name: random.standard_normal(shape, np.float32) / 20 for name, shape in SHAPES.items()}
        for _ in range(depth)
    ]
    cache = cache_shapes(depth, HEADS, CONTEXT, WIDTH // HEADS)
    if form == "stacked":
        layers = {name: np.stack([layer[name] for layer in layers]) for name in SHAPES}
        cache = {k: jax.ShapeDtypeStruct((depth, *x.shape), x.dtype) for k, x in cache[0].items()}
    inputs = jax.ShapeDtypeStruct((TOKENS, WIDTH), jnp.float32), np.int32(0), cache
    model, weights = folder / "model.mlir", folder / "weights.safetensors"
    text = quant_peft.export(FORMS[form], {"layers": layers}, *inputs, donate=["cache"])
    model.write_text(text, encoding="utf-8")
    quant_peft.save_weights({"layers": layers}, weights)
    return model, weights


def measure_compile(form: str, depth: int) -> Usage:
    with tempfile.TemporaryDirectory() as scratch:
        model, weights = write_model(Path(scratch), form, depth)
        output, report_file = Path(scratch, "model.qpf"), Path(scratch, "report.json")
        flags = "--quantize=int4", "--report", report_file, "-o", output
        usage = measure("compile", model, "--weights", weights, *flags)
        report = json.loads(report_file.read_bytes())
    if report["packed_bytes"] > report["source_bytes"] / 4:
        raise RuntimeError(f"the {form} layers were not all quantized")
    return usage


def run(only: re.Pattern[str]) -> Iterator[Row]:
    for form in FORMS:
        shallow = None
        for depth in DEPTHS:
            cases = f"{form}-{depth}-time", f"{form}-{depth}-memory"
            if not any(map(only.search, cases)):
                continue
            shallow = shallow or measure_compile(form, DEPTHS[0])
            usage = shallow if depth == DEPTHS[0] else measure_compile(form, depth)
            figures = [
                ("s", usage.cpu_seconds, shallow.cpu_seconds),
                ("MB", usage.megabytes, shallow.megabytes),
            ]
            for case, (unit, ours, first) in zip(cases, figures, strict=True):
                if only.search(case):
                    linear, name = first * depth / DEPTHS[0], f"in proportion to {DEPTHS[0]} layers"
                    yield Row(case, unit, ours, linear, name, linear / ours, TARGET)
