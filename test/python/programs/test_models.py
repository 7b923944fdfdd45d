"""Exported models through the command line, against what JAX and gemma.peft recorded."""

import pytest
from safetensors.numpy import load_file

from helpers.environment import ALL_CHIPS, MODELS, emulate, run_tool
from helpers.reference import assert_close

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


@pytest.mark.parametrize("chip", ALL_CHIPS)
@pytest.mark.parametrize("name", NAMES)
def test_float_on_a_gpu(tmp_path, monkeypatch, name, chip):
    emulate(monkeypatch, chip)
    check(run_model(tmp_path, name, "--target=cuda", f"--gpu={chip}"), name)


@pytest.mark.parametrize("name", NAMES)
def test_float_on_the_tiled_target(tmp_path, name):
    check(run_model(tmp_path, name, "--target=tiled"), name)


@pytest.mark.parametrize("lowering", [[], ["--plain"], ["--target=cuda"], ["--target=tiled"]])
@pytest.mark.parametrize("prefix", VARIANTS)
@pytest.mark.parametrize("name", ["small_module", "mlp"])
def test_int4(tmp_path, name, prefix, lowering):
    check(run_model(tmp_path, name, VARIANTS[prefix], *lowering), name, prefix)


@pytest.mark.parametrize(
    "name",
    [
        "gpt2_tiny",
        "gemma_prefill",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gpt2_scan", "gpt2_symbolic")),
    ],
)
def test_tuned_plain_and_simulated_agree(tmp_path, name):
    plain = run_model(tmp_path, name, "--quantize=q4_0", "--plain")
    for flags in "--quantize=q4_0", "--simulate=q4_0", "--quantize=q4_0 --target=cuda --gpu=sm_90a":
        for key, value in run_model(tmp_path, name, *flags.split()).items():
            assert_close(value, plain[key])


def test_a_symbolic_model_runs_at_other_sizes(build):
    """It is causal, so part of the recorded tokens gives part of the recorded logits."""
    folder = MODELS / "gpt2_symbolic"
    weights, inputs, expected = (
        load_file(folder / f"{name}.safetensors") for name in ("weights", "inputs", "expected")
    )
    model = build((folder / "model.mlir").read_text(), weights)
    for rows, length in ([1], 1), ([0, 1, 1, 0, 1], 5):
        got = model(tokens=inputs["tokens"][rows, :length])
        assert_close(got, expected["output"][rows, :length])
