"""Between a GGUF file's settings and a model's config.json."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from quant_peft.checkpoints.checkpoint import check_depth
from quant_peft.errors import Error
from quant_peft.foreign.gguf.families import (
    ARCHITECTURES,
    BY_KIND,
    FULL,
    GELU,
    SLIDING,
    Family,
    find_family,
)
from quant_peft.foreign.gguf.file import Settings
from quant_peft.foreign.gguf.layer_settings import (
    DELTA_EPSILON,
    count_layers,
    describe_layers,
    list_by_layer,
    read_layer_types,
    read_layers,
)
from quant_peft.foreign.gguf.nemotron import describe_nemotron, read_nemotron
from quant_peft.foreign.gguf.rope import (
    Factors,
    compare_ropes,
    describe_rope,
    list_factors,
    read_rope,
)
from quant_peft.foreign.gguf.tensors import HEAD
from quant_peft.foreign.losses import Losses
from quant_peft.foreign.source import Source

_GPT2_SIZES = {
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "block_count": "n_layer",
    "attention.head_count": "n_head",
}
_LLAMA_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_BIAS = r"blk\.\d+\.(attn|ffn)_\w+\.bias"
_WINDOWED = "gemma2", "gemma3", "gpt-oss"
_EPSILON = "attention.layer_norm_rms_epsilon"
_OPTIONAL_TENSORS = {
    "q_proj.bias": "blk.0.attn_q.bias",
    "up_proj.bias": "blk.0.ffn_up.bias",
    "q_norm.weight": "blk.0.attn_q_norm.weight",
}
_SAID_BY_TENSORS = {
    *("model_type", "architectures", "tie_word_embeddings", "attention_bias", "mlp_bias"),
    *(
        "head_dim",
        "n_inner",
        "intermediate_size",
        "block_auto_adjust_ff_dim",
        "mamba_conv_bias",
        "use_conv_bias",
        "num_nextn_predict_layers",
    ),
}


def _read_gpt2(settings: Settings) -> dict[str, Any]:
    settings.require("gpt2.nextn_predict_layers", 0)
    config = {key: settings.get_size(f"gpt2.{name}") for name, key in _GPT2_SIZES.items()}
    return config | {
        "layer_norm_epsilon": settings.get("gpt2.attention.layer_norm_epsilon", float),
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }


def _read_windows(settings: Settings, prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    is_third, layers = prefix == "gemma3", config["num_hidden_layers"]
    check_depth(layers, settings.name)
    if prefix == "gpt-oss":
        window = settings.get_size("gpt-oss.attention.sliding_window")
    else:
        window = settings.get(f"{prefix}.attention.sliding_window", int, 0 if is_third else 4096)
    key = f"{prefix}.attention.sliding_window_pattern"
    if isinstance(settings.values.get(key), list):
        slides = list_by_layer(settings, key, layers, False)
    else:
        period = settings.get(key, int, 6 if is_third else 2)
        slides = [not period or (layer + 1) % period for layer in range(layers)]
    for name in "attention.key_length", "attention.value_length", "rope.dimension_count":
        settings.require(f"{prefix}.{name}_swa", config["head_dim"])
    more = {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [SLIDING if window and each else FULL for each in slides],
    }
    if is_third:
        theta = settings.get("gemma3.rope.freq_base_swa", float, 10000.0)
        local = {"rope_type": "default", "rope_theta": theta}
        more["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: local}
    else:
        settings.require(f"{prefix}.rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return more


def _read_gemma(settings: Settings, prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """What Gemma 2 and Gemma 3 have more than Gemma, besides their windows."""
    is_third = prefix == "gemma3"
    # llama.cpp knows the 27B models, which scale their queries differently, by their depth.
    is_largest = config["num_hidden_layers"] == (62 if is_third else 46)
    share = config["hidden_size"] // config["num_attention_heads"]
    final = settings.get(f"{prefix}.final_logit_softcapping", float, 0.0 if is_third else 30.0)
    scores = None if is_third else settings.get("gemma2.attn_logit_softcapping", float, 50.0)
    return {
        "query_pre_attn_scalar": share if is_largest else config["head_dim"],
        "final_logit_softcapping": final or None,
        "attn_logit_softcapping": scores,
    }


def _name_epsilon(family: Family) -> str:
    return "norm_eps" if family.recurrence == "conv" else "rms_norm_eps"


def _read_llama(
    settings: Settings, family: Family, tensors: Collection[str], factors: Factors
) -> dict[str, Any]:
    prefix, sizes = family.architecture, {**_LLAMA_SIZES, **family.sizes}
    config: dict[str, Any] = {key: settings.get_size(f"{prefix}.{x}") for x, key in sizes.items()}
    settings.unread.discard(
        f"{prefix}.feed_forward_length"
    )  # Of no use if all layers have experts.
    config["num_hidden_layers"] = count_layers(settings, family)
    heads, context = config["num_attention_heads"], config["max_position_embeddings"]
    head = settings.get_size(f"{prefix}.attention.key_length", config["hidden_size"] // heads)
    settings.require(f"{prefix}.attention.value_length", head)
    config |= read_layer_types(settings, family, config) | {
        "head_dim": head,
        _name_epsilon(family): settings.get(f"{prefix}.{_EPSILON}", float),
        "rope_parameters": (rope := read_rope(settings, family, head, context, factors)),
    }
    config |= read_layers(settings, family, config)
    biased = {found[1] for key in tensors if (found := re.fullmatch(_BIAS, key))}
    if family.bias_switch:
        config[family.bias_switch] = "attn" in biased
    if family.kind in ("llama", "granite"):
        config["mlp_bias"] = "ffn" in biased
    if prefix == "glm4moe":
        config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in tensors
        config["num_nextn_predict_layers"] = 0
    if prefix == "phi3":
        key = "original_max_position_embeddings"
        config[key] = rope.get(key, context)
    if prefix in ("gemma2", "gemma3"):
        config |= _read_gemma(settings, prefix, config)
    else:
        config |= {"hidden_act": "silu", "sliding_window": None}
    if prefix in _WINDOWED:
        config |= _read_windows(settings, prefix, config)
    return config | dict(family.fixed)


def read_family(settings: Settings) -> Family:
    prefix = settings.get("general.architecture", str)
    if family := find_family(prefix, bool(settings.get(f"{prefix}.expert_count", int, 0))):
        return family
    known = ", ".join(ARCHITECTURES)
    raise Error(f"{settings.name} has the architecture '{prefix}'; those read are {known}")


def read_config(
    settings: Settings, tensors: Collection[str], vocabulary: int, factors: Factors
) -> dict[str, Any]:
    """The model that llama.cpp would run, with all that it takes for granted spelled out."""
    family = read_family(settings)
    prefix = family.architecture
    if not family.experts and settings.get(f"{prefix}.expert_count", int, 0):
        raise Error(f"{settings.name} is a mixture of experts, and '{prefix}' is read only without")
    if not settings.get(f"{prefix}.attention.causal", bool, True):
        raise Error(f"{settings.name} has bidirectional attention")
    if "prism.hadamard.version" in settings.values:
        raise Error(f"{settings.name} rotates the inputs of its layers ('prism.hadamard.version')")
    settings.unread -= {f"{prefix}.vocab_size", f"{prefix}.expert_used_count"}
    if prefix == "gpt2":
        own = _read_gpt2(settings)
    elif family.kind == "nemotron_h":
        own = read_nemotron(settings, family, tensors)
    else:
        own = _read_llama(settings, family, tensors, factors)
    return {
        "model_type": family.kind,
        "architectures": [family.definition],
        "vocab_size": vocabulary,
        "tie_word_embeddings": HEAD not in tensors,
        **own,
    }


def _describe_llama(source: Source, family: Family) -> dict[str, Any]:
    config, name, prefix = source.config, source.checkpoint.name, family.architecture
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if (
        family.is_square
        and (count := head * config["num_attention_heads"]) != config["hidden_size"]
    ):
        sizes = f"{count} features, and llama.cpp needs its hidden_size {config['hidden_size']}"
        raise Error(f"the heads of {name} have {sizes}")
    rope = config["rope_parameters"]
    values = {setting: config[key] for setting, key in {**_LLAMA_SIZES, **family.sizes}.items()} | {
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head,
        "attention.value_length": head,
        _EPSILON: float(config[_name_epsilon(family)]),
        **describe_rope(rope.get(FULL, rope), family, head, config["max_position_embeddings"]),
        **describe_layers(config, family, name),
    }
    if prefix == "lfm2":  # Its config has only the recipe for this size.
        values["feed_forward_length"] = next(x.outputs for x in source.layers if ".w1" in x.name)
    if prefix == "gpt-oss" or (prefix in _WINDOWED and SLIDING in config["layer_types"]):
        values["attention.sliding_window"] = config["sliding_window"]
    if prefix == "gemma3" and SLIDING in rope:
        values["rope.freq_base_swa"] = float(rope[SLIDING]["rope_theta"])
    for key in {"gemma2": ["attn", "final"], "gemma3": ["final"]}.get(prefix, []):
        if cap := config[f"{key}_logit_softcapping"]:
            values[f"{key}_logit_softcapping"] = float(cap)
    return values


def describe_config(source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a file for `source`, and the config of the model that llama.cpp would run."""
    config, name = source.config, source.checkpoint.name
    if (family := BY_KIND.get(config["model_type"])) is None:
        known = ", ".join(BY_KIND)
        raise Error(f"{name} is a '{config['model_type']}' model; GGUF is written for {known}")
    if family.kind == "nemotron_h" and "moe" not in config["layers_block_type"]:
        family = find_family("nemotron_h") or family
    if (prefix := family.architecture) == "gpt2":
        values = {name: config[key] for name, key in _GPT2_SIZES.items()}
        values["feed_forward_length"] = config["n_inner"] or 4 * config["n_embd"]
        values["attention.layer_norm_epsilon"] = float(config["layer_norm_epsilon"])
    elif family.kind == "nemotron_h":
        values = describe_nemotron(config, family)
    else:
        values = _describe_llama(source, family)
    values["vocab_size"] = config["vocab_size"]
    settings = {"general.architecture": prefix} | {f"{prefix}.{k}": v for k, v in values.items()}
    tensors = [
        k for end, k in _OPTIONAL_TENSORS.items() if any(x.endswith(end) for x in source.stored)
    ]
    if family.head == "required" or not any(x.is_head and x.tied_to for x in source.layers):
        tensors.append(HEAD)
    # Those of Llama 3 can be written with any parameters, but only the usual ones are recognized.
    factors = list_factors(config) if prefix == "phi3" else {}
    written = read_config(Settings({**settings}, name), tensors, config["vocab_size"], factors)
    types = set(written.get("layer_types") or written.get("layers_block_type", ())) - {"mlp", "moe"}
    if family.recurrence and len(types) < 2:  # llama.cpp would abort.
        if (prefix, types) != ("granitehybrid", {FULL}):
            raise Error(f"llama.cpp needs {name} to have both attention and recurrent layers")
        # The plain Granite has the same tensors.
        plain = {f"granite.{k}": v for k, v in values.items() if not k.startswith("ssm.")}
        settings = {"general.architecture": "granite"} | plain
    return settings, written


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        # `type` is the older name of `rope_type`.
        keys = (ours.keys() | theirs.keys()) - {"type"}
        return all(_is_same(ours.get(key), theirs.get(key)) for key in keys)
    if isinstance(ours, list | tuple) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if isinstance(ours, float | int) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-7)
    return ours == theirs or (ours, theirs) in ((GELU, "gelu_new"), (None, "nope"), (None, []))


def note_differences(config: Mapping[str, Any], written: Mapping[str, Any], losses: Losses) -> None:
    """Where the model that llama.cpp would run, which is `written`, is not that of `config`."""
    family, unimportant = BY_KIND[written["model_type"]], {*_SAID_BY_TENSORS}
    unimportant.add("original_max_position_embeddings")  # The rotary parameters have it too.
    slides = SLIDING in (config.get("layer_types") or [SLIDING])
    if not slides or (config.get("sliding_window") or 0) >= config.get(
        "max_position_embeddings", 0
    ):
        unimportant.add("sliding_window")
    written = {**written, "time_step_limit": [0.0, math.inf]}
    if "rope_parameters" in written:
        ropes = compare_ropes(config["rope_parameters"], written["rope_parameters"], family, losses)
        config = {**config, "rope_parameters": ropes[0]}
        written = {**written, "rope_parameters": ropes[1]}
    for key, value in written.items():
        if key in config and key not in unimportant and not _is_same(config[key], value):
            losses.add(f"llama.cpp would take {key} to be {value}, not {config[key]}")
    if family.recurrence == "delta" and not _is_same(config["rms_norm_eps"], DELTA_EPSILON):
        losses.add(
            f"llama.cpp would normalize DeltaNet's keys with rms_norm_eps, not {DELTA_EPSILON}"
        )
