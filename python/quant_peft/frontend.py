"""Compiles a model of JAX, Flax or PyTorch."""

import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from quant_peft import _capi
from quant_peft._extras import require
from quant_peft._program import Program
from quant_peft._trees import flatten
from quant_peft.compiled import Compiled
from quant_peft.compiler import compile_files


def _seems_pytorch(function: Any, examples: Any, error: Exception) -> bool:
    """Whether JAX may have failed on a function because it is written for PyTorch."""
    if not (torch := sys.modules.get("torch")):
        return False
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [getattr(function, "__module__", ""), *(f.f_globals.get("__name__") for f in frames)]
    return (
        any(isinstance(leaf, torch.Tensor) for _, leaf in flatten(examples))
        or any(str(name).partition(".")[0] == "torch" for name in modules)
        or re.search(r"\b(Tensors?|Parameter|torch)\b", str(error)) is not None
    )


def _trace(model: Any, example_inputs: Any, variables: Any) -> Program:
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    if isinstance(example_inputs, Mapping):
        kwargs = example_inputs
    else:
        args = example_inputs if type(example_inputs) in (tuple, list) else (example_inputs,)
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        if variables is not None:
            raise TypeError("a PyTorch module holds its weights, and takes no variables")
        from quant_peft.pytorch.program import trace_module

        return trace_module(model, args, kwargs)
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(
            f"the model must be a JAX function, or a Flax or PyTorch module, not {kind}"
        )
    if torch and isinstance(owner := getattr(model, "__self__", None), torch.nn.Module):
        raise TypeError(f"pass the {type(owner).__name__} itself, not its method {model.__name__}")
    try:
        require("jax", "compiling a function or a Flax module")
        from quant_peft._from_jax import trace

        return trace(model, args, kwargs, variables)
    except Exception as error:
        if not _seems_pytorch(model, (args, kwargs), error):
            raise
        raise TypeError(
            "a function is traced by JAX, which failed on this one. If it is written for PyTorch, "
            f"pass a torch.nn.Module whose forward calls it. The failure: {error}"
        ) from error


def compile(
    model: Callable[..., Any],
    example_inputs: Any,
    *,
    quantize: str | None = None,
    target: Literal["cpu", "cuda", "tiled"] = "cpu",
    variables: Any = None,
    simulate: str | None = None,
    rules: Sequence[str] = (),
    activations: str = "float",
    flags: Sequence[str] = (),
    threads: int = 0,
    verbose: bool = False,
) -> Compiled:
    """Compiles a JAX function, a Flax linen or NNX module, or a `torch.nn.Module`.

    `example_inputs` is one argument, a tuple or list of them, or a mapping of keyword arguments.
    Their shapes and types are fixed. `variables` are a linen module's, or the first argument of a
    function. The other options are those of `compile_files` and `load`.
    """
    program = _trace(model, example_inputs, variables)
    with tempfile.TemporaryDirectory() as scratch:
        text, weights, output = (Path(scratch, f"model.{end}") for end in ("mlir", "st", "qpf"))
        text.write_text(program.text, encoding="utf-8")
        program.save_weights(weights)
        report = compile_files(
            text,
            output,
            weights=weights,
            quantize=quantize,
            simulate=simulate,
            rules=rules,
            activations=activations,
            flags=[f"--target={target}", *flags],
            verbose=verbose,
        )
        # The mapping outlives the file's name.
        handles = _capi.Handles(output, threads)
    return Compiled(handles, program.signature, report, program.unflatten)
