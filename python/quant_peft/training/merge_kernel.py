"""Merges one adapter into one weight, in compiled code."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quant_peft.compiler import compile_files
from quant_peft.errors import Error
from quant_peft.query.schemes import parse_scheme
from quant_peft.runtime.compiled import load
from quant_peft.runtime.model import Model

_TYPES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_PROGRAM = """
!A = tensor<{inputs}x{rank}xf32>
!B = tensor<{rank}x{outputs}xf32>
!Stored = tensor<{shape}x{stored}>
!Sum = tensor<{shape}x{sum}>
!Single = tensor<{shape}xf32>
!Double = tensor<{shape}xf64>

func.func private @deploy(%weight: !Stored) -> !Double {{
  {rounding}
  return %value : !Double
}}

func.func private @squared_norm(%x: !Double) -> tensor<f64> {{
  %zero = stablehlo.constant dense<0.0> : tensor<f64>
  %squares = stablehlo.multiply %x, %x : !Double
  %sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0, 1]
      : (!Double, tensor<f64>) -> tensor<f64>
  return %sum : tensor<f64>
}}

func.func @main(%weight: !Stored loc("weight"), %a: !A loc("a"), %b: !B loc("b"),
                %scale: tensor<f32> loc("scale")) -> (!Stored, tensor<f64>, tensor<f64>) {{
  %product = stablehlo.dot_general {product} -> !Single
  %scales = stablehlo.broadcast_in_dim %scale, dims = [] : (tensor<f32>) -> !Single
  %update = stablehlo.multiply %product, %scales : !Single
  %left = stablehlo.convert %weight : (!Stored) -> !Sum
  %right = stablehlo.convert %update : (!Single) -> !Sum
  %sum = stablehlo.add %left, %right : !Sum
  %merged = stablehlo.convert %sum : (!Sum) -> !Stored

  %before = call @deploy(%weight) : (!Stored) -> !Double
  %after = call @deploy(%merged) : (!Stored) -> !Double
  %achieved = stablehlo.subtract %after, %before : !Double
  %wanted = stablehlo.convert %update : (!Single) -> !Double
  %missed = stablehlo.subtract %achieved, %wanted : !Double
  %lost = call @squared_norm(%missed) : (!Double) -> tensor<f64>
  %whole = call @squared_norm(%wanted) : (!Double) -> tensor<f64>
  return %merged, %lost, %whole : !Stored, tensor<f64>, tensor<f64>
}}
"""
_PRODUCTS = (
    "%a, %b, contracting_dims = [1] x [0] : (!A, !B)",
    "%b, %a, contracting_dims = [0] x [1] : (!B, !A)",
)
_FLOAT = "%value = stablehlo.convert %weight : (!Stored) -> !Double"
_QUANTIZED = """%single = stablehlo.convert %weight : (!Stored) -> !Single
  %rounded = quant_peft.simulate_quant <{scheme}> %single along [{axis}] : !Single
  %value = stablehlo.convert %rounded : (!Single) -> !Double"""


@dataclass(frozen=True)
class MergedWeight:
    weight: NDArray[Any]
    """In floats, of the type that it had."""
    kept: float
    """`max(0, 1 - |D - d|² / |d|²)`, for the wanted change d and the achieved one D."""


@functools.lru_cache(maxsize=16)
def _compile(shape: tuple[int, ...], stored: str, rank: int, axis: int, scheme: str) -> Model:
    if scheme != "none":
        scheme = parse_scheme(scheme).name  # Only a checked name may go into the IR.
    text = _PROGRAM.format(
        inputs=shape[axis],
        outputs=shape[1 - axis],
        rank=rank,
        shape=f"{shape[0]}x{shape[1]}",
        stored=stored,
        sum="f64" if stored == "f64" else "f32",
        product=_PRODUCTS[axis],
        rounding=(_FLOAT if scheme == "none" else _QUANTIZED).format(scheme=scheme, axis=axis),
    )
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "merge.mlir"), Path(scratch, "merge.qpf")
        source.write_text(text, encoding="utf-8")
        compile_files(source, output)
        return load(output)


def merge_weight(
    weight: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    scale: float,
    *,
    contracted_axis: int,
    scheme: str | None = None,
) -> MergedWeight:
    """Adds `scale * a · b` to a matrix, and measures how much of it survives `scheme`.

    `a` is [in, rank] and `b` [rank, out]. `contracted_axis` is the axis of `weight` that is `in`.
    A stack of matrices, and its factors, have a first axis more.
    """
    weight, a, b = np.asarray(weight), np.asarray(a, np.float32), np.asarray(b, np.float32)
    stack = weight.shape[:1] if weight.ndim == 3 else ()
    axes = range(weight.ndim)[-2:]
    if (
        weight.ndim != len(stack) + 2
        or weight.dtype.name not in _TYPES
        or contracted_axis not in (-2, -1, *axes)
    ):
        found = f"{weight.dtype}{list(weight.shape)} along axis {contracted_axis}"
        raise ValueError(f"only a matrix of floats can be merged into, not {found}")
    axis, rank = axes.index(contracted_axis % weight.ndim), a.shape[-1] if a.ndim else 0
    shape = weight.shape[-2:]
    expected = [*stack, shape[axis], rank], [*stack, rank, shape[1 - axis]]
    if (list(a.shape), list(b.shape)) != expected:
        raise Error(
            f"the factors are {list(a.shape)} and {list(b.shape)}, "
            f"but the weight needs {expected[0]} and {expected[1]}"
        )
    model = _compile(shape, _TYPES[weight.dtype.name], rank, axis, scheme or "none")
    merged, lost, whole = np.empty(weight.shape, weight.dtype), 0.0, 0.0
    for at in np.ndindex(stack):
        results = model(weight=weight[at], a=a[at], b=b[at], scale=np.float32(scale))
        merged[at], missed, wanted = results.values()
        lost, whole = lost + float(missed), whole + float(wanted)
    if not np.isfinite(lost):
        raise Error("the merged weight is not finite, or is too large for its scheme")
    return MergedWeight(merged, max(0.0, 1 - lost / whole) if whole else 1.0)
