"""Rehearsals of the GPU bundle on the emulator."""

import json
import os
import subprocess
import sys

import pytest

from conftest import ROOT


def write_bundle(tmp_path, *flags):
    command = [ROOT / "bench/gpu-bundle", tmp_path / "bundle", "--rehearsal", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (tmp_path / "bundle").rename(tmp_path / "moved away")


def run(tmp_path, *flags, **variables):
    """It sees nothing of the checkout but the emulator."""
    variables |= {"PYTHON": sys.executable, "PATH": "/usr/bin:/bin"}
    variables["QUANT_PEFT_CUDA_DRIVER"] = os.environ["QUANT_PEFT_CUDA_DRIVER"]
    command = [tmp_path / "moved away/run", *flags]
    return subprocess.run(command, capture_output=True, text=True, env=variables, cwd=tmp_path)


def rehearse(tmp_path, *flags, seconds=420):
    write_bundle(tmp_path, *flags)
    done = run(tmp_path, f"--seconds={seconds}")
    assert done.returncode == 0 and " 0 failed" in done.stdout, done.stdout + done.stderr
    return done.stdout, json.loads((tmp_path / "gpu.json").read_text())


def test_checks(tmp_path):
    output, rows = rehearse(tmp_path, "--only", "checks")
    assert "cases pass" in output and "7 passed" in output and rows == []
    done = run(tmp_path, "--only=mlp", QUANT_PEFT_EMULATED_FAILURE="cuGraphLaunch=719")
    assert done.returncode == 1 and "Failed: model-mlp, model-mlp-int4" in done.stdout
    assert "0 passed, 0 failed, 9 not run" in run(tmp_path, "--seconds=0").stdout


@pytest.mark.full
def test_timing(tmp_path):
    _, rows = rehearse(tmp_path, "--only", "matmul", "decode", "train", "ops", seconds=3000)
    cases = {"int4-f16-256x64-1", "1b-decode", "135m-train", "magnitude-prune"}
    assert cases <= {row["case"] for row in rows}
    assert {*rows[0]} == {"case", "unit", "ours", "peer", "peer_name", "ratio", "target"}


@pytest.mark.full
def test_tuning_writes_a_table_that_compiles(build, tmp_path):
    rehearse(tmp_path, "--tune")
    table = tmp_path / "CudaTiles.txt"
    assert "# sm_90a is measured" in table.read_text()
    for chip in "sm_80", "sm_90a":
        build("func.func @main() { return }", chip=chip, flags=[f"--tiles={table}"])
