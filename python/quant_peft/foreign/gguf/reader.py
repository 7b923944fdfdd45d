"""From a GGUF file to the model that transformers would have."""

import itertools
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from quant_peft.errors import Error
from quant_peft.foreign.converted import Converted
from quant_peft.foreign.gguf.config import read_config, read_family
from quant_peft.foreign.gguf.file import GgufTensor, Settings, read_gguf
from quant_peft.foreign.gguf.layer_settings import DELTA_EPSILON
from quant_peft.foreign.gguf.rope import FACTOR_TENSORS, SWITCHING
from quant_peft.foreign.gguf.sampling import list_other_samplers, read_sampling
from quant_peft.foreign.gguf.tensors import TABLE, list_links
from quant_peft.foreign.gguf.tokenizer_reader import read_tokenizer
from quant_peft.foreign.gguf.variants import (
    apply_scales,
    drop_draft_layers,
    drop_tied_head,
    split_layers,
)
from quant_peft.foreign.gguf.vocabulary import read_vocabulary
from quant_peft.foreign.gguf.weight_reader import FLOATS, Part, read_floats, read_weight
from quant_peft.support.formatting import format_size
from quant_peft.tensors.codes import Coded


def _explain_dequantizing(tensors: dict[str, GgufTensor]) -> str:
    counts = Counter(each.type.name for each in tensors.values())
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    before = format_size(sum(each.rows.size for each in tensors.values()))
    after = format_size(sum(4 * math.prod(each.shape) for each in tensors.values()))
    return (
        f"tensors that cannot run packed ({kinds}), such as '{next(iter(tensors))}', are "
        f"dequantized to f32; they keep their values, but take {after} in place of {before}"
    )


def _add_text_files(model: Converted, settings: Settings) -> None:
    """Without a tokenizer, the weights can still be compiled, and called with tokens."""
    generation = read_sampling(settings)
    if others := list_other_samplers(settings):
        model.notices.append(f"these ways of sampling are not applied: {', '.join(others)}")
    try:
        vocabulary = read_vocabulary(settings)
        if (count := len(vocabulary.tokens)) > (rows := model.config["vocab_size"]):
            raise Error(f"{settings.name} has {count} tokens, and its table {rows}")
        generation["eos_token_id"] = vocabulary.ends or None
        model.config |= {
            "bos_token_id": vocabulary.roles.get("bos"),
            "eos_token_id": next(iter(vocabulary.ends), None),
        }
        model.side_files = read_tokenizer(settings, vocabulary)
    except Error as error:
        model.notices.append(f"the tokenizer is left out: {error}")
    model.side_files["generation_config.json"] = json.dumps(generation)


def _trim(shape: tuple[int, ...]) -> list[int]:
    """To llama.cpp, leading axes of 1 make no difference, and its quantizer drops them."""
    return list(itertools.dropwhile(lambda size: size == 1, shape))


def _add_weights(
    model: Converted, config: dict[str, Any], tensors: dict[str, GgufTensor], name: str
) -> dict[str, GgufTensor]:
    """Takes them out of `tensors`, and returns those that lose their codes."""
    dequantized: dict[str, GgufTensor] = {}
    for own, links in itertools.groupby(list_links(config), lambda each: each[1].name):
        parts = {}
        for key, link in links:
            if (tensor := tensors.pop(key, None) if link.is_known else None) is None:
                if not link.is_optional:
                    raise Error(f"{name} has no tensor '{key}'")
                model.weights[own] = np.zeros(link.shape, np.float32)
                continue
            parts[key] = Part(tensor, link, f"'{key}' in {name}")
            if _trim(tensor.shape) != _trim(link.shape):
                shapes = f"{list(tensor.shape)}, but the settings call for {list(link.shape)}"
                raise Error(f"{parts[key].place} has the shape {shapes}")
        if not parts:
            continue
        model.weights[own] = weight = read_weight([*parts.values()])
        coded = {key: part.tensor for key, part in parts.items() if part.tensor.type not in FLOATS}
        if coded and not isinstance(weight, Coded):
            dequantized |= coded
            model.dequantized.append(own)
    return dequantized


def import_gguf(parts: list[Path], name: str) -> Converted:
    settings, tensors = read_gguf(parts)
    settings.name = name
    family = read_family(settings)
    prefix = family.architecture
    apply_scales(tensors, family, name)
    drop_tied_head(tensors, family, name)
    held = tensors.keys() & FACTOR_TENSORS.get(prefix, [])
    factors = {key: read_floats(tensors.pop(key), f"'{key}' in {name}") for key in held}
    config = read_config(
        settings, tensors, tensors[TABLE].shape[0] if TABLE in tensors else 0, factors
    )
    if family.recurrence == "delta":
        settings.require(f"{prefix}.attention.layer_norm_rms_epsilon", DELTA_EPSILON)
    if family.has_draft_layers:
        blocks = settings.get_size(f"{prefix}.block_count")
        drop_draft_layers(tensors, range(config["num_hidden_layers"], blocks))
    split_layers(tensors, config, name)
    roles = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    model = Converted("gguf", {}, config | roles | {"dtype": "float32"})
    _add_text_files(model, settings)
    if prefix == "phi3" and factors:
        model.notices.append(f"{SWITCHING}; here the text decides, as in transformers")

    dequantized = _add_weights(model, config, tensors, name)
    if tensors:
        kind = config["model_type"]
        raise Error(f"'{next(iter(tensors))}' in {name} has no place in a '{kind}' model")

    if dequantized:
        model.notices.append(_explain_dequantizing(dequantized))
    if unread := sorted(key for key in settings.unread if key.startswith(f"{prefix}.")):
        model.notices.append(
            f"as in llama.cpp, these settings are not applied: {', '.join(unread)}"
        )
    return model
