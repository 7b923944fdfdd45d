"""ReLoRA's restart. Merges go into float weights on disk, where no small update is rounded away."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.checkpoints.layers import name_factor
from quant_peft.errors import Error
from quant_peft.runtime.model import Model
from quant_peft.tensors.files import Deferred, map_tensors, write_tensors
from quant_peft.training.merge_kernel import merge_weight
from quant_peft.training.trainer import Trainer


def pack_master(model: Model, master: Path) -> None:
    """Quantizes the weights of a file for a model whose weights are external."""
    weights = map_tensors([master])
    wanted = {parameter.name for parameter in model["pack_weights"].inputs}
    model.pack_weights({name: tensor for name, tensor in weights.items() if name in wanted})


def restart(trainer: Trainer, report: Mapping[str, Any], master: Path, merged: Path) -> None:
    """Writes `master` plus the adapters to `merged`, and goes on from there with new adapters.

    The model was compiled with `--external-weights` and a `restart`; `report` is the compiler's.
    """

    def merge(weight: NDArray[Any], adapter: Mapping[str, Any]) -> NDArray[Any]:
        a, b = (trainer.parameters[name_factor(adapter, letter)].read() for letter in "ab")
        (axis,) = adapter["contracted_axes"]
        return merge_weight(weight, a, b, adapter["scale"], contracted_axis=axis).weight

    weights = map_tensors([master])
    changed = {}
    for adapter in report["adapters"]:
        name, shape = adapter["weight"], tuple(adapter["kernel_shape"])
        readers = {each["layer"] for each in report["layers"] if each["weight"] == name}
        is_stack = len(shape) == len(adapter["a_shape"]) == len(adapter["b_shape"]) == 3
        if name not in weights or weights[name].shape != shape or len(shape) != 2 + is_stack:
            raise Error(f"the weights of '{adapter['name']}' are not a whole matrix in {master}")
        if len(readers) > 1:
            raise Error(f"a restart cannot merge into '{name}', which several layers share")
        read = functools.partial(merge, weights[name], adapter)
        changed[name] = Deferred(shape, np.dtype(weights[name].dtype), read)
    write_tensors(merged, {**weights, **changed})
    pack_master(trainer.model, merged)
    trainer.reset_adapters()
