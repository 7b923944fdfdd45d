"""The class that transformers has for a checkpoint, without the parts that text does not use."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)


def load_config(settings: dict[str, Any]) -> PreTrainedConfig:
    with tempfile.TemporaryDirectory() as scratch:
        # transformers would refuse a byte order mark in the checkpoint's own file.
        Path(scratch, "config.json").write_text(json.dumps(settings), encoding="utf-8")
        return AutoConfig.from_pretrained(scratch, trust_remote_code=False, local_files_only=True)


def find_text_class(config: PreTrainedConfig) -> Any:
    """The class whose code says how text is computed. None if the model generates no text."""
    for mapping in MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        if type(config) in mapping:
            text = type(config.get_text_config(decoder=True))
            return MODEL_FOR_CAUSAL_LM_MAPPING.get(text, None) or mapping[type(config)]
    return None


class Omitted(torch.nn.Module):
    """Stands for a vision tower or the like. Unlike None, it cannot be skipped silently."""

    def forward(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("its text depends on the layers for images or sound")


def _omit_all_but(module: torch.nn.Module, kept: list[Any]) -> None:
    for name, child in list(module.named_children()):
        if child in kept or next(child.parameters(), None) is None:
            continue
        if any(each in kept for each in child.modules()):
            _omit_all_but(child, kept)
        else:
            setattr(module, name, Omitted())


def build_model(config: PreTrainedConfig, attention: str = "eager") -> PreTrainedModel:
    """In float32, with every tensor on the meta device."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    factory: Any = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    with torch.device("meta"):
        # Naming both implementations also keeps config.json from choosing a kernel from the hub.
        model: PreTrainedModel = factory.from_config(
            config,
            dtype=torch.float32,
            attn_implementation=attention,
            experts_implementation="eager",
            trust_remote_code=False,
        )
    is_composite = model.config.get_text_config(decoder=True) is not model.config
    if is_composite and (decoder := model.get_decoder()) is not model:
        _omit_all_but(model, [decoder, model.get_input_embeddings(), model.get_output_embeddings()])
    return model
