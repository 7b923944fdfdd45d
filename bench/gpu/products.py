"""Quantized matmuls of any size with known results, whose weights are made where they run.

The bundle holds a small sample of each scheme: codes, scales, and the values that the tests'
reference makes of them. A weight's columns are drawn from the sample's, and repeat in depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

import quant_peft
from gpu.bundle import Bundle, require_close

SLAB = 128
"""The depth that one buffer of a kernel's pipeline holds."""
SAMPLE_SHAPE = 17 * SLAB, 31
"""No pipeline has 17 buffers, so a buffer never gets the codes that it held before."""
TOLERANCE = 1e-4
"""For f32 sums of tens of thousands of products. One wrong product is off by more."""
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


def count_tiles(extent: int, size: int) -> int:
    return -(-extent // size)


@dataclass(frozen=True)
class Product:
    """A program of `layers` matmuls on one input, each with weights of its own.

    They share a launch, unless each takes the input under a name of its own.
    """

    name: str
    chip: str
    scheme: str
    element: str
    """The type of the activations."""
    depth: int
    columns: int
    rows: int | None = None
    """None leaves them to each call."""
    layers: int = 1
    is_merged: bool = False

    def name_input(self, layer: int) -> str:
        return "x" if self.is_merged else f"x{layer}"

    def locate_sample(self, bundle: Bundle) -> Path:
        return bundle.folder / f"{self.scheme}.sample"

    def count_groups(self, sample_groups: int) -> int:
        return count_tiles(self.depth, SAMPLE_SHAPE[0] // sample_groups) if sample_groups > 1 else 1

    def write(self, bundle: Bundle) -> str:
        """Stores the scheme's sample, and returns the program's text."""
        from helpers.handwritten import main, tensor
        from helpers.scheme_reference import Scheme

        reference = Scheme(self.scheme)
        codes, scales = reference.draw(np.random.default_rng(0), SAMPLE_SHAPE, 0)
        sample = {"codes": codes, "scales": scales, "values": reference.restore(codes, scales, 0)}
        quant_peft.save_weights(sample, self.locate_sample(bundle))

        x = tensor((self.rows or "?", self.depth), self.element)
        y = tensor((self.rows or "?", self.columns), "f32")
        q = tensor((self.depth, self.columns), "i8" if reference.top > 7 else "i4")
        s = tensor((self.count_groups(len(scales)), self.columns, *scales.shape[2:]), scales.dtype)
        body = "\n".join(
            f'%q{i} = quant_peft.weight "q{i}" : {q}\n'
            f'%s{i} = quant_peft.weight "s{i}" : {s}\n'
            f"%r{i} = quant_peft.int_dense <{self.scheme}> %{self.name_input(i)}, %q{i} scale %s{i}"
            f" : ({x}, {q}, {s}) -> {y}"
            for i in range(self.layers)
        )
        return main(
            dict.fromkeys(map(self.name_input, range(self.layers)), x), [y] * self.layers, body
        )

    def compile(self, bundle: Bundle, flags: Sequence[str] = ()) -> None:
        flags = [*flags, "--external-weights"]
        bundle.compile(self.name, self.write(bundle), flags, chip=self.chip)


class Loaded:
    """A product with its weights on the GPU."""

    def __init__(self, bundle: Bundle, product: Product) -> None:
        sample = load_file(product.locate_sample(bundle))

        def repeat_in_depth(name: str, extent: int) -> NDArray[Any]:
            return sample[name].take(np.arange(extent), 0, mode="wrap")

        self._product, self._random = product, np.random.default_rng(0)
        self._values = repeat_in_depth("values", product.depth)
        self._choices = self._random.integers(
            SAMPLE_SHAPE[1], size=(product.layers, product.columns)
        )
        codes = repeat_in_depth("codes", product.depth)
        scales = repeat_in_depth("scales", product.count_groups(len(sample["scales"])))
        model = bundle.load(product.name)
        model.pack_weights(
            {f"q{i}": codes.take(chosen, 1) for i, chosen in enumerate(self._choices)}
            | {f"s{i}": scales.take(chosen, 1) for i, chosen in enumerate(self._choices)}
        )
        self.function = model["main"]

    def check(self, rows: int | None = None) -> dict[str, Any]:
        """Returns the inputs for which it gave the right results. By default, of its own rows."""
        shape = rows or self._product.rows or 1, self._product.depth
        x = self._random.standard_normal(shape).astype(FLOATS[self._product.element])
        inputs = {each.name: x for each in self.function.inputs}
        expected, call = x.astype(np.float64) @ self._values, self.function.bind(inputs)
        call()
        for (name, got), chosen in zip(call.results.items(), self._choices, strict=True):
            require_close(name, got, expected.take(chosen, 1), TOLERANCE)
        return inputs
