"""Times the tiles that the compiler suggests for a model's matmuls, on this machine's GPU."""

import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quant_peft.compiler import File, compile_files
from quant_peft.errors import Error
from quant_peft.runtime import capi
from quant_peft.runtime.model import Model
from quant_peft.support.tiles import Shape, find_chip, record_tile, spell_tiles

_SUGGESTION = re.compile(
    r"(\d+) rows of (\d) x (\w+) times (\d+) x (\d+) of #quant_peft.scheme<(.*)> could take: (.*)"
)
_COLD_WEIGHTS = 256 << 20
"""At four bits each, more than any L2 cache holds."""
_SECONDS_PER_TILE, _ROUNDS = 0.03, 3
_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class Matmul:
    shape: Shape
    scheme: str
    activations: str
    """`f32`, `f16`, `bf16` or `i8`."""
    tiles: tuple[str, ...]
    """The compiler's own choice is first."""

    def count_layers(self) -> int:
        """So many that their weights are cold, and that starting a call hardly counts."""
        rows, depth, columns = self.shape
        return min(max(_COLD_WEIGHTS // (depth * columns), 4), 32 if rows <= 64 else 4)

    def write(self) -> str:
        """Each layer has its own input, or they would be merged."""
        rows, depth, columns = self.shape
        element = self.activations.replace("i8", "f32")
        x, w, y = (
            f"tensor<{a}x{b}x{element}>"
            for a, b in ((rows, depth), (columns, depth), (rows, columns))
        )
        layers = range(self.count_layers())
        inputs, results = (", ".join(map(each.format, layers)) for each in (f"%x{{}}: {x}", "%y{}"))
        types = ", ".join(y for _ in layers)
        body = "".join(
            f'%w{i} = quant_peft.weight "w{i}" : {w}\n'
            f'%y{i} = quant_peft.einsum "mk,nk->mn" %x{i}, %w{i} : ({x}, {w}) -> {y}\n'
            for i in layers
        )
        return f"func.func @main({inputs}) -> ({types}) {{\n{body}return {results} : {types}\n}}"

    def compile(self, chip: str, tile: str, output: Path) -> Path:
        source, table = output.with_suffix(".mlir"), output.with_suffix(".txt")
        source.write_text(self.write(), encoding="utf-8")
        table.write_text(spell_tiles(chip, {self.shape: tile}), encoding="utf-8")
        compile_files(
            source,
            output,
            quantize=self.scheme,
            activations="int8" if self.activations == "i8" else "float",
            flags=["--target=cuda", f"--gpu={chip}", f"--tiles={table}", "--external-weights"],
        )
        return output


@dataclass(frozen=True)
class Tuned:
    matmul: Matmul
    tile: str
    seconds: float
    seconds_before: float


def list_matmuls(models: File | Sequence[File], options: Mapping[str, Any]) -> list[Matmul]:
    """`options` are those of `compile_files`."""
    flags = [*options.get("flags", ()), "--explain=generate"]
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        compile_files(models, Path(scratch, "model.qpf"), **{**options, "flags": flags})
    matmuls: dict[Shape, Matmul] = {}
    for found in _SUGGESTION.findall("\n".join(str(remark.message) for remark in remarks)):
        rows, parts, element, depth, columns, scheme, tiles = found
        shape, activations = (int(rows), int(depth), int(columns)), element
        if parts != "1":
            activations = "f32"
        matmuls.setdefault(shape, Matmul(shape, scheme, activations, (*tiles.split(", "),)))
    return list(matmuls.values())


def time_programs(paths: Sequence[Path]) -> list[float]:
    """The seconds of a layer, in each of these programs of one `Matmul`. They take turns."""
    models, random = [Model(path) for path in paths], np.random.default_rng(0)

    def draw(name: str) -> dict[str, Any]:
        inputs = models[0][name].inputs
        # A prime count of values repeats in no row or column.
        values = np.resize(random.standard_normal(65521).astype(inputs[0].dtype), inputs[0].shape)
        return dict.fromkeys((each.name for each in inputs), models[0].upload(values))

    packed, inputs = models[0]["pack_weights"].bind_on_device(draw("pack_weights"))(), draw("main")
    seconds: list[list[float]] = [[] for _ in models]
    for _ in range(_ROUNDS):
        for model, own in zip(models, seconds, strict=True):
            model.bind_weights(packed)
            call, ends = model["main"].bind_on_device(inputs), [time.perf_counter()]
            # The second call makes a graph.
            while len(ends) < 4 or ends[-1] - ends[2] < _SECONDS_PER_TILE / _ROUNDS:
                call()
                ends.append(time.perf_counter())
            own.extend(np.diff(ends[2:]) / len(inputs))
    return list(map(statistics.median, seconds))


def tune(models: File | Sequence[File], **options: Any) -> Iterator[Tuned]:
    """Takes the arguments of `compile_files`, which from then on uses the fastest tiles."""
    if not (chip := find_chip(options.get("flags", ()))):
        raise Error("tuning needs a model for a GPU, without --tiles; add --gpu with its chip")
    matmuls = list_matmuls(models, options)
    if not matmuls:
        raise Error("the model has no quantized layer to tune; name a scheme with --quantize")
    with ThreadPoolExecutor(capi.library().qpf_default_threads()) as pool:
        for matmul in matmuls:
            with tempfile.TemporaryDirectory() as scratch:
                programs = [
                    pool.submit(matmul.compile, chip, tile, Path(scratch, f"{number}.qpf"))
                    for number, tile in enumerate(matmul.tiles)
                ]
                seconds = time_programs([program.result() for program in programs])
            best = seconds.index(min(seconds)) if seconds[0] > _LEAST_GAIN * min(seconds) else 0
            record_tile(chip, matmul.shape, matmul.tiles[best] if best else None)
            yield Tuned(matmul, matmul.tiles[best], seconds[best], seconds[0])
