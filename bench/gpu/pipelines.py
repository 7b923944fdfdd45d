"""Matmuls that go round their kernel's ring of buffers several times, for each kind of tile.

A tile is checked in each way that blocks share a matmul: alone, with the depth split between them
(on Hopper, over a cluster), and on Hopper as persistent blocks that take one tile after another.
The shapes follow `TileChoice.cpp`, and are small enough for compute-sanitizer. `repeats.py` runs
large shapes, with the tiles that the compiler chooses.
"""

import dataclasses
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import quant_peft
from gpu import sanitizer
from gpu.bundle import Bundle, Job, Result
from gpu.products import SLAB, Loaded, Product, count_tiles
from gpu.repeats import repeat
from quant_peft.support.paths import find_built

LAPS, PANEL_COLUMNS, HOPPER_PROCESSORS, CALLS = 3, 16, 132, 50
SPLITS = [8, 3, 5, 2, 7, 4, 6]
INDEX = "pipelines.json"
FORMATS = [
    ("int4:group=128", "f16"),
    ("int4", "bf16"),
    ("q4_0", "bf16"),
    ("int8", "f16"),
    ("int4:group=64:asym:scale=f16", "f32"),
    ("nf4", "bf16"),
    ("q4_1", "f16"),
]


class Tile(NamedTuple):
    engine: str
    rows: int
    warps: int
    panels: int
    buffers: int

    def list_formats(self) -> list[tuple[str, str]]:
        """Those for which the generator keeps the tile's rows and columns."""
        if self.rows * self.panels < 64:
            return FORMATS
        return FORMATS[:4] if self.panels == 1 else FORMATS[:2]


class Launch(NamedTuple):
    engine: str
    blocks: int
    cluster: int


class Case(NamedTuple):
    product: Product
    table: str
    launch: Launch
    """What the generator must make of them for the case to serve its purpose."""


def list_tiles(chip: str) -> list[tuple[Tile, int]]:
    """Each with a number of rows that leaves it partly empty."""
    tiles = [
        (Tile("mma", 8, 4, 1, 6), 7),
        (Tile("mma", 16, 2, 2, 5), 15),
        (Tile("mma", 32, 4, 2, 3), 31),
        (Tile("mma", 64, 8, 1, 3), 66),
    ]
    if chip == "sm_90a":
        tiles += [
            (Tile("wgmma", 16, 8, 1, 6), 15),
            (Tile("wgmma", 64, 4, 1, 4), 63),
            (Tile("wgmma", 64, 8, 1, 5), 63),
            (Tile("wgmma", 128, 8, 1, 4), 130),
        ]
    return tiles


def derive_case(chip: str, tile: Tile, rows: int, sharing: str, number: int) -> Case:
    """Cases with different numbers take different formats and splits."""
    splits = SPLITS[number % len(SPLITS)] if sharing == "split" else 1
    row_tiles = count_tiles(rows, tile.rows)
    if sharing == "persistent":
        # Each block takes two tiles, and a few take three. A tile starts in the middle of a lap.
        # With 12 slabs, the largest tiles are finished by other warps.
        blocks, slabs = HOPPER_PROCESSORS, max(LAPS * tile.buffers // 2, tile.rows // 128 * 12) + 1
        column_tiles = count_tiles(2 * blocks + 4, row_tiles)
    else:
        # The splits are of unequal depth.
        column_tiles, slabs = 2, splits * LAPS * tile.buffers + 1
        blocks = row_tiles * column_tiles * splits
    # The last slab and the last tile are short.
    depth, columns = (
        slabs * SLAB - 40,
        column_tiles * tile.warps * tile.panels * PANEL_COLUMNS - 20,
    )
    formats = tile.list_formats()
    name = f"{sharing}-{chip}-{tile.engine}-{depth}x{columns}-{rows}"
    return Case(
        Product(name, chip, *formats[number % len(formats)], depth, columns, rows),
        " ".join(map(str, (chip, tile.engine, rows, depth, columns, *tile[1:], blocks))),
        Launch(tile.engine, blocks, splits if chip == "sm_90a" else 1),
    )


def derive_direct_case(chip: str, number: int) -> Case:
    """Each of 4 warps takes 3 slabs or fewer, of 3 panels."""
    rows, depth, columns = 1 + number % 2, 10 * SLAB - 40, 5 * 3 * PANEL_COLUMNS - 20
    name = f"alone-{chip}-direct-{number}"
    return Case(
        Product(name, chip, *FORMATS[number], depth, columns, rows),
        f"{chip} direct {rows} {depth} {columns} 8 4 3 {2 + number % 2} 1",
        Launch("direct", 5, 1),
    )


def derive_cases(bundle: Bundle) -> list[Case]:
    cases: dict[str, Case] = {}
    for chip in bundle.list_chips():
        sharings = ["alone", "split", *["persistent"] * (chip == "sm_90a")]
        for (i, sharing), (j, (tile, rows)) in itertools.product(
            enumerate(sharings), enumerate(list_tiles(chip))
        ):
            case = derive_case(chip, tile, rows, sharing, 2 * i + j)
            cases[case.product.name] = case
    numbers = itertools.product(bundle.list_chips(), range(len(FORMATS)))
    return [*cases.values(), *itertools.starmap(derive_direct_case, numbers)]


def write_table(bundle: Bundle, case: Case) -> str:
    """Returns the flag that names it."""
    table = bundle.folder / f"{case.product.name}.tiles"
    table.write_text(case.table)
    return f"--tiles={table}"


def generate(bundle: Bundle, case: Case) -> str:
    command = [str(find_built("bin/quant-peft-compile")), "-", "--compile-to=generate"]
    flags = ["--target=cuda", f"--gpu={case.product.chip}", "--external-weights"]
    text = case.product.write(bundle)
    return subprocess.check_output(
        [*command, *flags, write_table(bundle, case)], input=text, text=True
    )


def read_launch(generated: str) -> Launch:
    """The host stores the kernel's name for the runtime, and next the number of its blocks."""
    (launcher,) = (text for text in generated.split("llvm.func") if "addressof @matmul" in text)
    ((name, engine),) = re.findall(r"(%\d+) = llvm.mlir.addressof @matmul_([a-z]+)", launcher)
    stored = re.findall(r"llvm.store (%\w+),", launcher)
    constants = dict(re.findall(r"(%\d+) = llvm.mlir.constant\((\d+)", launcher))
    blocks = constants[stored[stored.index(name) + 1]]
    cluster = re.search(r"nvvm.cluster_dim = array<i32: (\d+)", generated)
    return Launch(engine, int(blocks), int(cluster[1]) if cluster else 1)


def prepare(bundle: Bundle) -> None:
    cases = derive_cases(bundle)
    if bundle.is_rehearsal:
        cases = [next(case for case in cases if case.product.name.startswith("split"))]
    for case in cases:
        if (launch := read_launch(generate(bundle, case))) != case.launch:
            raise quant_peft.Error(f"{case.product.name} needs {case.launch}, but gets {launch}")
        case.product.compile(bundle, [write_table(bundle, case)])
    products = [dataclasses.asdict(case.product) for case in cases]
    (bundle.folder / INDEX).write_text(json.dumps(products))


def read_products(bundle: Bundle) -> dict[str, Product]:
    listed = json.loads((bundle.folder / INDEX).read_text())
    return {fields["name"]: Product(**fields) for fields in listed}


def check(bundle: Bundle, product: Product, calls: int) -> list[Result]:
    loaded = Loaded(bundle, product)
    return [repeat(loaded.function, loaded.check(), calls)]


def list_jobs(bundle: Bundle) -> Iterator[Job]:
    products = read_products(bundle)
    for name, product in products.items():
        yield name, partial(check, bundle, product, 2 if bundle.is_rehearsal else CALLS)
    for tool, chip in itertools.product(sanitizer.TOOLS, bundle.list_chips()):
        command = [sys.executable, "-m", __name__, bundle.folder]
        if commands := {name: [*command, name] for name, x in products.items() if x.chip == chip}:
            yield f"{tool}-pipelines-{chip}", partial(sanitizer.run, bundle, tool, commands)


if __name__ == "__main__":
    # What compute-sanitizer runs. It changes the timing of threads, so the results are checked too.
    only_programs = Bundle(Path(sys.argv[1]), chip="", is_rehearsal=False)
    Loaded(only_programs, read_products(only_programs)[sys.argv[2]]).check()
