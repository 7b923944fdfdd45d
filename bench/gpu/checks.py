"""The golden cases, the small models, odd shapes, and compute-sanitizer on some of those."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import harness
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

import quant_peft
from gpu import sanitizer
from gpu.bundle import Bundle, Job, Result, WrongResultError, require_close
from gpu.repeats import repeat
from quant_peft.support.paths import find_built
from timing import THREADS

TESTS = Path(__file__).resolve().parents[2] / "test"
TOLERANCE = 2e-5
MATMULS = [
    (1, 576, 100, "int4:group=128", np.float16),
    (3, 1001, 33, "int4", np.float32),
    (16, 2048, 272, "q4_0", ml_dtypes.bfloat16),
    (20, 200, 1001, "int8:group=20", np.float16),
    (64, 1500, 260, "int4:group=128", np.float16),
    (130, 1100, 132, "int8", ml_dtypes.bfloat16),
    (257, 384, 520, "int4:group=64", np.float32),
    (2, 640, 48, "int4:group=128:asym:scale=f16", np.float16),
    (70, 300, 96, "int8:group=64:asym", ml_dtypes.bfloat16),
    (17, 260, 80, "q4_1", np.float16),
    (66, 500, 72, "nf4", ml_dtypes.bfloat16),
]
BYTE_MATMULS = [(1, 1056, 100, "q4_0"), (5, 300, 40, "q4_1"), (70, 1100, 132, "int8:group=64")]
"""With int8 activations."""
CONTRACTIONS = [(130, 300, 70, np.float32), (16, 5000, 40, np.float32), (64, 200, 96, np.float16)]
ATTENTION = [(4, 700, 64, ml_dtypes.bfloat16), (70, 150, 128, np.float16), (35, 90, 40, np.float32)]
CALLS = 50


class NotRunError(quant_peft.Error):
    """Ends a route of a golden case once it is compiled."""


def name_program(text: str, weights: Mapping[str, Any], flags: Sequence[str]) -> str:
    stored = b"".join(weights[name].tobytes() for name in sorted(weights))
    return (
        "golden-"
        + hashlib.sha256(f"{text}{sorted(weights)}{flags}".encode() + stored).hexdigest()[:20]
    )


def list_golden_cases(folder: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """With their tensors. Checkpoints are quantized on the host, so those cases are left out."""
    for index in sorted(folder.glob("*.json")):
        tensors = load_file(index.with_suffix(".safetensors"))
        yield from (
            (case | {"name": f"golden-{index.stem}/{case['name']}"}, tensors)
            for case in json.loads(index.read_text())
            if case["op"] in harness.WRITERS
        )


def list_bundled_golden_cases(bundle: Bundle) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    return list(list_golden_cases(bundle.folder / "golden"))[:: 40 if bundle.is_rehearsal else 1]


def prepare_golden(bundle: Bundle) -> None:
    def store(text: str, weights: Mapping[str, Any], flags: Sequence[str], _: Path) -> None:
        name = name_program(text, weights, flags)
        try:
            bundle.compile(name, text, flags, weights)
        except quant_peft.CompileError as error:
            (bundle.folder / f"{name}.error").write_text(str(error))
        raise NotRunError

    def compile_routes(case: dict[str, Any], tensors: dict[str, Any]) -> None:
        inputs, expected = (
            {role: tensors[name] for role, name in case[key].items()}
            for key in ("inputs", "expected")
        )
        for route in harness.list_routes(case, inputs, expected, [], store).values():
            try:
                route(bundle.folder)
            except NotRunError:
                continue

    shutil.copytree(TESTS / "golden/cases", bundle.folder / "golden")
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda pair: compile_routes(*pair), list_bundled_golden_cases(bundle)))


def run_golden(bundle: Bundle, case: dict[str, Any], tensors: dict[str, Any]) -> list[Result]:
    def fetch(text: str, weights: Mapping[str, Any], flags: Sequence[str], _: Path) -> Path:
        program = bundle.locate(name_program(text, weights, flags))
        if not program.exists():
            raise quant_peft.CompileError(program.with_suffix(".error").read_text())
        return program

    verdict, why = harness.run_case(case, tensors, [], fetch)
    if verdict != "pass":
        raise WrongResultError(why)
    return []


def store_data(
    bundle: Bundle, name: str, inputs: Mapping[str, Any], expected: Mapping[str, Any]
) -> None:
    quant_peft.save_weights(inputs, bundle.folder / f"{name}.inputs")
    quant_peft.save_weights(expected, bundle.folder / f"{name}.expected")


def prepare_models(bundle: Bundle) -> None:
    for folder in sorted(path.parent for path in TESTS.glob("models/*/model.mlir")):
        recorded = load_file(folder / "expected.safetensors")
        variants = {"": [], "int4/": ["--quantize=int4"]}
        for prefix, flags in variants.items():
            names = [name for name in recorded if "int4/" not in name and prefix + name in recorded]
            if names and (not bundle.is_rehearsal or folder.name in ("mlp", "gemma_decode")):
                name = f"model-{folder.name}{'-int4' * bool(prefix)}"
                bundle.compile(
                    name, (folder / "model.mlir").read_text(), flags, folder / "weights.safetensors"
                )
                store_data(
                    bundle,
                    name,
                    load_file(folder / "inputs.safetensors"),
                    {key: recorded[prefix + key] for key in names},
                )


def prepare_shapes(bundle: Bundle) -> None:
    from helpers.attention import attend, write
    from helpers.handwritten import main, tensor
    from helpers.int_dense import Layer
    from helpers.reference import in_groups, round_q8

    rng, count = np.random.default_rng(0), 1 if bundle.is_rehearsal else None
    for (rows, depth, columns, scheme, dtype), chip in itertools.product(
        MATMULS[:count], bundle.list_chips()
    ):
        name, layer = f"shape-{depth}x{columns}-{rows}-{chip}", Layer(rng, scheme, depth, columns)
        x = rng.standard_normal((rows, depth)).astype(dtype)
        bundle.compile(name, layer.write(rows, x.dtype), weights=layer.weights, chip=chip)
        store_data(bundle, name, {"x": x}, {"output": layer.apply(x)})
    for rows, depth, columns, scheme in BYTE_MATMULS[:count]:
        name, layer = f"shape-bytes-{rows}-{bundle.chip}", Layer(rng, scheme, depth, columns)
        x = rng.standard_normal((rows, depth), np.float32)
        bundle.compile(name, layer.write(rows, x.dtype, "int8_activations"), weights=layer.weights)
        store_data(bundle, name, {"x": x}, {"output": layer.apply(in_groups(x, [1], 32, round_q8))})
    for rows, depth, columns, dtype in CONTRACTIONS[:count]:
        name, shapes = f"shape-floats-{rows}-{bundle.chip}", [(depth, rows), (depth, columns)]
        x, w = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
        types, y = [tensor(shape, dtype) for shape in shapes], tensor((rows, columns), "f32")
        body = f'%r0 = quant_peft.einsum "km,kn->mn" %x, %w : ({", ".join(types)}) -> {y}'
        bundle.compile(name, main(dict(zip("xw", types, strict=True)), [y], body))
        store_data(bundle, name, {"x": x, "w": w}, {"output": x.T.astype(float) @ w.astype(float)})
    for rows, keys, size, dtype in ATTENTION[:count]:
        name = f"shape-attention-{rows}x{keys}"
        inputs = {
            role: rng.standard_normal((2, n, size)).astype(dtype)
            for role, n in zip("qkv", (rows, keys, keys), strict=True)
        }
        inputs["m"] = np.tile(np.tri(rows, keys, keys // 2, bool), (2, 1, 1))
        bundle.compile(name, write({role: x.shape for role, x in inputs.items()}, inputs, 0.125))
        store_data(bundle, name, inputs, {"output": attend(**inputs, scale=0.125)})


def compare(bundle: Bundle, name: str) -> list[Result]:
    function, inputs = bundle.load(name)["main"], load_file(bundle.folder / f"{name}.inputs")
    call = function.bind(inputs)
    call()
    for key, expected in load_file(bundle.folder / f"{name}.expected").items():
        require_close(
            key, call.results[key].astype(np.float64), expected.astype(np.float64), TOLERANCE
        )
    if name.startswith("model"):  # Some update their inputs.
        return []
    return [repeat(function, inputs, 2 if bundle.is_rehearsal else CALLS)]


def spell_command(bundle: Bundle, name: str) -> list[object]:
    inputs, output = (bundle.folder / f"{name}.{end}" for end in ("inputs", "out"))
    return [find_built("bin/quant-peft-run"), bundle.locate(name), "--inputs", inputs, "-o", output]


def prepare(bundle: Bundle) -> None:
    prepare_golden(bundle)
    prepare_models(bundle)
    prepare_shapes(bundle)


def list_jobs(bundle: Bundle) -> Iterator[Job]:
    for case, tensors in list_bundled_golden_cases(bundle):
        yield case["name"], partial(run_golden, bundle, case, tensors)
    names = sorted(path.stem for path in bundle.folder.glob("*.expected"))
    yield from ((name, partial(compare, bundle, name)) for name in names)
    small = {
        name: spell_command(bundle, name)
        for name in names
        if "attention" in name or name.endswith((bundle.chip, "decode"))
    }
    yield from ((tool, partial(sanitizer.run, bundle, tool, small)) for tool in sanitizer.TOOLS)
