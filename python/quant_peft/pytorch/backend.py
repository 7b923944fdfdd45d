"""The `torch.compile` backend `quant_peft`."""

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from quant_peft.compiled import Compiled
from quant_peft.errors import Error
from quant_peft.frontend import compile

_MAX_VARIANTS = 8


def _name_weight(placeholder: torch.fx.Node) -> str:
    """`L['self']._modules['fc']._parameters['weight']` becomes `fc/weight`."""
    source = getattr(placeholder, "_dynamo_source", None)
    text = getattr(source, "name", "")
    steps = re.findall(r"_(?:modules|parameters)\['(\w+)'\]", text() if callable(text) else text)
    return "/".join(steps) or placeholder.name


class _Frozen(torch.nn.Module):
    """A graph with the parameters and the numbers among its arguments filled in."""

    def __init__(self, graph: torch.fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.graph = graph
        self._numbers = [None if isinstance(each, torch.Tensor) else each for each in arguments]
        self._names: dict[int, str] = {}
        nodes = graph.graph.find_nodes(op="placeholder")
        for position, (node, argument) in enumerate(zip(nodes, arguments, strict=True)):
            if isinstance(argument, torch.nn.Parameter):
                name = _name_weight(node)
                while hasattr(self, name):
                    name += "_"
                self.register_parameter(name, argument)
                self._names[position] = name

    def forward(self, *inputs: torch.Tensor) -> Any:
        remaining, arguments = iter(inputs), list(self._numbers)
        for position, number in enumerate(arguments):
            if position in self._names:
                arguments[position] = getattr(self, self._names[position])
            elif number is None:
                arguments[position] = next(remaining)
        return self.graph(*arguments)


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise skip the graph without a word."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise Error("the quant_peft backend is for inference, and computes no gradient")


def _identify(argument: Any) -> Hashable:
    if isinstance(argument, torch.nn.Parameter):
        return id(argument), argument.data_ptr(), argument._version
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.dtype
    return type(argument), argument


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are the keyword arguments of `quant_peft.compile`.

    PyTorch reuses a graph for other shapes and other parameters, so each gets its own variant.
    """
    # A variant holds its parameters, so that no later one can have the same identity.
    variants: OrderedDict[Hashable, tuple[Compiled, _Frozen]] = OrderedDict()

    def run(*arguments: Any) -> Any:
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        inputs = [each for each in tensors if not isinstance(each, torch.nn.Parameter)]
        key = tuple(map(_identify, arguments))
        if key not in variants:
            frozen = _Frozen(graph, arguments)
            variants[key] = compile(frozen, inputs, **(options or {})), frozen
            if len(variants) > _MAX_VARIANTS:
                variants.popitem(last=False)
        variants.move_to_end(key)
        compiled = variants[key][0]
        device = tensors[0].device if tensors else torch.device("cpu")
        results = compiled._caller.call_torch(inputs, device)
        sources = [each for each in tensors if each.requires_grad]
        if sources and torch.is_grad_enabled():
            results = [_NoGradient.apply(result, *sources) for result in results]
        return compiled._unflatten(results)

    return run
