"""Writes a model as a GGUF file that llama.cpp runs."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.foreign.gguf.blocks import FLOAT4_UNIT, TYPES, pack_blocks
from quant_peft.foreign.gguf.config import describe_config, note_differences
from quant_peft.foreign.gguf.families import BY_KIND
from quant_peft.foreign.gguf.link import Link, as_matrix
from quant_peft.foreign.gguf.rope import list_factors
from quant_peft.foreign.gguf.sampling import describe_sampling
from quant_peft.foreign.gguf.tensors import HEAD, TABLE, list_links
from quant_peft.foreign.gguf.tokenizer_writer import describe_tokenizer
from quant_peft.foreign.gguf.variants import takes_scale
from quant_peft.foreign.losses import Losses
from quant_peft.foreign.source import Source
from quant_peft.foreign.steps import (
    choose_field_bits,
    compute_steps,
    explain_rounding,
    find_obstacle,
    spread_parameters,
)
from quant_peft.support.progress import progress_bar
from quant_peft.tensors.codes import (
    Coded,
    Weight,
    check_finite,
    read_values,
    read_weights,
)
from quant_peft.tensors.dtypes import spell_type
from quant_peft.tensors.files import read_tensor

_ROWS_AT_ONCE, _BYTES_PER_ENTRY = 1024, 96
BLOCK = 32
"""Of the types that take the codes of other schemes."""
_FILE_TYPES = {
    "F32": "ALL_F32",
    "Q3_K": "MOSTLY_Q3_K_M",
    "Q4_K": "MOSTLY_Q4_K_M",
    "Q5_K": "MOSTLY_Q5_K_M",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}


@dataclass(frozen=True)
class _Tensor:
    type: Type
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    factor: float = 1
    """What multiplies its values."""


class _Bytes(np.ndarray[Any, np.dtype[np.uint8]]):
    """GGUFWriter calls `tofile`, and NumPy's own says nothing if the disk fills near the end."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.reshape(-1).data)


def as_checked_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).view(np.uint8).view(_Bytes)


def _narrow(values: NDArray[Any], dtype: type, place: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        narrow: NDArray[Any] = values.astype(dtype)
    check_finite(narrow, f"in {spell_type(narrow.dtype)}, {place}")
    return narrow


def _find_block_obstacle(weight: Coded) -> str | None:
    scheme, width = weight.scheme, weight.shape[1]
    if width % (block := gguf.GGML_QUANT_SIZES[TYPES.get(scheme.format, Type.Q4_0)][0]):
        return f"rows of {width} are no whole blocks of {block}"
    if scheme.group and scheme.group < width and scheme.group % BLOCK:
        return f"groups of {scheme.group} are no whole blocks of {BLOCK}"
    if obstacle := find_obstacle(weight):
        return obstacle
    if choose_field_bits(weight) == 8:
        if scheme.scaling == "minimum":
            return f"{scheme.bits}-bit codes have minimums, which Q8_0 lacks"
        if scheme.scaling == "zero_point" and weight.read_parameters()[1].any():
            return f"{scheme.bits}-bit codes have zero points, which Q8_0 lacks"
    return None


def _plan_blocks(weight: Coded, link: Link, losses: Losses) -> _Tensor:
    scheme, (step, offset), shift = weight.scheme, compute_steps(weight, BLOCK), 0
    if scheme.scaling == "minimum":
        # The lowest code becomes that of Q4_1, so that the stored minimum serves as it is.
        shift = -8 - scheme.lowest_code
        kind, wanted = Type.Q4_1, np.stack(spread_parameters(weight, BLOCK), axis=-1)
    elif offset.any():
        kind, wanted = Type.Q4_1, np.stack([step, offset - 8 * step], axis=-1)
    else:
        kind, wanted = Type.Q4_0 if choose_field_bits(weight) == 4 else Type.Q8_0, step[..., None]
    parameters = _narrow(wanted, np.float16, f"the scale of '{link.name}'")
    if (parameters != wanted).any():
        losses.add(explain_rounding(weight, f"the f16 of {kind.name}"), link.name)

    def read() -> NDArray[Any]:
        codes = link.pick(read_tensor(weight.codes))
        return pack_blocks(codes + shift if shift else codes, link.pick(parameters), kind)

    return _Tensor(kind, link.shape, read)


def _find_own_type(weight: Coded) -> Type | None:
    kind = TYPES.get(weight.scheme.format)
    if kind is None or weight.axes != (1,) or weight.order is not None:
        return None
    rows, width = weight.shape
    return (
        kind
        if weight.scale.shape[0] == rows and not width % gguf.GGML_QUANT_SIZES[kind][0]
        else None
    )


def _share_floats(weight: Coded, kind: Type, factor: float) -> tuple[NDArray[Any], bool]:
    """The scales of 4-bit floats with one float for all blocks, and whether those are exact."""
    scale = read_tensor(weight.scale).astype(np.float32)
    wanted = scale[..., 0] * (scale[..., 1].astype(np.float64) / (FLOAT4_UNIT * factor))
    narrow = np.dtype(ml_dtypes.float8_e4m3fn if kind == Type.NVFP4 else ml_dtypes.float8_e8m0fnu)
    limits = (0, 448) if kind == Type.NVFP4 else (2.0**-127, 2.0**127)
    scale[..., 0] = wanted.clip(*limits).astype(narrow)
    return scale, np.array_equal(scale[..., 0], wanted)


def _plan_own_type(
    weight: Coded, kind: Type, link: Link, losses: Losses, has_factor: bool
) -> _Tensor:
    factor, has_floats = 1.0, kind not in (Type.MXFP4, Type.NVFP4)
    if kind == Type.NVFP4 and has_factor:
        factor = float(np.abs(read_tensor(weight.scale)[..., 1]).max()) / FLOAT4_UNIT or 1
    if not has_floats and not _share_floats(weight, kind, factor)[1]:
        losses.add(
            f"the scales span more than those of {kind.name} can, and are rounded", link.name
        )

    def read() -> NDArray[Any]:
        scale = read_tensor(weight.scale) if has_floats else _share_floats(weight, kind, factor)[0]
        return pack_blocks(link.pick(read_tensor(weight.codes)), link.pick(scale), kind)

    return _Tensor(kind, link.shape, read, factor)


def _plan_floats(weight: Weight, link: Link, dtype: np.dtype[Any]) -> _Tensor:
    def read() -> NDArray[Any]:
        values = _narrow(read_values(weight), dtype.type, f"'{link.name}'")
        values = link.pick(values.reshape(-1, *link.row_shape))
        if link.is_logarithm:
            with np.errstate(over="ignore"):
                return _narrow(-np.exp(values), dtype.type, f"-exp of '{link.name}'")
        return values + link.shift if link.shift else values

    return _Tensor(Type[spell_type(dtype).upper()], link.shape, read)


def _plan_tensor(
    weight: Weight,
    link: Link,
    losses: Losses,
    has_factor: bool = False,
    has_early_bias: bool = False,
) -> _Tensor:
    """`has_early_bias` says that llama.cpp adds the layer's bias before it applies its factor."""
    if not isinstance(weight, Coded) and weight.dtype.itemsize > 4:
        losses.add("f64 is rounded to f32", link.name)
    if not link.is_layer:  # llama.cpp adds and multiplies elementwise in f32 only.
        return _plan_floats(weight, link, np.dtype(np.float32))
    weight = as_matrix(weight, link)
    if not isinstance(weight, Coded):
        is_narrow = weight.dtype.itemsize == 2
        return _plan_floats(weight, link, weight.dtype if is_narrow else np.dtype(np.float32))
    if link.columns and weight.order is not None and np.array_equal(weight.order, link.columns()):
        weight, link = replace(weight, order=None), replace(link, columns=None)
    kind, obstacle = _find_own_type(weight), None
    if link.columns and link.run % (block := gguf.GGML_QUANT_SIZES[kind or Type.Q4_0][0]):
        obstacle = f"llama.cpp reorders heads of {link.run}, which are no whole blocks of {block}"
    elif has_factor and has_early_bias and kind == Type.NVFP4:
        obstacle = "llama.cpp would scale the bias by NVFP4's factor"
    elif kind is not None:
        return _plan_own_type(weight, kind, link, losses, has_factor)
    if not (obstacle := obstacle or _find_block_obstacle(weight)):
        return _plan_blocks(weight, link, losses)
    losses.add(f"{obstacle}, so the values are written as F16", link.name)
    return _plan_floats(weight, link, np.dtype(np.float16))


def _is_copy(head: Weight, table: Weight) -> bool:
    if isinstance(head, Coded) or isinstance(table, Coded):
        return (
            isinstance(head, Coded)
            and isinstance(table, Coded)
            and (head.scheme, head.axes) == (table.scheme, table.axes)
            and np.array_equal(read_tensor(head.scale), read_tensor(table.scale))
            and head.order is table.order is None
            and _is_copy(head.codes, table.codes)
        )
    # In pieces, since a table can take gigabytes, and in f64, since the types may differ.
    cuts = range(_ROWS_AT_ONCE, head.shape[0], _ROWS_AT_ONCE)
    pieces = zip(np.split(read_tensor(head), cuts), np.split(read_tensor(table), cuts), strict=True)
    return all(np.array_equal(x.astype(np.float64), y.astype(np.float64)) for x, y in pieces)


def _add_setting(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    adders: dict[type, Callable[[str, Any], None]] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        np.int32: writer.add_int32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    adders[type(value)](key, value)


class GgufExport:
    def __init__(self, source: Source, losses: Losses) -> None:
        """Refuses what no choice of codes can mend."""
        config, name = source.config, source.checkpoint.name
        self._source, self._losses = source, losses
        self._settings, written = describe_config(source)
        self._family = BY_KIND[written["model_type"]]
        self._architecture = self._settings["general.architecture"]
        self._tensors = {
            key: _Tensor(Type.F32, factors.shape, factors.copy)
            for key, factors in list_factors(config).items()
        }
        note_differences(config, written, losses)

        links = dict(list_links(written))
        for key, link in list(links.items()):
            if link.is_optional and link.name not in source.stored:  # llama.cpp needs some of them.
                zeros = np.zeros(links.pop(key).shape, np.float32)
                self._tensors[key] = _Tensor(Type.F32, zeros.shape, zeros.copy)
        self._links = {key: link for key, link in links.items() if link.is_known}
        self._check_tensors(links)
        self._settings |= describe_tokenizer(source.checkpoint, config["vocab_size"], losses)
        context = self._settings[f"{self._architecture}.context_length"]
        self._settings |= describe_sampling(source.checkpoint.generation_config, context, name)

    def _check_tensors(self, links: Mapping[str, Link]) -> None:
        stored, name = self._source.stored, self._source.checkpoint.name
        weights = read_weights(self._source.checkpoint.weight_files)
        for link in links.values():
            if link.name not in stored:
                raise Error(f"{name} has no '{link.name}', which llama.cpp's model needs")
            if (shape := weights[stored[link.name]].shape) != link.own_shape:
                shapes = f"{list(shape)}, and llama.cpp needs {list(link.own_shape)}"
                raise Error(f"'{stored[link.name]}' in {name} has the shape {shapes}")
        # A bias of zeros needs no place.
        kept = {
            stored[link.name]
            for link in links.values()
            if link.is_known or not read_values(weights[stored[link.name]]).any()
        }
        if others := sorted(set(stored.values()) - kept):
            raise Error(f"'{others[0]}' in {name} has no place in llama.cpp's model")
        is_tied = self._family.head == "tied"
        if is_tied and HEAD in links and not _is_copy(*self._find_head_and_table(weights)):
            cause = f"llama.cpp ties that of a '{self._architecture}'"
            raise Error(f"the head of {name} differs from its table, and {cause}")

    def _find_head_and_table(self, weights: Mapping[str, Weight]) -> list[Weight]:
        return [weights[self._source.stored[self._links[key].name]] for key in (HEAD, TABLE)]

    def _tie_head(self, weights: Mapping[str, Weight]) -> None:
        """A head that is stored apart is written only if it differs from the table."""
        head, table = self._find_head_and_table(weights)
        if not _is_copy(head, table):
            if self._family.head != "tied":
                return
            cause = "llama.cpp takes the table for the head, whose copy is quantized otherwise"
            # A method such as gptq chooses other codes for a layer than for a lookup.
            is_alike = getattr(head, "scheme", None) == getattr(table, "scheme", None)
            (self._losses.add_unavoidable if is_alike else self._losses.add)(cause)
        del self._links[HEAD]

    def count_extra_bytes(self) -> int:
        """At most what the file takes beyond the weights, whose vectors it may widen."""
        values = (
            x
            for each in self._settings.values()
            for x in (each if isinstance(each, list) else [each])
        )
        settings = sum(8 + len(x.encode()) if isinstance(x, str) else 4 for x in values)
        vectors = sum(2 * math.prod(x.shape) for x in self._links.values() if not x.is_layer)
        return settings + vectors + _BYTES_PER_ENTRY * (len(self._settings) + len(self._links))

    def list_runs(self) -> dict[str, int]:
        """For each weight whose columns llama.cpp has in another order, how many stay together."""
        return {self._source.stored[x.name]: x.run for x in self._links.values() if x.columns}

    def plan(self, weights: Mapping[str, Weight]) -> dict[str, int]:
        """Notes the losses, and returns the number of elements of each type."""
        if HEAD in self._links and self._family.head != "required":
            self._tie_head(weights)
        for key, link in self._links.items():
            weight = weights[self._source.stored[link.name]]
            layer = key.removesuffix(".weight")
            has_early_bias = ".ffn_" in key and f"{layer}.bias" in self._links
            self._tensors[key] = tensor = _plan_tensor(
                weight, link, self._losses, takes_scale(layer, self._family), has_early_bias
            )
            if tensor.factor != 1:
                factor = np.array([tensor.factor], np.float32)
                self._tensors[f"{layer}.scale"] = _Tensor(Type.F32, (1,), factor.copy)
        counts: Counter[str] = Counter()
        for tensor in self._tensors.values():
            counts[tensor.type.name] += math.prod(tensor.shape)
        return dict(counts.most_common())

    def _start(self, writer: gguf.GGUFWriter) -> None:
        usual = self._tensors[next((x for x in self._links if ".ffn_up" in x), TABLE)].type.name
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._settings.items():
            if key != "general.architecture":
                _add_setting(writer, key, value)
        for key, tensor in self._tensors.items():
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type)
            writer.add_tensor_info(key, shape, np.dtype(np.uint8), math.prod(shape), tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self._architecture)
        try:
            self._start(writer)
            with progress_bar("Writing", len(self._tensors), "tensor") as advance:
                for tensor in self._tensors.values():
                    writer.write_tensor_data(as_checked_bytes(tensor.read()))
                    advance(1)
        finally:
            writer.close()
