"""Compiles JAX, Flax and PyTorch models to low-bit native code, and calls the result."""

import importlib
from typing import TYPE_CHECKING, Any

from quant_peft.compiled import Compiled
from quant_peft.compiler import compile_files
from quant_peft.device import DeviceArray
from quant_peft.errors import CompileError, Error, MissingExtraError
from quant_peft.exporter import export, save_weights
from quant_peft.frontend import compile
from quant_peft.runtime import BoundCall, Function, Model, Parameter, load

if TYPE_CHECKING:
    from quant_peft.formats import export_model, import_weights
    from quant_peft.training import Adapter, Recipe, Trainer, finetune, merge

__all__ = [
    "Adapter",
    "BoundCall",
    "CompileError",
    "Compiled",
    "DeviceArray",
    "Error",
    "Function",
    "MissingExtraError",
    "Model",
    "Parameter",
    "Recipe",
    "Trainer",
    "compile",
    "compile_files",
    "export",
    "export_model",
    "finetune",
    "import_weights",
    "load",
    "merge",
    "save_weights",
]


def __getattr__(name: str) -> Any:
    """Training and formats are imported on first use, so that running a model starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'quant_peft' has no attribute '{name}'")
    package = "formats" if name in ("export_model", "import_weights") else "training"
    return getattr(importlib.import_module(f"quant_peft.{package}"), name)
