"""The folder of a run, whose checkpoint is one file that is replaced atomically."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft._files import parse_json
from quant_peft.errors import Error
from quant_peft.language.tensor_files import Deferred, map_tensors, read_metadata, write_tensors
from quant_peft.training.history import Record
from quant_peft.training.trainer import DivergenceError

_METADATA_KEY = "quant_peft.run"
_DIGESTS = "model", "data", "held_out", "calibration"


def _checked(name: str, tensor: Deferred) -> Deferred:
    def read() -> NDArray[Any]:
        if not np.isfinite(values := tensor.read()).all():
            raise DivergenceError(f"'{name}' is not finite")
        return values

    return dataclasses.replace(tensor, read=read)


class RunFolder:
    """`settings` is all that decides the result. A checkpoint with others is refused."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, self.checkpoint = path, path / "checkpoint.safetensors"
        self._settings = json.loads(json.dumps(settings))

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
        if not self.checkpoint.exists():
            # A run that was killed before its first checkpoint may have left these.
            left = {*self.path.glob("*.partial"), *self.list_masters()}
            if self.path.exists() and set(self.path.iterdir()) - left:
                raise Error(f"{self.path} is not empty, and holds no run to resume")
            return []
        try:
            saved = parse_json(read_metadata(self.checkpoint)[_METADATA_KEY])
            settings, history = dict(saved["settings"]), [Record(*r) for r in saved["history"]]
        except (ValueError, LookupError, TypeError) as error:
            raise Error(f"{self.checkpoint} is not the checkpoint of a run") from error
        for key, value in self._settings.items():
            if (old := settings.get(key)) != value:
                change = "differs" if key in _DIGESTS else f"was {old}, and is now {value}"
                cause = f"its {key} {change}; give a new run another folder"
                raise Error(f"cannot resume the run in {self.path}: {cause}")
        return history

    def read_state(self) -> dict[str, NDArray[Any]]:
        return map_tensors([self.checkpoint])

    def save(self, state: Mapping[str, Deferred], history: Sequence[Record]) -> None:
        saved = {"settings": self._settings, "history": [dataclasses.astuple(r) for r in history]}
        tensors = {name: _checked(name, tensor) for name, tensor in state.items()}
        write_tensors(self.checkpoint, tensors, {_METADATA_KEY: json.dumps(saved)})

    def locate_master(self, step: int) -> Path:
        """ReLoRA's weights, with the merges up to that step."""
        return self.path / f"master-{step}.safetensors"

    def list_masters(self) -> list[Path]:
        found = self.path.glob("master-*.safetensors")
        return [path for path in found if path.stem.removeprefix("master-").isdecimal()]
