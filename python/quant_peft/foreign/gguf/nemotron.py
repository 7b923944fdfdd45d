"""The settings of Nemotron-H, each of whose blocks is one layer: Mamba-2, attention or an MLP."""

from collections.abc import Collection, Mapping
from typing import Any

from quant_peft.foreign.gguf.families import FULL, Family
from quant_peft.foreign.gguf.file import Settings
from quant_peft.foreign.gguf.layer_settings import (
    count_layers,
    describe_routing,
    divide,
    find_common,
    list_by_layer,
    read_experts,
)

_EPSILONS = "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"
"""llama.cpp needs the first, but prefers the second."""


def read_nemotron(settings: Settings, family: Family, tensors: Collection[str]) -> dict[str, Any]:
    prefix = family.architecture
    config: dict[str, Any] = {
        k: settings.get_size(f"{prefix}.{x}") for x, k in family.sizes.items()
    }
    blocks, layers = settings.get_size(f"{prefix}.block_count"), count_layers(settings, family)
    heads, keys = config["num_attention_heads"], ["attention.head_count_kv", "feed_forward_length"]
    shared = list_by_layer(settings, f"{prefix}.{keys[0]}", blocks, heads)[:layers]
    inner = list_by_layer(settings, f"{prefix}.{keys[1]}", blocks, 0)[:layers]
    head = settings.get_size(f"{prefix}.attention.key_length", config["hidden_size"] // heads)
    settings.require(f"{prefix}.attention.value_length", head)
    settings.require(f"{prefix}.moe_latent_size", 0)
    divide(settings, config["mamba_num_heads"], f"{prefix}.ssm.group_count")
    features = settings.get_size(f"{prefix}.ssm.inner_size")
    older = settings.get(f"{prefix}.{_EPSILONS[0]}", float)
    # Converters write these, though nothing is rotated and the shared experts are one layer.
    settings.unread -= {x for x in settings.unread if ".rope." in x or "shared_count" in x}
    return {
        **config,
        **read_experts(settings, family),
        **family.fixed,
        "num_hidden_layers": layers,
        "layers_block_type": [
            ("moe" if family.experts else "mlp") if size else FULL if count else "linear_attention"
            for count, size in zip(shared, inner, strict=True)
        ],
        "num_key_value_heads": find_common(settings, f"{prefix}.{keys[0]}", shared, heads),
        "intermediate_size": find_common(settings, f"{prefix}.{keys[1]}", inner, 1),
        "head_dim": head,
        "mamba_head_dim": divide(settings, features, f"{prefix}.ssm.time_step_rank"),
        "layer_norm_epsilon": settings.get(f"{prefix}.{_EPSILONS[1]}", float, older),
        "mlp_bias": any(key.endswith(("ffn_up.bias", "ffn_down.bias")) for key in tensors),
    }


def describe_nemotron(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """The settings, without the architecture's prefix."""
    types = config["layers_block_type"]
    sizes = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
    values = {setting: config[key] for setting, key in family.sizes.items()} | {
        "block_count": len(types),
        "feed_forward_length": [sizes.get(each, 0) for each in types],
        "attention.head_count_kv": [config["num_key_value_heads"] * (x == FULL) for x in types],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        **dict.fromkeys(_EPSILONS, float(config["layer_norm_epsilon"])),
        "ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
    }
    return values | describe_routing(config, family)
