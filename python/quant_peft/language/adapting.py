"""What an adapter changes in the compilation of a language model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.layers import Layer, name_copy, name_routers
from quant_peft.errors import Error
from quant_peft.language.graphs import list_layers
from quant_peft.language.options import CompileOptions
from quant_peft.language.quantization import find_weights
from quant_peft.query.rules import write_patterns, write_rank_rules
from quant_peft.support.cache import CacheEntry
from quant_peft.tensors.files import map_tensors, write_tensors

Export = Callable[[Sequence[str]], CacheEntry]
"""Traces the model, with copies of some parameters."""


def add_routers(
    layers: Sequence[Layer], checkpoint: Checkpoint, parameters: Mapping[str, str]
) -> list[Layer]:
    """Most routers are no linear modules, but they multiply in the same way and take adapters."""
    tensors, known = checkpoint.list_tensors(), {layer.name: layer for layer in layers}
    for name in name_routers(layer.name for layer in layers if layer.experts):
        if (key := parameters.get(f"{name}.weight")) and len(shape := tensors[key].shape) == 2:
            known.setdefault(name, Layer(name, key, 1, shape[1], shape[0], False, []))
    return [*known.values()]


def find_copies(
    checkpoint: Checkpoint, adapter: Adapter, parameters: Mapping[str, str]
) -> dict[str, NDArray[Any]]:
    """The adapter's values for whole parameters, unless they are the model's own.

    `parameters` has the stored name of each. PEFT saves a table that it adapts, changed or not.
    """
    tensors = checkpoint.list_tensors()
    for name, values in {**adapter.saved, **adapter.replaced}.items():
        if name not in parameters:
            raise Error(f"the adapter holds '{name}', which is no parameter of {checkpoint.name}")
        if values.shape != (shape := tensors[parameters[name]].shape):
            found = f"the adapter's '{name}' is {list(values.shape)}"
            advice = "if its vocabulary was resized, save the resized base and name that"
            raise Error(f"{found}, and that of {checkpoint.name} {list(shape)}; {advice}")
    stored, copies = map_tensors(checkpoint.weight_files), dict[str, NDArray[Any]]()
    for name, values in adapter.replaced.items():
        own = stored.get(key := parameters[name])
        if (
            tensors[key].scheme
            or own is None
            or not np.array_equal(own.astype(values.dtype), values)
        ):
            copies |= {other: values for other, place in parameters.items() if place == key}
    return copies | dict(adapter.saved)


def describe_adapted(
    checkpoint: Checkpoint,
    options: CompileOptions,
    adapter: Adapter | None,
    export: Export,
    scratch: Path,
    has_slots: bool = False,
) -> dict[str, Any]:
    """The arguments of `compile_files` for settled options. They may name a file in `scratch`."""
    weights, graph = [*find_weights(checkpoint, options)], export(())
    layers, more = list_layers(graph, with_lookups=True), {}
    if adapter:
        layers = add_routers(layers, checkpoint, graph.details["parameters"])
        adapter.check_fit(layers, checkpoint.name)
        # A pattern selects a lookup only if it matches no other layer.
        lookups, given = {each.name for each in layers if each.is_lookup}, adapter.list_ranks()
        ranks = write_rank_rules(each for each in given if each[0] not in lookups)
        ranks += write_rank_rules(each for each in given if each[0] in lookups)
        more["lora"] = {"layers": ranks, "dora": adapter.is_dora, "stored_gains": True}
        # The rows of any other layer are not those of the tokens.
        plain = {x.name for x in layers if not (x.is_lookup or x.is_head or x.experts)}
        if has_slots and not adapter.is_dora and plain.issuperset(adapter.layers):
            more["lora"]["slots"] = True
    if adapter and (copies := find_copies(checkpoint, adapter, graph.details["parameters"])):
        graph = export([*copies])
        weights.append(scratch / "copies.safetensors")
        widened = {name_copy(name): x.astype(np.float32, copy=False) for name, x in copies.items()}
        write_tensors(weights[-1], widened)
        # They were trained in float.
        patterns = write_patterns(each.name for each in layers if each.parameter in copies)
        rules = [*options.list_rules(), *(f"{pattern}=none" for pattern in patterns)]
        options = dataclasses.replace(options, rules=rules, rules_file=None)
    arguments = options.to_arguments(graph.details["table_layers"], checkpoint.is_quantized)
    return {"models": graph.path, "weights": weights, **arguments, **more}
