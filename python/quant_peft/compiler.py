"""Runs quant-peft-compile."""

import json
import os
import subprocess
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quant_peft._paths import find_built
from quant_peft.errors import CompileError

File = str | os.PathLike[str]


def _as_list(items: File | Sequence[File]) -> list[str]:
    if isinstance(items, str | os.PathLike):
        return [os.fspath(items)]
    return [os.fspath(item) for item in items]


def _spell_value(value: Any) -> str:
    if isinstance(value, str):
        mark = next((mark for mark in "\"'" if mark not in value), None)
        if mark is None:
            raise ValueError(f"an option cannot hold both kinds of quotation mark: {value}")
        return f"{mark}{value}{mark}"
    if isinstance(value, Sequence):
        return f"{{{','.join(map(_spell_value, value))}}}"
    return str(value).lower()


def _spell_options(options: Mapping[str, Any]) -> str:
    """A pass's option string. Quoting keeps a value from being read as more options."""
    return " ".join(
        f"{name.replace('_', '-')}={_spell_value(value)}"
        for name, value in options.items()
        if not (isinstance(value, list | tuple) and not value)
    )


def compile_files(
    models: File | Sequence[File],
    output: File,
    *,
    weights: File | Sequence[File] = (),
    quantize: str | None = None,
    simulate: str | None = None,
    rules: Sequence[str] = (),
    activations: str = "float",
    lora: Mapping[str, Any] | None = None,
    grad: Mapping[str, Any] | None = None,
    train: Mapping[str, Any] | None = None,
    flags: Sequence[str] = (),
    verbose: bool = False,
) -> dict[str, Any]:
    """Compiles `.mlir` files into the `.qpf` file `output`, and returns the report on its layers.

    The options are those of quant-peft-compile; `flags` passes any others. `lora`, `grad` and
    `train` hold their passes' options, such as `{"rank": 4, "layers": ["q_proj"]}`. `verbose`
    prints the table of layers.
    """
    command = [str(find_built("bin/quant-peft-compile")), f"-o={os.fspath(output)}", *flags]
    command += [f"--weights={path}" for path in _as_list(weights)]
    command += [f"--rule={rule}" for rule in _as_list(rules)]
    command += [f"--activations={activations}"]
    if quantize is not None:
        command.append(f"--quantize={quantize}")
    if simulate is not None:
        command.append(f"--simulate={simulate}")
    for name, options in ("lora", lora), ("grad", grad), ("train", train):
        if options is not None:
            command.append(f"--{name}={_spell_options(options)}")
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
