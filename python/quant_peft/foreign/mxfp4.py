"""Reads gpt-oss's stacks of experts: 4-bit floats, with a power of two for each 32 inputs."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.foreign.converted import Converted
from quant_peft.foreign.packed import Module, finish_import
from quant_peft.tensors.codes import Coded
from quant_peft.tensors.files import Deferred, map_tensors

_CODES = np.array([*range(8), *range(-1, -9, -1)], np.int8)
"""By sign and magnitude."""
_PAIRS = np.stack([np.tile(_CODES, 16), np.repeat(_CODES, 16)], axis=-1)
"""The two codes of each byte, the lower half first."""
_UNIT = 0.5
"""The levels of our scheme are doubled, to be integers."""


def _read_stack(module: Module, name: str) -> Coded:
    """It is stored as [expert, out, in], and the model has it as [expert, in, out]."""
    blocks = module.take(f"{name}_blocks", (None, None, None, 16), "U8")
    powers = module.take(f"{name}_scales", blocks.shape[:3], "U8")
    experts, outputs, groups = powers.shape

    def read_codes() -> NDArray[np.int8]:
        codes = np.empty((experts, 32 * groups, outputs), np.int8)
        for matrix, stored in zip(codes, blocks, strict=True):
            matrix[...] = _PAIRS[stored].reshape(outputs, -1).T
        return codes

    def read_scale() -> NDArray[Any]:
        if powers.max() == 255:
            raise Error(f"{module.locate(f'{name}_scales')} holds 255, which is not a number")
        scale = np.full((experts, groups, outputs, 2), _UNIT, ml_dtypes.bfloat16)
        scale[..., 0] = powers.swapaxes(1, 2).view(ml_dtypes.float8_e8m0fnu).astype(scale.dtype)
        return scale

    codes = Deferred((experts, 32 * groups, outputs), np.dtype(np.int8), read_codes)
    scale = Deferred((experts, groups, outputs, 2), np.dtype(ml_dtypes.bfloat16), read_scale)
    return Coded("mxfp4", (1,), codes, scale)


def import_mxfp4(checkpoint: Checkpoint, _: Mapping[str, Any]) -> Converted:
    tensors, stacks = map_tensors(checkpoint.weight_files), {}
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        owner, _dot, part = name.rpartition(".")
        stacks[name] = _read_stack(Module(owner, tensors, checkpoint.name), part)
    return finish_import(checkpoint, "mxfp4", "*_blocks", stacks, tensors)
