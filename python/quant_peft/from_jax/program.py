"""JAX functions and Flax modules as programs."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters.partial_eval import dce_jaxpr

from quant_peft.errors import CompileError
from quant_peft.from_jax.lowering import lower, lower_symbolic
from quant_peft.from_jax.symbols import make_symbolic
from quant_peft.signatures.axes import read_axes
from quant_peft.signatures.patterns import Describer
from quant_peft.signatures.program import Program
from quant_peft.signatures.results import Placeholder, outline
from quant_peft.signatures.signature import describe_call
from quant_peft.tensors.dlpack import to_numpy
from quant_peft.tensors.saving import save_weights
from quant_peft.tensors.trees import flatten, is_key

_LARGE_CONSTANT = 1 << 12
"""A closed-over matrix with this many elements stays out of the IR, like a named weight."""

Apply = Callable[..., Any]
"""Takes the weights, and then the model's own arguments."""


def _is_instance(model: Any, module: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), "Module", ()))


def _depends_on(function: Callable[[Any], Any], argument: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    return any(dce_jaxpr(jaxpr, used_outputs=True)[1])


def _open_nnx(model: Any) -> tuple[Apply, Any]:
    nnx = sys.modules["flax.nnx"]
    graph, streams, state = nnx.split(model, nnx.RngState, ...)

    def list_state(module: Any, kind: Any = ...) -> dict[str, Any]:
        return dict(flatten(nnx.to_pure_dict(nnx.state(module, kind))))

    def apply(weights: Any, /, *args: Any, **kwargs: Any) -> Any:
        def merge(streams: Any) -> Any:
            return nnx.merge(graph, streams, weights, copy=True)

        traced = merge(streams)
        before = list_state(traced)
        results = traced(*args, **kwargs)
        changed = [key for key, leaf in list_state(traced).items() if leaf is not before.get(key)]
        # A key may be drawn and never used, as for the zeros that start an RNN.
        if changed and not _depends_on(lambda streams: merge(streams)(*args, **kwargs), streams):
            random_state = list_state(traced, nnx.RngState)
            changed = [key for key in changed if key not in random_state]
        if changed:
            raise CompileError(
                f"the module changes its state '{changed[0]}'; call its eval() first"
            )
        return results

    return apply, nnx.to_pure_dict(state)


def _open(model: Any, variables: Any) -> tuple[Apply, Any, Callable[..., Any]]:
    """Also gives a function with the model's own parameters."""
    if _is_instance(model, "flax.nnx"):
        if variables is not None:
            raise TypeError("an NNX module holds its weights, and takes no variables")
        return *_open_nnx(model), model
    if _is_instance(model, "flax.linen"):
        if variables is None and model.scope is None:
            raise TypeError("a linen module needs variables=, or to be bound to its variables")
        module, bound = model.unbind() if model.scope else (model, None)
        return module.apply, bound if variables is None else variables, module.__call__
    if variables is None:
        return lambda _, /, *args, **kwargs: model(*args, **kwargs), {}, model
    return model, variables, functools.partial(model, variables)


def _join(root: str, path: Sequence[Any]) -> str:
    return "/".join([root, *(jax.tree_util.keystr((key,), simple=True) for key in path)])


def _name_parameters(model: Any, weights: Any) -> frozenset[str]:
    if _is_instance(model, "flax.nnx"):
        nnx = sys.modules["flax.nnx"]
        weights = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    elif isinstance(weights, Mapping) and "params" in weights:
        weights = {"params": weights["params"]}
    return frozenset(_join("variables", path) for path, _ in jax.tree.leaves_with_path(weights))


def _is_input(leaf: Any) -> bool:
    return not isinstance(leaf, bool | str | enum.Enum)


def _describe(name: str, leaf: Any) -> Any:
    if is_key(leaf):
        raise TypeError(f"'{name}' is a typed key; pass its jax.random.key_data()")
    if isinstance(leaf, jax.ShapeDtypeStruct | int | float) and not isinstance(leaf, np.generic):
        return leaf
    array = leaf if isinstance(leaf, jax.Array) else to_numpy(leaf)
    if array.dtype == object:
        raise TypeError(f"'{name}' is a {type(leaf).__name__}, which is no array and no pytree")
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _is_narrowed(example: Any) -> bool:
    dtype = getattr(example, "dtype", None)
    return dtype is not None and jax.dtypes.canonicalize_dtype(dtype) != dtype


def _is_large_matrix(constant: Any) -> bool:
    is_matrix = constant.ndim > 1 and constant.size >= _LARGE_CONSTANT
    return bool(
        is_matrix and jnp.issubdtype(constant.dtype, jnp.floating) and jnp.isfinite(constant).all()
    )


def _export(function: Callable[..., Any], arguments: Sequence[tuple[str, Any]]) -> str:
    """JAX would name the arguments after the parameters of `function`."""
    jitted, values = jax.jit(function, keep_unused=True), [value for _, value in arguments]
    if any(jax.export.is_symbolic_dim(n) for value in values for n in getattr(value, "shape", ())):
        module: Any = lower_symbolic(jitted, values)
    else:
        module = lower(jitted.trace(*values)).compiler_ir()
    with module.context:
        ir.SymbolTable(module.operation)["main"].attributes["arg_attrs"] = ir.ArrayAttr.get(
            [ir.DictAttr.get({"quant_peft.name": ir.StringAttr.get(name)}) for name, _ in arguments]
        )
    return module.operation.get_asm(enable_debug_info=True)


def trace(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], variables: Any, dynamic_shapes: Any
) -> Program:
    apply, weights, plain = _open(model, variables)
    describer = Describer("jax", _is_input)
    # JAX orders the leaves of a dictionary by their keys.
    signature = describe_call(plain, args, dict(sorted(kwargs.items())), describer)
    inputs = [(path, _describe(path, leaf)) for path, leaf in describer.inputs]
    axes = read_axes(dynamic_shapes, list(signature.arguments), inputs)
    inputs = make_symbolic(inputs, axes)
    examples = [example for _, example in inputs]
    in_tree: Any
    weight_tree: Any
    leaves, in_tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    weight_leaves, weight_tree = jax.tree.flatten_with_path(weights)

    def run(arrays: Sequence[Any], values: Sequence[Any]) -> Any:
        remaining = iter(values)
        args, kwargs = in_tree.unflatten([next(remaining) if _is_input(x) else x for x in leaves])
        return apply(weight_tree.unflatten(arrays), *args, **kwargs)

    stored = {_join("variables", path): jnp.asarray(leaf) for path, leaf in weight_leaves}
    closed, shapes = jax.make_jaxpr(run, return_shape=True)([*stored.values()], examples)
    out_tree: Any = jax.tree.structure(shapes)
    lifted = {i: each for i, each in enumerate(closed.consts) if _is_large_matrix(each)}
    stored = {f"constants/{i}": constant for i, constant in lifted.items()} | stored

    def main(*arrays: Any) -> Any:
        closure = dict(enumerate(closed.consts)) | dict(zip(lifted, arrays, strict=False))
        results = jax.core.eval_jaxpr(closed.jaxpr, [*closure.values()], *arrays[len(lifted) :])
        return out_tree.unflatten(results)

    text = _export(main, [*stored.items(), *inputs])
    placeholders = out_tree.unflatten(map(Placeholder, range(out_tree.num_leaves)))
    narrowed = tuple(i for i, example in enumerate(examples) if _is_narrowed(example))
    signature = dataclasses.replace(
        signature, results=outline(placeholders), narrowed=narrowed, axes=axes
    )
    save, parameters = functools.partial(save_weights, stored), _name_parameters(model, weights)
    return Program(text, save, signature, out_tree.unflatten, parameters)
