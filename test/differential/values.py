"""What is known about each tensor of a program.

Two right compilers may round a float differently, and a comparison or a sort would blow that up.
So each value carries a promise, and an op takes only operands on which its result is determined.
Sums and products, for one, get whole numbers so small that no order of evaluation rounds.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
BOOL, I32, U32 = map(np.dtype, (bool, np.int32, np.uint32))
DTYPES = {
    "b": [BOOL],
    "i": [I32, *map(np.dtype, ["i4", "i1", "i2", "i8"])],
    "u": [U32, *map(np.dtype, ["u1", "u2", "u8"])],
    "f": [F32, F32, F32, F16, BF16, F64],
    "n": [np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)],
}
"""By kind, with the usual ones repeated. XLA has only some ops for the nibbles, `n`."""
KINDS = {dtype: kind for kind, dtypes in DTYPES.items() for dtype in dtypes}
NUMBERS, USUAL, ANY = "fffiiu", "ffffiiub", "ffffffiiiuubn"


@dataclass(frozen=True)
class Promise:
    """About floats. Integers and booleans are always exact."""

    bound: float = math.inf
    """If finite, the elements are whole numbers of at most this size."""
    same_bits: bool = False
    """Even the signs of zeros and NaNs are determined."""
    error: float = 0
    """Right results lie within this share of 1 + |x|. A value with an error is only moved."""

    def __or__(self, other):
        return Promise(
            max(self.bound, other.bound),
            self.same_bits and other.same_bits,
            max(self.error, other.error),
        )


EXACT, SAME_BITS = Promise(), Promise(same_bits=True)


@dataclass(frozen=True, eq=False)
class Value:
    shape: tuple
    dtype: np.dtype
    promise: Promise = EXACT
    span: tuple[int, int] | None = None
    """The least and the greatest element of an input of indices."""

    @property
    def kind(self):
        return KINDS[self.dtype]

    @property
    def rank(self):
        return len(self.shape)

    @property
    def type(self):
        return self.shape, self.dtype


def computed(*operands):
    """The promise of a result that is no larger than its exact operands, such as their maximum."""
    return Promise(max(operand.promise.bound for operand in operands))


def largest_whole(dtype):
    """The float type holds every whole number up to this."""
    return 2 ** (ml_dtypes.finfo(dtype).nmant + 1)


def draw_data(rng, value, shape, finite=False):
    """Elements that keep the promise. None is subnormal, since XLA takes those for zero."""
    if value.span:
        return rng.integers(*value.span, shape, endpoint=True).astype(value.dtype)
    if value.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if value.kind != "f":
        return _draw_integers(rng, value.dtype, shape)
    if math.isfinite(bound := value.promise.bound):
        return np.asarray(np.rint(rng.uniform(-bound, bound, shape)), value.dtype)
    usual = rng.choice([-1, 1], shape) * np.exp(rng.uniform(-3, 3, shape))
    special = [0, -0.0, 0.5, -0.5, 1, 2.5, -2.5, 300] + [np.inf, -np.inf, np.nan] * (not finite)
    is_special = rng.random(shape) < rng.choice([0.02, 0.3])
    return np.where(is_special, rng.choice(special, shape), usual).astype(value.dtype)


def _draw_integers(rng, dtype, shape):
    limits = ml_dtypes.iinfo(dtype)
    wide = np.dtype("i8" if limits.min else "u8")
    sources = [
        rng.integers(max(limits.min, -4), 7, shape, wide),
        rng.integers(limits.min, limits.max, shape, wide, endpoint=True),
        rng.choice(np.array([limits.min, limits.max, limits.bits], wide), shape),
    ]
    return np.asarray(np.choose(rng.choice(3, shape, p=[0.65, 0.25, 0.1]), sources)).astype(dtype)
