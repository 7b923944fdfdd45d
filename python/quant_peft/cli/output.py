"""How the subcommands print."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any


def print_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def format_size(size: int) -> str:
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:.1f} MB"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(str(extent) if extent >= 0 else "?" for extent in shape) or "scalar"


def fold_indices(name: str) -> str:
    """`layers.7/mlp` is `layers.*/mlp`, so that a model's many equal blocks share a row."""
    return re.sub(r"(?<=[./])\d+(?=[./]|$)", "*", name)
