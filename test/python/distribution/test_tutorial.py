"""Runs the code blocks of docs/tutorial.md, and the README's layer before and after quantizing."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from helpers.environment import BUILD, ROOT

PROGRAM = ROOT / "examples/tutorial.mlir"
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
README = (ROOT / "README.md").read_text(encoding="utf-8")


def read_blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"```(\w+)\n(.*?)```", page, re.S)


def run_shell(commands, folder):
    """Runs them with the settings that the tutorial's indented blocks make."""
    environment = {"QUANT_PEFT_CUDA_DRIVER": str(BUILD / "test/libQuantPeftEmulator.so")}
    environment |= os.environ
    environment["PATH"] = f"{BUILD / 'bin'}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", commands],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, commands + done.stdout + done.stderr
    return done.stdout


def quantize_to_int4(values, axis):
    scale = np.float32(7) * (np.float32(1) / np.abs(values).max(axis, keepdims=True))
    return np.clip(np.rint(values * scale), -8, 7).astype(np.int8), scale


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Follows the page. Gives its folder and its Python variables."""
    folder, variables, output = tmp_path_factory.mktemp("tutorial"), {}, ""
    shutil.copy(PROGRAM, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.delitem(sys.modules, "kernels", raising=False)
        try:
            for language, code in read_blocks(TUTORIAL):
                if language == "sh":
                    output = run_shell(code, folder)
                elif language == "python":
                    exec(code, variables)
                elif language == "text":
                    assert code in output
                else:
                    assert language == "mlir"
        finally:
            sys.modules.pop("kernels", None)
    return folder, variables


@pytest.fixture(scope="module")
def expected(tutorial):
    inputs = load_file(tutorial[0] / "inputs.safetensors")
    noise = jax.random.uniform(jax.random.wrap_key_data(inputs["key"]), inputs["x"].shape)
    codes, scale = quantize_to_int4(inputs["x"] + np.asarray(noise), axis=1)
    rounded, bins = codes / scale, np.zeros((8, 4), np.float32)
    for (row, column), index in np.ndenumerate(inputs["indices"]):
        bins[row, index] += rounded[row, column]
    return {"codes": codes, "scale": scale, "rounded": rounded, "bins": bins}


def test_the_page_shows_the_whole_program():
    shown = "\n".join(code for language, code in read_blocks(TUTORIAL) if language == "mlir")
    _title, program = PROGRAM.read_text(encoding="utf-8").split("\n", 1)
    assert shown == program


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("rows", "codes"),
        ("rows", "scale"),
        ("rows", "rounded"),
        ("bins", "bins"),
        ("gpu-bins", "bins"),
    ],
)
def test_a_compiled_result(tutorial, expected, file, name):
    result = load_file(tutorial[0] / f"{file}.safetensors")[name]
    np.testing.assert_array_equal(result, expected[name], strict=True)


@pytest.mark.parametrize("name", ["codes", "scale", "rounded"])
def test_a_result_of_pallas(tutorial, expected, name):
    result = np.asarray(tutorial[1][f"pallas_{name}"])
    np.testing.assert_array_equal(result, expected[name], strict=True)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("plan.mlir", "needs indices in [0, 4) on axis 1"),
        ("nvvm.mlir", "nvvm.kernel"),
        ("tutorial.ptx", ".entry scatter"),
        ("kernels.py", "pl.pallas_call"),
    ],
)
def test_what_a_written_file_holds(tutorial, file, content):
    assert content in (tutorial[0] / file).read_text(encoding="utf-8")


def test_the_whole_program_translates_to_pallas(tutorial):
    module = run_shell("quant-peft-translate --to-pallas tutorial.mlir", tutorial[0])
    assert 'FUNCTIONS = {"round_rows": round_rows, "main": main}' in module


def test_the_layer_in_the_readme(tmp_path):
    before, after = (code for language, code in read_blocks(README) if language == "mlir")
    (command,) = re.findall(r"`(quant-peft-opt .*?)`", README)
    (tmp_path / "before.mlir").write_text(before, encoding="utf-8")
    printed = run_shell(f"{command} before.mlir -o after.mlir; cat after.mlir", tmp_path)
    assert "{\n" + textwrap.indent(after, "    ") + "  }\n" in printed

    random = np.random.default_rng(0)
    x, weights = (random.standard_normal(shape, np.float32) for shape in [(1, 64), (64, 8)])
    save_file({"Dense_0/kernel": weights}, tmp_path / "weights.safetensors")
    save_file({"arg0": x}, tmp_path / "x.safetensors")
    run_shell(
        "quant-peft-compile after.mlir --weights weights.safetensors -o layer.qpf\n"
        "quant-peft-run layer.qpf --inputs x.safetensors -o y.safetensors",
        tmp_path,
    )
    codes, scale = quantize_to_int4(weights, axis=0)
    y = load_file(tmp_path / "y.safetensors")["output"]
    np.testing.assert_allclose(y, x @ (codes / scale), atol=1e-5)
