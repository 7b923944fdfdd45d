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
    "finetune",
    "load",
    "merge",
    "save_weights",
]


def __getattr__(name: str) -> Any:
    """Training is imported on first use, so that running a model starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'quant_peft' has no attribute '{name}'")
    return getattr(importlib.import_module("quant_peft.training"), name)
