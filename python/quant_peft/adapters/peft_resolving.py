"""Asks PEFT which layers an adapter's config adapts, and with what ranks and scales."""

import hashlib
import importlib.metadata
import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quant_peft.adapters.factors import lora_scale
from quant_peft.errors import Error
from quant_peft.support import cache
from quant_peft.support.apart import call_apart
from quant_peft.support.extras import require

_PATTERNS = [
    *("rank_pattern", "alpha_pattern", "exclude_modules"),
    *("layers_to_transform", "target_parameters"),
]


def _name_target(path: str, module: Any) -> str:
    own = getattr(module, "parameter_name", None)
    return f"{path.replace('.base_layer', '')}.{own}" if own else path


def _ask(
    config: dict[str, Any], layers: list[str], parameters: list[str], place: str
) -> dict[str, tuple[int, float]]:
    """PEFT goes by the names of modules, so a skeleton of the layers stands in for the model."""
    import peft
    import torch

    skeleton: Any = torch.nn.Module()
    for name in *layers, *parameters:
        owner, (*path, last) = skeleton, name.split(".")
        for part in path:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        linear = torch.nn.Linear(1, 1, device="meta")
        if name in parameters:
            owner._parameters[last] = linear.weight
        else:
            owner._modules[last] = linear
    # Without targets, PEFT takes its usual ones for the architecture, and saves only those.
    changes: dict[str, Any] = {"target_modules": config.get("target_modules") or layers}
    changes["init_lora_weights"] = True
    # The tensors themselves say which of these an adapter has.
    changes |= {"use_dora": False, "modules_to_save": None, "bias": "none"}
    if changes["target_modules"] == "all-linear":
        changes["target_modules"] = layers
    try:
        options = peft.LoraConfig.from_peft_type(**config | changes | {"fan_in_fan_out": False})
        adapted = peft.inject_adapter_in_model(options, skeleton, low_cpu_mem_usage=True)
    except Exception as error:  # PEFT raises whatever a bad value leads to.
        raise Error(f"PEFT cannot load {place}: {type(error).__name__}: {error}") from error
    return {
        _name_target(name, module): (module.r["default"], module.scaling["default"])
        for name, module in adapted.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }


def _read_plain(config: Mapping[str, Any], layers: Sequence[str]) -> tuple[int, float] | None:
    """The rank and scale of all `layers`, if the config simply lists them."""
    targets, rank, alpha = map(config.get, ("target_modules", "r", "lora_alpha"))
    if any(config.get(key) not in (None, {}, []) for key in _PATTERNS):
        return None
    if not (isinstance(targets, list) and type(rank) is int and type(alpha) in (int, float)):
        return None
    if not all(f".{name}".endswith(tuple(f".{each}" for each in targets)) for name in layers):
        return None
    is_valid = rank > 0 and alpha
    return (rank, lora_scale(rank, alpha, bool(config.get("use_rslora")))) if is_valid else None


def resolve_adapter(
    config: Mapping[str, Any], layers: Sequence[str], parameters: Sequence[str], path: Path
) -> dict[str, tuple[int, float]]:
    """The rank and scale of those `layers` and `parameters` that the config at `path` adapts."""
    # A server of compiled files has no PEFT.
    if not importlib.util.find_spec("peft") and (plain := _read_plain(config, layers)):
        return dict.fromkeys(layers, plain)
    require("hub", "reading an adapter whose config has patterns")
    question = dict(config), list(layers), list(parameters)

    def write(output: Path) -> dict[str, Any]:
        answer = call_apart(f"reading {path}", _ask, *question, str(path))
        output.write_text(json.dumps(answer), encoding="utf-8")
        return {"model": str(path.parent)}

    inputs = question, importlib.metadata.version("peft"), Path(__file__).read_bytes()
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    return json.loads(cache.find_or_fill(key, write, ".resolved").path.read_bytes())
