"""A PyTorch module as a program for `quant_peft.compile`."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

from quant_peft.errors import CompileError
from quant_peft.from_torch.modules import export, save_weights
from quant_peft.signatures.patterns import Describer
from quant_peft.signatures.program import Program
from quant_peft.signatures.results import Placeholder, outline
from quant_peft.signatures.signature import describe_call
from quant_peft.tensors.dlpack import to_numpy


def _as_example(leaf: Any) -> Any:
    """Only the type of another framework's array matters."""
    is_array = isinstance(leaf, np.generic) or hasattr(leaf, "__dlpack__")
    if isinstance(leaf, torch.Tensor) or not is_array:
        return leaf
    array = to_numpy(leaf)
    return torch.zeros(array.shape, dtype=getattr(torch, array.dtype.name))


@contextlib.contextmanager
def refusing_to_tell_grad_mode() -> Iterator[None]:
    """A module that asks for the mode may compute something else when it is only run."""
    ask, askers = torch.is_grad_enabled, []

    def note() -> bool:
        askers.append(sys._getframe(1).f_globals.get("__name__", "").partition(".")[0])
        return ask()

    with mock.patch.object(torch, "is_grad_enabled", note):
        yield
    if {*askers} - {"torch", "quant_peft"}:
        raise CompileError("the module asks whether gradients are enabled")


def trace_module(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    differentiable: bool,
) -> Program:
    args, kwargs = pytree.tree_map(_as_example, (tuple(args), dict(kwargs)))
    exported = export(
        module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes, differentiable=differentiable
    )
    describer = Describer("torch", lambda leaf: isinstance(leaf, torch.Tensor))
    signature = describe_call(module.forward, args, kwargs, describer)
    results = outline(exported.unflatten([Placeholder(i) for i in range(len(exported.results))]))
    signature = dataclasses.replace(signature, results=results, axes=exported.axes)
    save = functools.partial(save_weights, exported.weights)
    # The model is not to keep the float weights alive.
    unflatten = dataclasses.replace(exported, text="", weights={}).unflatten
    parameters = frozenset(name for name, _ in module.named_parameters(remove_duplicate=False))
    return Program(exported.text, save, signature, unflatten, parameters, differentiable)
