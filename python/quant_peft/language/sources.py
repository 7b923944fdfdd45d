"""Where a `LanguageModel` gets its compiled model from: a checkpoint, or a compiled file."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.language.adapting import find_copies
from quant_peft.language.compilation import compile_checkpoint, load_checkpoint
from quant_peft.language.default_scheme import choose_scheme, choose_types
from quant_peft.language.graphs import export_step
from quant_peft.language.options import CompileOptions
from quant_peft.language.room import check_room, cover_adapters
from quant_peft.language.standalone import Standalone, describe_room
from quant_peft.runtime.model import Model

Loaded = tuple[Model, dict[str, Any]]
"""With its room for adapters."""


class CheckpointSource:
    def __init__(self, checkpoint: Checkpoint, options: CompileOptions, threads: int) -> None:
        self._checkpoint, self._threads = checkpoint, threads
        self._options = dataclasses.replace(options, sequences=1)

    def _choose_options(self) -> CompileOptions:
        self._options = choose_scheme(self._checkpoint, self._options)
        return self._options

    def changes_weights(self, adapter: Adapter) -> bool:
        if not adapter.saved and not adapter.replaced:
            return False
        graph = export_step(self._checkpoint, choose_types(self._checkpoint, self._options))
        return bool(find_copies(self._checkpoint, adapter, graph.details["parameters"]))

    def load(self, adapter: Adapter | None, has_slots: bool = False) -> Loaded:
        checkpoint, options = self._checkpoint, self._choose_options()
        if adapter is None:
            return load_checkpoint(checkpoint, options, threads=self._threads), {}
        entry = compile_checkpoint(checkpoint, options, adapter=adapter, has_slots=has_slots)
        return Model(entry.path, self._threads), describe_room(entry)

    def load_for_all(self, adapters: Sequence[Adapter]) -> Loaded:
        return self.load(cover_adapters(adapters), has_slots=True)


class FileSource:
    def __init__(self, file: Standalone, options: CompileOptions, revision: str | None) -> None:
        self._file, usual = file, CompileOptions()
        given = dataclasses.asdict(options) | {"sequences": 1, "revision": revision}
        for name, value in given.items():
            if (value or None) != (getattr(usual, name, None) or None):
                raise Error(f"{file.name} is compiled already, so '{name}' cannot be applied")

    def changes_weights(self, adapter: Adapter) -> bool:
        return bool(adapter.saved or adapter.replaced)

    def load(self, adapter: Adapter | None) -> Loaded:
        return self.load_for_all([adapter] if adapter else [])

    def load_for_all(self, adapters: Sequence[Adapter]) -> Loaded:
        for adapter in adapters:
            adapter.require_plain(self._file.name)
            try:
                check_room(adapter, self._file.room)
            except Error as error:
                rank = max(rank for _, rank in adapter.list_ranks())
                remedy = f"compile {self._file.name} with --adapter-rank {rank}"
                if self._file.room["adapters"] and rank <= self._file.room["adapters"][0]["rank"]:
                    remedy = "use it with the checkpoint, and not with a compiled file"
                raise Error(f"{error}; {remedy}") from None
        return self._file.model, self._file.room
