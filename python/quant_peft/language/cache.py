"""Compiled models on disk, each as KEY.qpf with a KEY.json that describes it."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_peft._files import drafting, parse_json


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    """The `.qpf` file, or the `.mlir` file of an export."""
    details: dict[str, Any]
    """The `checkpoint` folder, `context`, `options`, and the compiler's `report`."""
    was_cached: bool = True

    def save(self, output: str | os.PathLike[str]) -> None:
        """Copies the file. A failure leaves an older `output` whole."""
        with drafting(Path(output)) as draft:
            shutil.copyfile(self.path, draft)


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
        record = parse_json(path.with_suffix(".json").read_bytes())
        details = dict(record["details"])
        if verify and record["checksum"] != _checksum(path, details):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return CacheEntry(path, details)


def list_entries(checkpoint_folder: Path) -> list[CacheEntry]:
    entries = (_read_entry(path, verify=False) for path in sorted(cache_folder().glob("*.qpf")))
    return [e for e in entries if e and e.details.get("checkpoint") == str(checkpoint_folder)]


@contextlib.contextmanager
def locking(entry: Path) -> Iterator[None]:
    """Whoever holds the lock is making this very entry, so waiting is the fastest way to get it."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with entry.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def find_or_fill(
    key: str, write: Callable[[Path], dict[str, Any]], suffix: str = ".qpf"
) -> CacheEntry:
    """A missing or damaged entry is made by `write`, which returns its details.

    `write` gets the file to write, in a folder that it may use as scratch space.
    """
    path = entry_path(key, suffix)
    if entry := _read_entry(path, verify=True):
        return entry
    with locking(path):
        if entry := _read_entry(path, verify=True):
            return entry
        # A process that was killed leaves its files here, and its children may still be writing.
        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(exist_ok=True)
        try:
            scratch = Path(tempfile.mkdtemp(dir=partial))
            model, record = scratch / f"model{suffix}", scratch / "record.json"
            details = write(model)
            text = json.dumps({"details": details, "checksum": _checksum(model, details)})
            record.write_text(text, encoding="utf-8")
            record.replace(path.with_suffix(".json"))
            model.replace(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return CacheEntry(path, json.loads(text)["details"], was_cached=False)
