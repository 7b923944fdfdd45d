"""Code for Arm, run by a cross-compiled runtime under qemu."""

import platform
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quant_peft
from helpers.environment import MODELS, ROOT
from helpers.random_layers import check_random_layer
from helpers.reference import assert_close
from helpers.scheme_layers import check_layer

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm is the host"),
]
CPUS = ["cortex-a53", "neoverse-n1", "neoverse-v1"]
"""Without dot products, with dotprod, and with i8mm too."""


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    program = tmp_path_factory.mktemp("arm") / "quant-peft-run"
    folders = "runtime", "lib/Support", "tools/quant-peft-run"
    sources = [file for folder in folders for file in (ROOT / folder).rglob("*.cpp")]
    flags = "-std=c++20", "-DXXH_INLINE_ALL", f"-I{ROOT}/include", "-idirafter", "/usr/include"
    subprocess.run(["aarch64-linux-gnu-g++", *flags, *sources, "-o", program], check=True)
    return program


def run(runner, cpu, model, inputs):
    results = model.with_suffix(".out")
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, runner, model]
    done = subprocess.run([*command, "--inputs", inputs, "-o", results], capture_output=True)
    if done.returncode:
        raise quant_peft.Error(done.stderr.decode())
    return load_file(results)


def compile_for(cpu, model, output, **options):
    return quant_peft.compile_files(model, output, **options | {"flags": [f"--cpu={cpu}"]})


@pytest.mark.parametrize("cpu", CPUS)
def test_kernels(runner, tmp_path, cpu):
    def build(text, weights, **options):
        model, stored, inputs, output = (tmp_path / name for name in ("m.mlir", "w", "x", "m.qpf"))
        model.write_text(text)
        quant_peft.save_weights(weights, stored)

        def call(**arrays):
            save_file({name: np.ascontiguousarray(x) for name, x in arrays.items()}, inputs)
            results = run(runner, "max", output, inputs)
            return results.get("output", dict(sorted(results.items())))

        call.report = compile_for(cpu, model, output, weights=stored, **options)
        return call

    for seed in range(30):
        check_random_layer(build, seed)
    for seed in range(22):
        check_layer(build, seed)

    for name in "llama_tiny", "gemma_decode":
        folder, output = MODELS / name, tmp_path / "model.qpf"
        compile_for(cpu, folder / "model.mlir", output, weights=folder / "weights.safetensors")
        expected = load_file(folder / "expected.safetensors")
        for key, value in run(runner, "max", output, folder / "inputs.safetensors").items():
            assert_close(value, expected[key])

    if cpu != CPUS[0]:
        with pytest.raises(quant_peft.Error, match="lacks: dotprod"):
            run(runner, CPUS[0], output, folder / "inputs.safetensors")


@pytest.mark.parametrize("cpu", CPUS)
def test_block_formats_equal_the_host_s_plain_lowering(runner, build, tmp_path, cpu):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((21, 512), (512, 40)))
    text = """func.func @main(%x: tensor<?x512xf32> loc("x")) -> tensor<?x40xf32> {
      %w = quant_peft.weight "w" : tensor<512x40xf32>
      %y = quant_peft.dense %x, %w : (tensor<?x512xf32>, tensor<512x40xf32>) -> tensor<?x40xf32>
      return %y : tensor<?x40xf32>
    }"""
    model, stored, inputs, output = (tmp_path / name for name in ("m.mlir", "w", "x", "m.qpf"))
    model.write_text(text)
    quant_peft.save_weights({"w": w}, stored)
    for scheme in "q2_k", "q4_k", "q5_k", "q6_k", "q5_1", "iq4_xs", "mxfp4", "nvfp4":
        options = {"quantize": scheme, "activations": "int8"}
        plain = build(text, stored, chip="", flags=["--plain"], **options)
        compile_for(cpu, model, output, weights=stored, **options)
        for rows in x[:1], x:
            save_file({"x": rows}, inputs)
            assert_close(run(runner, "max", output, inputs)["output"], plain(x=rows))
