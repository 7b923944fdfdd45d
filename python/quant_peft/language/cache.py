"""Compiled models on disk, each as KEY.qpf with a KEY.json that describes it."""

import fcntl
import json
import os
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    """The `.qpf` file, or the `.mlir` file of an export."""
    details: dict[str, Any]
    """The `checkpoint` folder, `context`, `options`, and the compiler's `report`."""
    was_cached: bool = True

    def save(self, output: str | os.PathLike[str]) -> None:
        """Copies the file. A failure leaves an older `output` whole."""
        partial = Path(f"{os.fspath(output)}.{os.getpid()}.partial")
        try:
            shutil.copyfile(self.path, partial)
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("QUANT_PEFT_CACHE") or caches / "quant-peft").absolute() / "models"


def entry_path(key: str, suffix: str = ".qpf") -> Path:
    return cache_folder() / f"{key}{suffix}"


def _checksum(path: Path, details: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(details).encode())
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _read_entry(path: Path, verify: bool) -> CacheEntry | None:
    try:
        record = json.loads(path.with_suffix(".json").read_bytes())
        details = dict(record["details"])
        if verify and record["checksum"] != _checksum(path, details):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return CacheEntry(path, details)


def list_entries(checkpoint_folder: Path) -> list[CacheEntry]:
    entries = (_read_entry(path, verify=False) for path in sorted(cache_folder().glob("*.qpf")))
    return [e for e in entries if e and e.details.get("checkpoint") == str(checkpoint_folder)]


def find_or_fill(
    key: str, write: Callable[[Path], dict[str, Any]], suffix: str = ".qpf"
) -> CacheEntry:
    """A missing or damaged entry is made by `write`, which returns its details.

    `write` gets the file to write, in a folder that it may use as scratch space.
    """
    path = entry_path(key, suffix)
    if entry := _read_entry(path, verify=True):
        return entry
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        # Whoever holds it is making this very entry, so waiting is the fastest way to get it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if entry := _read_entry(path, verify=True):
            return entry
        scratch = path.with_suffix(".partial")
        scratch.mkdir(exist_ok=True)  # A process that was killed leaves its own behind.
        try:
            model, record = scratch / f"model{suffix}", scratch / "record.json"
            details = write(model)
            text = json.dumps({"details": details, "checksum": _checksum(model, details)})
            record.write_text(text, encoding="utf-8")
            record.replace(path.with_suffix(".json"))
            model.replace(path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return CacheEntry(path, json.loads(text)["details"], was_cached=False)
