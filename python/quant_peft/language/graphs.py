"""The traced functions of a checkpoint's model, by way of the cache.

They depend on no weight's value, scheme, adapter or chip, so changing those needs no PyTorch.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.checkpoint import Checkpoint, StoredTensor
from quant_peft.checkpoints.layers import Layer
from quant_peft.language.fingerprint import fingerprint_graph
from quant_peft.language.limits import Limits
from quant_peft.language.options import CompileOptions
from quant_peft.support import cache
from quant_peft.support.apart import call_apart
from quant_peft.support.progress import announcing
from quant_peft.tensors.rearrangement import View


def _trace(
    name: str,
    config: Any,
    types: Mapping[str, Any],
    output: str,
    copied: Sequence[str],
    method: str,
    *arguments: Any,
) -> dict[str, Any]:
    from quant_peft.architectures.functions import Exporter

    tensors = {
        key: StoredTensor(dtype, tuple(shape), view=view and View(**view))
        for key, (dtype, shape, view) in types.items()
    }
    exporter = Exporter(name, config, tensors, copied)
    Path(output).write_text(getattr(exporter, method)(*arguments), encoding="utf-8")
    layers = [dataclasses.asdict(layer) for layer in exporter.layers]
    parts = {"table_layers": exporter.table_layers, "parameters": exporter.parameters}
    return {"model": name, "layers": layers, **parts}


def _find_or_trace(checkpoint: Checkpoint, *request: Any) -> cache.CacheEntry:
    """Its details are `layers`, `table_layers` and `parameters`."""
    types = {
        key: (x.dtype, x.shape, x.view and dataclasses.asdict(x.view))
        for key, x in sorted(checkpoint.list_tensors().items())
    }
    name, model = checkpoint.name, (checkpoint.config, types)

    def write(output: Path) -> dict[str, Any]:
        with announcing(f"Tracing {name}"):
            return call_apart(f"tracing {name}", _trace, name, *model, str(output), *request)

    return cache.find_or_fill(fingerprint_graph(*model, *request), write, ".mlir")


def export_step(
    checkpoint: Checkpoint, options: CompileOptions | None = None, copied: Sequence[str] = ()
) -> cache.CacheEntry:
    """The MLIR of the function that the engine calls. `copied` are an adapter's own parameters."""
    metadata, options = Limits.of_checkpoint(checkpoint).to_metadata(), options or CompileOptions()
    settings = options.cache_type or "f32", metadata, options.gpu is not None
    return _find_or_trace(checkpoint, sorted(copied), "export_step", *settings)


def export_pass(
    checkpoint: Checkpoint, context: int | None, in_f32: bool = False, copied: Sequence[str] = ()
) -> cache.CacheEntry:
    """The MLIR from so many `tokens` to their `logits`, or with no `context` from any number."""
    Limits.of_checkpoint(checkpoint).narrow(context)
    in_f32 = in_f32 and any(each.dtype != "F32" for each in checkpoint.list_tensors().values())
    return _find_or_trace(checkpoint, sorted(copied), "export_pass", context, in_f32)


def list_layers(graph: cache.CacheEntry, with_lookups: bool = False) -> list[Layer]:
    layers = (Layer(**fields) for fields in graph.details["layers"])
    return [layer for layer in layers if with_lookups or not layer.is_lookup]
