"""Runs `torch.export`, and lowers its graph to the ATen ops that have converters."""

import contextlib
import enum
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from quant_peft.errors import CompileError
from quant_peft.pytorch.converters import build_decompositions
from quant_peft.pytorch.names import name_leaves

_PLAIN_TYPES = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)


@dataclass(frozen=True)
class Trace:
    program: torch.export.ExportedProgram
    """Takes the tensors among the arguments, and returns those in the output."""
    out_spec: pytree.TreeSpec
    result_paths: list[str]
    plain_outputs: dict[int, Any]
    """The leaves of the output that are no tensors, by position."""


def check_leaves(leaves: Sequence[tuple[str, Any]], role: str) -> None:
    """An object that PyTorch cannot look into might hide tensors."""
    for path, leaf in leaves:
        if not isinstance(leaf, (torch.Tensor, *_PLAIN_TYPES)):
            raise CompileError(
                f"the {role} '{path or 'output'}' is a {type(leaf).__name__}; expected tensors "
                "or plain values, in tuples, lists, dictionaries or registered pytrees"
            )


def strip_wrapper(name: str) -> str:
    """The name that a submodule or its tensor has in the user's module."""
    return name.partition(".")[2]


def find_module(node: torch.fx.Node) -> str:
    """The dotted name of the innermost module that ran `node`."""
    if (noted := node.meta.get("custom", {}).get("module")) is not None:
        return noted
    names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    return strip_wrapper(names[-1]) if names else ""


class _NotingInterpreter(torch.fx.Interpreter):
    """Keeps the modules that Dynamo has inlined, which it writes as `L['self'].layers[0]`."""

    def run_node(self, node: torch.fx.Node) -> Any:
        sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
        steps = re.findall(r"[^.\[\]']+", sources[-1])[2:] if sources else []
        module = ".".join(step for step in steps if step != "_modules")
        with torch.fx.traceback.annotate({"module": module}):
            return super().run_node(node)


class _Wrapper(torch.nn.Module):
    """Shows `torch.export` only flat tensors, whatever the module takes and returns."""

    def __init__(self, module: torch.nn.Module, arguments: Any, outputs: list[Any]) -> None:
        super().__init__()
        self.inner = module
        # torch.export undoes changes to attributes, but does not look into functions.
        self.get_arguments = lambda: arguments
        self.record = lambda output: outputs.append(output)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _: next(remaining), self.get_arguments()
        )
        if isinstance(self.inner, torch.fx.GraphModule) and _is_from_dynamo(self.inner):
            output = _NotingInterpreter(self.inner).run(*args)
        else:
            output = self.inner(*args, **kwargs)
        self.record(output)
        return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def _is_from_dynamo(module: torch.fx.GraphModule) -> bool:
    return any("example_value" in node.meta for node in module.graph.nodes)


def _stand_in(tensor: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    """A tensor on the CPU that has no data and shares nothing."""
    with mode:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(fake, requires_grad=False) if is_parameter else fake


@contextlib.contextmanager
def _state_on_cpu(module: torch.nn.Module, mode: FakeTensorMode) -> Iterator[None]:
    """Tracing cannot mix devices, and a model may choose its ops by the device."""
    tables: list[dict[str, Any]] = [
        table for owner in module.modules() for table in (owner._parameters, owner._buffers)
    ]
    moved = [
        (table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and not tensor.is_cpu
    ]
    try:
        for table, name, tensor in moved:
            table[name] = _stand_in(tensor, mode)
        yield
    finally:
        for table, name, tensor in moved:
            table[name] = tensor


def _without_cache_object(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """By default a model of transformers returns its cache, in an object that is no pytree."""
    signature = inspect.signature(module.forward)
    takes_it = "use_cache" in signature.parameters or any(
        parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values()
    )
    is_default = signature.bind(*args, **kwargs).arguments.get("use_cache") is None
    if takes_it and is_default and getattr(getattr(module, "config", None), "use_cache", False):
        return {"use_cache": False, **kwargs}
    return dict(kwargs)


def trace(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    arguments = (args, _without_cache_object(module, args, kwargs))
    outputs: list[Any] = []
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    leaves = pytree.tree_leaves(arguments)
    tensors = tuple(_stand_in(leaf, mode) for leaf in leaves if isinstance(leaf, torch.Tensor))
    try:
        # Inside a torch.compile backend, the export must not join Dynamo's trace.
        with torch._guards.tracing(None), torch.no_grad(), _state_on_cpu(module, mode):
            wrapper = _Wrapper(module, arguments, outputs)
            program = torch.export.export(wrapper, tensors, strict=False)
            program = program.run_decompositions(build_decompositions())
    except Exception as error:
        raise CompileError(f"torch.export cannot trace {type(module).__name__}: {error}") from error

    named = name_leaves(outputs[-1])
    check_leaves(named, "result")
    paths = [path for path, leaf in named if isinstance(leaf, torch.Tensor)]
    if not paths:
        raise CompileError(f"{type(module).__name__} returns no tensor")
    plain = {
        position: leaf
        for position, (_, leaf) in enumerate(named)
        if not isinstance(leaf, torch.Tensor)
    }
    return Trace(program, pytree.tree_structure(outputs[-1]), paths, plain)
