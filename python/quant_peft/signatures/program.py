"""What each framework's front end gives the compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_peft.signatures.signature import Signature


@dataclass(frozen=True)
class Program:
    text: str
    save_weights: Callable[[Path], None]
    signature: Signature
    unflatten: Callable[[Sequence[Any]], Any]
    """Puts results into the model's own classes, which `signature` only outlines."""
    parameters: frozenset[str] = frozenset()
    """The names of the weights that the framework would train, unlike a norm's statistics."""
    has_gradient_marks: bool = True
