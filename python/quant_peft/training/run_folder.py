"""The folder of a run, whose checkpoint is one file that is replaced atomically."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.query.files import read_header
from quant_peft.support.files import check_apart, parse_json
from quant_peft.tensors.files import Deferred, map_tensors, write_tensors
from quant_peft.training.history import CURVE_FILE, TABLE_FILE, Record
from quant_peft.training.trainer import DivergenceError

VERSION = 2
"""Version 1, which release 0.1 wrote, has no stamp, and made other windows of some data."""
CHECKPOINT_FILE = "checkpoint.safetensors"
_METADATA_KEY = "quant_peft.run"
_DIGESTS = "model", "data", "held_out", "calibration"


def _checked(name: str, tensor: Deferred) -> Deferred:
    def read() -> NDArray[Any]:
        if not np.isfinite(values := tensor.read()).all():
            raise DivergenceError(f"'{name}' is not finite")
        return values

    return dataclasses.replace(tensor, read=read)


@dataclass(frozen=True)
class StoredRun:
    version: int
    settings: dict[str, Any]
    history: list[Record]
    files: list[str]
    """Where its data was, and any file to hold out."""
    held_out_windows: int

    @property
    def is_finished(self) -> bool:
        return any(record.step == self.settings.get("steps") for record in self.history[-1:])


def read_stored_run(folder: Path) -> StoredRun | None:
    if not (path := folder / CHECKPOINT_FILE).exists():
        return None
    try:
        saved = parse_json(read_header(path).metadata[_METADATA_KEY])
        if (version := dict(saved).get("version", 1)) > VERSION:
            raise Error(f"{path} is of version {version}; resume it with a newer quant-peft")
        if "rounding" not in (settings := dict(saved["settings"])):
            raise Error(f"{path} is older than the first release; run it again in a new folder")
        history = [Record(*row) for row in saved["history"]]
        origin = [*map(str, saved.get("files", []))], int(saved.get("held_out_windows", 0))
        return StoredRun(version, settings, history, *origin)
    except (ValueError, LookupError, TypeError) as error:
        raise Error(f"{path} is not the checkpoint of a run") from error


def check_inputs(folder: Path, results: Iterable[str], inputs: Sequence[Any]) -> None:
    """Refuses a run that would write or remove one of its `inputs`."""
    masters = (path.name.removesuffix(".partial") for path in folder.glob("master-*.safetensors*"))
    for name in CHECKPOINT_FILE, TABLE_FILE, CURVE_FILE, *results, *masters:
        check_apart(folder / name, inputs)


class RunFolder:
    """`settings` is all that decides the result. A checkpoint with others is refused.

    A run keeps the `version` that it began with.
    """

    def __init__(
        self,
        path: Path,
        settings: Mapping[str, Any],
        version: int = VERSION,
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        """`origin` has the `files` and `held_out_windows` of a `StoredRun`."""
        self._origin = dict(origin or {})
        self.path, self.checkpoint = path, path / CHECKPOINT_FILE
        self._settings, self._version = json.loads(json.dumps(settings)), version

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"another run is writing to {self.path}") from None
            yield
        finally:
            os.close(descriptor)

    def read_history(self) -> list[Record]:
        """Empty for a new run."""
        if (stored := read_stored_run(self.path)) is None:
            # A run that was killed before its first checkpoint may have left these.
            left = {*self.path.glob("*.partial"), *self.list_masters()}
            if self.path.exists() and set(self.path.iterdir()) - left:
                raise Error(f"{self.path} is not empty, and holds no run to resume")
            return []
        for key, value in self._settings.items():
            old = stored.settings.get(key)
            if old != value and not (key == "steps" and stored.is_finished and value > old):
                change = "differs" if key in _DIGESTS else f"was {old}, and is now {value}"
                cause = f"its {key} {change}; give a new run another folder"
                raise Error(f"cannot resume the run in {self.path}: {cause}")
        return stored.history

    def settle(self, key: str, value: Any) -> None:
        """For a setting that only compiling decides."""
        self._settings[key] = value

    def read_state(self) -> dict[str, NDArray[Any]]:
        return map_tensors([self.checkpoint])

    def save(self, state: Mapping[str, Deferred], history: Sequence[Record]) -> None:
        rows = [dataclasses.astuple(record) for record in history]
        saved = {"version": self._version, "settings": self._settings, "history": rows}
        saved |= self._origin
        tensors = {name: _checked(name, tensor) for name, tensor in state.items()}
        write_tensors(self.checkpoint, tensors, {_METADATA_KEY: json.dumps(saved)})

    def locate_master(self, step: int) -> Path:
        """ReLoRA's weights, with the merges up to that step."""
        return self.path / f"master-{step}.safetensors"

    def list_masters(self) -> list[Path]:
        found = self.path.glob("master-*.safetensors")
        return [path for path in found if path.stem.removeprefix("master-").isdecimal()]
