"""Runs clang-tidy on every C++ source, skipping those that passed with the same inputs."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def find_inputs(source: Path, found: set[Path]) -> set[Path]:
    """The file and the project's headers that it reaches, generated ones too."""
    found.add(source)
    for name in INCLUDE.findall(source.read_text(encoding="utf-8")):
        for folder in source.parent, ROOT / "include", BUILD / "include":
            if (header := (folder / name).resolve()).exists() and header not in found:
                find_inputs(header, found)
    return found


def get_flags(command: str) -> list[str]:
    """Without the precompiled header, which would hide a missing include."""
    command = re.sub(r"-Xclang -include(-pch)? -Xclang \S+|-o \S+ -c \S+$", "", command)
    return shlex.split(command)[1:]


def check(tidy: str, stamps: Path, source: Path, flags: list[str]) -> bool:
    digest = hashlib.sha256(f"{os.stat(tidy).st_mtime} {flags}".replace(str(ROOT), "").encode())
    for path in sorted(find_inputs(source, {ROOT / ".clang-tidy"})):
        digest.update(path.read_bytes())
    stamp = stamps / digest.hexdigest()
    if not stamp.exists():
        done = subprocess.run(
            [tidy, "--quiet", source, "--", *flags], capture_output=True, text=True
        )
        if done.returncode:
            print(done.stdout or done.stderr, flush=True)
            return False
        stamp.touch()
    return True


def main(tidy: str, stamps: Path) -> bool:
    stamps.mkdir(parents=True, exist_ok=True)
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    sources = {Path(entry["file"]).resolve(): get_flags(entry["command"]) for entry in commands}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        checks = [
            pool.submit(check, tidy, stamps, source, flags)
            for source, flags in sources.items()
            if not source.is_relative_to(BUILD.resolve())
        ]
    return all(future.result() for future in checks)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1], Path(sys.argv[2])) else 1)
