"""The tiles that `quant-peft tune` has found for a chip, in the format of `--tiles`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from quant_peft.support.cache import cache_folder
from quant_peft.support.files import write_text

Shape = tuple[int, int, int]
"""The rows, the depth and the columns of a matmul."""


def locate_tiles(chip: str) -> Path:
    return cache_folder().parent / "tiles" / f"{chip}.txt"


def find_chip(flags: Sequence[str]) -> str | None:
    """The GPU that these flags of the compiler are for, unless they name tiles of their own."""
    joined = "".join(f"\0{os.fspath(flag)}" for flag in flags)
    given = dict(re.findall(r"\0--?(target|gpu|tiles)[=\0]([^\0]*)", joined))
    is_ours = given.get("target") == "cuda" and "tiles" not in given
    return given.get("gpu", "sm_80") if is_ours else None


def spell_tiles(chip: str, tiles: Mapping[Shape, str]) -> str:
    """A tile is its engine and five numbers."""
    lines = ["exact"]
    for shape, tile in sorted(tiles.items()):
        engine, numbers = tile.split(" ", 1)
        lines.append(" ".join(map(str, (chip, engine, *shape, numbers))))
    return "\n".join(lines) + "\n"


def record_tile(chip: str, shape: Shape, tile: str | None) -> None:
    """None leaves the shape to the compiler."""
    path = locate_tiles(chip)
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else ["exact"]
    lines = [line for line in lines if line.split()[2:5] != [*map(str, shape)]]
    lines += spell_tiles(chip, {shape: tile} if tile else {}).splitlines()[1:]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "\n".join(lines) + "\n")
