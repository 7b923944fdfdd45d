"""What the readers of quantized folders share: a layer's tensors, and codes in 32-bit words."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.foreign.converted import Converted
from quant_peft.tensors.codes import Coded, Weight, check_finite, transpose
from quant_peft.tensors.dtypes import name_dtype, spell_type
from quant_peft.tensors.files import Deferred, map_tensors

STEP_TYPES = "F16", "BF16", "F32"


def count_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_words(words: NDArray[Any], bits: int, count: int) -> NDArray[np.int8]:
    """The first fields of each row, lowest first, less half their range."""
    fields = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        fields = np.stack([fields & 15, fields >> 4], axis=-1).reshape(len(fields), -1)
    return (fields[:, :count] - np.uint8(1 << bits - 1)).view(np.int8)


class Module:
    """The tensors of one layer. Taking one removes it from `tensors`."""

    def __init__(self, name: str, tensors: dict[str, NDArray[Any]], model: str) -> None:
        self.name, self._tensors, self._model = name, tensors, model

    def locate(self, part: str) -> str:
        return f"'{self.name}.{part}' in {self._model}"

    def find(self, part: str) -> NDArray[Any] | None:
        return self._tensors.get(f"{self.name}.{part}")

    def take(
        self, part: str, shape: tuple[int | None, ...], *types: str, is_finite: bool = True
    ) -> NDArray[Any]:
        """None stands for any extent."""
        if (tensor := self._tensors.pop(f"{self.name}.{part}", None)) is None:
            raise Error(f"{self._model} has no tensor '{self.name}.{part}'")
        kind = name_dtype(tensor.dtype).decode()
        fits = all(want in (None, got) for want, got in zip(shape, tensor.shape, strict=False))
        if kind not in types or tensor.ndim != len(shape) or not fits or not tensor.size:
            extents = ", ".join("?" if extent is None else str(extent) for extent in shape)
            raise Error(
                f"{self.locate(part)} is {kind}{list(tensor.shape)}, but its quantization_config "
                f"and the layer's other tensors call for {' or '.join(types)}[{extents}]"
            )
        if is_finite and kind in STEP_TYPES:
            check_finite(tensor, self.locate(part))
        return tensor

    def take_bytes(self, part: str, count: int) -> NDArray[np.uint8]:
        data = self.take(part, (None, 1), "U8", *STEP_TYPES, is_finite=False).view(np.uint8).ravel()
        if len(data) != count:
            raise Error(
                f"{self.locate(part)} has {len(data):,} bytes, and its shape needs {count:,}"
            )
        return data

    def check_bits(self, part: str, bits: Any, *known: int) -> int:
        if type(bits) is not int or bits not in known:
            choices = " and ".join(map(str, known))
            raise Error(f"{self.locate(part)} has {bits!r} bits, and only {choices} are read")
        return bits

    def check_group(self, part: str, size: Any, inputs: int) -> int:
        """A size of -1 means a whole channel."""
        if type(size) is not int or (size < 1 and size != -1):
            raise Error(f"{self.locate(part)} has the group size {size!r}")
        return inputs if size == -1 else min(size, inputs)

    def take_order(self, part: str, inputs: int, group: int) -> NDArray[Any] | None:
        """From the group of each input, the order in which each group is a run."""
        if self.find(part) is None:
            return None
        groups, plain = self.take(part, (inputs,), "I32", "I64"), np.arange(inputs) // group
        # compressed-tensors fills it with -1 until an order is chosen.
        if np.array_equal(groups, plain) or (groups == -1).all():
            return None
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], plain):
            raise Error(
                f"{self.locate(part)} does not divide {inputs} inputs into groups of {group}"
            )
        return order


def assemble(
    read_codes: Callable[[], NDArray[np.int8]],
    inputs: int,
    bits: int,
    group: int,
    step: NDArray[Any],
    zero: NDArray[Any] | None,
    order: NDArray[Any] | None = None,
) -> Coded:
    """The codes are [out, in], and `step` and the signed `zero` are [out, group]."""
    scheme = f"int{bits}:{'channel' if group == inputs else f'group={group}'}"
    if zero is None or not zero.any():
        scheme, scale = f"{scheme}:step={spell_type(step.dtype)}", step
    else:
        scheme += f":asym:scale={spell_type(step.dtype)}"
        scale = np.stack([step, zero.astype(step.dtype)], axis=-1)
    read = read_codes if order is None else lambda: read_codes()[:, order]
    return Coded(scheme, (1,), Deferred((len(step), inputs), np.dtype("i1"), read), scale, order)


def _is_conv1d(config: Mapping[str, Any], module: str) -> bool:
    """GPT-2 stores its layers as [in, out]."""
    names = "c_attn", "c_proj", "c_fc", "q_attn"
    return config.get("model_type") in ("gpt2", "gpt-sw3") and module.endswith(names)


def finish_import(
    checkpoint: Checkpoint,
    format: str,
    pattern: str,
    coded: Mapping[str, Weight],
    others: Mapping[str, Weight],
) -> Converted:
    """`pattern` describes the names of the tensors that `coded` was read from."""
    if not coded:
        raise Error(
            f"{checkpoint.name} is quantized already by its config ({format}), "
            f"but has no tensor called '{pattern}'"
        )
    if twice := coded.keys() & others.keys():
        raise Error(f"{checkpoint.name} holds '{min(twice)}' both packed and not")
    config = {k: v for k, v in checkpoint.config.items() if k != "quantization_config"}
    return Converted(format, {**coded, **others}, config, checkpoint.read_side_files())


def import_modules(
    checkpoint: Checkpoint, format: str, packed: str, read: Callable[[Module], Coded]
) -> Converted:
    """`read` gets each layer that has a tensor called `packed`."""
    tensors = map_tensors(checkpoint.weight_files)
    names = [name.removesuffix(f".{packed}") for name in tensors if name.endswith(f".{packed}")]
    weights: dict[str, Weight] = {}
    for name in names:
        weight = read(Module(name, tensors, checkpoint.name))
        weights[f"{name}.weight"] = (
            transpose(weight) if _is_conv1d(checkpoint.config, name) else weight
        )
    return finish_import(checkpoint, format, f"*.{packed}", weights, tensors)
