"""Random numbers, which must have XLA's bits."""

import jax
from jax import lax

from differential.values import EXACT, F32, U32, Promise

ALGORITHMS = [*lax.RandomAlgorithm]


def _draw_shape(b):
    return b.extents.draw_shape(b.between(0, 3))


def generate_bits(b):
    shape, dtype, algorithm = _draw_shape(b), b.draw_dtype("u"), b.choose(ALGORITHMS)
    b.apply(lambda state: lax.rng_bit_generator(state, shape, dtype, algorithm), b.like((4,), U32))


def _draw_sampler(b):
    """A name, a function of a key, and its promise."""
    shape, random = _draw_shape(b), jax.random
    bits, real, whole = b.draw_dtype("u"), b.draw_dtype("f"), b.draw_dtype("iu")
    samplers = {
        "bits": lambda key: random.bits(key, shape, bits),
        "uniform": lambda key: random.uniform(key, shape, real),
        "normal": lambda key: random.normal(key, shape, F32),
        "bernoulli": lambda key: random.bernoulli(key, F32.type(0.3), shape),
        "randint": lambda key: random.randint(key, shape, 3, 100, whole),
        "split": lambda key: random.key_data(random.split(key, shape[:2])),
    }
    name = b.choose(samplers)
    return name, samplers[name], Promise(error=1e-5) if name == "normal" else EXACT


def sample(b):
    name, sampler, promise = _draw_sampler(b)
    generator, words = b.choose([("threefry2x32", 2)] * 4 + [("rbg", 4)])
    is_mapped, is_folded = b.chance(0.25), b.chance(0.3)
    batch = (b.between(1, 3),) * is_mapped

    def draw(data, number):
        key = jax.random.wrap_key_data(data, impl=generator)
        return sampler(jax.random.fold_in(key, number) if is_folded else key)

    operands = b.like((*batch, words), U32), b.like(batch, U32)
    b.apply(jax.vmap(draw) if is_mapped else draw, *operands, promise=promise, name=name)


OPS = [generate_bits, sample]
