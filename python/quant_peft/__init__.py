"""Compiles JAX, Flax and PyTorch models to low-bit native code, and calls the result."""

import importlib
from typing import TYPE_CHECKING, Any

from quant_peft.compiler import compile_files
from quant_peft.errors import CompileError, Error, MissingExtraError
from quant_peft.from_jax.stablehlo import export
from quant_peft.frontend import compile
from quant_peft.runtime.compiled import Compiled
from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.model import BoundCall, Function, Model, Parameter
from quant_peft.support.extras import require
from quant_peft.tensors.saving import save_weights
from quant_peft.trainable.loading import load
from quant_peft.trainable.model import Trainable

if TYPE_CHECKING:
    from quant_peft.adapters.adapter import Adapter
    from quant_peft.formats.exporting import export_model
    from quant_peft.formats.importing import import_weights
    from quant_peft.in_transformers.optimizing import optimize
    from quant_peft.training.finetuning import finetune
    from quant_peft.training.merging import merge
    from quant_peft.training.recipe import Recipe
    from quant_peft.training.trainer import Trainer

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
    "Trainable",
    "Trainer",
    "compile",
    "compile_files",
    "export",
    "export_model",
    "finetune",
    "import_weights",
    "load",
    "merge",
    "optimize",
    "save_weights",
]


_PACKAGES = {
    "export_model": "formats",
    "import_weights": "formats",
    "optimize": "in_transformers.optimizing",
}


def __getattr__(name: str) -> Any:
    """The larger parts are imported on first use, so that running a model starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'quant_peft' has no attribute '{name}'")
    if name == "optimize":
        require("hub", "optimizing a model of transformers")
    package = _PACKAGES.get(name, "training")
    return getattr(importlib.import_module(f"quant_peft.{package}"), name)
