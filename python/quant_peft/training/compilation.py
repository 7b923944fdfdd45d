"""From a checkpoint and a recipe to a compiled training step, by way of the cache."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.layers import Layer, index_adapters
from quant_peft.compiler import compile_files
from quant_peft.errors import Error
from quant_peft.language.adapting import add_routers
from quant_peft.language.fingerprint import fingerprint
from quant_peft.language.graphs import export_pass, list_layers
from quant_peft.language.limits import Limits
from quant_peft.language.options import CompileOptions
from quant_peft.language.quantization import find_weights, settle_options
from quant_peft.support import cache
from quant_peft.support.progress import progress_bar
from quant_peft.tensors.files import write_hollow
from quant_peft.training.memory import should_recompute
from quant_peft.training.recipe import Recipe

DEFAULT_CONTEXT = 256


_MAMBAS_IN_PEFT = "falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"
"""PEFT loads no adapter on their `out_proj`."""


@dataclass(frozen=True)
class TrainingProgram:
    path: Path
    """The `.qpf` file. The model's input is `tokens`, any number of int32. If it can keep records
    apart, it also takes their `positions` within those."""
    report: dict[str, Any]
    layers: dict[str, Layer]
    recompute: bool = False
    saved: dict[str, str] = field(default_factory=dict)
    """The stored name of each parameter of the recipe's `modules_to_save`."""


def resolve_options(options: CompileOptions | None, recipe: Recipe) -> CompileOptions:
    """A CPU's frozen layers multiply bytes, as they do when the model generates."""
    options = options or CompileOptions()
    options = dataclasses.replace(options, cache_type="f32", sequences=1)  # There is no cache.
    usual = "float" if options.gpu or recipe.method == "qat" else "int8"
    return dataclasses.replace(options, activations=options.activations or usual).resolve()


def write_arguments(
    options: CompileOptions,
    recipe: Recipe,
    layers: Sequence[Layer],
    table_layers: Sequence[str],
    is_quantized: bool = False,
) -> dict[str, Any]:
    """For `compile_files`, but for the weights."""
    arguments = options.to_arguments(table_layers, is_quantized) | recipe.to_arguments(layers)
    if recipe.method == "qat":
        arguments["simulate"] = arguments.pop("quantize")
    if recipe.restart:
        arguments["flags"].append("--external-weights")
    return arguments


def _check_adapters(program: TrainingProgram, recipe: Recipe) -> None:
    for name in index_adapters(program.report):
        if name not in program.layers:
            raise Error(f"'{name}' is chosen for an adapter, but is no linear layer or embedding")
        if recipe.restart and (others := program.layers[name].tied_to):
            raise Error(f"a restart cannot merge into '{name}', which is tied to '{others[0]}'")


def check_options(checkpoint: Checkpoint, options: CompileOptions, recipe: Recipe) -> None:
    """For resolved options, and before anything slow."""
    options.check()
    Limits.of_checkpoint(checkpoint).narrow(recipe.context)
    if recipe.method == "qat" and options.activations != "float":
        raise ValueError(f"qat needs float activations, not {options.activations}")
    if recipe.method == "qat" or recipe.restart:
        name = "ReLoRA" if recipe.restart else "qat"
        checkpoint.require_float(name)
        if view := next((x.view for x in checkpoint.list_tensors().values() if x.view), None):
            cause = f"transformers splits or transposes '{view.source}' as it loads it"
            raise Error(f"{name} trains whole stored tensors, but {cause}; use plain LoRA")
        if options.method != "rtn":
            cause = "keeps rounding the weights that it trains to the nearest code"
            raise ValueError(f"{name} {cause}, so it cannot use {options.method}")


def _select_saved(parameters: Mapping[str, str], modules: Sequence[str]) -> dict[str, str]:
    """A module is named by the end of its path."""
    saved: dict[str, str] = {}
    for module in modules:
        own = {name: key for name, key in parameters.items() if f".{module}." in f".{name}"}
        if not own:
            raise Error(f"the model has no module '{module}' to save")
        saved |= own
    return saved


def _compile(
    checkpoint: Checkpoint,
    options: CompileOptions,
    source: Path,
    arguments: Mapping[str, Any],
    output: Path,
) -> dict[str, Any]:
    weights = find_weights(checkpoint, options)
    if "--external-weights" in arguments["flags"]:
        weights = [output.with_name("hollow.safetensors")]
        shapes = {name: tensor.shape for name, tensor in checkpoint.list_tensors().items()}
        write_hollow(weights[0], shapes, np.float32)
    report = compile_files(source, output, weights=weights, **arguments)
    return {"model": checkpoint.name, "report": report}


def compile_training(
    checkpoint: Checkpoint, options: CompileOptions | None = None, recipe: Recipe | None = None
) -> TrainingProgram:
    """Exports and compiles what is not cached. With restarts the weights are external, in f32.

    The recipe's `context` only decides whether to recompute, if the recipe leaves that open.
    """
    recipe = recipe or Recipe()
    options = resolve_options(options, recipe)
    check_options(checkpoint, options, recipe)
    options = settle_options(checkpoint, options)
    with progress_bar(f"Compiling {checkpoint.name}", 2, "part") as advance:
        graph = export_pass(checkpoint, None, in_f32=bool(recipe.restart))
        if saved := _select_saved(graph.details["parameters"], recipe.modules_to_save):
            graph = export_pass(checkpoint, None, copied=[*saved])
        advance(1)
        layers = list_layers(graph, with_lookups=True)
        layers = add_routers(layers, checkpoint, graph.details["parameters"])
        if recipe.recompute is None:
            recompute = should_recompute(layers, recipe.context or DEFAULT_CONTEXT)
            recipe = dataclasses.replace(recipe, recompute=recompute)
        # What is trained whole is an input, and so no layer that a rule could select.
        frozen = [layer for layer in layers if layer.parameter not in saved]
        names = {layer.name.rpartition(".")[2] for layer in frozen}
        tables = [name for name in graph.details["table_layers"] if name in names or not saved]
        if recipe.method != "qat" and checkpoint.config.get("model_type") in _MAMBAS_IN_PEFT:
            frozen = [layer for layer in frozen if not layer.name.endswith(".out_proj")]
        arguments = write_arguments(options, recipe, frozen, tables, checkpoint.is_quantized)
        write = functools.partial(_compile, checkpoint, options, graph.path, arguments)
        entry = cache.find_or_fill(fingerprint(checkpoint, options, [*saved], arguments), write)
    by_name = {layer.name: layer for layer in layers}
    report = entry.details["report"]
    program = TrainingProgram(entry.path, report, by_name, bool(recipe.recompute), saved)
    _check_adapters(program, recipe)
    return program
