"""The key of a compiled model: a digest of everything that went into it."""

import dataclasses
import hashlib
import importlib.metadata
import os
import platform
import shutil
from pathlib import Path

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.compiler import File
from quant_peft.language.options import CompileOptions
from quant_peft.query.schemes import PLUGINS_VARIABLE, list_plugins
from quant_peft.support.files import stamp_file
from quant_peft.support.paths import PACKAGE, find_built
from quant_peft.support.tiles import locate_tiles

_CPU_FIELDS = {"vendor_id", "cpu family", "model", "flags", "CPU part", "Features"}


def _digest(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def digest_file(path: File) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest_sources() -> str:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _describe_host() -> list[str]:
    first_cpu = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
    return [line for line in first_cpu.splitlines() if line.split(":")[0].strip() in _CPU_FIELDS]


def _describe_cuda(chip: str) -> list[object]:
    """The compiler takes libdevice and ptxas from the CUDA Toolkit."""
    home = os.environ.get("CUDA_HOME")
    found = shutil.which("ptxas", path=f"{home}/bin" if home else None)
    tiles = locate_tiles(chip)
    return [home, found and stamp_file(Path(found)), tiles.is_file() and digest_file(tiles)]


def _describe_plugins() -> list[object]:
    """The compiler reads the variable anew each time, so its present value counts too."""
    return [os.environ.get(PLUGINS_VARIABLE) or None, *map(digest_file, list_plugins())]


def describe_by_content(options: CompileOptions) -> CompileOptions:
    """With what the files hold in place of their names. It only serves to compare."""
    return dataclasses.replace(
        options.resolve(),
        rules=tuple(options.list_rules()),
        rules_file=None,
        calibration=None if options.calibration is None else digest_file(options.calibration),
    )


def fingerprint_weights(checkpoint: Checkpoint, *more: object) -> str:
    """For what only the weights, the compiler with its plugins, and `more` decide."""
    inputs = [
        [stamp_file(path) for path in checkpoint.weight_files],
        stamp_file(find_built("bin/quant-peft-compile")),
        _describe_plugins(),
        more,
    ]
    return _digest(inputs)


def _describe_tracer() -> list[str]:
    return [_digest_sources(), *map(importlib.metadata.version, ("torch", "transformers"))]


def fingerprint_graph(*inputs: object) -> str:
    return _digest([inputs, _describe_tracer()])


def fingerprint(checkpoint: Checkpoint, options: CompileOptions, *more: object) -> str:
    return fingerprint_weights(
        checkpoint,
        checkpoint.config,
        describe_by_content(options),
        # Calibration sees the text through it.
        options.calibration and checkpoint.text.tokenizer,
        more,
        _describe_tracer(),
        platform.machine(),
        _describe_cuda(options.gpu) if options.gpu else _describe_host(),
    )
