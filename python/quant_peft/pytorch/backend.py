"""The `torch.compile` backend `quant_peft`."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from quant_peft.errors import CompileError, Error
from quant_peft.from_torch.quantized import is_torchao
from quant_peft.frontend import compile
from quant_peft.pytorch.effects import Effects, find_effects
from quant_peft.pytorch.fingerprints import take_fingerprint
from quant_peft.pytorch.frozen import Frozen, is_weight
from quant_peft.pytorch.replay import count_reach, replay
from quant_peft.pytorch.symbols import Symbols
from quant_peft.runtime.autograd import refuse_tangents
from quant_peft.runtime.compiled import Compiled

Item = TypeVar("Item")
_Program = tuple[Compiled, list[int]]
"""With the positions of the arguments that it takes."""
_MAX_PROGRAMS, _MAX_SHAPES = 8, 1024
_CPU = torch.device("cpu")
_DIFFERENTIATORS = ("_make_dual", "_grad_increment_nesting", "grad")
"""What forward mode, `torch.func.grad` and `torch.autograd.grad` leave in a graph."""


def _unwrap_floats(graph: torch.fx.GraphModule) -> set[int]:
    """Dynamo passes a float that may change as a tensor, and starts the graph with its `item()`.

    Makes the graph take the floats themselves, and returns their positions.
    """
    positions = set()
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        is_float = getattr(node.meta.get("example_value"), "dtype", None) == torch.float64
        if is_float and node.users and all(user.target == "item" for user in node.users):
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.graph.erase_node(user)
            positions.add(position)
    return positions


def _replace_data(graph: torch.fx.GraphModule) -> None:
    """`torch.export` cannot follow `.data`, which has the values and memory of `detach()`."""
    data = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
    for node in graph.graph.find_nodes(op="call_function", target=data):
        with graph.graph.inserting_before(node):
            node.replace_all_uses_with(graph.graph.call_method("detach", node.args))
        graph.graph.erase_node(node)


def _differentiates(graph: torch.fx.GraphModule) -> bool:
    """`torch.export` fails on such a graph, or gives other derivatives than PyTorch does."""
    parts = (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
    targets = (node.target for part in parts for node in part.graph.nodes)
    return any(getattr(target, "__name__", None) in _DIFFERENTIATORS for target in targets)


def _run_in_pytorch(graph: torch.fx.GraphModule, reason: str, *arguments: Any) -> Any:
    warnings.warn(f"PyTorch runs this graph itself, unquantized: {reason}", stacklevel=2)
    return graph(*arguments)


def _list_held_tensors(graph: torch.fx.GraphModule) -> list[torch.Tensor]:
    """Under some of its settings, Dynamo leaves a model's tensors in the graph."""
    return [*graph.parameters(), *graph.buffers()]


def _describe(argument: Any) -> Hashable:
    if not isinstance(argument, torch.Tensor):
        return repr(argument)  # Unlike `==`, it tells 0.0 from -0.0 and finds a NaN again.
    return argument.shape, argument.stride(), argument.dtype, argument.is_leaf


def _find_bytes(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + count_reach(tensor.shape, tensor.stride()) * tensor.itemsize


def _writes_to_shared_memory(arguments: Sequence[Any], written: Iterable[int]) -> bool:
    spans = {i: _find_bytes(x) for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    return any(
        other != position and max(start, spans[position][0]) < min(end, spans[position][1])
        for position in written
        for other, (start, end) in spans.items()
    )


def _recall(
    recent: dict[Hashable, Item], key: Hashable, make: Callable[[], Item], most: int
) -> Item:
    recent[key] = item = recent.pop(key) if key in recent else make()
    if len(recent) > most:
        del recent[next(iter(recent))]
    return item


class _Runner:
    """PyTorch reuses a graph for other shapes, numbers and values of the weights."""

    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._graph, self._options, self._symbols = graph, options, Symbols(graph)
        self._restrides = "as_strided" in graph.code
        self._effects: dict[Hashable, Effects] = {}
        self._programs: dict[Hashable, _Program | None] = {}

    def _compile(
        self, arguments: Sequence[Any], effects: Effects, symbols: Symbols | None = None
    ) -> _Program:
        frozen = Frozen(self._graph, arguments, effects, symbols.extents if symbols else {})
        shapes = symbols and {"inputs": [symbols.axes.get(i) for i in frozen.inputs]}
        with torch.inference_mode(False):
            inputs = [arguments[i] for i in frozen.inputs]
            options = {**self._options, "dynamic_shapes": shapes, "differentiable": False}
            return compile(frozen, inputs, **options), frozen.inputs

    def _try_dynamic(self, arguments: Sequence[Any], effects: Effects) -> _Program | None:
        try:
            return self._compile(arguments, effects, self._symbols)
        except CompileError:
            return None  # Some ops need fixed extents.

    def _find_program(self, arguments: Sequence[Any], effects: Effects, exact: Hashable) -> Any:
        weights = [x for i, x in enumerate(arguments) if is_weight(x, i, effects.written)]
        values = take_fingerprint(weights + _list_held_tensors(self._graph))
        # What a write reaches, and what `as_strided` reads, depends on the strides.
        is_strided = self._restrides or not all(
            arguments[i].is_contiguous() for i in effects.written
        )
        if not is_strided and (general := self._symbols.describe(arguments)):
            results = tuple(view.position for block in effects.blocks for view in block)
            key = general, values, tuple(effects.written), results
            make = partial(self._try_dynamic, arguments, effects)
            if program := _recall(self._programs, key, make, _MAX_PROGRAMS):
                with contextlib.suppress(Error):
                    program[0]._caller.describe_torch([arguments[i] for i in program[1]])
                    return program
        make_exact = partial(self._compile, arguments, effects)
        return _recall(self._programs, (exact, values), make_exact, _MAX_PROGRAMS)

    def _find_obstacle(self, arguments: Sequence[Any], effects: Effects) -> str | None:
        """A compiled function sees each input apart from the memory around it."""
        if effects.written and _writes_to_shared_memory(arguments, effects.written):
            return "it changes an input that shares memory with another"
        if self._restrides and any(x.storage_offset() for x in arguments if torch.is_tensor(x)):
            return "it calls as_strided, and has an input that starts inside its storage"
        return None

    def run(self, arguments: Sequence[Any]) -> Any:
        exact = tuple(map(_describe, arguments))
        find = partial(find_effects, self._graph, arguments)
        effects = _recall(self._effects, exact, find, _MAX_SHAPES)
        if not effects.written and not effects.blocks:
            return self._graph(*arguments)  # Views alone leave nothing to compile.
        if obstacle := self._find_obstacle(arguments, effects):
            return _run_in_pytorch(self._graph, obstacle, *arguments)
        sources = [*arguments, *_list_held_tensors(self._graph)]
        refuse_tangents(sources)
        compiled, positions = self._find_program(arguments, effects, exact)
        values = compiled._caller.call_torch([arguments[i] for i in positions], _CPU)
        return replay(effects, arguments, values, sources)


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are the keyword arguments of `quant_peft.compile`."""
    if options and options.get("calibration") is not None:
        raise Error(
            "torch.compile cuts a model into graphs, whose inputs are not the model's; to "
            "calibrate, use quant_peft.compile(module, ...).as_torch_module()"
        )
    if options and (options.get("lora") is not None or options.get("trainable")):
        raise Error("the backend is for inference; to train, use quant_peft.compile(module, ...)")
    if _differentiates(graph):
        return partial(_run_in_pytorch, graph, "it computes derivatives")
    if any(map(is_torchao, [*example_inputs, *_list_held_tensors(graph)])):
        return partial(_run_in_pytorch, graph, "only quant_peft.compile takes torchao's weights")
    floats = _unwrap_floats(graph)
    _replace_data(graph)
    graph.recompile()
    runner = _Runner(graph, options or {})
    return lambda *given: runner.run([x.item() if i in floats else x for i, x in enumerate(given)])
