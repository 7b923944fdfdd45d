"""Hugging Face PEFT's files for a LoRA adapter."""

import dataclasses
import json
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.factors import Factors, lora_scale, pair_factors, read_floats
from quant_peft.adapters.peft_resolving import resolve_adapter
from quant_peft.adapters.peft_stacks import (
    find_parameters,
    flatten_stack,
    name_wrappers,
    split_stack,
    stack_experts,
)
from quant_peft.checkpoints.checkpoint import ADAPTER_CONFIG
from quant_peft.checkpoints.layers import STACKS, name_routers
from quant_peft.errors import Error
from quant_peft.support.files import read_json, replacing
from quant_peft.tensors.files import Tensors, put_tensors

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_CONFIG, "adapter_model.safetensors"
_ROOT = "base_model.model."
_PARTS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
}
_PART = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _PARTS))})")
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "base_model_name_or_path", "revision", "auto_mapping", "task_type"),
    *("inference_mode", "peft_version", "runtime_config", "eva_config"),
    *("use_dora", "modules_to_save", "target_parameters"),
    # These have defaults that count only beside another option.
    *("megatron_core", "qalora_group_size"),
}
_ALLOWED_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none", "all", "lora_only"],
    # The other methods change the base's weights.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


class Contents(NamedTuple):
    """As the fields of an `Adapter`."""

    layers: Mapping[str, Factors]
    saved: Mapping[str, NDArray[Any]]
    replaced: Mapping[str, NDArray[Any]]


def _check_options(config: Mapping[str, Any], path: Path) -> None:
    """An option that is unknown and set may change the arithmetic."""
    for key, value in {"peft_type": None, **config}.items():
        if key in _UNDERSTOOD:
            continue
        if value not in _ALLOWED_VALUES[key] if key in _ALLOWED_VALUES else value:
            raise Error(f"{path} sets {key} to {json.dumps(value)}, which is not supported")


def _sort_tensors(path: Path) -> tuple[dict[str, dict[str, Any]], set[str], dict[str, Any]]:
    """The parts of each layer's adapter, the layers that are lookups, and the other tensors."""
    parts: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    lookups, others = set(), {}
    for key, tensor in read_floats(path).items():
        name = key.removeprefix(_ROOT)
        if (match := _PART.fullmatch(name)) and name != key:
            parts[match[1]][_PARTS[match[2]]] = tensor
            lookups |= {match[1]} if "embedding" in match[2] else set()
        elif name == key or ".lora_" in name:
            raise Error(f"'{key}' in {path} is not a LoRA factor, nor a weight of the model")
        else:
            others[re.sub(r"(\.base_layer)+\.", ".", name)] = tensor
    return parts, lookups, others


def _is_saved(parameter: str, config: Mapping[str, Any]) -> bool:
    """PEFT copies each module whose name ends in an entry, with all that it holds."""
    entries = config.get("modules_to_save") or []
    parents = (parameter[: dot.start()] for dot in re.finditer(r"\.", parameter))
    return any(parent.endswith(entry) for parent in parents for entry in entries)


def _make_factors(
    pair: tuple[NDArray[Any], NDArray[Any]], rank: int, scale: float, place: str
) -> Factors:
    a, b = pair
    if a.ndim != b.ndim or not len(a) == b.shape[1] == b[0].size == rank:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise Error(f"{place} the rank {rank}, but its factors are {shapes}")
    if not math.isfinite(scale):
        raise Error(f"{place} the scale {scale}")
    window = a.shape[1:] if a.ndim > 2 else ()
    return Factors(a.reshape(rank, -1).T, b.reshape(-1, rank).T, scale, window=window)


def read_peft(folder: Path) -> Contents:
    path = folder / CONFIG_FILE
    config = read_json(path)
    _check_options(config, path)
    if not (folder / WEIGHTS_FILE).is_file():
        raise Error(f"{folder} has no {WEIGHTS_FILE}; pickles such as .bin files are never read")
    parts, lookups, others = _sort_tensors(folder / WEIGHTS_FILE)
    wrapped = find_parameters(parts, config.get("target_parameters") or (), path)
    modules, layers = [name for name in parts if name not in wrapped], {}
    parts = {wrapped.get(name, name): own for name, own in parts.items()}
    pairs = pair_factors(parts, folder / WEIGHTS_FILE)
    for name, (rank, scale) in resolve_adapter(config, modules, [*wrapped.values()], path).items():
        is_stack = name not in modules and not name.endswith(".weight")
        experts = max(len(pairs[name][0]) // rank, 1) if is_stack else 1
        factors = _make_factors(pairs[name], experts * rank, scale, f"{path} gives '{name}'")
        factors = split_stack(factors, rank) if is_stack else factors
        magnitude = parts[name].get("magnitude")
        if bool(config.get("use_dora")) != (magnitude is not None):
            state = "lacks the" if magnitude is None else "has a"
            raise Error(f"'{name}' {state} magnitude of DoRA, against use_dora in {path}")
        if magnitude is not None:
            magnitude = magnitude.astype(np.float32).ravel()
        layers[name] = dataclasses.replace(factors, magnitude=magnitude, is_lookup=name in lookups)
    if unused := sorted(pairs.keys() - layers.keys()):
        cause = f"{path} does not target '{unused[0]}'"
        if config.get("target_parameters"):  # They may be those of experts by another name.
            raise Error(f"{cause}, or its target_parameters do not name that module")
        warnings.warn(f"{cause}; as in PEFT, {len(unused)} adapters are unused", stacklevel=2)
    layers = stack_experts({name.removesuffix(".weight"): x for name, x in layers.items()}, path)
    saved = {name: tensor for name, tensor in others.items() if _is_saved(name, config)}
    return Contents(layers, saved, {name: others[name] for name in others if name not in saved})


def _split_exceptions(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """A key is a pattern for the end of a name."""
    usual = Counter(values.values()).most_common(1)[0][0]

    def spell(name: str) -> str:
        is_ambiguous = any(other.endswith(f".{name}") for other in values)
        return f"^{re.escape(name)}" if is_ambiguous else name

    return usual, {spell(name): value for name, value in values.items() if value != usual}


def _replace_both(folder: Path, tensors: Tensors, config: bytes) -> None:
    """New factors beside an older config would load with a wrong scale.

    So both are written before either is renamed, and a config that differs is removed first.
    """
    path = folder / CONFIG_FILE
    with replacing(path) as config_file, replacing(folder / WEIGHTS_FILE) as weights_file:
        config_file.write(config)
        config_file.flush()
        put_tensors(weights_file, tensors)
        if path.exists() and path.read_bytes() != config:
            path.unlink()


def _list_parameters(layers: Mapping[str, Factors]) -> dict[str, str]:
    """For the layers that are no modules to PEFT, the parameter that it adapts instead."""
    stacks = [x for x, own in layers.items() if own.a.ndim == own.b.ndim == 3]
    stacks = [name for name in stacks if name.rpartition(".")[2] in STACKS]
    routers = (name for name in name_routers(stacks) if name in layers)
    return {name: name for name in stacks} | {name: f"{name}.weight" for name in routers}


def _name_tensors(name: str, factors: Factors) -> dict[str, NDArray[Any]]:
    if (factors.a.ndim, factors.b.ndim) != (2, 2):
        raise Error(f"PEFT's layout holds only matrices, and the factors of '{name}' are none")
    ones = (1,) * len(factors.window[1:])
    a = factors.a.T.reshape(factors.rank, *factors.window or [-1])
    b = factors.b.T.reshape(-1, factors.rank, *ones)
    form = "lora_embedding_{}" if factors.is_lookup else "lora_{}.weight"
    tensors = {f"{name}.{form.format('A')}": a, f"{name}.{form.format('B')}": b}
    if factors.magnitude is not None:
        shape = (1, -1, *ones) if ones else (-1,)
        tensors[f"{name}.lora_magnitude_vector"] = factors.magnitude.reshape(shape)
    return tensors


def write_peft(folder: Path, contents: Contents, options: Mapping[str, Any]) -> None:
    """`options` are further entries of the config."""
    layers, tensors, alphas = contents.layers, dict(contents.saved), {}
    parameters = _list_parameters(layers)
    wrappers = name_wrappers({*parameters.values()})
    for name, tensor in contents.replaced.items():
        module, _, own = name.rpartition(".")
        depth = sum(x.rpartition(".")[0] == module for x in wrappers) or module in layers
        tensors[f"{module}{'.base_layer' * depth}.{own}" if depth else name] = tensor
    for name, factors in layers.items():
        target = parameters.get(name, name)
        flat = Factors(*flatten_stack(factors)) if parameters.get(name) == name else factors
        tensors |= _name_tensors(wrappers.get(target, name), flat)
        # Rounding undoes that of a square root.
        unit = lora_scale(factors.rank, 1, options.get("use_rslora", False))
        alpha = float(f"{factors.scale / unit:.14g}")
        alphas[target] = int(alpha) if alpha.is_integer() else alpha
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    config["target_modules"] = sorted(layers.keys() - parameters.keys())
    if parameters:
        # PEFT refuses dropout there, even in a model that only predicts.
        options = {**options, "target_parameters": sorted(wrappers), "lora_dropout": 0.0}
    if any(factors.magnitude is not None for factors in layers.values()):
        config["use_dora"] = True
    if contents.saved:
        config["modules_to_save"] = sorted({name.rpartition(".")[0] for name in contents.saved})
    ranks = {parameters.get(name, name): factors.rank for name, factors in layers.items()}
    numbers = [*_split_exceptions(ranks), *_split_exceptions(alphas)]
    keys = "r", "rank_pattern", "lora_alpha", "alpha_pattern"
    content = {**config, **dict(zip(keys, numbers, strict=True)), **options}
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {_ROOT + name: tensor for name, tensor in tensors.items()}
    _replace_both(folder, tensors, (json.dumps(content, indent=2) + "\n").encode())
