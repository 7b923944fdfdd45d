"""Keeps what a model was compiled from, so that its gradient can be compiled when it is needed."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quant_peft.compiler import compile_files
from quant_peft.errors import CompileError, Error
from quant_peft.runtime.model import Model
from quant_peft.support.formatting import format_size

PULLBACK = {"pullback": True, "wrt": [".*"]}
"""For `grad`: with respect to all float inputs."""
MOST_BYTES = 1 << 30
_FILES = "models", "weights", "rules_file"


def find_obstacle(arguments: Mapping[str, Any]) -> str | None:
    """Why a model with these arguments of `compile_files` is not worth keeping."""
    if arguments["method"] != "rtn" or arguments["budget"] is not None:
        return "its codes or schemes would have to be chosen again"
    if os.path.getsize(arguments["weights"]) > MOST_BYTES:
        return f"its weights take more than {format_size(MOST_BYTES)}, so they were not kept"
    return None


class Sources:
    """The files stay open after they are removed, so none outlives the process."""

    def __init__(self, arguments: Mapping[str, Any], threads: int) -> None:
        """`arguments` are those of `compile_files`."""
        unused = {"calibration": (), "damage": False, "save_rules": None, "on_progress": None}
        self._arguments, self._threads = {**arguments, **unused, "verbose": False}, threads
        self._files = {}
        for name in (name for name in _FILES if arguments[name] is not None):
            self._files[name] = descriptor = os.open(arguments[name], os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)

    def compile_gradient(self) -> Model:
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The first compile has given them.
            paths: dict[str, Any] = {name: Path(scratch, name) for name in self._files}
            for name, descriptor in self._files.items():
                shutil.copyfile(f"/proc/self/fd/{descriptor}", paths[name])
            output = Path(scratch, "gradient.qpf")
            try:
                compile_files(output=output, grad=PULLBACK, **self._arguments | paths)
            except CompileError as error:
                raise Error(f"the compiled model has no gradient: {error}") from None
            return Model(output, self._threads)
