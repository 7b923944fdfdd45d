"""From a checkpoint to a compiled model, by way of the cache."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.compiler import compile_files
from quant_peft.errors import CompileError, Error
from quant_peft.language.adapting import describe_adapted
from quant_peft.language.fingerprint import fingerprint
from quant_peft.language.graphs import export_step
from quant_peft.language.limits import Limits
from quant_peft.language.options import CompileOptions
from quant_peft.language.quantization import settle_options
from quant_peft.query.files import copy_qpf
from quant_peft.runtime.compiled import load
from quant_peft.runtime.model import Model
from quant_peft.support import cache
from quant_peft.support.progress import announcing


def describe_compilation(checkpoint: Checkpoint, options: CompileOptions) -> dict[str, Any]:
    """The arguments of `compile_files` for the layers of a `Decoder`, rounded to the nearest."""
    options = settle_options(checkpoint, options)
    options.check()
    graph = export_step(checkpoint, options)
    arguments = options.to_arguments(graph.details["table_layers"], checkpoint.is_quantized)
    return {"models": graph.path, "weights": checkpoint.weight_files, **arguments}


def _compile(
    checkpoint: Checkpoint,
    options: CompileOptions,
    adapter: Adapter | None,
    has_slots: bool,
    output: Path,
) -> dict[str, Any]:
    options.check()
    export = functools.partial(export_step, checkpoint, options)
    arguments = describe_adapted(checkpoint, options, adapter, export, output.parent, has_slots)
    with announcing(f"Compiling {checkpoint.name}"):
        try:
            report = compile_files(output=output, **arguments)
        except CompileError as error:
            if "cannot have an adapter for each row" not in str(error):
                raise
            del arguments["lora"]["slots"]  # Each adapter then has calls of its own.
            report = compile_files(output=output, **arguments)
    return {
        "model": checkpoint.name,
        "checkpoint": str(checkpoint.folder),
        "context": checkpoint.max_context,
        "options": dataclasses.asdict(options),
        "report": report,
        "has_gains": bool(adapter and adapter.is_dora),
    }


class _Request:
    """One compiled file serves all limits. A file with other limits is a copy of that one."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: CompileOptions,
        context: int | None,
        adapter: Adapter | None,
        has_slots: bool = False,
    ) -> None:
        if adapter is None:
            checkpoint.require_no_adapter("a compiled file")
        own = Limits.of_checkpoint(checkpoint)
        self._limits = own.narrow(context, options.sequences)
        options = settle_options(checkpoint, dataclasses.replace(options, sequences=1))
        structure = (*adapter.structure, has_slots) if adapter else ()
        self._compile = functools.partial(_compile, checkpoint, options, adapter, has_slots)
        self.key = self._shared_key = fingerprint(checkpoint, options, *structure)
        if self._limits != own:
            self.key = fingerprint(checkpoint, options, *structure, self._limits)

    def find_or_compile(self) -> cache.CacheEntry:
        shared = cache.find_or_fill(self._shared_key, self._compile)
        if self.key == self._shared_key:
            return shared

        def copy(output: Path) -> dict[str, Any]:
            copy_qpf(shared.path, output, self._limits.to_metadata())
            options = shared.details["options"] | {"sequences": self._limits.sequences}
            return shared.details | {"context": self._limits.context, "options": options}

        entry = cache.find_or_fill(self.key, copy)
        entry = dataclasses.replace(entry, was_cached=shared.was_cached)
        cache.note_use(entry.path, entry)
        return entry


def compile_checkpoint(
    checkpoint: Checkpoint,
    options: CompileOptions,
    context: int | None = None,
    adapter: Adapter | None = None,
    *,
    has_slots: bool = False,
) -> cache.CacheEntry:
    """The model for a `Decoder`, compiled unless cached. `context` is a limit below the model's.

    With an `adapter` it takes any that has the same layers, ranks and fully trained weights.
    If it `has_slots`, and its layers allow that, the rows of one call may have different ones.
    """
    return _Request(checkpoint, options, context, adapter, has_slots).find_or_compile()


def load_checkpoint(
    checkpoint: Checkpoint, options: CompileOptions, context: int | None = None, threads: int = 0
) -> Model:
    """Loads the result of `compile_checkpoint`."""
    request = _Request(checkpoint, options, context, None)
    # The runtime checks the file itself, which saves reading it twice.
    with contextlib.suppress(Error):
        cache.note_use(path := cache.entry_path(request.key))
        return load(path, threads)
    return load(request.find_or_compile().path, threads)
