"""What each layer costs in size, accuracy and time."""

import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.calibration import SENSITIVITY_TOKENS, WINDOW, spread_windows
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.corpus import Corpus
from quant_peft.compiler import compile_files
from quant_peft.evaluation.forward import prepare_pass
from quant_peft.evaluation.timing import Launch
from quant_peft.language.options import CompileOptions
from quant_peft.support.progress import following

Damage = Mapping[tuple[str, str], float | None]
"""By layer and weight."""


@dataclass(frozen=True)
class LayerCost:
    """None stands for what does not apply, or could not be measured."""

    layer: str
    weight: str | None = None
    shape: tuple[int, ...] | None = None
    scheme: str | None = None
    bits_per_weight: float | None = None
    bytes: int | None = None
    """Of codes and scales. Layers that share them count them once."""
    error: float | None = None
    """The norm of what rounding changed, over that of the weight."""
    damage: float | None = None
    """An estimate of the KL divergence that the rounding adds, in nats per token."""
    seconds: float | None = None
    """For one window."""
    note: str = ""


def measure_damage(
    checkpoint: Checkpoint, options: CompileOptions, corpus: Corpus, length: int, window: int
) -> Damage:
    """On a sample of the first `length` tokens of the text."""
    window = min(window, WINDOW, length)
    samples = spread_windows(corpus, length, window, min(length, SENSITIVITY_TOKENS) // window)
    with tempfile.TemporaryDirectory() as scratch, following("Measuring the layers") as follow:
        given = prepare_pass(checkpoint, options, window, Path(scratch))
        report = compile_files(
            output=Path(scratch, "unused.qpf"),
            **{name: given[name] for name in ("models", "weights", "quantize", "rules")},
            calibration={"tokens": samples},
            damage=True,
            logits=True,
            on_progress=follow,
        )
    return {(row["layer"], row["weight"]): row.get("damage") for row in report["layers"]}


def _list_layers(name: str) -> list[str]:
    """Of a launch such as `attention/q+k+v`."""
    first, *others = name.split("+")
    folder = first[: first.rfind("/") + 1]
    return [first, *others, *(folder + other for other in others if folder)]


def list_costs(
    report: Mapping[str, Any], launches: Sequence[Launch], damage: Damage
) -> list[LayerCost]:
    """A row for each matrix in the compiler's `report`, and one for each other kind of kernel."""
    rows = [row for row in report["layers"] if row["kind"] != "other" or len(row["shape"]) > 1]
    uses = Counter(row["layer"] for row in rows)
    sizes = {row["layer"]: max(math.prod(row["shape"]), 1) for row in rows}
    seconds: defaultdict[str, float] = defaultdict(float)
    others: defaultdict[str, float] = defaultdict(float)
    for launch in launches:
        names = [launch.layer] if launch.layer in uses else _list_layers(launch.layer)
        shares = {name: sizes[name] for name in names if name in uses}
        for name, size in shares.items():
            seconds[name] += launch.seconds * size / sum(shares.values()) / uses[name]
        if not shares:
            others[launch.kind] += launch.seconds

    costs = []
    owners: dict[tuple[str, str], Mapping[str, Any]] = {}
    for row in rows:
        layer, size = row["layer"], round(math.prod(row["shape"]) * row["bits_per_weight"] / 8)
        note = f"float: {row['float_reason']}" if row["float_reason"] else row["note"] or ""
        if (owner := owners.setdefault((row["weight"], row["scheme"]), row)) is not row:
            size, note = 0, f"shares its weight with {owner['layer']}"
        costs.append(
            LayerCost(
                layer,
                row["weight"],
                tuple(row["shape"]),
                row["scheme"],
                row["bits_per_weight"],
                size,
                row["error"],
                damage.get((layer, row["weight"])),
                seconds.get(layer),
                note,
            )
        )
    note = "all such kernels outside the layers"
    return costs + [LayerCost(kind, seconds=taken, note=note) for kind, taken in others.items()]
