"""Rehearsals of the GPU bundle on the emulator."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from helpers.environment import EMULATOR, LLVM, ROOT

BUILDER = [ROOT / "bench/gpu-bundle"]
MOCK_SANITIZER = """#!/bin/bash
echo "$@" >>"$0.log"
while [[ $1 == --* ]]; do shift; done
exec "$@"
"""


def write_bundle(folder, *flags):
    command = [*BUILDER, folder / "bundle", "--rehearsal", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return (folder / "bundle").rename(folder / "moved away")


def start(bundle, folder, *flags, **variables):
    """It sees nothing of the checkout but the emulator."""
    usual = {"PYTHON": sys.executable, "PATH": "/usr/bin:/bin"}
    usual["QUANT_PEFT_CUDA_DRIVER"] = os.environ["QUANT_PEFT_CUDA_DRIVER"]
    return subprocess.Popen(
        [bundle / "run", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=usual | {name: str(value) for name, value in variables.items()},
        cwd=folder,
    )


def run(bundle, folder, *flags, **variables):
    with start(bundle, folder, *flags, **variables) as process:
        output = process.communicate()[0]
    return process.returncode, output


def read_cases(folder):
    return [json.loads(line) for line in (folder / "cases.jsonl").read_text().splitlines()]


def read_outcomes(folder):
    return [case["outcome"] for case in read_cases(folder)]


def rehearse(tmp_path, *flags, seconds=420):
    status, output = run(write_bundle(tmp_path, *flags), tmp_path, f"--seconds={seconds}")
    assert status == 0 and " 0 failed" in output, output
    return output, json.loads((tmp_path / "gpu.json").read_text())


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    return write_bundle(folder, "--only", "checks", "pipelines", "repeats")


@pytest.fixture(scope="module")
def faulty_driver(tmp_path_factory):
    driver = tmp_path_factory.mktemp("driver") / "faulty.so"
    source = ROOT / "test/python/targets/faulty_driver.c"
    flags = ["-shared", "-fPIC", f'-DEMULATOR="{EMULATOR}"', "-Wl,--no-as-needed", EMULATOR, "-ldl"]
    subprocess.run([LLVM / "bin/clang", source, *flags, "-o", driver], check=True)
    return driver


@pytest.fixture
def trouble(faulty_driver, tmp_path):
    """The variables with which one launch, in the first process that gets so far, goes wrong."""
    return lambda kind, launch: {
        "QUANT_PEFT_CUDA_DRIVER": faulty_driver,
        "TROUBLE": kind,
        "TROUBLE_LAUNCH": launch,
        "TROUBLE_MARK": tmp_path / "mark",
    }


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")


def test_checks_pass_and_write_only_where_told(bundle, tmp_path):
    files = sorted(bundle.rglob("*"))
    tool, scratch, out = (tmp_path / name for name in ("compute-sanitizer", "scratch", "new/out"))
    tool.write_text(MOCK_SANITIZER)
    tool.chmod(0o755)
    scratch.mkdir()
    variables = {"OUT": out, "TMPDIR": scratch, "PATH": f"{tmp_path}:/usr/bin:/bin"}
    status, output = run(bundle, bundle, "--only=^(?!racecheck)", **variables)
    assert status == 0 and set(read_outcomes(out)) == {"passed"}, output
    assert re.search(r"^0 of [1-9]\d* repeated calls gave other bits", output, re.M)
    kinds = {case["case"].split("-")[0] for case in read_cases(out)}
    assert kinds == {"golden", "model", "shape", "split", "repeat", "memcheck"}
    sanitized = tool.with_suffix(".log").read_text()
    assert re.search("--tool=memcheck .* split-sm_90a", sanitized) and "attention" in sanitized
    assert sorted(bundle.rglob("*")) == files and not any(scratch.iterdir())
    assert sorted(os.listdir(out)) == ["cases.jsonl", "gpu.json"]
    assert json.loads((out / "gpu.json").read_text()) == []


def test_the_option_comes_before_the_variable(bundle, tmp_path):
    status, _ = run(bundle, tmp_path, "--seconds=0", "--out=chosen", OUT=tmp_path / "other")
    assert status == 1 and set(read_outcomes(tmp_path / "chosen")) == {"not run"}
    assert os.listdir(tmp_path) == ["chosen"]
    status, output = run(bundle, tmp_path, "--out=chosen/gpu.json/below")
    assert status == 1 and "name another folder with --out" in output and "Traceback" not in output


@pytest.mark.parametrize(("kind", "outcome"), [("fault", "failed"), ("hang", "hung")])
def test_trouble_costs_one_golden_case(bundle, tmp_path, trouble, kind, outcome):
    flags = "--only=golden-(affine|scatter)", "--call-seconds=2"
    status, output = run(bundle, tmp_path, *flags, **trouble(kind, 1))
    first, *others = read_outcomes(tmp_path)
    assert (status, first, set(others)) == (1, outcome, {"passed"}), output


@pytest.mark.full
def test_slow_loading_is_no_hang(bundle, tmp_path, trouble):
    status, output = run(
        bundle, tmp_path, "--only=affine", "--call-seconds=2", **trouble("slow", 0)
    )
    assert status == 0, output


def test_calls_with_other_bits_are_counted(bundle, tmp_path, trouble):
    """Two graphs get the first results. A skipped one leaves those of the call before it."""
    status, output = run(bundle, tmp_path, "--only=repeat-sm_90a", **trouble("skip", 4))
    (case,) = read_cases(tmp_path)
    assert (status, case["outcome"], case["calls"], case["differing"]) == (1, "failed", 4, 1)
    assert "1 of 4 repeated calls gave other bits" in output


@pytest.mark.full
def test_a_killed_run_keeps_its_results_and_leaves_no_worker(bundle, tmp_path, trouble):
    variables = trouble("hang", 5) | {"TMPDIR": tmp_path}
    with start(bundle, tmp_path, "--only=golden", **variables) as process:
        assert "hanging\n" in process.stdout
        while not read_outcomes(tmp_path):
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=60)  # The worker holds the pipe open while it lives.
    assert set(read_outcomes(tmp_path)) == {"passed"}


def test_a_part_that_keeps_hanging_lets_the_others_go_first(bench, monkeypatch, tmp_path):
    from gpu import run as supervisor

    def follow(_, parts, *rest):
        tried.append(parts[0])
        if parts[0] == "checks" and tried.count("checks") < 5:
            return supervisor.PATIENCE_SECONDS / 3
        parts.pop(0)
        return 0

    tried, bundle = [], supervisor.Bundle(tmp_path, "sm_90a", is_rehearsal=True)
    monkeypatch.setattr(supervisor, "start_worker", contextlib.nullcontext)
    monkeypatch.setattr(supervisor, "follow", follow)
    orders = supervisor.Orders(bundle, ["checks", "matmul"], bool, frozenset(), 0, 0)
    supervisor.supervise(orders, supervisor.Record(tmp_path, tmp_path / "gpu.json"))
    assert tried == ["checks"] * 3 + ["matmul"] + ["checks"] * 2


@pytest.mark.full
def test_a_fault_costs_the_golden_runner_one_case(tmp_path, trouble):
    source = ROOT / "test/golden/cases"
    cases = [x for x in json.loads((source / "affine.json").read_text()) if "error" not in x]
    (tmp_path / "affine.json").write_text(json.dumps(cases[:4]))
    (tmp_path / "affine.safetensors").symlink_to(source / "affine.safetensors")
    command = [sys.executable, ROOT / "test/golden/harness.py", tmp_path, "--target=cuda"]
    variables = {name: str(value) for name, value in trouble("fault", 1).items()}
    variables["PYTHONPATH"] = str(ROOT / "python")
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert "3 passed, 1 failed" in done.stdout, done.stdout + done.stderr


def test_every_pipeline_case_gets_the_launch_that_it_needs(bench, tmp_path):
    from gpu import pipelines

    bundle = pipelines.Bundle(tmp_path, "sm_90a", is_rehearsal=False)
    cases = pipelines.derive_cases(bundle)
    for case in cases:
        assert pipelines.read_launch(pipelines.generate(bundle, case)) == case.launch
    for engine in "mma", "wgmma":
        names = [x.product.name for x in cases if f"sm_90a-{engine}" in x.product.name]
        assert {name.split("-")[0] for name in names} == {"alone", "split", "persistent"}


@pytest.mark.full
def test_timing(tmp_path):
    _, rows = rehearse(tmp_path, "--only", "matmul", "decode", "train", "ops", seconds=3000)
    cases = {"int4-f16-256x64-1", "1b-decode", "135m-train", "magnitude-prune"}
    assert cases <= {row["case"] for row in rows}
    assert {*rows[0]} == {"case", "unit", "ours", "peer", "peer_name", "ratio", "target"}
