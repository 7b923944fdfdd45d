"""The low-rank update of one layer."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.checkpoints.layers import name_factor
from quant_peft.errors import Error
from quant_peft.tensors.files import is_float, map_tensors


def lora_scale(rank: int, alpha: float | None, rslora: bool = False) -> float:
    """What multiplies `(x · a) · b`. Without an alpha it is 1, as in gemma.peft."""
    if rank < 1:
        raise ValueError(f"the rank must be positive, not {rank}")
    return alpha / (math.sqrt(rank) if rslora else rank) if alpha else 1.0


@dataclass(frozen=True)
class Factors:
    a: NDArray[Any]
    """[in, rank]. For a lookup, `in` counts the rows of its table. A stack of experts has
    a first axis for them, here and in `b`."""
    b: NDArray[Any]
    """[rank, out]"""
    scale: float = 1.0
    magnitude: NDArray[Any] | None = None
    """[out]. With DoRA, the norm that each output's weights get."""
    is_lookup: bool = False
    window: tuple[int, ...] = ()
    """For a convolution, the channels and the extents that make up `in`."""

    @staticmethod
    def of_site(site: Mapping[str, Any], inputs: Mapping[str, NDArray[Any]]) -> "Factors":
        """For an adapter in the compiler's report, from the inputs of the compiled function."""
        a, b = (inputs[name_factor(site, letter)] for letter in "ab")
        magnitude = inputs.get(name_factor(site, "magnitude"))
        return Factors(a, b, site["scale"], magnitude, site["is_lookup"])

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    def fold_scale(self) -> "Factors":
        """The same update with a scale of 1, as gemma.peft has it."""
        return dataclasses.replace(self, b=self.b * np.float32(self.scale), scale=1.0)


def read_floats(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of an adapter's file, as they are stored."""
    tensors = map_tensors([path])
    for name, tensor in tensors.items():
        if not is_float(tensor.dtype) or not tensor.size:
            kind = f"{tensor.dtype}{list(tensor.shape)}"
            raise Error(f"'{name}' in {path} is {kind}, not a factor or a weight")
        if not np.isfinite(tensor).all():
            raise Error(f"'{name}' in {path} is not finite")
    # The file may be written again while the adapter is in use.
    return {name: np.array(tensor) for name, tensor in tensors.items()}


def pair_factors(
    parts: Mapping[str, Mapping[str, NDArray[Any]]], path: Path
) -> dict[str, tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """From each layer's tensors by their letters."""
    if not parts:
        raise Error(f"{path} holds no adapter")
    for layer, own in parts.items():
        if not {"a", "b"} <= own.keys():
            raise Error(f"{path} has only one of the two factors of '{layer}'")
        if min(own["a"].ndim, own["b"].ndim) < 2:
            raise Error(f"a vector of '{layer}' in {path} is not a factor")
    return {
        layer: (own["a"].astype(np.float32), own["b"].astype(np.float32))
        for layer, own in parts.items()
    }
