# A generated module starts with the imports, and with those of the helpers that it names.
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import ArrayLike, DTypeLike

i32, f32 = jnp.int32, jnp.float32


def require_x64() -> None:
    if not jax.config.jax_enable_x64:
        raise ValueError("64-bit values need jax_enable_x64")


def take(name: str, value: ArrayLike, shape: tuple[int | None, ...], dtype: DTypeLike) -> Array:
    """An argument as kernels want it: signed, and a 64-bit integer as a last axis of two words."""
    if dtype == jnp.int64 and getattr(value, "dtype", None) == i32:
        low = take(name, value, shape, i32)
        return jnp.stack([low, low >> 31], -1)
    if np.dtype(dtype).itemsize == 8:
        require_x64()
    array = jnp.asarray(value)
    if dtype == jnp.int4 and array.dtype == jnp.int8:
        array = array.astype(dtype)
    extents = zip(shape, array.shape, strict=False)
    if (array.dtype, array.ndim) != (dtype, len(shape)) or any(
        wanted not in (None, got) for wanted, got in extents
    ):
        raise ValueError(f"{name} must be {np.dtype(dtype)}{shape}, not {array.dtype}{array.shape}")
    if dtype == jnp.int4 or not jnp.issubdtype(dtype, jnp.integer):
        return array
    return lax.bitcast_convert_type(array, f"int{8 * min(array.itemsize, 4)}")


def give(array: Array, dtype: DTypeLike) -> Array:
    """The inverse of `take` for integers."""
    if np.dtype(dtype).itemsize == 8:
        require_x64()
    is_narrow = array.dtype == jnp.int4
    return array.astype(dtype) if is_narrow else lax.bitcast_convert_type(array, dtype)


def unpack(stored: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """In a file, a byte holds two 4-bit integers, and a 64-bit integer is whole."""
    flat = np.asarray(stored).reshape(-1)
    if dtype == jnp.int4:
        high = np.stack([flat << 4, flat], -1).view(np.int8).reshape(-1)[: math.prod(shape)]
        flat = (high >> 4).astype(dtype)
    return jnp.asarray(flat.view(dtype).reshape(shape))


def result_of(
    operands: list[Array], shape: tuple[int, ...], dtype: DTypeLike
) -> jax.ShapeDtypeStruct:
    """Under `shard_map`, it differs between devices wherever an operand does."""
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in operands))
    axes = jax.sharding.ManualAxisType(varying=varying)
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=axes)


def not_empty(array: Array) -> Array:
    """Pallas needs a block to copy, even if no element of it is read."""
    return array if array.size else jnp.zeros([max(n, 1) for n in array.shape], array.dtype)


def is_empty(*extents: int) -> bool:
    if math.prod(extents) >= 1 << 31:
        raise ValueError(f"a kernel numbers its elements in 32 bits, and cannot take {extents}")
    return 0 in extents


def scalars(array: Array) -> Array:
    """For scalar memory, which holds 32-bit words."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array.ravel() if array.itemsize >= 4 else array.ravel().astype(f32 if is_float else i32)


def split_lanes(array: Array, length: int) -> Array:
    """Gives each block of the last axis a row of a new first one, so that any length is legal."""
    padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % length)])
    return jnp.moveaxis(padded.reshape(*array.shape[:-1], -1, length), -2, 0)


def join_lanes(array: Array, extent: int) -> Array:
    return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)[..., :extent]


def part(number: Array, length: int) -> pl.Slice:
    return pl.ds(pl.multiple_of(number * length, length), length)


def coordinates(shape: tuple[int, ...], axis: int) -> Array:
    extents = [extent if each == axis else 1 for each, extent in enumerate(shape)]
    return lax.broadcasted_iota(i32, extents, axis)


def spread(values: Array, groups: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Repeats each value for its group."""
    for axis, (group, extent) in enumerate(zip(groups, shape, strict=True)):
        before, count, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
        if group > 1 and count > 1:
            values = jnp.broadcast_to(
                jnp.expand_dims(values, axis + 1), (*before, count, group, *after)
            ).reshape(*before, count * group, *after)
            values = lax.slice_in_dim(values, 0, extent, axis=axis)
    return values


def keep_extreme(old: Array, values: Array, groups: tuple[int, ...], is_signed: bool) -> Array:
    """Compares bits, among which NaN has the largest magnitude."""
    bits = to_bits(values) if is_signed else to_bits(values) & 0x7FFFFFFF
    for axis, group in enumerate(groups):
        before, extent, after = bits.shape[:axis], bits.shape[axis], bits.shape[axis + 1 :]
        if group == 1:
            continue
        if extent % group:
            bits = jnp.concatenate([bits, jnp.zeros((*before, -extent % group, *after), i32)], axis)
        bits = bits.reshape(*before, -1, group, *after)
        magnitude = bits & 0x7FFFFFFF
        largest = magnitude.max(axis + 1, keepdims=True)
        if is_signed:
            place = coordinates(bits.shape, axis + 1) * 2 + shift_right(bits, i32(31))
            first = jnp.where(magnitude == largest, place, i32(2 * group))
            largest |= first.min(axis + 1, keepdims=True) << 31
        bits = largest.reshape(*before, -1, *after)
    return jnp.where(bits & 0x7FFFFFFF > to_bits(old) & 0x7FFFFFFF, from_bits(bits), old)


def dot(x: Array, y: Array, transposed: bool = False) -> Array:
    """By default, a TPU would round `f32` factors to `bf16`."""
    precision = None if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    axes = ((1,), (1 if transposed else 0,)), ((), ())
    return lax.dot_general(x, y, axes, precision, jnp.promote_types(x.dtype, f32))


def accumulate(
    kind: str, old: Array, values: Array, axes: tuple[int, ...], inside: Array | None = None
) -> Array:
    """Outside, a minimum or a maximum sees `old` again, which changes nothing."""
    if old.dtype == jnp.bool_:
        return accumulate(kind, old.astype(i32), values.astype(i32), axes, inside) != 0
    if inside is not None:
        values = jnp.where(inside, values, old.dtype.type(0) if kind == "add" else old)
    if kind == "add":
        return old + values.sum(axes, values.dtype, keepdims=True)
    pick, extreme = (jnp.minimum, values.min) if kind == "min" else (jnp.maximum, values.max)
    result = pick(old, extreme(axes, keepdims=True))
    if not jnp.issubdtype(old.dtype, jnp.floating):
        return result
    # On a CPU, XLA's own reduction may drop a NaN.
    has_nan = (values != values).astype(f32).sum(axes, keepdims=True) > 0
    return jnp.where(has_nan, old.dtype.type(math.nan), result)


def find_lanes(place: Array, line: Array) -> tuple[pl.Slice | slice, Array]:
    """The register's worth of `line` that has this place, and which of its lanes that is."""
    if line.shape[-1] % 128:
        return slice(None), coordinates(line.shape, line.ndim - 1) == place
    shape = (*line.shape[:-1], 128)
    return part(place >> 7, 128), coordinates(shape, line.ndim - 1) == place & 127


def exact(x: Array) -> Array:
    """Changes nothing, but keeps XLA from merging this rounding with the next."""
    return jnp.where(x == x, x, x.dtype.type(math.nan))


def divide(x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a divisor that it has to broadcast."""
    return x / jnp.where(x == x, y, y.dtype.type(math.nan))


def add_zero(x: Array) -> Array:
    """XLA would drop this, and keep the sign of a zero."""
    return jnp.where(x == 0, x.dtype.type(0), x)


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def from_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"float{8 * x.dtype.itemsize}")


def copy_sign(x: Array, sign: Array) -> Array:
    return jnp.where(to_bits(sign) < 0, -jnp.abs(x), jnp.abs(x))


def other_leg(x: Array) -> Array:
    """Of a right triangle whose hypotenuse is 1. Pallas has few inverse functions for a TPU."""
    return jnp.sqrt((1 - x) * (1 + x))


def hyperbolic_cosine(x: Array) -> Array:
    root = exact(jnp.exp(jnp.abs(x) / 2))
    return exact(root / 2) * root + 0.5 / (root * root)


def area_sine(x: Array) -> Array:
    a = jnp.abs(x)
    near = jnp.log1p(a + a * a / (1 + jnp.sqrt(1 + a * a)))
    return copy_sign(jnp.where(a > 1e9, jnp.log(a) + math.log(2), near), x)


def area_cosine(x: Array) -> Array:
    excess = exact(x - 1)
    near = jnp.log1p(excess + jnp.sqrt(excess) * jnp.sqrt(x + 1))
    return jnp.where(x > 1e9, jnp.log(x) + math.log(2), near)


def cube_root(x: Array) -> Array:
    guess = copy_sign(jnp.abs(x) ** x.dtype.type(1 / 3), x)
    better = guess + (x / (guess * guess) - guess) / 3
    return jnp.where(better == better, better, guess)


def round_to_f16(x: Array) -> Array:
    return exact(x.astype(jnp.float16)).astype(f32)


def round_to_bf16(x: Array) -> Array:
    bits = to_bits(x)
    return jnp.where(x == x, from_bits((bits + (bits >> 16 & 1) + 0x7FFF) & -0x10000), x)


def narrow(x: Array, width: int) -> Array:
    """Kernels hold a narrow integer with its sign extended, and one bit as a boolean."""
    return x & 1 != 0 if width == 1 else x << (32 - width) >> (32 - width)


def zero_extend(x: Array, width: int) -> Array:
    return x.astype(i32) & ((1 << width) - 1)


def shift_right(x: Array, distance: Array) -> Array:
    return lax.shift_right_logical(x, distance)


def floor_divide(x: Array, y: Array) -> Array:
    rest = lax.rem(x, y)
    return lax.div(x, y) - ((rest != 0) & ((rest < 0) != (y < 0))).astype(x.dtype)


def ceil_divide(x: Array, y: Array) -> Array:
    return floor_divide(x, y) + (lax.rem(x, y) != 0).astype(x.dtype)


def count_ones(x: Array, width: int) -> Array:
    """A TPU has an instruction for this, but not on scalars."""
    if width == 64:
        return lax.population_count(x)
    x = zero_extend(x, width) if width < 32 else x
    for step, mask in (1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F):
        x = (x & mask) + (x >> step & mask)
    return x * 0x01010101 >> 24


def count_leading_zeros(x: Array, width: int) -> Array:
    for step in range((width - 1).bit_length()):
        x |= x >> (1 << step)
    return count_ones(~x, width)


def saturate(low: Array, high: Array) -> Array:
    return jnp.where(high == low >> 31, low, high >> 31 ^ 0x7FFFFFFF)


def join_words(low: Array, high: Array) -> Array:
    return high.astype(jnp.int64) << 32 | low.astype(jnp.int64) & 0xFFFFFFFF


def is_below(x: Array, y: Array) -> Array:
    """As unsigned numbers."""
    return x ^ -0x80000000 < y ^ -0x80000000


def add_words(x: Array, x_high: Array, y: Array, y_high: Array) -> tuple[Array, Array]:
    return x + y, x_high + y_high + is_below(x + y, x).astype(i32)


def subtract_words(x: Array, x_high: Array, y: Array, y_high: Array) -> tuple[Array, Array]:
    return x - y, x_high - y_high - is_below(x, y).astype(i32)


def multiply_words(x: Array, x_high: Array, y: Array, y_high: Array) -> tuple[Array, Array]:
    sixteen = i32(16)
    high = multiply_halves(x, y & 0xFFFF, shift_right(y, sixteen))
    return x * y, high + x * y_high + x_high * y


def less_words(x: Array, x_high: Array, y: Array, y_high: Array, is_signed: bool) -> Array:
    by_high = x_high < y_high if is_signed else is_below(x_high, y_high)
    return by_high | (x_high == y_high) & is_below(x, y)


def words_to_f32(low: Array, high: Array) -> Array:
    """Rounds once, by keeping 31 bits and a sticky one."""
    shift = jnp.where(high == low >> 31, 0, 33 - count_leading_zeros(high ^ high >> 31, 32))
    within = jnp.clip(shift, 1, 31)
    top = high << (32 - within) | shift_right(low, within) | (low << (32 - within) != 0).astype(i32)
    top = jnp.where(shift == 0, low, jnp.where(shift == 32, high | (low != 0).astype(i32), top))
    return top.astype(f32) * from_bits((shift + 127) << 23)


def mix(a: Array, b: Array, distance: int) -> tuple[Array, Array]:
    a = a + b
    return a, (b << distance | shift_right(b, i32(32 - distance))) ^ a


def threefry(k0: Array, k1: Array, c0: Array, c1: Array) -> tuple[Array, Array]:
    schedule = k0, k1, k0 ^ k1 ^ 0x1BD11BDA
    a, b = c0 + k0, c1 + k1
    for group in range(1, 6):
        for distance in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a, b = mix(a, b, distance)
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + group
    return a, b


def multiply_halves(x: Array, y_low: Array | int, y_high: Array | int) -> Array:
    """The high word of an unsigned product, from 16-bit halves."""
    sixteen = i32(16)
    low, high = x & 0xFFFF, shift_right(x, sixteen)
    middle = high * y_low + shift_right(low * y_low, sixteen)
    carry = shift_right(low * y_high + (middle & 0xFFFF), sixteen)
    return high * y_high + shift_right(middle, sixteen) + carry


def multiply_wide(x: Array, factor: int) -> tuple[Array, Array]:
    """The high and the low word."""
    return multiply_halves(x, factor & 0xFFFF, factor >> 16), x * (factor - (1 << 32))


def philox(k0: Array, k1: Array, c0: Array, c1: Array, c2: Array, c3: Array) -> tuple[Array, ...]:
    for _ in range(10):
        p_high, p_low = multiply_wide(c0, 0xD2511F53)
        q_high, q_low = multiply_wide(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = q_high ^ c1 ^ k0, q_low, p_high ^ c3 ^ k1, p_low
        k0, k1 = k0 + (0x9E3779B9 - (1 << 32)), k1 + (0xBB67AE85 - (1 << 32))
    return c0, c1, c2, c3


def number_tile(first: Array, strides: tuple[ArrayLike, ...], shape: tuple[int, ...]) -> Array:
    """The place of each element of a tile in its stream."""
    return sum((coordinates(shape, axis) * step for axis, step in enumerate(strides)), first)


def seed_at(position: Array, *key: Array) -> None:
    """A TPU's generator cannot skip ahead, so a tile gets a key of its own."""
    seed = threefry(key[0] if key[1:] else i32(0), key[-1], i32(0), position)
    pltpu.prng_seed(*seed[: len(key)])
