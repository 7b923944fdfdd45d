"""Rotary angles, between transformers' `rope_parameters` and llama.cpp's settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.foreign.gguf.families import BY_KIND, Family
from quant_peft.foreign.gguf.file import Settings
from quant_peft.foreign.losses import Losses

FACTORS = "rope_freqs.weight"
"""The tensor that divides the frequencies, which is how GGUF holds Llama 3's scaling."""
_LONGROPE = {f"{x}_factor": f"rope_factors_{x}.weight" for x in ("long", "short")}
FACTOR_TENSORS = {"llama": [FACTORS], "phi3": [*_LONGROPE.values()]}
Factors = Mapping[str, NDArray[Any]]
"""Those tensors, by name."""
SWITCHING = "llama.cpp chooses longrope's factors by the size of its context, not of the text"
_ORIGINAL = "original_max_position_embeddings"
_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}


def _compute_factors(rope: Mapping[str, Any], head: int) -> NDArray[np.float32]:
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head, 2) / head)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["original_max_position_embeddings"] / wavelengths
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / ((1 - unscaled) / rope["factor"] + unscaled)).astype(np.float32)


def _recognize_factors(factors: NDArray[Any], theta: float, head: int, name: str) -> dict[str, Any]:
    rope = {"rope_type": "llama3", "rope_theta": theta, "factor": float(factors.max())}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if factors.shape == (head // 2,) and factors.min() >= 1:
        for power in range(4, 21):
            rope["original_max_position_embeddings"] = 1 << power
            if np.allclose(_compute_factors(rope, head), factors, rtol=1e-5, atol=0):
                return rope
    raise Error(f"'{FACTORS}' in {name} scales the rotary angles in another way than Llama 3 does")


def _read_longrope(
    settings: Settings, rotated: int, context: int, factors: Factors
) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "longrope"}
    for key, tensor in _LONGROPE.items():
        values = factors.get(tensor, np.zeros(0))
        if values.shape != (rotated // 2,) or not (np.isfinite(values) & (values > 0)).all():
            raise Error(f"{settings.name} needs {rotated // 2} positive factors in '{tensor}'")
        rope[key] = values.astype(np.float32).tolist()
    original = settings.get_size("phi3.rope.scaling.original_context_length", context)
    gain = settings.get("phi3.rope.scaling.attn_factor", float, 1.0)
    return rope | {_ORIGINAL: original, "factor": context / original, "attention_factor": gain}


def _check_sections(settings: Settings, prefix: str, pairs: int) -> None:
    """Pairs take turns among three axes, which are alike for a text. A fourth is not rotated."""
    settings.require(f"{prefix}.rope.section_order", "tyxz")
    sections = settings.get_list(key := f"{prefix}.rope.dimension_sections", int)
    used = min(pairs, sum(sections))
    if len(sections) != 4 or used < 1 or any(3 * sections[x] < used - x for x in range(3)):
        raise Error(f"'{key}' in {settings.name} is {sections}, which leaves features unrotated")


def read_rope(
    settings: Settings, family: Family, head: int, context: int, factors: Factors
) -> dict[str, Any]:
    prefix = family.architecture
    rotated = settings.get(f"{prefix}.rope.dimension_count", int, head)
    if rotated % 2 or not (0 < rotated <= head if family.may_rotate_part else rotated == head):
        raise Error(f"{settings.name} rotates {rotated} of the {head} features of a head")
    if prefix.startswith("qwen35"):
        _check_sections(settings, prefix, rotated // 2)
    elif prefix == "glm4moe" and any(
        settings.get(key := "glm4moe.rope.dimension_sections", list, [])
    ):
        raise Error(f"{settings.name} has positions with several axes ('{key}')")
    rope = _read_scaling(settings, prefix, rotated, context, factors)
    if family.may_rotate_part:
        share = rotated / head  # transformers multiplies, and rounds down.
        rope["partial_rotary_factor"] = (
            share if share * head >= rotated else math.nextafter(share, 1)
        )
    return rope


def _read_scaling(
    settings: Settings, prefix: str, rotated: int, context: int, factors: Factors
) -> dict[str, Any]:
    theta = settings.get(f"{prefix}.rope.freq_base", float, 10000.0)
    kind = settings.get(f"{prefix}.rope.scaling.type", str, "linear")
    older = settings.get(f"{prefix}.rope.scale_linear", float, 0.0)
    factor = settings.get(f"{prefix}.rope.scaling.factor", float, older)
    original = settings.get(f"{prefix}.rope.scaling.original_context_length", int, context)
    settings.get(f"{prefix}.rope.scaling.finetuned", bool, False)
    gain = f"{prefix}.rope.scaling.attn_factor"
    is_plain = kind == "none" or (kind, factor) in (("linear", 0), ("linear", 1), ("yarn", 0))
    if prefix == "phi3" and factors and (is_plain or (kind, factor) == ("longrope", 0)):
        return {"rope_theta": theta} | _read_longrope(settings, rotated, context, factors)
    if kind != "yarn" or factor <= 1 or prefix == "gemma3":  # Its sliding layers have no YaRN.
        settings.require(gain, 1.0)
    if is_plain:
        if factors:
            return _recognize_factors(factors[FACTORS], theta, rotated, settings.name)
        return {"rope_type": "default", "rope_theta": theta}
    if kind not in ("linear", "yarn") or factors or prefix == "phi3":
        raise Error(f"{settings.name} scales its rotary angles in a way that is not read ({kind})")
    rope = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        # llama.cpp's factor multiplies YaRN's own, and transformers' replaces it.
        if (more := settings.get(gain, float, 1.0)) != 1:
            rope["attention_factor"] = more * (1 + 0.1 * math.log(factor))
    return rope


def list_factors(config: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
    """The tensors that hold a model's scaling."""
    rope, family = config.get("rope_parameters") or {}, BY_KIND.get(config["model_type"])
    case = family and family.architecture, rope.get("rope_type")
    if case == ("llama", "llama3"):
        head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return {FACTORS: _compute_factors(rope, head)}
    if case == ("phi3", "longrope"):
        return {tensor: np.array(rope[key], np.float32) for key, tensor in _LONGROPE.items()}
    return {}


def describe_rope(
    rope: Mapping[str, Any], family: Family, head: int, context: int
) -> dict[str, Any]:
    """The settings, without the architecture's prefix."""
    rotated = int(head * rope.get("partial_rotary_factor", 1)) if family.may_rotate_part else head
    values = {"rope.dimension_count": rotated, "rope.freq_base": float(rope["rope_theta"])}
    more: dict[str, Any] = {}
    if family.architecture.startswith("qwen35"):
        more["rope.dimension_sections"] = [*((rotated // 2 + x) // 3 for x in (2, 1, 0)), 0]
    if rope["rope_type"] in ("linear", "yarn"):
        more["rope.scaling.type"] = rope["rope_type"]
        more["rope.scaling.factor"] = float(rope.get("factor") or 1)
    if rope["rope_type"] == "yarn":
        more["rope.scaling.original_context_length"] = rope[_ORIGINAL]
    if (family.kind, rope["rope_type"]) == ("phi3", "longrope"):
        stretch = max(rope.get("factor") or context / rope[_ORIGINAL], 1)
        usual = math.sqrt(1 + math.log(stretch) / math.log(rope[_ORIGINAL]))
        more["rope.scaling.original_context_length"] = rope[_ORIGINAL]
        more["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
    return values | more


def compare_ropes(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], family: Family, losses: Losses
) -> list[dict[str, Any]]:
    """Both, without what has no effect on a text, and what no file of the model can hold."""
    dropped = {"mrope_section", "mrope_interleaved"}
    case = family.architecture, ours.get("rope_type")
    if case == ("llama", "llama3"):
        theirs = ours  # The factors are written as they are.
    elif case == ("phi3", "longrope"):
        losses.add_unavoidable(SWITCHING)
        dropped |= {"factor", "attention_factor", *_LONGROPE}
    elif case == ("gpt-oss", "yarn") and not ours.get("truncate", True):
        losses.add_unavoidable("llama.cpp rounds the range of frequencies that YaRN blends")
        dropped.add("truncate")
    elif case[1] == "default":
        dropped.add(_ORIGINAL)
    return [
        {k: v for k, v in each.items() if k not in dropped and (k, v) not in _DEFAULTS.items()}
        for each in (ours, theirs)
    ]
