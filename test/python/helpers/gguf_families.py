"""A small model of each family that has experts, recurrent layers or other traits of its own."""

import torch
import transformers

from helpers.format_models import SIZES, YARN, draw, make_tokenizer

_TWO = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 96}
_GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 2.0}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
_MAMBA = _GRANITE | {
    "layer_types": ["mamba", "attention"],
    **{"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 16},
    **{"shared_intermediate_size": 96, "mamba_chunk_size": 8},
}
_CONV = {"layer_types": ["conv", "full_attention"]}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_LONGROPE |= {"short_factor": [1.0, 1.1, 1.7, 2.0], "long_factor": [1.3, 3.0, 7.0, 9.0]}
_PHI = {"rope_parameters": _LONGROPE, "max_position_embeddings": 2048}
_NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
_NEMOTRON |= {"head_dim": 32, "chunk_size": 8, "num_hidden_layers": 3}
_ROUTING = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_ROUTING |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
FAMILIES = {
    "granitemoe": _GRANITE | _LOCAL | {"tie_word_embeddings": True},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _MAMBA | _LOCAL,
    "granitemoehybrid dense": _MAMBA
    | {"num_local_experts": 0, "mamba_n_groups": 1, "mamba_conv_bias": False}
    | {"position_embedding_type": "rope"},
    "granitemoehybrid without Mamba": _MAMBA
    | {"num_local_experts": 0, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _SHARED,
    "qwen3_next": _DELTA | _SHARED,
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True, "head_dim": 32},
    "qwen2_moe": _SHARED | {"tie_word_embeddings": True},
    "glm4_moe": _ROUTING
    | {"n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True, "head_dim": 32}
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
    "nemotron_h": _NEMOTRON
    | {"layers_block_type": ["mamba", "mlp", "attention"], "mlp_bias": True},
    "nemotron_h sparse": _NEMOTRON
    | _ROUTING
    | {
        "layers_block_type": ["mamba", "attention", "moe"],
        "moe_shared_expert_intermediate_size": 96,
    },
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2},
    "mixtral": _LOCAL,
    "gpt_oss": _LOCAL | {"head_dim": 32, "sliding_window": 5, "rope_parameters": YARN},
    "lfm2": _CONV | {"intermediate_size": 80, "block_multiple_of": 32},
    "lfm2_moe": _CONV | _EXPERTS | {"num_dense_layers": 1},
    "phi3": _PHI | {"original_max_position_embeddings": 512},
    "phi3 long": _PHI | {"original_max_position_embeddings": 16},
}
"""Each name starts with the model's type."""


def save_family(folder, name, **changes):
    tokenizer = make_tokenizer("gpt-2")
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings = _TWO | FAMILIES[name] | ends | {"pad_token_id": None} | changes
    settings["rope_parameters"] = dict(settings["rope_parameters"])  # A config adds to it.
    config = transformers.AutoConfig.for_model(name.split()[0], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, tensor in model.state_dict().items():
        values = draw(key, -1000, 1001, tensor.shape) / 4096 + ("norm" in key)
        tensor.copy_(torch.tensor(values))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval().requires_grad_(False)
