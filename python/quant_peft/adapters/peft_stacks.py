"""How PEFT names and shapes the factors of a stack of experts."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.factors import Factors
from quant_peft.checkpoints.layers import STACKS
from quant_peft.errors import Error

_INNER = ".base_layer"
_SINGLE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.((?:gate|up|down)_proj|w[123])")
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def name_wrappers(parameters: Collection[str]) -> dict[str, str]:
    """PEFT wraps a module once for each of its adapted parameters, the first one innermost."""
    wrappers = {}
    for name in parameters:
        module, _, own = name.rpartition(".")
        later = STACKS[STACKS.index(own) + 1 :] if own in STACKS else ()
        wrappers[name] = module + _INNER * sum(f"{module}.{x}" in parameters for x in later)
    return wrappers


def find_parameters(paths: Collection[str], targets: Iterable[str], place: Path) -> dict[str, str]:
    """For those `paths` of factors that are wrappers, the parameter among the `targets`."""
    parameters = set()
    for target in targets:
        owner, _, own = target.rpartition(".")
        if own not in (*STACKS, "weight"):
            raise Error(f"{place} targets '{target}', which is no weight, nor a stack of experts")
        # The file does not say which modules have a parameter of such a name.
        end = f".{owner or 'experts'}"
        parameters |= {f"{path}.{own}" for path in paths if f".{path}".endswith(end)}
    found = {path: name for name, path in name_wrappers(parameters).items()}
    for path in sorted(found.keys() ^ {x for x in paths if x in found or x.endswith(_INNER)}):
        raise Error(f"the factors of '{path}' do not agree with target_parameters in {place}")
    return found


def flatten_stack(factors: Factors) -> tuple[NDArray[Any], NDArray[Any]]:
    """As the factors of one layer, whose rank is that of all experts together."""
    a, b = factors.a.transpose(1, 0, 2), factors.b.transpose(1, 0, 2)
    return a.reshape(len(a), -1), b.reshape(-1, b.shape[-1])


def split_stack(flat: Factors, rank: int) -> Factors:
    """The inverse. In `a` the expert is the outer index, and in `b` the inner one."""
    a, b = flat.a.reshape(len(flat.a), -1, rank), flat.b.reshape(rank, -1, flat.b.shape[-1])
    return Factors(a.transpose(1, 0, 2), b.transpose(1, 0, 2), flat.scale)


def _stack(name: str, experts: Mapping[int, Factors], place: Path) -> Factors:
    kinds = {(x.a.shape, x.b.shape, x.magnitude is None) for x in experts.values()}
    if max(experts) >= len(experts) or len(kinds) > 1 or experts[0].magnitude is not None:
        raise Error(f"{place} must adapt '{name}' in all experts, with one rank and without DoRA")
    folded = [experts[number].fold_scale() for number in range(len(experts))]
    return Factors(np.stack([x.a for x in folded]), np.stack([x.b for x in folded]))


def stack_experts(layers: Mapping[str, Factors], place: Path) -> dict[str, Factors]:
    """Before transformers 5, each expert had linear layers of its own, and so had its adapters."""
    found, result = defaultdict[str, dict[int, Factors]](dict), {}
    for name, factors in layers.items():
        # transformers has renamed Mixtral's module. Granite's has a router, and keeps its name.
        renamed = re.sub(r"\.block_sparse_moe(?=\.gate$|\.experts\.\d)", ".mlp", name)
        if match := _SINGLE_EXPERT.fullmatch(renamed):
            found[f"{match[1]}.{_MIXTRAL.get(match[3], match[3])}"][int(match[2])] = factors
        else:
            result[renamed] = factors
    stacks = {name: _stack(name, experts, place) for name, experts in found.items()}
    for module in (x.removesuffix(".gate_proj") for x in found if x.endswith(".gate_proj")):
        gate, up = stacks.pop(f"{module}.gate_proj"), stacks.pop(f"{module}.up_proj", None)
        if up is None or up.a.shape[:2] != gate.a.shape[:2] or up.b.shape[2] != gate.b.shape[2]:
            raise Error(f"{place} must adapt both halves of '{module}.gate_up_proj', or neither")
        b = np.block([[gate.b, np.zeros_like(gate.b)], [np.zeros_like(up.b), up.b]])
        stacks[f"{module}.gate_up_proj"] = Factors(np.concatenate([gate.a, up.a], 2), b)
    return result | stacks
