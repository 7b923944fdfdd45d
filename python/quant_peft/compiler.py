"""Runs quant-peft-compile."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quant_peft.errors import CompileError, Error
from quant_peft.support.paths import find_built
from quant_peft.support.progress import OnProgress
from quant_peft.support.tiles import find_chip, locate_tiles
from quant_peft.tensors.dlpack import to_numpy
from quant_peft.tensors.saving import save_weights
from quant_peft.tensors.trees import flatten

File = str | os.PathLike[str]
_EMPTY_MODEL = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"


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


def _run(command: Sequence[str], on_progress: OnProgress | None) -> tuple[str, str]:
    """What the compiler printed: its table, and its warnings."""
    with contextlib.ExitStack() as stack:
        table, messages = (
            stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in range(2)
        )
        reading_end, writing_end = os.pipe()
        progress = stack.enter_context(open(reading_end, "rb"))
        # The pipe ends with the compiler only if this process closes its own writing end.
        with open(writing_end, "wb"):
            flags = [f"--progress-file=/dev/fd/{writing_end}"] if on_progress else []
            process = subprocess.Popen(
                [*command, *flags], stdout=table, stderr=messages, pass_fds=[writing_end]
            )
        stack.enter_context(process)
        try:
            for line in progress:
                # A compiler that is killed may leave half a line.
                if on_progress and line.endswith(b"\n"):
                    event = json.loads(line)
                    on_progress(event["done"], event["total"], event["what"])
            status = process.wait()
        except BaseException:
            process.kill()
            raise
        table.seek(0)
        messages.seek(0)
        printed, diagnostics = table.read(), messages.read().strip()
    if status:
        raise CompileError(diagnostics or f"the compiler exited with {status}")
    return printed, diagnostics


def compile_files(
    models: File | Sequence[File],
    output: File | None,
    *,
    weights: File | Sequence[File] = (),
    quantize: str | None = None,
    simulate: str | None = None,
    table: str | None = None,
    rules: Sequence[str] = (),
    rules_file: File | None = None,
    activations: str = "float",
    method: str = "rtn",
    calibration: File | Sequence[File] | Mapping[str, Any] = (),
    time_limit: float | None = None,
    budget: float | str | None = None,
    candidates: Sequence[str] = (),
    damage: bool = False,
    logits: bool = False,
    save_codes: File | None = None,
    save_rules: File | None = None,
    lora: Mapping[str, Any] | None = None,
    grad: Mapping[str, Any] | None = None,
    train: Mapping[str, Any] | None = None,
    flags: Sequence[str] = (),
    verbose: bool = False,
    on_progress: OnProgress | None = None,
) -> dict[str, Any]:
    """Compiles `.mlir` files into the `.qpf` file `output`, and returns the report on its layers.

    The options are those of quant-peft-compile; `flags` passes any others. `lora`, `grad` and
    `train` hold their passes' options, such as `{"rank": 4, "layers": ["q_proj"]}`. `calibration`
    is safetensors files, or the arrays themselves by name, with a first axis of samples. With
    `save_codes` or `save_rules`, `output` may be None. `verbose` prints the table of layers.
    """
    values = {
        "o": output,
        "quantize": quantize,
        "simulate": simulate,
        "table": table,
        "rules": rules_file,
        "activations": activations,
        "method": None if method == "rtn" else method,
        "time-limit": time_limit,
        "budget": budget,
        "save-codes": save_codes,
        "save-rules": save_rules,
    }
    lists = {"weights": weights, "rule": rules, "candidate": candidates}
    switches = {"damage": damage, "logits": logits}
    command = [str(find_built("bin/quant-peft-compile")), *flags]
    tiles = locate_tiles(chip) if (chip := find_chip(flags)) else None
    if tiles and tiles.is_file():
        command.append(f"--tiles={tiles}")
    for name, value in values.items():
        if value is not None:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            command.append(f"--{name}={text}")
    command += [f"--{name}={item}" for name, items in lists.items() for item in _as_list(items)]
    command += [f"--{name}" for name, is_set in switches.items() if is_set]
    for name, options in ("lora", lora), ("grad", grad), ("train", train):
        if options is not None:
            command.append(f"--{name}={_spell_options(options)}")
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(calibration, Mapping):
            samples, calibration = calibration, Path(scratch) / "calibration.safetensors"
            save_weights({name: to_numpy(x) for name, x in flatten(samples)}, calibration)
        command += [f"--calibration={path}" for path in _as_list(calibration)]
        report = Path(scratch) / "report.json"
        command += [f"--report={report}", *map(os.path.abspath, _as_list(models))]
        try:
            printed, diagnostics = _run(command, on_progress)
        except CompileError as error:
            if tiles and str(tiles) in str(error):
                raise Error(f"the tuned tiles in {tiles} are damaged; delete that file") from error
            raise
        if diagnostics:
            warnings.warn(diagnostics, stacklevel=2)
        if verbose:
            print(printed, end="")
        return json.loads(report.read_text(encoding="utf-8"))


@functools.cache
def check_options(scheme: str, activations: str, flags: tuple[str, ...] = ()) -> None:
    """Lets the compiler refuse a misspelt option before any slow work."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, output = Path(scratch, "empty.mlir"), Path(scratch, "empty.qpf")
        model.write_text(_EMPTY_MODEL, encoding="utf-8")
        compile_files(model, output, quantize=scheme, activations=activations, flags=flags)
