"""Each op at 2^24 elements, against jitted JAX and PyTorch.

No side allocates its result while it is timed: JAX is donated its previous one, and PyTorch writes
to tensors that it keeps. Each side goes round enough copies of its inputs to fill the last cache
four times.
"""

import functools
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import quant_peft
from op_cases import SIDE, Array, Case, draw, list_cases
from timing import THREADS, Row, largest_cache, time_interleaved

TARGET = 1.2
MEMORY_TARGET = 0.6
GROWTH = 10
TILED = {"threefry-uniform": "tiled-uniform", "sample-block": "tiled-sample-block"}
TILED_TARGET = 3.0

Calls = Sequence[Callable[[], Any]]


def compile_text(text: str, *flags: str) -> quant_peft.Function:
    with tempfile.TemporaryDirectory() as scratch:
        model, output = Path(scratch) / "op.mlir", Path(scratch) / "op.qpf"
        model.write_text(text)
        quant_peft.compile_files(model, output, flags=flags)
        return quant_peft.load(output, THREADS)["main"]


def bind(function: quant_peft.Function, inputs: Sequence[Array]) -> quant_peft.BoundCall:
    return function.bind({f"arg{i}": array.copy() for i, array in enumerate(inputs)})


def bind_jax(function: Callable[..., Any], inputs: Sequence[Array]) -> Callable[[], Any]:
    arrays = [jax.device_put(array, may_alias=False) for array in inputs]
    jitted = jax.jit(lambda _, *rest: function(*rest), donate_argnums=0, keep_unused=True)
    result = jax.jit(function)(*arrays)

    def call() -> Any:
        nonlocal result
        result = jax.block_until_ready(jitted(result, *arrays))
        return result

    return call


def bind_torch(prepare: Callable[..., Any], inputs: Sequence[Array]) -> Callable[[], Any]:
    return prepare(*(torch.from_numpy(array.copy()) for array in inputs))


@functools.cache
def memory_readers() -> tuple[int, list[Calls]]:
    """A number of bytes, and two ways to read them."""
    data = np.ones((max(8 * largest_cache(), 256 << 20) // (4 * SIDE), SIDE), np.float32)
    whole, sums = f"tensor<{len(data)}x{SIDE}xf32>", f"tensor<{len(data)}xf32>"
    ours = compile_text(f"""func.func @main(%x: {whole}) -> {sums} {{
      %zeros = arith.constant dense<0.0> : {sums}
      %y = linalg.reduce {{arith.addf}} ins(%x : {whole}) outs(%zeros : {sums}) dimensions = [1]
      return %y : {sums} }}""")
    return data.nbytes, [[ours.bind(arg0=data)], [torch.from_numpy(data).sum]]


def time_growth(case: Case, ours: Calls) -> Row:
    inputs = case.make_inputs(GROWTH)
    small, large = time_interleaved(ours, [bind(compile_text(case.write(GROWTH)), inputs)])
    peer = f"{GROWTH} times ours at 2^24"
    ratio = GROWTH * small / large
    return Row(f"{case.name}-x{GROWTH}", "ms", large * 1e3, GROWTH * small * 1e3, peer, ratio, None)


def measure(case: Case) -> Iterator[Row]:
    inputs, function = case.make_inputs(1), compile_text(case.write(1))
    first = bind(function, inputs)
    first()
    results = list(first.results.values())
    case.check(inputs, results)
    moved = sum(array.nbytes for array in (*inputs, *results))
    copies = range(-(-4 * largest_cache() // moved))

    ours: Calls = [bind(function, inputs) for _ in copies]
    peers = {name: [bind_jax(f, inputs) for _ in copies] for name, f in case.jax.items()}
    peers |= {name: [bind_torch(f, inputs) for _ in copies] for name, f in case.torch.items()}
    for call in itertools.chain(ours, *peers.values()):
        call()
    read, readers = memory_readers()
    own, *others = time_interleaved(ours, *peers.values(), *readers)
    times = dict(zip(peers, others, strict=False))
    rate, memory_rate = moved / own / 1e9, read / min(others[len(peers) :]) / 1e9

    def compare(name: str, peer: str, target: float) -> Row:
        note = f"{rate / memory_rate:.0%} of the memory rate"
        return Row(name, "ms", own * 1e3, times[peer] * 1e3, peer, times[peer] / own, target, note)

    fastest = min(times, key=times.__getitem__)
    if case.named_peer:
        yield compare(case.name, *case.named_peer)
    yield compare(case.name + "-fastest" * bool(case.named_peer), fastest, TARGET)
    if case.is_memory_bound:
        share = rate / memory_rate
        yield Row(f"{case.name}-rate", "GB/s", rate, memory_rate, "reading", share, MEMORY_TARGET)
    peers.clear()
    yield time_growth(case, ours)


def measure_tiled(case: Case) -> Row:
    """The peer is JAX's own uniform of that size, which is faster than its blocked form."""
    inputs, function = case.make_inputs(1), compile_text(case.write(1), "--target=tiled")
    first = bind(function, inputs)
    first()
    case.check(inputs, list(first.results.values()))
    copies = range(-(-4 * largest_cache() // (4 * SIDE * SIDE)))
    uniform = functools.partial(draw, jax.random.uniform)
    sides: list[Calls] = [
        [bind(function, inputs) for _ in copies],
        [bind_jax(uniform, inputs) for _ in copies],
    ]
    for call in itertools.chain(*sides):
        call()
    own, peer = time_interleaved(*sides)
    return Row(
        TILED[case.name], "ms", own * 1e3, peer * 1e3, "JAX uniform", peer / own, TILED_TARGET
    )


def run(only: re.Pattern[str]) -> Iterator[Row]:
    torch.set_num_threads(THREADS)
    for case in list_cases():
        if only.search(case.name):
            yield from measure(case)
        if case.name in TILED and only.search(TILED[case.name]):
            yield measure_tiled(case)
