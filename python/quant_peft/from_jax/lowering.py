"""Lowers a JAX function to StableHLO, with marks where its gradient is not that of its arithmetic.

include/quant-peft/Analysis/GradientMark.h says what the marks mean.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.ad_util import stop_gradient_p
from jax._src.interpreters.mlir import _lowerings
from jax._src.lax.lax import ragged_dot_general_p
from jax.extend.core import ClosedJaxpr, Literal, primitives
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.interpreters.partial_eval import dce_jaxpr

_CALLS = "closed_call", "custom_jvp_call", "custom_vjp_call", "jit"
_SIMPLE = """
    abs add add_any and atan2 broadcast_in_dim clamp convert_element_type copy cos cosh div eq erf
    erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or pow reduce_max reduce_sum reshape round rsqrt select_n sign sin sinh sqrt square
    squeeze stop_gradient sub tan tanh transpose
"""
"""A rule of these always compiles and holds no layer, so it costs inference nothing."""


def _is_float(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating)


def _mark(rule: str, value: Any, *surrogate: Any) -> Any:
    barrier = stablehlo.OptimizationBarrierOp([value, *surrogate])
    barrier.attributes["quant_peft.gradient"] = ir.StringAttr.get(rule)
    return barrier.results[0]


def _lower_stop(context: Any, value: Any) -> list[Any]:
    return [_mark("stop", value) if _is_float(context.avals_in[0]) else value]


def _evaluate_simply(closed: ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
    """Without calls, since a rule tends to call the function that it belongs to."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        primitive, params, operands = equation.primitive, equation.params, read(equation.invars)
        if primitive.name in _CALLS:
            results = _evaluate_simply(params.get("call_jaxpr") or params["jaxpr"], operands)
        elif primitive.name in _SIMPLE.split():
            results = [primitive.bind(*operands, **params)]
        else:
            raise NotImplementedError(primitive.name)
        values |= zip(equation.outvars, results, strict=True)
    return read(jaxpr.outvars)


def _make_surrogates(arguments: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """A result's tangent is linear in those of the arguments. With the arguments in their place,
    its gradient is what the rule calls for."""
    primitive = primitives.custom_jvp_call_p
    floats = [each for each in arguments if _is_float(each)]

    def call(*varied: Any) -> list[Any]:
        remaining = iter(varied)
        operands = (next(remaining) if _is_float(each) else each for each in arguments)
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return [each for each in results if _is_float(each)]

    def differentiate(*varied: Any) -> list[Any]:
        return jax.jvp(call, jax.lax.stop_gradient(varied), varied)[1]

    closed = jax.make_jaxpr(differentiate)(*floats)
    needed, _ = dce_jaxpr(closed.jaxpr, used_outputs=True, instantiate=True)
    return _evaluate_simply(ClosedJaxpr(needed, closed.consts), floats)


def _lower_call(context: Any, operands: Sequence[Any], body: ClosedJaxpr) -> list[Any]:
    call = mlir.lower_fun(lambda *args: jax.core.eval_jaxpr(body.jaxpr, body.consts, *args))
    return list(call(context, *operands))


def _lower_unfollowed(context: Any, *operands: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> list[Any]:
    name = f"{call_jaxpr.jaxpr.debug_info.func_name}()"
    results = zip(_lower_call(context, operands, call_jaxpr), context.avals_out, strict=True)
    return [_mark(name, value) if _is_float(aval) else value for value, aval in results]


def _lower_custom_jvp(context: Any, *operands: Any, **params: Any) -> list[Any]:
    try:
        lower_rule = mlir.lower_fun(lambda *args: _make_surrogates(args, params))
        surrogates = iter(lower_rule(context.replace(), *operands))
    except Exception:  # A rule is the user's code, and only a gradient needs it.
        return _lower_unfollowed(context, *operands, **params)
    results = _lower_call(context, operands, params["call_jaxpr"])
    return [
        _mark("surrogate", value, next(surrogates)) if _is_float(aval) else value
        for value, aval in zip(results, context.avals_out, strict=True)
    ]


_lower_ragged_usually = _lowerings[ragged_dot_general_p].rule


def _pick_groups(x: Any, stack: Any, sizes: Any, **params: Any) -> Any:
    owners = (jnp.cumsum(sizes) <= jnp.arange(x.shape[0])[:, None]).sum(1)
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    matrices = jnp.take(stack, owners, 0, mode="clip")
    products = jax.lax.dot_general(x, matrices, (([1], [1]), ([0], [0])), **options)
    return jnp.where(owners[:, None] < len(stack), products, 0)


def _lower_ragged(context: Any, *operands: Any, **params: Any) -> Any:
    """JAX would multiply every row by every matrix."""
    given = params["ragged_dot_dimension_numbers"]
    axes = given.dot_dimension_numbers, given.lhs_ragged_dimensions, given.rhs_group_dimensions
    ranks = [aval.ndim for aval in context.avals_in]
    if (jax.tree.leaves(axes), ranks, params["group_offset"]) != ([1, 1, 0, 0], [2, 3, 1], None):
        return _lower_ragged_usually(context, *operands, **params)
    return mlir.lower_fun(_pick_groups, multiple_results=False)(context, *operands, **params)


_RULES: Any = (
    (ragged_dot_general_p, _lower_ragged),
    (stop_gradient_p, _lower_stop),
    (primitives.custom_jvp_call_p, _lower_custom_jvp),
    (primitives.custom_vjp_call_p, _lower_unfollowed),
)


def lower(traced: Any) -> Any:
    parameters = mlir.LoweringParameters(override_lowering_rules=_RULES)
    return traced.lower(lowering_platforms=("cpu",), _private_parameters=parameters)


def lower_symbolic(jitted: Any, arguments: Sequence[Any]) -> Any:
    """The module of an export, whose `main` reads the symbols from its arguments' shapes."""
    export = jax.export.export(jitted, platforms=["cpu"], _override_lowering_rules=_RULES)
    with mlir.make_ir_context():
        return mlir.ir.Module.parse(export(*arguments).mlir_module())
