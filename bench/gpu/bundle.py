"""What the parts of a bundle share."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import quant_peft
from timing import Row

PARTS = ["checks", "pipelines", "repeats", "frameworks", "matmul", "decode", "train", "ops"]
"""In the order in which they run, the most important first."""
REHEARSAL_SIDE = "512"
CHIPS = ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_120"]


@dataclass(frozen=True)
class Repeats:
    calls: int
    differing: int

    def __str__(self) -> str:
        return f"{self.differing} of {self.calls} repeated calls gave other bits"


Result = Row | Repeats
Job = tuple[str, Callable[[], Sequence[Result]]]
"""The name of a case, and what runs it."""


@dataclass(frozen=True)
class Bundle:
    folder: Path
    """Where its programs and their data are."""
    chip: str
    is_rehearsal: bool
    """Everything is so small that the emulator can run it."""
    out: Path = Path()
    """Where results go."""
    hung: frozenset[str] = frozenset()
    """The cases that have not returned."""

    def list_chips(self) -> list[str]:
        """Those to check. Code for sm_80 runs on all."""
        return sorted({"sm_80", self.chip}, reverse=True)

    def compile(
        self,
        name: str,
        text: str,
        flags: Sequence[str] = (),
        weights: Mapping[str, Any] | Path | None = None,
        chip: str | None = None,
    ) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            source, stored = Path(scratch) / "model.mlir", Path(scratch) / "weights"
            source.write_text(text, encoding="utf-8")
            if isinstance(weights, Path):
                stored = weights
            else:
                quant_peft.save_weights(weights or {}, stored)
            flags = [*flags, "--target=cuda", f"--gpu={chip or self.chip}"]
            quant_peft.compile_files(source, self.locate(name), weights=stored, flags=flags)

    def locate(self, name: str) -> Path:
        return self.folder / f"{name}.qpf"

    def load(self, name: str) -> quant_peft.Model:
        return quant_peft.load(self.locate(name))


class WrongResultError(Exception):
    pass


def require_close(name: str, got: Any, expected: Any, tolerance: float) -> None:
    """Within `tolerance` of the largest expected value. Takes NumPy's or PyTorch's arrays."""
    error, size = float(abs(got - expected).max()), float(abs(expected).max())
    if got.shape != expected.shape or not error <= tolerance * size:
        raise WrongResultError(f"{name} is off by {error:g} where values reach {size:g}")
