"""Exports a pass over a window. Another process does it, so that this one needs no PyTorch."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

from quant_peft.errors import Error
from quant_peft.language import cache
from quant_peft.language.checkpoint import Checkpoint
from quant_peft.language.fingerprint import fingerprint
from quant_peft.language.options import CompileOptions

_CHILD = "from quant_peft.language.exporting import serve; serve()"


def _export(folder: str, name: str, context: int, in_f32: bool, output: str) -> dict[str, Any]:
    from quant_peft.language.export import Exporter

    exporter = Exporter(Checkpoint(folder, name), context)
    Path(output).write_text(exporter.export_pass(in_f32), encoding="utf-8")
    layers = [dataclasses.asdict(layer) for layer in exporter.layers]
    return {"layers": layers, "table_layers": exporter.table_layers}


def serve() -> None:
    """The child's side. Its answer is the last line of its output."""
    warnings.simplefilter("ignore")
    try:
        answer = _export(*json.load(sys.stdin))
    except (Error, OSError) as error:
        answer = {"error": str(error)}
    print(f"\n{json.dumps(answer)}")


def _export_apart(
    checkpoint: Checkpoint, context: int, in_f32: bool, output: Path
) -> dict[str, Any]:
    request = str(checkpoint.folder), checkpoint.name, context, in_f32, str(output)
    if "torch" in sys.modules:
        return _export(*request)
    done = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise Error(f"exporting {checkpoint.name} failed: {cause}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise Error(answer["error"])
    return answer


def export_pass(checkpoint: Checkpoint, context: int, in_f32: bool = False) -> cache.CacheEntry:
    """The MLIR from `tokens` to `logits`, with the details `layers` and `table_layers`."""
    in_f32 = in_f32 and any(each.dtype != "F32" for each in checkpoint.list_tensors().values())
    key = fingerprint(checkpoint, CompileOptions(), context, "export", in_f32)
    write = functools.partial(_export_apart, checkpoint, context, in_f32)
    return cache.find_or_fill(key, write, ".mlir")
