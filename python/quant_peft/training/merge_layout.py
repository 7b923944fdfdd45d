"""The names, types and values under which a merged model stores its weights."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.layers import Layer
from quant_peft.errors import Error
from quant_peft.language.adapting import add_routers, find_copies
from quant_peft.support.progress import progress_bar
from quant_peft.tensors.codes import Coded, read_values, read_weights
from quant_peft.tensors.files import Deferred
from quant_peft.training.merge_kernel import MergedWeight, merge_weight
from quant_peft.training.model_folder import write_model

Change = Callable[[Layer, NDArray[Any]], NDArray[Any]]


def merge_layer(
    adapter: Adapter, layer: Layer, weight: NDArray[Any], scheme: str | None = None
) -> MergedWeight:
    factors, axis = adapter.layers[layer.name], layer.contracted_axis
    merge = functools.partial(merge_weight, contracted_axis=axis, scheme=scheme)
    try:
        if factors.magnitude is None:
            return merge(weight, factors.a, factors.b, factors.scale)
        wide = weight.astype(np.float32)
        norms = np.linalg.norm(merge(wide, factors.a, factors.b, factors.scale).weight, axis=axis)
        gains = np.divide(factors.magnitude, norms, np.ones_like(norms), where=norms != 0)
        merged = merge(
            wide * np.expand_dims(gains, axis), factors.a, factors.b * gains, factors.scale
        )
        return MergedWeight(merged.weight.astype(weight.dtype), merged.kept)
    except Error as error:
        raise Error(f"cannot merge into '{layer.name}': {error}") from error


class MergedLayout:
    """What changes is widened to f32 unless `keep_type`, and a table and its head are untied."""

    def __init__(self, base: Checkpoint, adapter: Adapter, keep_type: bool) -> None:
        # Importing PyTorch takes seconds, so bad input is refused first.
        from quant_peft.architectures.functions import Exporter

        known = Exporter(base.name, base.config, base.list_tensors())
        layers = add_routers(known.layers, base, known.parameters)
        adapter.check_fit(layers, base.name)
        self.layers = [layer for layer in layers if layer.name in adapter.layers]
        self.stacks = [layer.name for layer in layers if layer.experts]
        self.copies = find_copies(base, adapter, known.parameters)
        self._changed = {*self.copies, *(layer.parameter for layer in self.layers)}
        self.changed_layers = [x for x in known.layers if x.parameter in self._changed]
        self._base, self._stored = base, read_weights(base.weight_files)
        self._keep_type, self._sources = keep_type, known.parameters
        self._heads = {layer.parameter for layer in known.layers if layer.is_head}
        self._keys = dict(known.parameters)
        for key in {known.parameters[name] for name in self._changed}:
            self._untie(key)

    def _untie(self, key: str) -> None:
        """Gives each parameter that is stored as `key` a name of its own."""
        tied = [name for name, source in self._sources.items() if source == key]
        if len(others := [name for name in tied if name not in self._heads]) > 1:
            raise Error(f"cannot merge into '{others[0]}', which is tied to '{others[1]}'")
        keeper = key if key in tied else (others or tied)[0]
        self._keys |= {name: name for name in tied if name != keeper}

    def _choose_type(self, parameter: str) -> np.dtype[Any]:
        stored = self._stored[self._sources[parameter]]
        is_kept = not isinstance(stored, Coded) and (self._keep_type or stored.dtype.itemsize > 2)
        return np.dtype(stored.dtype if is_kept and not isinstance(stored, Coded) else np.float32)

    def list_types(self) -> set[str]:
        """Of the weights that change."""
        return {self._choose_type(name).name for name in self._changed}

    def write(self, folder: Path, change: Change | None) -> Checkpoint:
        """`change` gives the new weight of each adapted layer. None keeps all the base's values."""
        layers = {layer.parameter: layer for layer in self.layers}

        def compute(name: str) -> NDArray[Any]:
            weight = self.copies.get(name) if change else None
            if weight is None:
                weight = read_values(self._stored[self._sources[name]])
            weight = weight.astype(self._choose_type(name), copy=False)
            changed = change(layers[name], weight) if change and name in layers else weight
            advance(1)
            return changed

        weights = self._stored | {
            key: self._stored[self._sources[x]] for x, key in self._keys.items()
        }
        for name in sorted(self._changed):
            shape, read = weights[self._keys[name]].shape, functools.partial(compute, name)
            weights[self._keys[name]] = Deferred(shape, self._choose_type(name), read)
        changes: dict[str, Any] = {} if self._keep_type else {"dtype": "float32"}
        if self._keys != self._sources or self._changed & self._heads:
            changes["tie_word_embeddings"] = False
        folder.mkdir()
        with progress_bar("Writing", len(self._changed), "layer") as advance:
            return write_model(folder, self._base, weights, **changes)
