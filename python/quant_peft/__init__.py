"""Compiles JAX, Flax and PyTorch models to low-bit native code, and calls the result."""

from quant_peft.compiled import Compiled
from quant_peft.compiler import compile_files
from quant_peft.device import DeviceArray
from quant_peft.errors import CompileError, Error, MissingExtraError
from quant_peft.exporter import export, save_weights
from quant_peft.frontend import compile
from quant_peft.runtime import BoundCall, Function, Model, Parameter, load

__all__ = [
    "BoundCall",
    "CompileError",
    "Compiled",
    "DeviceArray",
    "Error",
    "Function",
    "MissingExtraError",
    "Model",
    "Parameter",
    "compile",
    "compile_files",
    "export",
    "load",
    "save_weights",
]
