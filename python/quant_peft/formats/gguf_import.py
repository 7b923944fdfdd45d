"""From a GGUF file to the model that transformers would have."""

from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from quant_peft._dtypes import find_dtype
from quant_peft.errors import Error
from quant_peft.formats.codes import Coded, Weight, check_finite, transpose
from quant_peft.formats.gguf_blocks import SCHEMES, unpack_codes, unpack_scale
from quant_peft.formats.gguf_config import read_config
from quant_peft.formats.gguf_file import GgufTensor, read_gguf
from quant_peft.formats.gguf_rope import FACTORS
from quant_peft.formats.gguf_tensors import TABLE, Slot, list_slots
from quant_peft.formats.gguf_tokenizer_import import read_tokenizer
from quant_peft.formats.model import Converted
from quant_peft.language.tensor_files import Deferred

_FLOATS = Type.F32, Type.F16, Type.BF16, Type.F64


def _read_floats(tensor: GgufTensor, place: str) -> NDArray[Any]:
    if tensor.type in _FLOATS:
        return tensor.rows.view(find_dtype(tensor.type.name.encode())).reshape(tensor.shape)
    try:
        return gguf.dequantize(tensor.rows, tensor.type).reshape(tensor.shape)
    except NotImplementedError:
        raise Error(f"{place} has the type {tensor.type.name}, which cannot be read") from None


def _read_weight(tensor: GgufTensor, slot: Slot, place: str) -> Weight:
    order = slot.order_rows()
    rows = order if isinstance(order, slice) else np.argsort(order)
    if tensor.type in SCHEMES and len(tensor.shape) == 2:
        scale = unpack_scale(tensor.rows, tensor.type)
        check_finite(scale, f"the scale of {place}")
        codes = Deferred(
            tensor.shape, np.dtype(np.int8), lambda: unpack_codes(tensor.rows[rows], tensor.type)
        )
        return Coded(SCHEMES[tensor.type], (1,), codes, scale[rows])
    if slot.shift:
        return _read_floats(tensor, place).astype(np.float32) - slot.shift
    dtype = find_dtype(tensor.type.name.encode() if tensor.type in _FLOATS else b"F32")
    return Deferred(tensor.shape, dtype, lambda: _read_floats(tensor, place)[rows])


def _explain_dequantizing(types: dict[str, Type]) -> str:
    counts = Counter(kind.name for kind in types.values())
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return (
        f"tensors of types with no kernel ({kinds}), such as '{next(iter(types))}', are "
        "dequantized to f32, which keeps their values but not their size or speed"
    )


def import_gguf(parts: list[Path], name: str) -> Converted:
    settings, tensors = read_gguf(parts)
    settings.name = name
    factors = _read_floats(tensors.pop(FACTORS), name) if FACTORS in tensors else None
    config = read_config(
        settings, tensors, tensors[TABLE].shape[0] if TABLE in tensors else 0, factors
    )
    roles = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    model = Converted("gguf", {}, config | roles | {"dtype": "float32"})
    try:
        model.side_files, tokens = read_tokenizer(settings)
        model.config |= tokens
    except Error as error:  # The weights can still be compiled, and called with tokens.
        model.notices.append(f"the tokenizer is left out: {error}")

    dequantized = {}
    for key, slot in list_slots(config):
        if (tensor := tensors.pop(key, None)) is None:
            raise Error(f"{name} has no tensor '{key}'")
        place = f"'{key}' in {name}"
        if tensor.shape != slot.shape:
            shapes = f"{list(tensor.shape)}, but the settings call for {list(slot.shape)}"
            raise Error(f"{place} has the shape {shapes}")
        weight = _read_weight(tensor, slot, place)
        model.weights[slot.name] = transpose(weight) if slot.is_transposed else weight
        if tensor.type not in _FLOATS and not isinstance(weight, Coded):
            dequantized[key] = tensor.type
            model.dequantized.append(slot.name)
    if tensors:
        kind = config["model_type"]
        raise Error(f"'{next(iter(tensors))}' in {name} has no place in a '{kind}' model")

    if dequantized:
        model.notices.append(_explain_dequantizing(dequantized))
    prefix = settings.get("general.architecture", str)
    if unread := sorted(key for key in settings.unread if key.startswith(f"{prefix}.")):
        model.notices.append(f"these settings are not applied: {', '.join(unread)}")
    return model
