"""llama.cpp takes a layer in several forms. This brings each to one weight and one bias."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from quant_peft.errors import Error
from quant_peft.foreign.gguf.families import BY_KIND, Family
from quant_peft.foreign.gguf.file import GgufTensor
from quant_peft.foreign.gguf.tensors import HEAD, TABLE, is_recurrent
from quant_peft.tensors.codes import check_finite

Tensors = dict[str, GgufTensor]
_LAYER = r"(output|blk\.\d+\.(?:attn_(?:q|k|v|qkv|output)|ffn_(?:gate|up|down)))"


def takes_scale(layer: str, family: Family) -> bool:
    """llama.cpp has a scale for some other layers too, but does not apply it in every model."""
    is_ignored = family.architecture in ("phi3", "glm4moe") and ".ffn_" in layer
    return bool(re.fullmatch(_LAYER, layer)) and not is_ignored


def apply_scales(tensors: Tensors, family: Family, name: str) -> None:
    """A layer's `scale` multiplies its product. Its `input_scale` leaves the values as they are."""
    for key in list(tensors):
        found = re.fullmatch(r"(.*)\.(input_)?scale", key)
        if not found or not takes_scale(found[1], family):
            continue
        if (weight := f"{found[1]}.weight") not in tensors:
            continue
        scale = tensors.pop(key)
        if (scale.type, scale.shape) != (Type.F32, (1,)):
            raise Error(f"'{key}' in {name} is {scale.type.name}{list(scale.shape)}, not F32[1]")
        if not found[2]:
            check_finite(factor := scale.rows.view(np.float32), f"'{key}' in {name}")
            tensors[weight] = dataclasses.replace(tensors[weight], factor=factor.item())


def _split(
    tensors: Tensors, key: str, parts: Sequence[str], sizes: Sequence[int], name: str
) -> None:
    """Cuts the rows of a layer, of its bias, or of each of its experts. Nothing is copied."""
    if (fused := tensors.pop(key, None)) is None:
        return
    axis, cuts = int(len(fused.shape) == 3), [0, *itertools.accumulate(sizes)]
    if fused.shape[axis] != cuts[-1] or fused.rows.size % cuts[-1]:
        found = f"{fused.type.name}{list(fused.shape)}"
        raise Error(f"'{key}' in {name} is {found}, but the settings call for {cuts[-1]} rows")
    for own, (start, end) in zip(parts, itertools.pairwise(cuts), strict=True):
        if own in tensors:
            raise Error(f"{name} holds both '{key}' and '{own}'")
        rows = fused.rows.reshape(*fused.shape[: axis + 1], -1)[..., start:end, :]
        shape = (*fused.shape[:axis], end - start, *fused.shape[axis + 1 :])
        rows = rows if shape[1:] else rows.reshape(1, -1)
        tensors[own] = dataclasses.replace(fused, shape=shape, rows=rows)


def _split_attention(tensors: Tensors, block: str, config: Mapping[str, Any], name: str) -> None:
    is_gated = BY_KIND[config["model_type"]].recurrence == "delta"
    heads, shared = config["num_attention_heads"] * (1 + is_gated), config["num_key_value_heads"]
    biases = [f"{block}attn_{x}.bias" for x in "qkv"]
    if f"{block}attn_qkv.bias" not in tensors and not all(key in tensors for key in biases):
        for key in biases:  # llama.cpp adds separate biases only if it has all three.
            tensors.pop(key, None)
    sizes = [config["head_dim"] * count for count in (heads, shared, shared)]
    for end in "weight", "bias":
        parts = [f"{block}attn_{x}.{end}" for x in "qkv"]
        _split(tensors, f"{block}attn_qkv.{end}", parts, sizes, name)


def _list_fusions(config: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    """For each tensor that a model with DeltaNet may have in place of two, the rows of those."""
    if BY_KIND[config["model_type"]].recurrence != "delta":
        return {}
    if inner := config.get("moe_intermediate_size"):
        return {"ffn_gate_up_exps": {"ffn_gate_exps": inner, "ffn_up_exps": inner}}
    head, values = config["linear_key_head_dim"], config["linear_num_value_heads"]
    mixed = (2 * config["linear_num_key_heads"] + values) * head
    return {
        "attn_qkv_gate": {"attn_qkv": mixed, "attn_gate": values * head},
        "ssm_beta_alpha": {"ssm_beta": values, "ssm_alpha": values},
    }


def split_layers(tensors: Tensors, config: Mapping[str, Any], name: str) -> None:
    """Layers with the same input may be one in a file, and several in transformers."""
    fusions, keeps_attention = _list_fusions(config), config["model_type"] in ("gpt2", "phi3")
    for found in filter(
        None, [re.fullmatch(r"(blk\.(\d{1,9})\.)(\w+)\.weight", x) for x in tensors]
    ):
        block, number, layer = found.groups()
        if rows := fusions.get(layer):
            _split(tensors, found[0], [f"{block}{x}.weight" for x in rows], [*rows.values()], name)
        elif layer == "attn_qkv" and not (keeps_attention or is_recurrent(config, int(number))):
            _split_attention(tensors, block, config, name)


def drop_draft_layers(tensors: Tensors, blocks: range) -> None:
    """They only guess further tokens for the other layers to check."""
    for key in list(tensors):
        if (found := re.match(r"blk\.(\d{1,9})\.", key)) and int(found[1]) in blocks:
            del tensors[key]


def drop_tied_head(tensors: Tensors, family: Family, name: str) -> None:
    """Where llama.cpp has no place for a head, only a copy of the table leaves no doubt."""
    if family.head != "tied" or not tensors.keys() >= {HEAD, TABLE}:
        return
    head, table = tensors.pop(HEAD), tensors[TABLE]
    if (head.type, head.factor) != (table.type, 1) or not np.array_equal(head.rows, table.rows):
        cause = f"which is the head of a '{family.architecture}'"
        raise Error(f"'{HEAD}' in {name} is not '{TABLE}', {cause}")
