"""From a `torch.nn.Module` to the files that the compiler reads."""

import operator
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import torch
from torch.export.graph_signature import InputKind, InputSpec
from torch.utils import _pytree as pytree

from quant_peft.errors import CompileError
from quant_peft.from_torch.blocks import Copier, UnequalBlocks
from quant_peft.from_torch.converters.complex_numbers import Complex
from quant_peft.from_torch.extents import read_shape
from quant_peft.from_torch.formulas import Formulas
from quant_peft.from_torch.graph import convert_graph
from quant_peft.from_torch.names import make_unique, name_arguments, name_inputs
from quant_peft.from_torch.quantized import expose_codes
from quant_peft.from_torch.text import Function, Unsupported, tensor_type
from quant_peft.from_torch.tracing import Trace, check_leaves, strip_wrapper, trace
from quant_peft.from_torch.values import Value, constant
from quant_peft.from_torch.varying import narrow_axes
from quant_peft.signatures.axes import DynamicAxis, read_axes
from quant_peft.tensors import saving
from quant_peft.tensors.rearrangement import View

Stored = Mapping[str, tuple[str, torch.dtype]]


class ViewName(str):
    """As a stored name, it makes a weight a view of the argument `view.source`."""

    view: View | None

    def __new__(cls, name: str, view: View | None = None) -> "ViewName":
        self = super().__new__(cls, name)
        self.view = view
        return self


@dataclass(frozen=True)
class Exported:
    text: str
    """MLIR with one public function, `main`."""
    weights: dict[str, torch.Tensor]
    """The parameters and persistent buffers. A tied tensor is here once."""
    aliases: dict[str, str]
    """For each other name of a tied tensor, its name in `weights`."""
    inputs: list[str]
    """The run-time name of each tensor in `(args, kwargs)`."""
    results: list[str]
    """The run-time name of each tensor in the output."""
    in_spec: pytree.TreeSpec
    """The structure of `(args, kwargs)`. Its leaves that are no tensors are fixed in `text`."""
    out_spec: pytree.TreeSpec
    plain_outputs: dict[int, Any]
    """The leaves of the output that are no tensors, by position."""
    axes: tuple[DynamicAxis, ...] = ()
    """Those that stayed dynamic, with the ranges that the module allows."""

    def unflatten(self, tensors: Sequence[Any]) -> Any:
        """What the module returns, from one array for each of `results`."""
        leaves = list(tensors)
        for position, leaf in self.plain_outputs.items():
            leaves.insert(position, leaf)
        return pytree.tree_unflatten(leaves, self.out_spec)


def collect_weights(module: torch.nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    weights: dict[str, torch.Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[Hashable, str] = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for key, tensor in {**owner._parameters, **owner._buffers}.items():
            if tensor is None or tensor.is_complex() or key in owner._non_persistent_buffers_set:
                continue
            name = f"{prefix}.{key}" if prefix else key
            place = id(tensor) if tensor.is_meta else tensor.data_ptr() or id(tensor)
            first = first_names.setdefault(
                (place, tensor.device, tensor.dtype, tensor.shape, tensor.stride()), name
            )
            if first == name:
                weights[name] = tensor.detach()
            else:
                aliases[name] = first
    return weights, aliases


def _list_tables(module: torch.nn.Module) -> list[str]:
    """A call may use one only as a head, as with `inputs_embeds`."""
    owners = module.named_modules(remove_duplicate=False)
    return [f"{path}.weight" for path, owner in owners if isinstance(owner, torch.nn.Embedding)]


def _declare(
    function: Function, name: str, shape: Sequence[int], dtype: torch.dtype, *, is_weight: bool
) -> Value:
    try:
        value = function.add_argument(name, tensor_type(shape, dtype), is_optional=is_weight)
    except Unsupported as reason:
        raise CompileError(f"unsupported argument '{name}': {reason}") from None
    return Value(function, value, tuple(shape), dtype)


def _take_view(value: Value, view: View) -> Value:
    value = value.transpose(view.permutation)
    for axis, part in enumerate(view.box):
        value = value.slice(axis, part.start, part.stop)
    return value


def _declare_weights(
    function: Function,
    weights: Mapping[str, torch.Tensor],
    aliases: Mapping[str, str],
    stored: Stored,
    tables: Sequence[str],
) -> tuple[dict[str, Value], list[str]]:
    """The value for each name in the module, and the names of the arguments."""
    places = {aliases.get(name, name): place for name, place in stored.items()}
    places |= {name: place for name, place in stored.items() if name in weights}
    arguments: dict[str, Value] = {}
    values = {}
    for name, tensor in weights.items():
        key, dtype = places.get(name, (name, tensor.dtype))
        view = key.view if isinstance(key, ViewName) else None
        key, shape = (view.source, view.source_shape) if view else (key, tensor.shape)
        if key not in arguments:
            arguments[key] = _declare(function, key, shape, dtype, is_weight=True)
        if any(aliases.get(table, table) == name for table in tables):
            function.tables.add(arguments[key].name)
        function.location = name
        value = arguments[key].to(tensor.dtype)
        values[name] = _take_view(value, view) if view else value
    return values | {alias: values[name] for alias, name in aliases.items()}, list(arguments)


def _embed(function: Function, name: str, data: Any) -> Value | Complex:
    """A constant for a buffer that checkpoints lack, or a tensor that is no part of the state."""
    function.location = name
    try:
        if not isinstance(data, torch.Tensor):
            raise Unsupported("it is no tensor")
        if data.is_meta:
            raise Unsupported("it is on the meta device, and no checkpoint holds its values")
        if data.is_complex():
            data = data.resolve_conj()
            return Complex(constant(function, data.real), constant(function, data.imag))
        value = constant(function, data)
    except Unsupported as reason:
        raise CompileError(f"unsupported constant '{name}': {reason}") from None
    value.known = data.detach().cpu()
    return value


def _pair_donors(
    donate: Sequence[str], inputs: Sequence[tuple[str, Value]], results: Sequence[tuple[str, Value]]
) -> dict[str, int]:
    """The position of the result that each donated argument shares its memory with."""
    positions = {path: position for position, (path, _) in enumerate(results)}
    donors = {}
    for root in [donate] if isinstance(donate, str) else donate:
        members = [(path, value) for path, value in inputs if f"{path}/".startswith(f"{root}/")]
        if not members:
            known = ", ".join(path for path, _ in inputs)
            raise ValueError(f"cannot donate '{root}': the inputs are {known}")
        for path, value in members:
            if path not in positions:
                known = ", ".join(positions)
                raise ValueError(f"cannot donate '{path}': no result has that name, only {known}")
            if (type := results[positions[path]][1].type) != value.type:
                raise ValueError(f"cannot donate '{path}': it is {value.type}, its result {type}")
            donors[value.name] = positions[path]
    return donors


def _translate(
    module: torch.nn.Module,
    traced: Trace,
    in_spec: pytree.TreeSpec,
    paths: Sequence[str],
    axes: Sequence[DynamicAxis],
    donate: Sequence[str],
    stored: Stored,
) -> Exported:
    function = Function()
    weights, aliases = collect_weights(module)
    state, keys = _declare_weights(function, weights, aliases, stored, _list_tables(module))
    input_names = name_inputs(paths, [*state, *keys, *(key for key, _ in stored.values())])
    inputs = [
        _declare(function, name, read_shape(example.shape), example.dtype, is_weight=False)
        for name, example in zip(input_names, traced.inputs, strict=True)
    ]
    function.location = ""
    formulas = Formulas(function, list(zip(paths, inputs, strict=True)))
    function.compute = formulas.compute
    try:
        formulas.check_assumptions()
    except Unsupported as reason:
        raise CompileError(f"cannot check the shapes that the module takes: {reason}") from None
    remaining = (inputs[number] for number in traced.traced)

    def find_value(spec: InputSpec) -> Value | Complex:
        if spec.kind == InputKind.USER_INPUT:
            return next(remaining)
        name = strip_wrapper(spec.target or "")
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            return state.get(name) or _embed(function, name, operator.attrgetter(name)(module))
        return _embed(function, name, traced.program.constants.get(spec.target or ""))

    placeholders = [find_value(spec) for spec in traced.program.graph_signature.input_specs]
    copier = Copier(function, traced.repeats, state, inputs)
    results = convert_graph(function, traced.program.graph, placeholders, copier)
    results = copier.complete(traced.result_paths, results)
    result_names = make_unique(path or "output" for path in traced.result_paths)
    named_results = list(zip(result_names, results, strict=True))
    for name, result in named_results:
        if isinstance(result, Complex):
            raise CompileError(f"the result '{name}' is complex; return its torch.view_as_real()")
    donors = _pair_donors(donate, list(zip(paths, inputs, strict=True)), named_results)
    return Exported(
        text=function.print({name: (v.name, v.type) for name, v in named_results}, donors),
        weights=weights,
        aliases=aliases,
        inputs=input_names,
        results=result_names,
        in_spec=in_spec,
        out_spec=traced.out_spec,
        plain_outputs=traced.plain_outputs,
        axes=narrow_axes(axes, traced.inputs),
    )


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    donate: Sequence[str] = (),
    stored: Stored | None = None,
    dynamic_shapes: Any = None,
    differentiable: bool = True,
) -> Exported:
    """MLIR for `module(*args, **kwargs)`. Of tensors and weights only the types are read.

    `donate` names inputs, or trees of them, that the results of the same path overwrite. `stored`
    gives the name and type that a weight has in a checkpoint, which its argument then takes.
    `dynamic_shapes` is spelled as for `torch.export`.
    The module runs with gradients enabled if the result is to be `differentiable`.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not a {type(args).__name__}")
    module, args, kwargs = expose_codes(module), tuple(args), dict(kwargs or {})
    leaves = name_arguments(module, args, kwargs)
    check_leaves(leaves, "input")
    examples = [(path, leaf) for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
    paths = [path for path, _ in examples]
    axes = read_axes(dynamic_shapes, [path for path, _ in leaves], examples)
    # As in PyTorch, since such an axis may be there to be broadcast.
    axes = tuple(x for x in axes if not x.is_optional or examples[x.input][1].shape[x.axis] != 1)
    in_spec = pytree.tree_structure((args, kwargs))

    def attempt(finds_repeats: bool) -> Exported:
        traced = trace(module, args, kwargs, paths, axes, differentiable, finds_repeats)
        return _translate(module, traced, in_spec, paths, axes, donate, stored or {})

    try:
        return attempt(finds_repeats=True)
    except UnequalBlocks:
        return attempt(finds_repeats=False)


def save_weights(weights: Mapping[str, torch.Tensor], path: str | os.PathLike[str]) -> None:
    """Writes safetensors. The tensors may overlap in memory, and have any strides."""
    arrays = {}
    for name, tensor in weights.items():
        if tensor.is_meta:
            raise ValueError(f"cannot save '{name}': it is on the meta device")
        data = tensor.detach().cpu()
        if data.dtype == torch.bfloat16:
            arrays[name] = data.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        else:
            arrays[name] = data.numpy()
    saving.save_weights(arrays, path)
