"""The settings of experts, of recurrent layers and of Granite's multipliers, in both directions."""

from collections.abc import Mapping
from typing import Any

from gguf import ExpertGatingFuncType

from quant_peft.checkpoints.checkpoint import check_depth
from quant_peft.errors import Error
from quant_peft.foreign.gguf.families import FULL, SHARED_SIZE, Family
from quant_peft.foreign.gguf.file import Settings

DELTA_EPSILON = 1e-6
"""In transformers' norm of DeltaNet's queries and keys, where llama.cpp has that of its others."""
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SIGMOID = int(ExpertGatingFuncType.SIGMOID)

_Config = Mapping[str, Any]


def list_by_layer(settings: Settings, key: str, layers: int, default: Any) -> list[Any]:
    """A setting that is either a list, or one value for all layers."""
    check_depth(layers, settings.name)
    if not isinstance(settings.values.get(key), list):
        return [settings.get(key, type(default), default)] * layers
    if len(values := settings.get(key, list)) != layers or isinstance(values[0], str | float):
        raise Error(f"'{key}' in {settings.name} has {len(values)} entries for {layers} layers")
    return values


def find_common(settings: Settings, key: str, sizes: list[int], default: int) -> int:
    """The size that all layers have, but for those that have 0."""
    if len(found := set(sizes) - {0}) > 1 or min(sizes) < 0:
        raise Error(f"'{key}' in {settings.name} differs from layer to layer")
    return max(found, default=default)


def count_layers(settings: Settings, family: Family) -> int:
    """Without those that only guess further tokens."""
    blocks = settings.get_size(f"{family.architecture}.block_count")
    key = f"{family.architecture}.nextn_predict_layers"
    if not family.has_draft_layers or not 0 < (drafts := settings.get(key, int, 0)) < blocks:
        settings.require(key, drafts := 0)
    return blocks - drafts


def divide(settings: Settings, total: int, key: str) -> int:
    if total % (count := settings.get_size(key)):
        raise Error(f"'{key}' in {settings.name} is {count}, which does not divide {total}")
    return total // count


def read_layer_types(settings: Settings, family: Family, config: _Config) -> dict[str, Any]:
    """With the number of heads of keys, which a file may give as 0 to mark a recurrent layer."""
    prefix, heads = family.architecture, config["num_attention_heads"]
    key, layers = f"{prefix}.attention.head_count_kv", config["num_hidden_layers"]
    if family.recurrence is None:
        return {"num_key_value_heads": settings.get_size(key, heads)}
    if family.recurrence == "delta":
        shared, blocks = settings.get_size(key, heads), settings.get_size(f"{prefix}.block_count")
        period = settings.get_size(f"{prefix}.full_attention_interval", 4)
        recurs = list_by_layer(
            settings, key := f"{prefix}.attention.recurrent_layers", blocks, False
        )
        if key not in settings.values:
            recurs = [(layer + 1) % period for layer in range(layers)]
    else:
        counts = list_by_layer(settings, key, layers, heads)
        shared, recurs = find_common(settings, key, counts, heads), [not count for count in counts]
    kind = "conv" if family.recurrence == "conv" else "linear_attention"
    types = [kind if each else FULL for each in recurs[:layers]]
    return {"num_key_value_heads": shared, "layer_types": types}


def _read_routing(settings: Settings, prefix: str, count: int) -> dict[str, Any]:
    groups = settings.get(key := f"{prefix}.expert_group_count", int, 0) or 1
    used = settings.get(f"{prefix}.expert_group_used_count", int, 0)
    if groups > 1 and (divide(settings, count, key) < 2 or not 0 < used <= groups):
        raise Error(f"{settings.name} cannot choose {used} of {groups} groups of {count} experts")
    return {
        "n_group": groups,
        "topk_group": used if groups > 1 else 1,
        "norm_topk_prob": settings.get(f"{prefix}.expert_weights_norm", bool, False),
        "routed_scaling_factor": settings.get(f"{prefix}.expert_weights_scale", float, 0.0) or 1.0,
    }


def describe_routing(config: _Config, family: Family) -> dict[str, Any]:
    if not (count := config.get(family.experts or "")):
        return {}
    values = {"expert_count": count, "expert_used_count": config["num_experts_per_tok"]}
    if family.dense_layers:
        values["expert_gating_func"] = _SIGMOID
        values["leading_dense_block_count"] = config[family.dense_layers]
    if not family.has_groups:
        return values
    values["expert_weights_norm"] = bool(config["norm_topk_prob"])
    values["expert_weights_scale"] = float(config["routed_scaling_factor"])
    if config["topk_group"] < config["n_group"]:  # llama.cpp refuses to choose all groups.
        values["expert_group_count"] = config["n_group"]
        values["expert_group_used_count"] = config["topk_group"]
    return values


def read_experts(settings: Settings, family: Family) -> dict[str, Any]:
    prefix = family.architecture
    count = settings.get(f"{prefix}.expert_count", int, 0)
    if not family.experts or (not count and prefix == "granitehybrid"):
        settings.unread.discard(f"{prefix}.{SHARED_SIZE}")
        return {family.experts: 0} if family.experts else {}
    count, key = settings.get_size(f"{prefix}.expert_count"), f"{prefix}.expert_used_count"
    if (used := settings.get_size(key)) > count:
        raise Error(f"'{key}' in {settings.name} is {used}, and there are {count} experts")
    config = {family.experts: count, "num_experts_per_tok": used}
    if family.dense_layers:
        # These are the families that score their experts with a sigmoid.
        settings.require(f"{prefix}.expert_gating_func", _SIGMOID)
        config[family.dense_layers] = settings.get(f"{prefix}.leading_dense_block_count", int, 0)
    if family.has_groups:
        return config | _read_routing(settings, prefix, count)
    if settings.get(key := f"{prefix}.expert_group_count", int, 0) > 1:
        raise Error(f"{settings.name} chooses its experts by groups ('{key}')")
    return config


def read_layers(settings: Settings, family: Family, config: _Config) -> dict[str, Any]:
    """What `config` has more than the sizes and the attention that it holds so far."""
    prefix, more = family.architecture, read_experts(settings, family)
    if prefix.startswith("granite"):
        for name, key in _MULTIPLIERS.items():
            usual = config["head_dim"] ** -0.5 if key == "attention_multiplier" else 1.0
            more[key] = settings.get(f"{prefix}.{name}", float, 0.0) or usual
    rotates = f"{prefix}.rope.scaling.finetuned"  # Granite takes it for a switch.
    if prefix == "granite":
        settings.require(rotates, True)
    if family.recurrence == "delta":
        head, values = config["linear_key_head_dim"], config["linear_num_value_heads"]
        settings.require(f"{prefix}.ssm.inner_size", values * head)
        divide(settings, values, f"{prefix}.ssm.group_count")
        more["linear_value_head_dim"] = head
    if family.recurrence == "mamba":
        settings.require(f"{prefix}.ssm.inner_size", inner := 2 * config["hidden_size"])
        divide(settings, config["mamba_n_heads"], f"{prefix}.ssm.group_count")
        shared = SHARED_SIZE if more["num_local_experts"] else "feed_forward_length"
        more |= {
            "mamba_d_head": divide(settings, inner, f"{prefix}.ssm.time_step_rank"),
            "shared_intermediate_size": settings.get_size(f"{prefix}.{shared}"),
            "position_embedding_type": "rope" if settings.get(rotates, bool, True) else "nope",
        }
    if prefix == "lfm2":
        settings.require("lfm2.attention.sliding_window", 0)
        settings.require("lfm2.decision.block_count", 0)
    return more


def describe_layers(config: _Config, family: Family, name: str) -> dict[str, Any]:
    """The settings, without the architecture's prefix. `name` is the model's."""
    values = describe_routing(config, family)
    if family.architecture.startswith("granite"):
        values |= {setting: float(config[key]) for setting, key in _MULTIPLIERS.items()}
    if family.recurrence is None:
        return values
    recurs = [each != FULL for each in config["layer_types"]]
    if family.recurrence == "delta":
        if (head := config["linear_value_head_dim"]) != config["linear_key_head_dim"]:
            raise Error(f"llama.cpp needs the linear keys and values of {name} to be equally wide")
        return values | {
            "ssm.inner_size": head * config["linear_num_value_heads"],
            "attention.recurrent_layers": recurs,
            "full_attention_interval": [*recurs, False].index(False) + 1,  # For older versions.
        }
    values["attention.head_count_kv"] = [0 if x else config["num_key_value_heads"] for x in recurs]
    if family.recurrence == "mamba":
        if config["mamba_expand"] != 2:
            raise Error(
                f"the mamba_expand of {name} is {config['mamba_expand']}; llama.cpp needs 2"
            )
        values |= {
            "ssm.inner_size": 2 * config["hidden_size"],
            SHARED_SIZE if config["num_local_experts"] else "feed_forward_length": config[
                "shared_intermediate_size"
            ],
            "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
        }
    return values
