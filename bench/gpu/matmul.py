"""int4 layers with f16 activations, against cuBLAS in f16 and other int4 kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from gpu.bundle import Bundle, Job
from gpu.layers import LARGE_SHAPES, Layers, compile_layers, count_layers, list_shapes
from timing import Row

ROWS = [1, 16, 64, 256, 2048]
RATE_TARGET = 0.75


def list_rows(bundle: Bundle) -> list[int]:
    return ROWS[:3] if bundle.is_rehearsal else ROWS


def name_case(rows: int, depth: int, columns: int) -> str:
    return f"int4-f16-{depth}x{columns}-{rows}"


def find_target(rows: int, is_large: bool) -> float | None:
    """Against cuBLAS."""
    if rows <= 16:
        return 2.8 if is_large else 1.0
    if rows <= 64:
        return 1.5 if is_large else None
    return 0.85


def bind_peer(bundle: Bundle, rows: int, layer_bytes: int, make: Callable[[], Any]) -> list[Any]:
    """Graphs of as many layers as ours. `make` gives a layer with weights of its own."""
    from gpu import peers

    count = count_layers(bundle, rows)

    def bind() -> Any:
        layers = [make() for _ in range(count)]
        return peers.as_graph(lambda: [layer() for layer in layers])

    graphs = 1 if bundle.is_rehearsal else -(-peers.COLD_BYTES // (count * layer_bytes))
    return [bind() for _ in range(graphs)]


@functools.lru_cache(maxsize=1)
def get_layers(depth: int, columns: int) -> Layers:
    return Layers(depth, columns)


def measure(bundle: Bundle, rows: int, depth: int, columns: int) -> list[Row]:
    import torch

    from gpu import int4_peers, peers

    name, layers = name_case(rows, depth, columns), get_layers(depth, columns)
    x = torch.randn(rows, depth, device=peers.DEVICE).half()
    ours, weight_bytes = layers.bind(bundle, name, x)
    weight = layers.weight
    sides = {
        "cuBLAS f16": bind_peer(
            bundle, rows, weight.nbytes, lambda: functools.partial(torch.mm, x, weight.clone().T)
        )
    }
    for peer, make in int4_peers.list_peers(x, columns):
        sides[peer] = bind_peer(bundle, rows, weight.nbytes // 4, make)
    own, *others = (
        seconds / count_layers(bundle, rows) for seconds in peers.measure(ours, *sides.values())
    )

    is_large = (depth, columns) in LARGE_SHAPES
    targets = {"cuBLAS f16": find_target(rows, is_large), "tinygemm": 1.0}
    results: list[Row] = []
    for peer, other in zip(sides, others, strict=True):
        case = f"{name}-{peer.lower()}" if results else name
        results.append(
            Row(case, "us", own * 1e6, other * 1e6, peer, other / own, targets.get(peer))
        )
    if rows <= 16:
        rate, limit = weight_bytes / own, peers.memory_rate()
        results.append(
            Row(
                f"{name}-rate",
                "GB/s",
                rate / 1e9,
                limit / 1e9,
                "memory",
                rate / limit,
                RATE_TARGET if is_large else None,
            )
        )
    return results


def prepare(bundle: Bundle) -> None:
    for shape in list_shapes(bundle):
        for rows in list_rows(bundle):
            compile_layers(bundle, name_case(rows, *shape), rows, *shape)


def list_jobs(bundle: Bundle) -> Iterator[Job]:
    for shape in list_shapes(bundle):
        for rows in list_rows(bundle):
            yield name_case(rows, *shape), functools.partial(measure, bundle, rows, *shape)
    get_layers.cache_clear()
