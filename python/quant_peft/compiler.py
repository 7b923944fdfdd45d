"""Runs quant-peft-compile."""

import json
import os
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quant_peft._paths import find_built
from quant_peft.errors import CompileError

File = str | os.PathLike[str]


def _as_list(items: File | Sequence[File]) -> list[str]:
    if isinstance(items, str | os.PathLike):
        return [os.fspath(items)]
    return [os.fspath(item) for item in items]


def compile_files(
    models: File | Sequence[File],
    output: File,
    *,
    weights: File | Sequence[File] = (),
    quantize: str | None = None,
    simulate: str | None = None,
    rules: Sequence[str] = (),
    activations: str = "float",
    flags: Sequence[str] = (),
    verbose: bool = False,
) -> dict[str, Any]:
    """Compiles `.mlir` files into the `.qpf` file `output`, and returns the report on its layers.

    The options are those of quant-peft-compile; `flags` passes any others. `verbose` prints the
    table of layers.
    """
    command = [str(find_built("bin/quant-peft-compile")), f"-o={os.fspath(output)}", *flags]
    command += [f"--weights={path}" for path in _as_list(weights)]
    command += [f"--rule={rule}" for rule in _as_list(rules)]
    command += [f"--activations={activations}"]
    if quantize is not None:
        command.append(f"--quantize={quantize}")
    if simulate is not None:
        command.append(f"--simulate={simulate}")
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        command += [f"--report={report}", *map(os.path.abspath, _as_list(models))]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(done.stderr.strip() or f"the compiler exited with {done.returncode}")
        if done.stderr:
            warnings.warn(done.stderr.strip(), stacklevel=2)
        if verbose:
            print(done.stdout, end="")
        return json.loads(report.read_text(encoding="utf-8"))
