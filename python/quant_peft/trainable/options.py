"""What `lora` and `trainable` ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_LORA_OPTIONS = "rank", "alpha", "rslora", "dropout", "dora", "layers", "init", "batched", "seed"


@dataclass(frozen=True)
class Training:
    lora: dict[str, Any] | None
    """The options of the pass."""
    patterns: Sequence[str]
    """For the weights that are trained whole."""
    seed: int | None = None


def read_training(lora: Any, trainable: bool | str | Sequence[str] | None) -> Training:
    patterns = [trainable] if isinstance(trainable, str) else trainable
    patterns = [".*"] if patterns is True else [*(patterns or ())]
    if lora is None or lora is False:
        return Training(None, patterns)
    if lora is not True and not isinstance(lora, Mapping):
        raise TypeError(
            f"lora must be a dictionary of options, such as {{'rank': 8}}, not {lora!r}"
        )
    options = {} if lora is True else dict(lora)
    for name in sorted(options.keys() - {*_LORA_OPTIONS}):
        raise ValueError(f"lora has no option '{name}'; it has {', '.join(_LORA_OPTIONS)}")
    seed = options.pop("seed", None)
    return Training(options | {"switch_dropout": True}, patterns, seed)
