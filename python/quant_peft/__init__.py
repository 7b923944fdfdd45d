"""Export JAX models for quant-peft, compile them, and call the result."""

from quant_peft.compiler import compile_files
from quant_peft.device import DeviceArray
from quant_peft.errors import CompileError, Error
from quant_peft.exporter import export, save_weights
from quant_peft.runtime import BoundCall, Function, Model, Parameter, load

__all__ = [
    "BoundCall",
    "CompileError",
    "DeviceArray",
    "Error",
    "Function",
    "Model",
    "Parameter",
    "compile_files",
    "export",
    "load",
    "save_weights",
]
