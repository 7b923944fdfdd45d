"""Ops on single elements."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from differential.adapt import convert, find_room, make_whole, settle_bits
from differential.extents import is_static
from differential.values import (
    ANY,
    BF16,
    BOOL,
    EXACT,
    F16,
    F32,
    F64,
    NUMBERS,
    SAME_BITS,
    Promise,
    computed,
)

ERRORS = {F16: 2**-9, BF16: 2**-6, F32: 4e-6, F64: 1e-11}
"""Of one op on both sides: a unit in the last place each, or the accuracy that the docs state."""

BITWISE = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.min]
SHIFTS = [lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical]
FUNCTIONS = {
    0: [
        *(lax.exp, lax.expm1, lax.log1p, lax.logistic, lax.sin, lax.cos, lax.tan, lax.tanh),
        *(lax.asin, lax.acos, lax.atan, lax.sinh, lax.cosh, lax.asinh, lax.atanh, lax.cbrt),
        *(lax.erf, lax.erfc, lax.erf_inv),
    ],
    2: [lax.log, lax.sqrt, lax.rsqrt, lax.acosh],
    6: [lax.lgamma, lax.digamma],
}
"""By the centre of an interval of width 1 on which they are well conditioned."""


def _apply(b, function, *operands, promise=EXACT):
    return b.apply(function, *operands, promise=promise, name=function.__name__)


def integer_binary(b):
    x = b.operand("iiiuubn")
    options = BITWISE + [lax.add, lax.sub, lax.mul] * (x.kind != "b")
    options += [lax.div, lax.rem, *SHIFTS] * (x.kind in "iu")
    _apply(b, b.choose(options), *b.shuffle([x, b.like(*x.type)]))


def integer_unary(b):
    x = b.operand("iiub")
    options = [lax.bitwise_not] + [lax.abs] * (x.kind == "i")
    options += [lax.neg, lax.sign, lax.population_count, lax.clz, lax.square] * (x.kind != "b")
    _apply(b, b.choose(options), x)


def add(b, x=None, y=None):
    x = x or b.operand("f")
    x, y = (make_whole(b, each, find_room(x, 2)) for each in (x, y or b.like(*x.type, True)))
    function = lax.bitwise_xor if x.kind == "b" else b.choose([lax.add, lax.sub])
    return _apply(b, function, x, y, promise=Promise(x.promise.bound + y.promise.bound))


def multiply(b):
    x = b.operand("f")
    x, y = (make_whole(b, each, find_room(x, 1, 2)) for each in (x, b.like(*x.type, True)))
    _apply(b, lax.mul, x, y, promise=Promise(x.promise.bound * y.promise.bound))


def exact_float(b):
    x, function = b.operand("f"), b.choose([lax.max, lax.min, lax.rem])
    y = b.like(*x.type)
    _apply(b, function, x, y, promise=EXACT if function is lax.rem else computed(x, y))


def round_float(b):
    def round_even(x):
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)

    x = b.operand("f")
    options = [lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, round_even]
    _apply(b, b.choose([*options, lax.is_finite]), x, promise=computed(x))


def reduce_precision(b):
    exponent, mantissa = b.between(3, 8), b.between(1, 10)
    b.apply(lambda x: lax.reduce_precision(x, exponent, mantissa), b.operand("f"), promise=EXACT)


def rounded_arithmetic(b):
    x = b.operand("f")
    # The sign of a zero divisor is that of the infinity.
    y, function = settle_bits(b, b.like(*x.type)), b.choose([lax.add, lax.sub, lax.mul, lax.div])
    _apply(b, function, x, y, promise=Promise(error=ERRORS[x.dtype]))


def transcendental(b):
    x = make_whole(b, b.operand("f"), 8)
    centre, function = b.choose((at, each) for at, listed in FUNCTIONS.items() for each in listed)
    promise = Promise(error=ERRORS[x.dtype])
    b.apply(lambda x: function(x / 16 + centre), x, promise=promise, name=function.__name__)


def power_or_angle(b):
    x = make_whole(b, b.operand("f"), 8)
    y, function = make_whole(b, b.like(*x.type, True), 8), b.choose([lax.pow, lax.atan2])
    promise = Promise(error=ERRORS[x.dtype])
    b.apply(lambda x, y: function(x / 16 + 1, y / 4), x, y, promise=promise)


def compare(b):
    x = b.operand(ANY)
    _apply(b, b.choose([lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]), x, b.like(*x.type))


def select(b):
    x = b.operand(ANY, is_moved=True)
    which = b.like(x.shape if b.chance(0.8) else (), BOOL)
    b.apply(lax.select, which, *b.shuffle([x, b.like(*x.type)]))


def clamp(b):
    x = b.operand(NUMBERS)
    low, high = (b.like(x.shape if b.chance(0.5) else (), x.dtype) for _ in range(2))
    b.apply(lax.clamp, low, x, high, promise=computed(low, x, high))


def change_type(b):
    x, dtype = b.operand(ANY), b.draw_dtype(ANY)
    b.require(x.dtype != dtype)
    convert(b, x, dtype)


def bitcast(b):
    x, dtype = b.operand(NUMBERS), b.draw_dtype(NUMBERS)
    # XLA cannot put sizes in for symbols where the width changes.
    b.require(dtype.itemsize == x.dtype.itemsize or is_static(*x.shape))
    ratio = dtype.itemsize // x.dtype.itemsize
    if ratio > 1 and x.shape[-1:] != (ratio,):
        x = b.like((*x.shape[:2], ratio), x.dtype)
    x, word = settle_bits(b, x), np.dtype(f"u{x.dtype.itemsize}")
    keep, force = (word.type(byte * (256**word.itemsize // 255)) for byte in (0xBF, 0x3C))

    def cast(x):
        if jnp.issubdtype(dtype, jnp.floating):
            # With such bytes a float of any width is a normal number.
            x = lax.bitcast_convert_type(x, word) & keep | force
        return lax.bitcast_convert_type(x, dtype)

    b.apply(cast, x, promise=SAME_BITS)


OPS = [
    *(integer_binary, integer_binary, integer_unary, add, multiply, exact_float, round_float),
    *(reduce_precision, rounded_arithmetic, transcendental, power_or_angle, compare, select),
    *(clamp, change_type, change_type, bitcast),
]
