import os
import subprocess
from pathlib import Path

import pytest

import quant_peft

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("QUANT_PEFT_BUILD") or ROOT / "build")
MODELS = ROOT / "test/models"


def run_tool(name, *arguments):
    command = [BUILD / "bin" / f"quant-peft-{name}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)


@pytest.fixture
def build(tmp_path):
    """Compiles MLIR text and loads it. The model gets the compiler's `report` and its `path`."""
    count = 0

    def compile_text(text, weights=None, threads=0, **options):
        nonlocal count
        count += 1
        model, stored, output = (tmp_path / f"{count}.{end}" for end in ("mlir", "st", "qpf"))
        model.write_text(text, encoding="utf-8")
        quant_peft.save_weights(weights or {}, stored)
        report = quant_peft.compile_files(model, output, weights=stored, **options)
        loaded = quant_peft.load(output, threads)
        loaded.report, loaded.path = report, output
        return loaded

    return compile_text
