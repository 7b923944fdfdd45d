"""Grows a random program step by step, and finds operands for the ops."""

import contextlib
import functools
import operator

import jax
import numpy as np

from differential import adapt
from differential.dice import Dice
from differential.extents import Extents, is_filled, is_static
from differential.graph import Block, Step
from differential.values import DTYPES, EXACT, SAME_BITS, USUAL, Promise, Value, draw_data


class Unsuitable(Exception):
    """The op does not go with the operands that it drew."""


class Builder(Dice):
    def __init__(self, case, ops):
        super().__init__(case.seed)
        self._case, self._ops = case, ops
        self.has_64_bits = self.chance(0.3)
        self.extents = Extents(case, self, is_symbolic=self.chance(0.15))
        self.block, self.inputs, self.depth = Block(), [], 0
        self.visible = []
        """The values that the next step may read, oldest first."""
        self.values = []
        """All of them. A value's place here is the same whichever steps are kept."""
        self.op_count = self._step_count = 0
        self._op_name = ""

    def add_op(self):
        self.op_count += 1
        outer = self._op_name
        while True:
            op = self.choose(self._ops)
            self._op_name = op.__name__
            with contextlib.suppress(Unsuitable, jax.errors.InconclusiveDimensionOperation):
                op(self)
                break
        self._op_name = outer

    def require(self, condition):
        if not condition:
            raise Unsuitable

    def apply(self, function, *operands, promise=None, name=None):
        """Adds a step. Without a promise it only moves elements, and keeps those of its floats."""
        types = (jax.ShapeDtypeStruct(*operand.type) for operand in operands)
        found = jax.eval_shape(function, *types)
        moved = [operand.promise for operand in operands if operand.kind == "f"]
        promise = promise or functools.reduce(operator.or_, moved or [EXACT])
        results = [
            Value(each.shape, each.dtype, promise if each.dtype in DTYPES["f"] else EXACT)
            for each in jax.tree.leaves(found)
        ]
        self.add_step(function, operands, results, name=name)
        return results if isinstance(found, list | tuple) else results[0]

    def add_step(self, function, operands, results, blocks=(), name=None):
        """A step that the case drops leaves inputs in place of its results."""
        self._step_count += 1
        if self._case.keeps(self._step_count):
            name = name or self._op_name
            step = Step(self._step_count, name, function, operands, results, blocks)
            self.block.steps.append(step)
        else:
            self.inputs += results
        self._show(results)

    def _show(self, values):
        self.values += values
        self.visible += [v for v in values if self.extents.suits_operand(v.shape)]

    @contextlib.contextmanager
    def nest(self, parameters):
        """Steps go to a new block meanwhile."""
        outer = self.block, self.visible, self.depth
        self.block, self.visible, self.depth = Block(parameters), [*self.visible], self.depth + 1
        self._show(parameters)
        try:
            yield self.block
        finally:
            self.block, self.visible, self.depth = outer

    def draw_dtype(self, kinds):
        dtypes = DTYPES[self.choose(kinds)]
        return self.choose(each for each in dtypes if self.has_64_bits or each.itemsize < 8)

    def input(self, shape, dtype, span=None, is_whole=False):
        promise = Promise(3, same_bits=True) if self.chance(0.5) or is_whole else SAME_BITS
        value = Value(tuple(shape), dtype, promise if dtype in DTYPES["f"] else EXACT, span)
        self.inputs.append(value)
        self._show([value])
        return value

    def constant(self, shape, dtype, span=None):
        rng = np.random.default_rng(self.between(0, 1 << 30))
        model = Value(shape, dtype, Promise(3), span)
        data = draw_data(rng, model, shape if self.chance(0.6) and is_static(*shape) else ())
        return self.apply(
            lambda: jax.numpy.broadcast_to(data, shape), promise=model.promise, name="constant"
        )

    def operand(self, kinds=USUAL, rank=0, accept=lambda _: True, is_moved=False):
        """Mostly a recent value of at least this rank, so that steps form chains."""
        fitting = [
            value
            for value in self.visible
            if value.kind in kinds and rank <= value.rank <= 5 and accept(value)
            if is_moved or not value.promise.error
        ]
        if self.chance(0.85) and fitting:
            return fitting[-1] if self.chance(0.6) else self.choose(fitting)
        shape = self.extents.draw_shape(max(rank, self.choose([0, 1, 1, 2, 2, 2, 3, 3, 4])))
        value = self.input(shape, self.draw_dtype(kinds))
        self.require(accept(value))
        return value

    def like(self, shape, dtype, is_whole=False):
        """An exact value of this type, from any source. It is likely to be whole if asked."""
        shape, roll = tuple(shape), self.roll()
        exact = [value for value in self.visible if not value.promise.error]
        if roll < 0.4 and (same := [value for value in exact if value.type == (shape, dtype)]):
            return self.choose(same)
        if roll < 0.15 and (filled := [value for value in exact if is_filled(value.shape)]):
            return adapt.conform(self, self.choose(filled), shape, dtype)
        if roll > 0.85:
            return self.constant(shape, dtype)
        if roll > 0.75 and shape:
            axes = self.subset(range(len(shape)))
            part = self.input([shape[axis] for axis in axes], dtype, is_whole=is_whole)
            return self.apply(
                lambda x: jax.lax.broadcast_in_dim(x, shape, axes), part, name="broadcast"
            )
        return self.input(shape, dtype, is_whole=is_whole)

    def indices(self, shape, most, dtype=None):
        """Integers that are mostly in [0, most], and otherwise just outside."""
        dtype = dtype or self.draw_index_type(most)
        span, roll = (-2 if dtype.kind == "i" else 0, most + 2), self.roll()
        if roll < 0.25:
            return self.apply(lambda x: x % (most + 2), self.like(shape, dtype), name="indices")
        return (self.constant if roll < 0.4 else self.input)(tuple(shape), dtype, span)

    def draw_index_type(self, most):
        """XLA clamps in the type of the indices, so that must hold the extent."""
        dtype = self.draw_dtype("iiu")
        return dtype if np.iinfo(dtype).max > most + 2 else np.dtype(np.int32)
