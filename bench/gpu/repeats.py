"""Thousands of calls of large matmuls, which must all give the same bits. A race would change some.

On an H100, the narrow shape is split over clusters, and the wide one mostly has persistent blocks.
The layers of a call overlap, and together their weights are about three times the L2 cache.
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

import quant_peft
from gpu.bundle import Bundle, Job, Repeats, Result
from gpu.products import Loaded, Product

CALLS = 250
ROWS = [1, 16, 64, 130]
"""One for each of the kernels of a matmul that takes any number."""
SHAPES = [(14336, 4096, 6, False), (4096, 28672, 3, False), (4096, 2048, 3, True)]
"""The depth, the columns, the number of layers, and whether they share a launch."""


def repeat(function: quant_peft.Function, inputs: Mapping[str, Any], calls: int) -> Repeats:
    """Every other call negates the floats, or what one call left behind would suit the next."""
    negated = {name: x if x.dtype == bool else -x for name, x in inputs.items()}
    sides = []
    for call in function.bind(inputs), function.bind(negated):
        call()
        results = [result.reshape(-1).view(np.uint8) for result in call.results.values()]
        sides.append((call, results, [result.copy() for result in results]))
    differing = 0
    for call, results, first_results in itertools.islice(itertools.cycle(sides), calls):
        call()
        differing += not all(map(np.array_equal, results, first_results))
    return Repeats(calls, differing)


def list_products(bundle: Bundle) -> list[Product]:
    shapes = [(512, 40, 2, False)] if bundle.is_rehearsal else SHAPES
    return [
        Product(
            f"repeat-{chip}-{depth}x{columns}",
            chip,
            "int4:group=128",
            "f16",
            depth,
            columns,
            layers=layers,
            is_merged=is_merged,
        )
        for chip in bundle.list_chips()
        for depth, columns, layers, is_merged in shapes
    ]


load = lru_cache(maxsize=1)(Loaded)


def check(bundle: Bundle, product: Product, rows: int) -> list[Result]:
    loaded = load(bundle, product)
    return [repeat(loaded.function, loaded.check(rows), 4 if bundle.is_rehearsal else CALLS)]


def prepare(bundle: Bundle) -> None:
    for product in list_products(bundle):
        product.compile(bundle)


def list_jobs(bundle: Bundle) -> Iterator[Job]:
    for product in list_products(bundle):
        for rows in ROWS[: 1 if bundle.is_rehearsal else None]:
            yield f"{product.name}-{rows}", partial(check, bundle, product, rows)
    load.cache_clear()
