"""Extents, which are numbers or expressions of JAX's symbols."""

import math
import operator

import jax

SYMBOLS = "a", "b"
_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}
_USUAL = [1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 16, 17, 33, 70]
_ELEMENTS = 1500


def is_static(*extents):
    return not any(map(jax.export.is_symbolic_dim, extents))


def least(extent):
    """A lower bound that JAX can prove."""
    if is_static(extent):
        return extent
    try:
        return int(extent >= 1)
    except jax.errors.InconclusiveDimensionOperation:
        return 0


def is_filled(shape):
    return all(map(least, shape))


def resolve(shape, sizes):
    """JAX has no public way to evaluate an expression, but prints it as Python."""
    return tuple(eval(str(extent).replace("^", "**"), _FUNCTIONS | sizes) for extent in shape)


class Extents:
    def __init__(self, case, dice, is_symbolic):
        self._case, self._dice = case, dice
        self.symbols = jax.export.symbolic_shape(",".join(SYMBOLS)) if is_symbolic else ()
        small, large = (
            {name: case.cap(dice.choose(options)) for name in SYMBOLS}
            for options in ([1, 1, 2, 3], [4, 5, 8, 9, 17, 20])
        )
        self.sizes = [small, large] if is_symbolic else [{}]
        """The symbols' values in each call."""

    def count(self, shape):
        """The most elements that a call will see."""
        return max(math.prod(resolve(shape, sizes)) for sizes in self.sizes)

    def suits_operand(self, shape):
        """XLA crashes on some empty tensors while it puts sizes in for symbols."""
        is_ever_empty = any(0 in resolve(shape, sizes) for sizes in self.sizes)
        return self.count(shape) <= 2 * _ELEMENTS and not (self.symbols and is_ever_empty)

    def draw(self, most=70):
        extent = self._case.cap(self._dice.choose(n for n in _USUAL if n <= most))
        return 0 if self._dice.chance(0.02) and not self.symbols else extent

    def draw_shape(self, rank):
        shape = []
        for _ in range(rank):
            room = _ELEMENTS // max(self.count(shape), 1)
            extent = self.draw(max(room, 1))
            if self.symbols and self._dice.chance(0.4) and room >= 20:
                extent = self._dice.choose(self.symbols)
            shape.append(extent)
        return tuple(self._dice.shuffle(shape))
