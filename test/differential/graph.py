"""A program as steps that JAX can trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax

from differential.values import Value


@dataclass
class Step:
    number: int
    name: str
    function: Callable
    """Takes a function for each block, and then the operands."""
    operands: Sequence[Value]
    results: Sequence[Value]
    blocks: Sequence["Block"]


@dataclass
class Block:
    parameters: Sequence[Value] = ()
    steps: list[Step] = field(default_factory=list)
    results: Sequence[Value] = ()

    def walk(self):
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()

    def find_uses(self):
        """The values that steps read, at any depth."""
        reads = [step.operands for step in self.walk()]
        reads += [block.results for step in self.walk() for block in step.blocks]
        return {value for values in reads for value in values}

    def evaluate(self, outer, *arguments):
        arrays = outer | dict(zip(self.parameters, arguments, strict=True))
        for step in self.steps:
            bodies = [partial(block.evaluate, arrays) for block in step.blocks]
            results = step.function(*bodies, *(arrays[value] for value in step.operands))
            arrays.update(zip(step.results, jax.tree.leaves(results), strict=True))
        return [arrays[value] for value in self.results]
