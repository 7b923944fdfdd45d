"""Compiles a model together with its gradient."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.compiler import compile_files
from quant_peft.errors import CompileError
from quant_peft.runtime.model import Model
from quant_peft.signatures.program import Program
from quant_peft.tensors.files import map_tensors
from quant_peft.trainable.loading import suit_framework
from quant_peft.trainable.model import Origin, Trainable
from quant_peft.trainable.options import Training
from quant_peft.trainable.sources import PULLBACK


def compile_with_gradient(
    output: Path, arguments: Mapping[str, Any], training: Training
) -> dict[str, Any]:
    """Returns the report. `arguments` are those of `compile_files`."""
    flags = [*arguments["flags"], *(f"--trainable={each}" for each in training.patterns)]
    arguments = {**arguments, "flags": flags, "lora": training.lora}
    try:
        return compile_files(output=output, grad=PULLBACK, **arguments)
    except CompileError as error:
        # Only the way to the model's own inputs may lack a rule.
        is_about_rules = re.search("no gradient rule|custom derivative", str(error))
        if not is_about_rules or not (training.lora or training.patterns):
            raise
        return compile_files(
            output=output, grad=PULLBACK | {"wrt": ["adapters|weights"]}, **arguments
        )


def _draw_values(model: Model, weights: Path, seed: int) -> dict[str, NDArray[Any]]:
    """The first values of the adapters, and of the weights that became inputs."""
    stored = map_tensors([weights])
    values = {
        each.name: stored[each.name.removeprefix("weights/")].astype(each.dtype)
        for each in model["main"].inputs
        if each.name.startswith("weights/") and each.name.removeprefix("weights/") in stored
    }
    if "init_adapters" in model.function_names:
        call = model["init_adapters"].bind(key=np.array(divmod(seed, 1 << 32), np.uint32))
        call()
        values |= call.results
    return values


def build_trainable(
    original: Any,
    program: Program,
    model: Model,
    report: dict[str, Any],
    weights: Path,
    training: Training,
    takes_parameters: bool,
) -> Any:
    """`model` is what `compile_with_gradient` made of `original` and its `weights`."""
    values = _draw_values(model, weights, training.seed or 0)
    exposed = {name.removeprefix("weights/") for name in values if name.startswith("weights/")}
    origin, is_torch = (
        Origin(takes_parameters=takes_parameters),
        program.signature.framework == "torch",
    )
    if is_torch:
        from quant_peft.trainable.torch_origin import describe_origin

        origin = describe_origin(original, exposed & program.parameters, training.lora or {})
    fixed = [f"weights/{name}" for name in sorted(exposed - program.parameters)]
    origin = dataclasses.replace(origin, fixed=fixed)
    trainable = Trainable(
        model._handles, program.signature, report, program.unflatten, values, origin
    )
    return suit_framework(trainable)
