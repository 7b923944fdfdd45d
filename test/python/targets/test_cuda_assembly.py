"""What ptxas makes of the hot kernels, at the sizes of real models."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import quant_peft
from helpers.attention import write as write_attention
from helpers.environment import ALL_CHIPS, CHIPS, MODELS
from helpers.handwritten import BF16, F16, F32, main, tensor

each_chip = pytest.mark.parametrize(
    "chip",
    [pytest.param(chip, marks=[pytest.mark.full] * (chip not in CHIPS)) for chip in ALL_CHIPS],
)
PROCESSORS = {
    "sm_80": (108, 164, 2048),
    "sm_86": (82, 100, 1536),
    "sm_89": (128, 100, 1536),
    "sm_90a": (132, 228, 2048),
    "sm_120": (170, 100, 1536),
}
"""From NVIDIA's data sheets: how many, and the KiB of shared memory and the threads of each."""
H100_CLUSTERS = {
    1: [132, 132, 117, 120, 110, 102, 105, 120],
    2: [264, 264, 237, 248, 235, 234, 224, 240],
    3: [396, 396, 372, 368, 345, 372, 329, 360],
    4: [528, 528, 489, 496, 470, 474, 483, 496],
}
"""From cuOccupancyMaxActiveClusters: resident blocks, by blocks per processor and cluster size."""


def assemble(tmp_path, text, chip, *flags, **options):
    """The names of the kernels, none of which may spill or draw a warning."""
    source, ptx = tmp_path / "m.mlir", tmp_path / "m.ptx"
    source.write_text(text)
    flags = ["-S", "--target=cuda", f"--gpu={chip}", *flags]
    quant_peft.compile_files(source, ptx, flags=flags, **options)
    command = [Path(os.environ["CUDA_HOME"]) / "bin/ptxas", "-v", "-arch", chip, ptx]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and not re.search("warning|Performance Loss", done.stderr), (
        done.stderr
    )
    (tmp_path / "ptxas.log").write_text(done.stderr)
    reports = re.findall(r"for (\w+?)_\d+_\d+\n.* (\d+) bytes spill stores", done.stderr)
    assert [report for report in reports if report[1] != "0"] == []
    return {name for name, _ in reports}


@each_chip
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("int4:group=128", F16),
        ("q4_0", F16),
        ("int8", BF16),
        ("int4", F32),
        ("q4_k", F16),
        ("q4_0", "int8"),
        *(
            pytest.param(scheme, dtype, marks=pytest.mark.full)
            for scheme, dtype in [
                ("int4:group=128:asym:scale=f16", F16),
                ("int8:group=128:asym", BF16),
                ("q4_1", F16),
                ("nf4", F16),
                ("nf4", BF16),
                *((f"q{bits}_k", BF16) for bits in range(2, 7)),
                *((name, F16) for name in ("q5_0", "q5_1", "q6_k", "iq4_xs", "mxfp4", "nvfp4")),
                ("q5_k", F32),
            ]
        ),
    ],
)
@pytest.mark.parametrize("rows", ["?", 2048])
def test_matmuls(tmp_path, chip, scheme, dtype, rows):
    activations, dtype = (dtype, F32) if isinstance(dtype, str) else ("float", dtype)
    text = write_layer(rows, 4096, 14336, dtype)
    kernels = assemble(tmp_path, text, chip, quantize=scheme, activations=activations)
    assert f"matmul_{'wg' * ((chip, activations) == ('sm_90a', 'float'))}mma" in kernels


@each_chip
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 2048, 3072), (1, 14336, 4096), (16, 14336, 4096), (16, 4096, 4096), (64, 8192, 2048)],
)
def test_few_rows_take_one_wave(tmp_path, chip, rows, depth, columns):
    """Blocks that had to wait for others would double the time."""
    flags = "--quantize=int4:group=128", "--explain=generate"
    with pytest.warns(UserWarning) as remarks:
        assemble(tmp_path, write_layer(rows, depth, columns, F16), chip, *flags)
    text, log = str(remarks[0].message), (tmp_path / "ptxas.log").read_text()
    height, width, splits = read_numbers(r"has (\d+) rows and (\d+) col.* depth (\d+) ways", text)
    threads, shared = read_numbers(r"matmul\w+ has blocks of (\d+) threads, with (\d+) bytes", text)
    (registers,) = read_numbers(r"for matmul.*\n.*\n.*Used (\d+) registers", log)
    shared += rows * (depth * 2 + threads * width // 8) * ("uses direct" in text)

    processors, kibibytes, most_threads = PROCESSORS[chip]
    warps = 4 * (512 // (-(-registers // 8) * 8))
    each = min(warps * 32 // threads, most_threads // threads, kibibytes * 1024 // (shared + 1024))
    is_cluster = chip == "sm_90a" and splits > 1
    resident = H100_CLUSTERS[min(each, 4)][splits - 1] if is_cluster else processors * each
    assert -(-rows // height) * -(-columns // width) * splits <= resident


def read_numbers(pattern, text):
    return map(int, re.search(pattern, text).groups())


def write_layer(rows, depth, columns, dtype):
    shapes = (rows, depth), (depth, columns), (rows, columns)
    x, w, y = (tensor(shape, dtype) for shape in shapes)
    body = f"""%w = quant_peft.weight "w" : {w}
        %r0 = quant_peft.dense %x, %w : ({x}, {w}) -> {y}"""
    return main({"x": x}, [y], body)


@each_chip
@pytest.mark.parametrize(
    ("tokens", "size", "dtype"), [(1, 64, BF16), (512, 128, BF16), (512, 256, F16), (512, 128, F32)]
)
def test_attention(tmp_path, chip, tokens, size, dtype):
    cache = (8, 2048, size)
    shapes = {"q": (8, 4, tokens, size), "k": cache, "v": cache, "m": (8, 4, tokens, 2048)}
    inputs = {name: np.empty(0, bool if name == "m" else dtype) for name in shapes}
    text = write_attention(shapes, inputs, 0.1, soft_cap=50.0, hidden_score=-1e30)
    assert assemble(tmp_path, text, chip) == {"attention"}


@each_chip
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (64, F32),
        pytest.param(128, BF16, marks=pytest.mark.full),
        pytest.param(128, F32, marks=pytest.mark.full),
    ],
)
def test_attention_gradient(tmp_path, chip, size, dtype):
    cache = (8, 2048, size)
    shapes = {"q": (8, 4, 2048, size), "k": cache, "v": cache, "m": (8, 4, 2048, 2048)}
    inputs = {name: np.empty(0, bool if name == "m" else dtype) for name in shapes}
    kernels = assemble(tmp_path, write_attention(shapes, inputs, 0.1), chip, "--grad=wrt=q,k,v")
    assert any("gradient" in name for name in kernels)


@each_chip
def test_experts_and_recurrences(tmp_path, chip):
    x, w, y = (
        tensor(("?", 2048), BF16),
        tensor((64, 2048, 1536), BF16),
        tensor(("?", 8, 1536), BF16),
    )
    heads, decay, state = (
        tensor(shape, F32) for shape in ((1, "?", 16, 128), (1, "?", 16, 1, 1), (1, 16, 128, 128))
    )
    ids, erasure = tensor(("?", 8), "i32"), tensor((1, "?", 16), F32)
    body = f"""%w = quant_peft.weight "w" : {w}
        %r0 = quant_peft.experts %x, %w[%ids] : ({x}, {w}, {ids}) -> {y}
        %r1, %r2 = quant_peft.recurrence %q, %q, %q log_decay %g erasure %e from %s
            : ({heads}, {heads}, {heads}, {decay}, {state}, {erasure}) -> ({heads}, {state})"""
    text = main(
        {"x": x, "ids": ids, "q": heads, "g": decay, "e": erasure, "s": state},
        [y, heads, state],
        body,
    )
    assert assemble(tmp_path, text, chip, quantize="q4_0") > {
        "recurrence",
        f"matmul_{'wg' * (chip == 'sm_90a')}mma",
    }


@each_chip
def test_other_ops(tmp_path, chip):
    x, ids, key = (
        tensor((4096, 4096), F32),
        tensor((4096, 4096), "i64"),
        "tensor<!quant_peft.key<threefry>>",
    )
    body = f"""%r0 = quant_peft.simulate_quant int4 %x : {x}
        %r1 = quant_peft.simulate_quant q4_0 %x : {x}
        %r2 = quant_peft.normal %k : {key} -> {x}
        %r3 = quant_peft.scatter add %x into %x at %i axis 0 : {x}, {x}, {ids}
        %r4, %threshold = quant_peft.prune magnitude %x ratio 0.9 : {x}
        %r5 = quant_peft.dense %x, %x : ({x}, {x}) -> {x}"""
    kernels = assemble(tmp_path, main({"x": x, "i": ids, "k": key}, [x] * 6, body), chip)
    assert kernels >= {"groups", "elements", "scatter_claims", "histogram", "reduce", "contract"}


@each_chip
def test_a_whole_model(tmp_path, chip):
    folder = MODELS / "gemma_decode"
    flags = [f"--weights={folder / 'weights.safetensors'}", "--quantize=q4_0"]
    kernels = assemble(tmp_path, (folder / "model.mlir").read_text(), chip, *flags)
    assert kernels >= {"attention", "matmul_direct"}


def test_low_bits_are_never_stored_straight_from_float_arithmetic(tmp_path):
    """ptxas would convert the value. The emulator does as PTX says, and so cannot show that."""
    x, words, y = (tensor([1], dtype) for dtype in ("f32", "i32", "i8"))
    body = f"""%sum = arith.addf %x, %x : {x}
        %bits = arith.bitcast %sum : {x} to {words}
        %r0 = arith.trunci %bits : {words} to {y}"""
    assemble(tmp_path, main({"x": x}, [y], body), "sm_90a")
    ptx = (tmp_path / "m.ptx").read_text()
    assert re.search(r"mov\.b32\s+(%r\d+), \1;\s+st\.global\.b8\s+\[.*\], \1;", ptx)


def test_hopper_fences_its_loads_of_shared_memory(tmp_path):
    """The emulator cannot show a missing fence, so this reads the PTX."""
    assemble(tmp_path, write_layer(16, 14336, 1024, F16), "sm_90a", "--quantize=int4:group=128")
    ptx = (tmp_path / "m.ptx").read_text()
    steps = (
        r"ld\.shared\S*|fence\.proxy\.async|mbarrier\.arrive\.shared|barrier\.cluster\.arrive\S*"
    )
    order = " ".join(re.findall(steps, ptx))
    assert re.search(r"ld\.shared\S* fence\.proxy\.async mbarrier\.arrive", order)
    assert not re.search(r"ld\.shared\S* mbarrier\.arrive", order)
    assert re.search(r"ld\.shared::cluster\S* barrier\.cluster\.arrive;", order)
