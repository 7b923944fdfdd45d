"""Room in one compiled model for adapters that differ in their layers and ranks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.adapters.factors import Factors
from quant_peft.checkpoints.layers import Layer, index_adapters, name_factor
from quant_peft.errors import Error


def _pad(factors: Factors, rank: int, is_dora: bool) -> Factors:
    def pad(values: NDArray[Any], axis: int) -> NDArray[Any]:
        widths = [(0, 0)] * values.ndim
        widths[axis] = 0, rank - factors.rank
        return np.pad(values, widths) if rank > factors.rank else values

    magnitude = factors.magnitude
    if is_dora and magnitude is None:
        magnitude = np.ones(factors.b.shape[-1], np.float32)
    a, b = pad(factors.a, -1), pad(factors.b, -2)
    return dataclasses.replace(factors, a=a, b=b, magnitude=magnitude)


def cover_adapters(adapters: Sequence[Adapter]) -> Adapter:
    """One that has all their layers, each with its largest rank. Its values mean nothing."""
    given = (item for adapter in adapters for item in adapter.layers.items())
    widest = dict(sorted(given, key=lambda item: item[1].rank))
    is_dora = any(adapter.is_dora for adapter in adapters)
    return Adapter({name: _pad(each, each.rank, is_dora) for name, each in widest.items()})


def cover_layers(layers: Sequence[Layer], rank: int) -> Adapter:
    """One for all linear layers but the head and experts."""
    if rank < 1:
        raise ValueError(f"the rank must be positive, not {rank}")

    def make(layer: Layer) -> Factors:
        shapes = (layer.inputs, rank), (rank, layer.outputs)
        a, b = (np.broadcast_to(np.float32(0), shape) for shape in shapes)
        return Factors(a, b)

    return Adapter({each.name: make(each) for each in layers if not each.is_head | each.experts})


def check_room(adapter: Adapter, report: Mapping[str, Any]) -> None:
    sites = index_adapters(report)
    for name, rank in adapter.list_ranks():
        if rank > (room := sites[name]["rank"] if name in sites else 0):
            found = f"room for rank {room}" if room else "no room"
            raise Error(f"the adapter has rank {rank} in '{name}', where the model has {found}")
        a, b = sites[name]["a_shape"], sites[name]["b_shape"]
        adapter.check_shapes(name, [*a[:-1], rank], [*b[:-2], rank, b[-1]])
    if adapter.is_dora and not report.get("has_gains"):
        raise Error("the adapter uses DoRA, for which the model has no room")


def fill_room(
    adapter: Adapter, report: Mapping[str, Any]
) -> tuple[dict[str, NDArray[np.float32]], dict[str, NDArray[np.float32]]]:
    """The model's inputs, and the gains of those layers for which the adapter has no DoRA."""
    check_room(adapter, report)
    layers, gains, has_gains = {}, {}, bool(report.get("has_gains"))
    for name, site in index_adapters(report).items():
        a, b = (np.zeros(site[key], np.float32) for key in ("a_shape", "b_shape"))
        own = adapter.layers.get(name) or Factors(a, b)
        layers[name] = _pad(own, site["rank"], has_gains)
        if has_gains and own.magnitude is None:
            gains[name_factor(site, "gain")] = np.ones(b.shape[-1], np.float32)
    return Adapter(layers).to_inputs(report), gains
