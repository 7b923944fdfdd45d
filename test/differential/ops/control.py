"""Loops, branches and calls, whose blocks are random programs too."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from differential.adapt import conform
from differential.extents import is_filled, is_static
from differential.ops.elementwise import add
from differential.ops.indexing import dynamic_update
from differential.values import BOOL, I32, NUMBERS, Value, computed

DEPTH = 2


def _draw_carries(b):
    """Some are the same value, and more have the same type."""
    b.require(b.depth < DEPTH)
    first = b.operand()
    sources = [lambda: first, lambda: b.like(*first.type), b.operand]
    return [first] + [b.choose(sources)() for _ in range(b.between(0, 2))]


def _forget(values):
    """New values of the same types, with no promise but to be exact."""
    return [Value(*value.type) for value in values]


def _find_latest(b, shape, dtype):
    usable = [v for v in b.visible if not v.promise.error and is_filled(v.shape)]
    return conform(b, usable[-1], shape, dtype) if usable else b.like(shape, dtype)


def _advance(b, carries):
    """Adds the steps of a loop's body, and gives the next carries."""
    for _ in range(b.between(0, 2)):
        b.add_op()
    sources = [
        lambda old: b.choose(other for other in carries if other.type == old.type),
        lambda old: b.like(*old.type),
        lambda old: dynamic_update(b, old),
        lambda old: _find_latest(b, *old.type),
    ]
    first = add(b, carries[0], _find_latest(b, *carries[0].type))
    results = [first] + [b.choose([sources[0], *sources])(old) for old in carries[1:]]
    twins = [i for i, old in enumerate(carries) if old.type == first.type]
    other = b.choose(twins)
    results[0], results[other] = results[other], results[0]
    return results


def while_loop(b):
    """Both an input and the carries decide when it ends."""
    start, limit = _draw_carries(b), b.input((), I32, span=(0, 5))
    with b.nest(_forget(start)) as test:
        if b.chance(0.3):
            b.add_op()
        test.results = [_find_latest(b, (), BOOL)]
    with b.nest([Value((), I32), *_forget(start)]) as body:
        body.results = _advance(b, body.parameters[1:])
    sure = b.choose([0, 2, 5])

    def loop(test, body, limit, *start):
        return lax.while_loop(
            lambda s: (s[0] < limit) & ((s[0] < sure) | test(*s[1:])[0]),
            lambda s: [s[0] + 1, *body(*s)],
            [jnp.int32(0), *start],
        )

    b.add_step(loop, [limit, *start], _forget([limit, *start]), [test, body])


def counted_loop(b):
    start = _draw_carries(b)
    with b.nest([Value((), I32), *_forget(start)]) as body:
        body.results = _advance(b, body.parameters[1:])
    count = b.choose([0, 1, 2, 3, 40, *b.extents.symbols])

    def loop(body, *start):
        return lax.fori_loop(0, count, lambda i, s: body(i.astype(I32), *s), list(start))

    b.add_step(loop, start, _forget(start), [body])


def scan(b):
    start = _draw_carries(b)
    rows = b.operand(rank=1, accept=lambda x: b.extents.count(x.shape[:1]) <= 20)
    length = rows.shape[0]
    with b.nest([*_forget(start), Value(rows.shape[1:], rows.dtype, rows.promise)]) as body:
        results = _advance(b, body.parameters[:-1])
        kept = b.visible[-1] if b.chance(0.5) else b.choose(body.parameters)
        body.results = [*results, kept]
    reverse, unroll = b.chance(0.3), 2 if b.chance(0.1) and is_static(length) else 1

    def loop(body, rows, *start):
        def advance(carries, row):
            *carries, kept = body(*carries, row)
            return carries, kept

        return lax.scan(advance, list(start), rows, reverse=reverse, unroll=unroll)

    stacked = Value((length, *kept.shape), kept.dtype, kept.promise)
    b.add_step(loop, [rows, *start], [*_forget(start), stacked], [body])


def branch(b):
    operands, count = _draw_carries(b), b.choose([2, 2, 3])
    is_boolean = count == 2 and b.chance(0.7)
    which = b.like((), BOOL) if is_boolean else b.indices((), count - 2, I32)
    blocks = []
    for _ in range(count):
        with b.nest(_forget(operands)) as block:
            block.results = _advance(b, block.parameters) if b.chance(0.7) else block.parameters
        blocks.append(block)

    def choose(*arguments):
        bodies, (which, *operands) = arguments[:count], arguments[count:]
        if is_boolean:
            return lax.cond(which, *bodies, *operands)
        return lax.switch(which, bodies, *operands)

    b.add_step(choose, [which, *operands], _forget(operands), blocks)


def call(b):
    operands = _draw_carries(b)
    with b.nest([Value(*x.type, x.promise) for x in operands]) as body:
        b.add_op()
        body.results = [b.visible[-1], b.choose(body.parameters)]
    wrap = b.choose([jax.jit, jax.checkpoint])
    results = [Value(*x.type, x.promise) for x in body.results]
    b.add_step(lambda body, *operands: wrap(body)(*operands), operands, results, [body])


def composite(b):
    def order(x, y, *, descending):
        return (lax.min(x, y), lax.max(x, y))[:: -1 if descending else 1]

    # JAX writes an invalid composite in a program with symbols.
    b.require(not b.extents.symbols)
    x = b.operand(NUMBERS)
    y, function = b.like(*x.type), lax.composite(order, name="test.order")
    b.apply(functools.partial(function, descending=b.chance(0.5)), x, y, promise=computed(x, y))


OPS = [while_loop, while_loop, counted_loop, scan, branch, branch, call, composite]
