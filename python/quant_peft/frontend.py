"""Compiles a model of JAX, Flax or PyTorch."""

import contextlib
import functools
import inspect
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from quant_peft.compiler import File, compile_files
from quant_peft.errors import CompileError, Error
from quant_peft.runtime import capi
from quant_peft.runtime.compiled import Compiled, refuse_gradient
from quant_peft.runtime.model import Model
from quant_peft.signatures.axes import Batches
from quant_peft.signatures.program import Program
from quant_peft.signatures.signature import Signature
from quant_peft.support.extras import require
from quant_peft.support.progress import OnProgress
from quant_peft.tensors.dlpack import to_numpy
from quant_peft.tensors.trees import flatten
from quant_peft.trainable.building import build_trainable, compile_with_gradient
from quant_peft.trainable.options import read_training
from quant_peft.trainable.sources import Sources, find_obstacle

if TYPE_CHECKING:
    from quant_peft.runtime.pallas import PallasFunction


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


def _split_call(inputs: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), inputs
    return inputs if type(inputs) in (tuple, list) else (inputs,), {}


def _is_torch_module(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def _trace(
    model: Any,
    example_inputs: Any,
    variables: Any,
    dynamic_shapes: Any,
    differentiable: bool | None,
) -> Program:
    (args, kwargs), torch = _split_call(example_inputs), sys.modules.get("torch")
    if _is_torch_module(model):
        if variables is not None:
            raise TypeError("a PyTorch module holds its weights, and takes no variables")
        from quant_peft.from_torch.program import refusing_to_tell_grad_mode, trace_module

        if differentiable is None:
            # Some modules run only without gradients.
            with contextlib.suppress(CompileError), refusing_to_tell_grad_mode():
                return trace_module(model, args, kwargs, dynamic_shapes, True)
        return trace_module(model, args, kwargs, dynamic_shapes, bool(differentiable))
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(
            f"the model must be a JAX function, or a Flax or PyTorch module, not {kind}"
        )
    if torch and isinstance(owner := getattr(model, "__self__", None), torch.nn.Module):
        raise TypeError(f"pass the {type(owner).__name__} itself, not its method {model.__name__}")
    try:
        require("jax", "compiling a function or a Flax module")
        from quant_peft.from_jax.program import trace

        return trace(model, args, kwargs, variables, dynamic_shapes)
    except Exception as error:
        if not _seems_pytorch(model, (args, kwargs), error):
            raise
        raise TypeError(
            "a function is traced by JAX, which failed on this one. If it is written for PyTorch, "
            f"pass a torch.nn.Module whose forward calls it. The failure: {error}"
        ) from error


def _trace_for_training(
    model: Any, example_inputs: Any, variables: Any, dynamic_shapes: Any
) -> Program:
    """Unless the shapes are given, batches may have any size that the model allows."""
    with contextlib.ExitStack() as stack:
        if _is_torch_module(model):
            from quant_peft.trainable.torch_origin import evaluating

            stack.enter_context(evaluating(model))
        for guess in (Batches(True), Batches(False)) if dynamic_shapes is None else ():
            # A model's own code may raise anything on a symbolic extent.
            with contextlib.suppress(Exception):
                return _trace(model, example_inputs, variables, guess, True)
        return _trace(model, example_inputs, variables, dynamic_shapes, True)


def _starts_with_parameters(model: Any, example_inputs: Any) -> bool:
    """Whether it is a function such as a Flax module's `apply`, which is given its weights."""
    if not inspect.isroutine(model) and not isinstance(model, functools.partial):
        return False
    args, names = _split_call(example_inputs)[0], [*inspect.signature(model).parameters]
    return (
        len(args) > 1
        and isinstance(args[0], Mapping)
        and all("float" in str(getattr(leaf, "dtype", "")) for _, leaf in flatten(args[0]))
        and ("params" in args[0] or names[0] in ("params", "parameters", "variables", "weights"))
    )


def _choose_gradient(
    program: Program, arguments: Mapping[str, Any], differentiable: bool | None, threads: int
) -> Callable[[], Model]:
    """For a model whose file holds no gradient."""
    if differentiable is False:
        return refuse_gradient
    if not program.has_gradient_marks:
        return functools.partial(refuse_gradient, "its module was traced as it runs under no_grad")
    if obstacle := find_obstacle(arguments):
        return functools.partial(refuse_gradient, obstacle)
    return Sources(arguments, threads).compile_gradient


def _name_inputs(model: Any, signature: Signature) -> Sequence[str]:
    """As the compiled function has them."""
    if signature.framework != "torch":
        return signature.inputs
    from quant_peft.from_torch.names import name_inputs

    return name_inputs(signature.inputs, model.state_dict())


def _conform(value: Any, example: Any, is_narrowed: bool) -> NDArray[Any]:
    """`value` as the compiled function takes it."""
    expected = example if hasattr(example, "shape") else np.asarray(example)
    dtype = str(expected.dtype).removeprefix("torch.")
    # JAX takes Python's numbers, like 64-bit arrays, as 32 bits unless it is told otherwise.
    if expected is not example:
        dtype = sys.modules["jax"].dtypes.canonicalize_dtype(dtype).name
    elif is_narrowed:
        dtype = dtype.replace("64", "32")
    array = to_numpy(value)
    narrow = array.dtype.name.replace("64", "32")
    if narrow == dtype and (is_narrowed or expected is not example):
        array, wide = array.astype(dtype), array
        if array.dtype.kind != "f" and (array != wide).any():
            raise Error(f"has values that {dtype} cannot hold")
    if (array.dtype.name, array.shape) != (dtype, tuple(expected.shape)):
        found = f"{array.dtype}{list(array.shape)}"
        raise Error(f"is {found}, and its example {dtype}{list(expected.shape)}")
    # An iterator may fill one buffer again and again.
    return array.copy()


def _stack_samples(
    samples: Iterable[Any], example_inputs: Any, signature: Signature
) -> list[NDArray[Any]]:
    """Each input of the compiled function, with a first axis of samples."""
    if isinstance(samples, Mapping | str | os.PathLike):
        raise TypeError("calibration must be a list of samples, each like example_inputs")
    examples = signature.order(*_split_call(example_inputs))
    columns: list[list[NDArray[Any]]] = [[] for _ in examples]
    for number, sample in enumerate(samples):
        place = f"calibration sample {number}:"
        try:
            for index, value in enumerate(signature.order(*_split_call(sample))):
                place = f"calibration sample {number}: '{signature.inputs[index]}'"
                columns[index].append(_conform(value, examples[index], index in signature.narrowed))
        except Error as error:
            raise Error(f"{place} {error}") from None
    if not any(columns):
        raise Error("the calibration has no sample")
    return [np.stack(column) for column in columns]


@overload
def compile(
    model: Callable[..., Any], example_inputs: Any, *, target: Literal["pallas"], **options: Any
) -> "PallasFunction": ...


@overload
def compile(
    model: Callable[..., Any], example_inputs: Any, *, lora: Any, **options: Any
) -> Any: ...


@overload
def compile(
    model: Callable[..., Any], example_inputs: Any, *, trainable: Any, **options: Any
) -> Any: ...


@overload
def compile(
    model: Callable[..., Any],
    example_inputs: Any,
    *,
    target: Literal["cpu", "cuda", "tiled"] = "cpu",
    **options: Any,
) -> Compiled: ...


def compile(  # type: ignore[misc]
    model: Any,
    example_inputs: Any,
    *,
    quantize: str | None = None,
    target: Literal["cpu", "cuda", "tiled", "pallas"] = "cpu",
    variables: Any = None,
    dynamic_shapes: Any = None,
    simulate: str | None = None,
    table: str | None = None,
    rules: Sequence[str] = (),
    rules_file: File | None = None,
    activations: str = "float",
    method: str = "rtn",
    calibration: Iterable[Any] | None = None,
    time_limit: float | None = None,
    budget: float | str | None = None,
    candidates: Sequence[str] = (),
    damage: bool = False,
    logits: bool = False,
    save_rules: File | None = None,
    lora: Mapping[str, Any] | bool | None = None,
    trainable: Sequence[str] | bool | None = None,
    differentiable: bool | None = None,
    flags: Sequence[str] = (),
    threads: int = 0,
    verbose: bool = False,
    on_progress: OnProgress | None = None,
) -> Any:
    """Compiles a JAX function, a Flax linen or NNX module, or a `torch.nn.Module`.

    `example_inputs` is one argument, a tuple or list of them, or a mapping of keyword arguments.
    Their types are fixed, and so are their shapes but for the axes in `dynamic_shapes`, which is
    spelled as for `torch.export`. `variables` are a linen module's, or the first argument of a
    function. `calibration` gives samples of real inputs, each like `example_inputs`. The other
    options are those of `compile_files` and `load`. The target `pallas` gives a JAX function of
    packed weights and inputs.

    `lora` has the options of adapters, and `trainable` patterns for weights to train whole. With
    either, the result is a `Trainable`, or for PyTorch a module. The gradient of any other result
    is compiled when it is first needed, or at once or never if `differentiable` says so.
    """
    if target == "pallas":
        require("jax", "the target 'pallas'")
    takes_parameters = (
        bool(simulate) and variables is None and _starts_with_parameters(model, example_inputs)
    )
    if takes_parameters:
        if lora or lora == {} or trainable not in (None, True):
            raise ValueError(
                "to train only some weights or adapters, give the weights as variables="
            )
        variables, *example_inputs = example_inputs
        trainable = True
    training = read_training(lora, trainable)
    is_trained = bool(training.lora or training.patterns)
    if is_trained and (differentiable is False or target not in ("cpu", "cuda")):
        raise ValueError("lora and trainable need a gradient, and the target cpu or cuda")
    if is_trained and _is_torch_module(model):
        from quant_peft.trainable.torch_origin import choose_defaults, drop_labels

        training = choose_defaults(model, training, chooses_heads=trainable is None)
        example_inputs = drop_labels(model, example_inputs)
        calibration = calibration and (drop_labels(model, each) for each in calibration)
    if is_trained:
        program = _trace_for_training(model, example_inputs, variables, dynamic_shapes)
    else:
        has_flag = any(flag.lstrip("-").startswith(("grad", "train")) for flag in flags)
        program = _trace(
            model, example_inputs, variables, dynamic_shapes, has_flag or differentiable
        )
    samples = {}
    if calibration is not None:
        stacked = _stack_samples(calibration, example_inputs, program.signature)
        samples = dict(zip(_name_inputs(model, program.signature), stacked, strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        text, weights, output = (Path(scratch, f"model.{end}") for end in ("mlir", "st", "qpf"))
        text.write_text(program.text, encoding="utf-8")
        program.save_weights(weights)
        packed = Path(scratch, "packed.st")
        as_pallas = ["--target=tiled", "--to-pallas", f"--packed-weights={packed}"]
        arguments: dict[str, Any] = {
            "models": text,
            "weights": weights,
            "quantize": quantize,
            "simulate": simulate,
            "table": table,
            "rules": rules,
            "rules_file": rules_file,
            "activations": activations,
            "method": method,
            "calibration": samples or (),
            "time_limit": time_limit,
            "budget": budget,
            "candidates": candidates,
            "damage": damage,
            "logits": logits,
            "save_rules": save_rules,
            "flags": [*(as_pallas if target == "pallas" else [f"--target={target}"]), *flags],
            "verbose": verbose,
            "on_progress": on_progress,
        }
        if is_trained or differentiable:
            report = compile_with_gradient(output, arguments, training)
        else:
            report = compile_files(output=output, **arguments)
        if target == "pallas":
            from quant_peft.runtime.pallas import PallasFunction

            return PallasFunction(output, packed, program.signature, report, program.unflatten)
        if is_trained:
            loaded = Model(output, threads)
            return build_trainable(
                model, program, loaded, report, weights, training, takes_parameters
            )
        later = _choose_gradient(
            program, arguments, False if differentiable else differentiable, threads
        )
        return Compiled(
            capi.Handles(output, threads), program.signature, report, program.unflatten, later
        )
