"""The cases of `bench/run ops`, against PyTorch, torch.compile and JAX on the GPU.

One call of any side does the op on several copies of its inputs, which keeps them cold.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import torch

from gpu import peers
from gpu.bundle import Bundle
from op_cases import Array, Case, list_cases
from timing import Row

PRUNING_TARGET = 5.0


def count_copies(bundle: Bundle) -> int:
    return 2 if bundle.is_rehearsal else 8


def repeat(text: str, copies: int) -> str:
    """A main function that calls the one in `text` on several sets of arguments."""
    header = re.match(r"func.func @main\((.*?)\) -> \((.*?)\) \{", text)
    assert header
    inputs, results = re.sub(r"%\w+: ", "", header[1]).split(", "), header[2].split(", ")
    arguments = [[f"%a{copy}_{i}" for i in range(len(inputs))] for copy in range(copies)]
    calls = "\n".join(
        f"%r{copy}:{len(results)} = call @op({', '.join(names)}) : ({', '.join(inputs)}) -> ({header[2]})"
        for copy, names in enumerate(arguments)
    )
    declared = ", ".join(
        f"{name}: {kind}" for names in arguments for name, kind in zip(names, inputs, strict=True)
    )
    returned = ", ".join(f"%r{copy}#{i}" for copy in range(copies) for i in range(len(results)))
    types = ", ".join(results * copies)
    main = f"func.func @main({declared}) -> ({types}) {{\n{calls}\nreturn {returned} : {types}\n}}"
    return f"{text.replace('@main', 'private @op')}\n{main}"


def bind_jax(function: Callable[..., Any], inputs: Sequence[Array], copies: int) -> peers.Call:
    sets = [[jax.device_put(array, may_alias=False) for array in inputs] for _ in range(copies)]
    jitted = jax.jit(function)
    # The calls queue up, so that the GPU does not wait for Python.
    return lambda: jax.block_until_ready([jitted(*arrays) for arrays in sets])


def bind_torch(
    prepare: Callable[..., Any], inputs: Sequence[Array], copies: int, compiles: bool
) -> peers.Call:
    with torch.device(peers.DEVICE):
        calls = [
            prepare(*(torch.from_numpy(array.copy()).to(peers.DEVICE) for array in inputs))
            for _ in range(copies)
        ]
    if compiles:
        torch.compiler.reset()
        calls = [torch.compile(call, dynamic=False) for call in calls]

    def run_all() -> Any:
        return [call() for call in calls]

    run_all()
    try:
        return peers.as_graph(run_all)
    except RuntimeError:
        # An op that waits for the GPU cannot be captured.
        return peers.waited(run_all)


def measure(bundle: Bundle, case: Case) -> list[Row]:
    inputs, copies = case.make_inputs(1), count_copies(bundle)
    function = bundle.load(case.name)["main"]
    ours = function.bind_on_device(
        {p.name: array for p, array in zip(function.inputs, inputs * copies, strict=True)}
    )
    ours()
    results = list(ours.results.values())
    # XLA's divisions on a GPU are not correctly rounded.
    with jax.default_device(jax.devices("cpu")[0]):
        case.check(inputs, [result.read() for result in results[-len(results) // copies :]])

    sides = {name: bind_jax(f, inputs, copies) for name, f in case.jax.items()}
    sides |= {name: bind_torch(f, inputs, copies, compiles=False) for name, f in case.torch.items()}
    if case.torch and not bundle.is_rehearsal:
        sides["torch.compile"] = bind_torch(
            next(iter(case.torch.values())), inputs, copies, compiles=True
        )
    own, *others = (
        seconds * 1e6 / copies
        for seconds in peers.measure([ours], *([side] for side in sides.values()))
    )
    times = dict(zip(sides, others, strict=True))

    def compare(name: str, prefix: str, target: float) -> Row:
        peer = min((peer for peer in times if peer.startswith(prefix)), key=times.__getitem__)
        return Row(name, "us", own, times[peer], peer, times[peer] / own, target)

    if case.name == "magnitude-prune":
        return [
            compare(case.name, "PyTorch", PRUNING_TARGET),
            compare(f"{case.name}-fastest", "", 1.0),
        ]
    return [compare(case.name, "", 1.0)]


def prepare(bundle: Bundle) -> None:
    for case in list_cases():
        bundle.compile(case.name, repeat(case.write(1), count_copies(bundle)))


def list_jobs(bundle: Bundle) -> Iterator[tuple[str, Callable[[], list[Row]]]]:
    for case in list_cases():
        yield case.name, partial(measure, bundle, case)
