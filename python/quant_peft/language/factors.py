"""The low-rank update of one layer."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


def lora_scale(rank: int, alpha: float | None, rslora: bool = False) -> float:
    """What multiplies `(x · a) · b`. Without an alpha it is 1, as in gemma.peft."""
    if rank < 1:
        raise ValueError(f"the rank must be positive, not {rank}")
    return alpha / (math.sqrt(rank) if rslora else rank) if alpha else 1.0


@dataclass(frozen=True)
class Factors:
    a: NDArray[Any]
    """[in, rank]"""
    b: NDArray[Any]
    """[rank, out]"""
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.a.shape[-1]
