"""A tiny model of any causal class of transformers, made by shrinking its default config."""

import contextlib

import torch
import transformers

VOCABULARY = 99
SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY,
    "hidden_size d_model n_embd n_embed embed_dim embedding_dim emb_dim": 64,
    "dim word_embed_proj_dim": 64,
    "intermediate_size ffn_dim d_ff decoder_ffn_dim ffn_hidden_size n_inner dff block_ff_dim": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size intermediate_size_mlp": 32,
    "dense_intermediate_size prefix_dense_intermediate_size": 48,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads": 4,
    "num_key_value_heads num_kv_heads swa_num_key_value_heads": 2,
    "swa_num_attention_heads": 4,
    "head_dim kv_channels global_head_dim swa_head_dim v_head_dim": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts num_experts_per_token": 2,
    "n_group topk_group num_expert_group": 1,
    "first_k_dense_replace num_dense_layers": 1,
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 8,
    "linear_key_head_dim linear_value_head_dim linear_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads linear_num_heads": 4,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
    "mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size": 16,
    "mamba_d_ssm": 128,
    "mamba_n_groups n_groups": 2,
    "mamba_chunk_size chunk_size mamba_dt_rank time_step_rank": 8,
    "sliding_window attention_chunk_size": 12,
    "num_kv_shared_layers num_nextn_predict_layers": 0,
}
SIZES = {name: size for names, size in SIZES.items() for name in names.split()}
DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"
HYBRID = ["linear_attention", "full_attention"]
INVALID_DEFAULTS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
}
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "nemotron": {"num_key_value_heads": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"intermediate_size": 128},
    "mamba2": {"num_heads": 8},
}


def shrink(usual):
    """The settings that make a config tiny, with its parts for images and sound."""
    fields = {
        name: value for name, value in usual.to_dict().items() if name in usual.__dataclass_fields__
    }
    layers = getattr(usual, "num_hidden_layers", None)
    changes = {
        name: SIZES[name]
        for name, value in fields.items()
        if name in SIZES and isinstance(value, int)
    }
    if "kv_lora_rank" in fields:
        changes |= {
            name: size
            for name, size in (("num_key_value_heads", 4), ("head_dim", 8))
            if name in changes
        }
    # The first layer of each kind stays.
    lists = {name: x for name, x in fields.items() if isinstance(x, list) and len(x) == layers}
    rows = [repr(row) for row in zip(*lists.values(), strict=True)]
    kept = sorted({*map(rows.index, rows)})[:4]
    kept += [n for n in range(3) if n not in kept][: max(2 - len(kept), 0)]
    for name, values in lists.items():
        changes[name] = [SIZES.get(name, values[n]) for n in sorted(kept)]
    changes |= dict.fromkeys(fields.keys() & {*DEPTHS}, len(kept))
    changes |= {
        name: 0 for name in fields if name.endswith("_token_id") and fields[name] is not None
    }
    changes |= {"is_decoder": True} if "is_decoder" in fields else {}
    for name in usual.sub_configs:
        if (part := getattr(usual, name)) is not None:
            changes[name] = {"model_type": part.model_type, **shrink(part)}
    return changes | EXCEPTIONS.get(usual.model_type, {})


def configure_usual(kind):
    changes = INVALID_DEFAULTS.get(kind, {})
    if "is_decoder" in transformers.CONFIG_MAPPING[kind].__dataclass_fields__:
        changes = changes | {"is_decoder": True}
    return transformers.AutoConfig.for_model(kind, **changes)


def configure(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **shrink(configure_usual(kind)) | changes)


def save_tiny(folder, kind, **changes):
    """With weights that are large enough for every part to matter."""
    config = configure(kind, **changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 30e6:
        raise ValueError(f"it still has {size:,} weights")
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for tensor in {id(x): x for x in model.state_dict(keep_vars=True).values()}.values():
            if tensor.is_floating_point():
                tensor += torch.randn_like(tensor) * (0.2 if tensor.ndim < 2 else 0.1)
    with contextlib.suppress(AttributeError):
        model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    if type(model.config) is not type(config):  # The class is the text part of a larger model.
        config.save_pretrained(folder)
