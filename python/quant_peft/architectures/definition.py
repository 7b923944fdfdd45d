"""The definition of a checkpoint's model, from transformers' own classes and without weights."""

import inspect
import sys
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

from quant_peft.architectures.attention import GROUPED_ATTENTION
from quant_peft.architectures.experts import take_over_experts
from quant_peft.architectures.recurrence import has_known_recurrence
from quant_peft.architectures.rotary import take_over_rotary
from quant_peft.checkpoints.classes import build_model, find_text_class, load_config
from quant_peft.errors import Error

_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("conv", "linear_attention", "hybrid", "hybrid_sliding", "mlp", "moe"),
}


def _check_is_decoder(config: PreTrainedConfig) -> None:
    # transformers can turn most encoders into decoders, which their weights do not suit.
    if config.is_encoder_decoder:
        kind = "an encoder-decoder"
    elif type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        kind = "an encoder, which generates no text"
    elif find_text_class(config) is None:
        kind = "another kind of model"
    else:
        return
    raise NotImplementedError(
        f"it is no decoder-only language model but {kind}; "
        "load it in PyTorch, and compile it with quant_peft.compile"
    )


def read_config(name: str, settings: dict[str, Any]) -> PreTrainedConfig:
    """`settings` are those in config.json."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        problem = f"has the model_type {kind!r}, which transformers does not define"
        if "auto_map" in settings:
            problem += "; code from a model's repository (auto_map) is never run"
        raise Error(f"{name} {problem}")
    if settings.get("quantization_config"):
        raise Error(f"{name} is quantized already; open it with open_checkpoint")
    config = load_config(settings)
    _check_is_decoder(config)
    return config


def _check_cache_is_exact(config: PreTrainedConfig) -> None:
    """Refuses a model whose past is more than a recurrent state, and keys that never change."""
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise NotImplementedError(f"it has layers of the type {min(others)}")
    if getattr(config, "cross_attention_layers", None):
        raise NotImplementedError("it has layers that attend to images")
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") or not getattr(
        config, "is_causal", True
    ):
        raise NotImplementedError("its attention is bidirectional")


def _drop_shortcuts(model: PreTrainedModel) -> None:
    """Gemma 4 has two that change nothing in text, but ask about lengths and positions."""
    text: Any = model.config.get_text_config(decoder=True)
    if getattr(text, "use_bidirectional_attention", None) == "vision":
        text.use_bidirectional_attention = None
    for module in model.modules():
        if hasattr(module, "_maybe_slice_kv_shared_inputs"):
            vars(module)["_maybe_slice_kv_shared_inputs"] = lambda *inputs, **_: inputs[:4]


def define_model(config: PreTrainedConfig) -> PreTrainedModel:
    """In float32, with every tensor on the meta device."""
    _check_cache_is_exact(config.get_text_config(decoder=True))
    definition = find_text_class(config)
    # Only such a model promises that plain softmax attention may stand in for its own.
    # Ours has a soft cap and sinks too, for which PyTorch's is ruled out.
    source = inspect.getsource(sys.modules[definition.__module__])
    is_plain = (
        definition._supports_sdpa
        or hasattr(config.get_text_config(decoder=True), "attn_logit_softcapping")
        or "s_aux=" in source
    )
    is_recurrent = has_known_recurrence(definition)
    is_pluggable = is_plain and (definition._supports_attention_backend or is_recurrent)
    if not (definition._can_compile_fullgraph or is_pluggable or is_recurrent):
        # Such a model may take the end of the cache for the current position.
        raise NotImplementedError("transformers does not run it with a cache of a fixed size")
    model = build_model(config, GROUPED_ATTENTION if is_pluggable else "eager")
    if "shared_kv_states" in inspect.signature(model.forward).parameters:
        raise NotImplementedError("it only drafts tokens from the cache of another model")
    if any(hasattr(each, "create_position_ids_from_input_ids") for each in model.modules()):
        raise NotImplementedError("it numbers its positions by the padding tokens before them")
    _drop_shortcuts(model)
    take_over_experts(model)
    take_over_rotary(model)
    return model.eval().requires_grad_(False)


def compute_buffers(model: PreTrainedModel) -> None:
    """Gives values to the buffers that no checkpoint stores, the way `from_pretrained` does."""
    for name, buffer in list(model.named_non_persistent_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
