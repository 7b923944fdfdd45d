"""Writes a folder whose `run` script checks and times the cuda target.

That needs a GPU, PyTorch and JAX, but no compiler and no network.
"""

import argparse
import importlib
import importlib.metadata
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import quant_peft
from gpu.bundle import CHIPS, PARTS, REHEARSAL_SIDE, Bundle
from quant_peft.support.paths import find_built

ROOT = Path(__file__).resolve().parents[2]
MAX_BYTES = 45 << 20
SCRIPT = """#!/bin/sh
# Checks and times quant-peft on this machine's GPU: run [--out DIR] [--help].
here=$(cd "$(dirname "$0")" && pwd)
export QUANT_PEFT_BUILD="$here" PYTHONPATH="$here/python" XLA_PYTHON_CLIENT_PREALLOCATE=false
export PYTHONDONTWRITEBYTECODE=1 PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1
export LD_LIBRARY_PATH="$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "${PYTHON:-python3}" -m gpu.run "$@"
"""


def copy_software(target: Path) -> None:
    for built in "bin/quant-peft-run", "lib/libQuantPeftRuntime.so", "lib/libQuantPeftQuery.so":
        (target / built).parent.mkdir(exist_ok=True)
        shutil.copy(find_built(built), target / built)
    # GPU machines seldom have gguf, which is the reference for one format.
    gguf = importlib.metadata.distribution("gguf")
    for licence in (file for file in gguf.files or [] if file.name == "LICENSE"):
        (target / "gguf.LICENSE").write_text(licence.read_text())
    for source, name in [
        (ROOT / "bench", "."),
        (ROOT / "test/golden", "."),
        (ROOT / "python/quant_peft", "quant_peft"),
        (Path(str(gguf.locate_file("gguf"))), "gguf"),
    ]:
        for file in source.rglob("*.py"):
            copy = target / "python" / name / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    (target / "run").write_text(SCRIPT)
    (target / "run").chmod(0o755)


def write_bundle(target: Path, parts: list[str], chip: str, is_rehearsal: bool) -> None:
    copy_software(target)
    settings = {"parts": parts, "chip": chip, "is_rehearsal": is_rehearsal}
    (target / "bundle.json").write_text(json.dumps(settings))
    with tempfile.TemporaryDirectory() as programs:
        for part in parts:
            print(f"Compiling {part}", flush=True)
            importlib.import_module(f"gpu.{part}").prepare(
                Bundle(Path(programs), chip, is_rehearsal)
            )
        with tarfile.open(target / "programs.tar.xz", "w:xz", preset=2) as archive:
            archive.add(programs, ".")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/gpu-bundle", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="new, empty, or an older bundle")
    parser.add_argument("--gpu", choices=CHIPS, default="sm_90a")
    parser.add_argument(
        "--only", choices=PARTS, nargs="+", default=PARTS, metavar="PART", help=" ".join(PARTS)
    )

    parser.add_argument("--rehearsal", action="store_true", help="sizes that the emulator can run")
    args = parser.parse_args()
    folder = args.folder.resolve()
    if (
        folder.exists()
        and not (folder / "bundle.json").exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        parser.error(f"{folder} exists and holds no bundle")
    if args.rehearsal:
        os.environ["QUANT_PEFT_BENCH_SIDE"] = REHEARSAL_SIDE

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / "bundle"
        draft.mkdir()
        write_bundle(draft, args.only, args.gpu, args.rehearsal)
        size = sum(file.stat().st_size for file in draft.rglob("*"))
        if size > MAX_BYTES:
            raise quant_peft.Error(f"the bundle would have {size} bytes, over {MAX_BYTES}")
        if folder.exists():
            shutil.rmtree(folder)
        draft.rename(folder)
    print(f"Wrote {size / (1 << 20):.1f} MiB. On a machine with a GPU, start {folder / 'run'}")


if __name__ == "__main__":
    try:
        main()
    except (quant_peft.Error, OSError) as error:
        sys.exit(f"error: {error}")
