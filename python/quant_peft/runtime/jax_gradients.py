"""Lets `jax.grad` flow through a compiled call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from quant_peft.runtime.gradients import Gradients

Call = Callable[..., Sequence[Any]]


def make_differentiable(call: Call, gradients: Gradients) -> Call:
    function = jax.custom_vjp(lambda *inputs: tuple(call(*inputs)))

    def forward(*given: Any) -> Any:
        inputs = [each.value for each in given]
        # As keys of a dictionary, the numbers stay static.
        wanted = {number: None for number, each in enumerate(given) if each.perturbed}
        return tuple(call(*inputs)), (inputs, wanted)

    def backward(kept: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        inputs, wanted = kept
        pullback = gradients.get_pullback(wanted)
        given = (cotangents[number] for number in pullback.outputs)
        dense = [np.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in given]
        arguments = [jax.numpy.asarray(each) for each in (*inputs, *dense)]
        found = dict(zip(pullback.sources, pullback.caller(arguments), strict=True))
        return tuple(found[number] if number in wanted else None for number in range(len(inputs)))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
