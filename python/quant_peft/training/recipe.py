"""What a run of fine-tuning does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from quant_peft.checkpoints.layers import Layer, drop_routers
from quant_peft.query.rules import write_patterns

_OPTIMIZER = "learning_rate", "beta1", "beta2", "epsilon", "weight_decay", "clip", "warmup"
_RESTARTS = "restart", "restart_warmup", "restart_anneal", "restart_floor", "prune_ratio"
_COUNTS = "rank steps batch context seed warmup restart restart_warmup restart_anneal"


@dataclass(frozen=True)
class Recipe:
    """Together with the model, its schemes and the data, it decides every bit of the result."""

    method: Literal["lora", "qat"] = "lora"
    """Adapters on a quantized base, or the weights themselves under simulated quantization."""
    layers: Sequence[str] = ()
    """PATTERN, or for adapters also PATTERN=RANK. By default, all linear layers and experts,
    but neither the head nor routers. DoRA leaves the experts out."""
    rank: int = 8
    alpha: float = 16.0
    rslora: bool = False
    dropout: float = 0.0

    steps: int | None = None
    """By default, one pass over the data."""
    batch: int | None = None
    """The windows of one step. By default, as many as together have about `context` tokens."""
    context: int | None = None
    """The most tokens of a window. By default 256, or what the longest record needs."""
    seed: int = 0
    recompute: bool | None = None
    """By default, only if the activations would take much memory."""

    learning_rate: float = 2e-4
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: int = 0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    clip: float = 1.0

    restart: int = 0
    """ReLoRA's period, or 0."""
    restart_warmup: int = 10
    restart_anneal: int = 1
    restart_floor: float = 0.001
    prune_ratio: float = 0.9

    dora: bool = False
    modules_to_save: Sequence[str] = ()
    """The modules that are trained whole beside the adapters, such as `lm_head`."""

    def __post_init__(self) -> None:
        for name in "layers", "modules_to_save":
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for names, is_valid, requirement in (
            ("method", lambda x: x in ("lora", "qat"), "lora or qat"),
            ("schedule", lambda x: x in ("cosine", "constant"), "cosine or constant"),
            (_COUNTS, lambda x: x is None or isinstance(x, Integral), "a whole number"),
            ("rank", lambda x: 0 < x <= 1 << 16, "from 1 to 65536"),
            ("steps batch context", lambda x: x is None or 0 < x < 1 << 31, "from 1 to 2^31 - 1"),
            ("alpha learning_rate epsilon", lambda x: 0 < x < math.inf, "finite and positive"),
            ("weight_decay clip", lambda x: 0 <= x < math.inf, "finite and not negative"),
            ("dropout beta1 beta2", lambda x: 0 <= x < 1, "at least 0 and below 1"),
            ("restart_floor prune_ratio", lambda x: 0 <= x <= 1, "from 0 to 1"),
            (
                "seed warmup restart restart_warmup restart_anneal",
                lambda x: 0 <= x < 1 << 63,
                "from 0 to 2^63 - 1",
            ),
        ):
            for name in names.split():
                if not is_valid(getattr(self, name)):
                    raise ValueError(f"{name} must be {requirement}, not {getattr(self, name)}")
        if self.method == "qat" and (self.restart or self.dropout or self.rslora):
            raise ValueError("restart, dropout and rslora are for adapters, and qat has none")
        if (self.method == "qat" or self.restart) and (self.dora or self.modules_to_save):
            raise ValueError("dora and modules_to_save go with neither qat nor restarts")

    def to_arguments(self, layers: Sequence[Layer]) -> dict[str, Any]:
        """`lora` and `train` for `compile_files`."""
        train = {name: getattr(self, name) for name in (*_OPTIMIZER, *_RESTARTS)}
        train["recompute"] = bool(self.recompute)
        train["steps"] = (self.steps or 0) if self.schedule == "cosine" else 0
        usual = {x.name: x for x in layers if not (x.is_head or x.is_lookup)}
        stacks = [layer.name for layer in layers if layer.experts]
        inner = [usual[x] for x in drop_routers(usual, stacks) if not (self.dora and x in stacks)]
        if self.method == "qat":
            train["weights"] = self.layers or write_patterns(layer.weight for layer in inner)
            return {"train": train}
        lora = {
            name: getattr(self, name) for name in ("rank", "alpha", "rslora", "dropout", "dora")
        }
        lora["layers"] = self.layers or write_patterns(layer.name for layer in inner)
        return {"lora": {**lora, "init": "peft"}, "train": train}
