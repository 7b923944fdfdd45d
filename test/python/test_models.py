"""Exported models through the command line, against what JAX and gemma.peft recorded."""

import platform

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import quant_peft
from conftest import CHIPS, MODELS, ROOT, run_tool
from reference import assert_close

NAMES = sorted(path.name for path in MODELS.iterdir() if path.is_dir())
VARIANTS = {"int4/": "--quantize=int4", "fake_int4/": "--simulate=int4"}


def run_model(folder, name, *flags, file="model.mlir", threads=2):
    model, compiled, results = MODELS / name, folder / "model.qpf", folder / "results.safetensors"
    done = run_tool(
        "compile", model / file, "--weights", model / "weights.safetensors", *flags, "-o", compiled
    )
    assert done.returncode == 0, done.stderr
    done = run_tool(
        "run",
        compiled,
        "--inputs",
        model / "inputs.safetensors",
        "-o",
        results,
        f"--threads={threads}",
    )
    assert done.returncode == 0, done.stderr
    return load_file(results)


def check(results, name, prefix=""):
    recorded = load_file(MODELS / name / "expected.safetensors")
    assert results.keys() == {key for key in recorded if not key.startswith(tuple(VARIANTS))}
    for key, value in results.items():
        assert value.dtype == recorded[prefix + key].dtype
        assert_close(value, recorded[prefix + key])


@pytest.mark.parametrize("file", ["model.mlir", "model.generic.mlir"])
@pytest.mark.parametrize("name", NAMES)
def test_float(tmp_path, name, file):
    check(run_model(tmp_path, name, file=file), name)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", NAMES)
def test_float_on_a_gpu(tmp_path, name, chip):
    check(run_model(tmp_path, name, "--target=cuda", f"--gpu={chip}"), name)


@pytest.mark.parametrize("lowering", [[], ["--plain"], ["--target=cuda"]])
@pytest.mark.parametrize("prefix", VARIANTS)
@pytest.mark.parametrize("name", ["small_module", "mlp"])
def test_int4(tmp_path, name, prefix, lowering):
    check(run_model(tmp_path, name, VARIANTS[prefix], *lowering), name, prefix)


@pytest.mark.parametrize("name", ["gpt2_tiny", "gemma_prefill"])
def test_tuned_plain_and_simulated_agree(tmp_path, name):
    plain = run_model(tmp_path, name, "--quantize=q4_0", "--plain")
    for flags in "--quantize=q4_0", "--simulate=q4_0", "--quantize=q4_0 --target=cuda --gpu=sm_90a":
        for key, value in run_model(tmp_path, name, *flags.split()).items():
            assert_close(value, plain[key])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the files hold x86-64 code")
@pytest.mark.parametrize(
    "file", sorted((ROOT / "test/released").glob("*.qpf")), ids=lambda path: path.stem
)
def test_files_of_every_format_version_run(file):
    inputs = load_file(MODELS / "small_module/inputs.safetensors")
    check(quant_peft.load(file)(inputs), "small_module", "int4/")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
def test_a_released_tiled_file_runs():
    got = quant_peft.load(ROOT / "test/released/tiled/version-4.qpf")(key=np.uint32([0, 42]))
    np.testing.assert_array_equal(got, jax.random.uniform(jax.random.key(42), (20, 300)))
