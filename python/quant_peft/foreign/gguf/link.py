"""How a tensor of llama.cpp's is made from one of transformers'."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.tensors.codes import Coded, Weight, transpose
from quant_peft.tensors.files import Deferred, read_tensor

Indices = NDArray[np.intp]
Order = Callable[[], Indices]
"""A function, since the sizes that a file claims are checked only against its tensors."""
Tensor = NDArray[Any] | Deferred


@dataclass(frozen=True)
class Link:
    name: str
    """In transformers. Several links have the same if llama.cpp holds that tensor in parts."""
    shape: tuple[int, ...]
    """In GGUF, where a layer is always [out, in], and a stack of experts [expert, out, in]."""
    whole: tuple[int, ...] | None = None
    """The shape in transformers, before any transposing, if that is another."""
    is_transposed: bool = False
    rows: Order | None = None
    """For each of llama.cpp's rows, that of transformers. Those of a stack are counted through."""
    columns: Order | None = None
    run: int = 0
    """How many columns move together."""
    shift: int = 0
    """What llama.cpp's values have more."""
    is_logarithm: bool = False
    """Whether llama.cpp holds -exp(x)."""
    is_small: bool = False
    """Whether llama.cpp wants it in f32, as it does every vector."""
    is_optional: bool = False
    """Whether it is a bias that a file may lack, which then is zero."""
    is_known: bool = True
    """Whether llama.cpp has a place for it."""

    @property
    def is_table(self) -> bool:
        return self.name.endswith(
            (".wte.weight", ".wpe.weight", ".embed_tokens.weight", ".embeddings.weight")
        )

    @property
    def is_layer(self) -> bool:
        """Whether it can hold codes."""
        return len(self.shape) > 1 and not self.is_small

    @property
    def own_shape(self) -> tuple[int, ...]:
        """In transformers."""
        shape = self.whole or self.shape
        return (*shape[:-2], *shape[:-3:-1]) if self.is_transposed else shape

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Each element of a bias counts as a row, since it moves with one of its layer."""
        return () if len(self.shape) == 1 or self.name.endswith("bias") else self.shape[-1:]

    def pick(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """llama.cpp's rows and columns, of values, codes or scales."""
        matrix = matrix[self.rows()] if self.rows else matrix
        return move_columns(matrix, self.columns()) if self.columns else matrix


def move_columns(matrix: NDArray[Any], columns: Indices) -> NDArray[Any]:
    """A column of `matrix` may stand for a group of them, which must stay together."""
    group = len(columns) // matrix.shape[1]
    return matrix.take(columns[::group] // group, 1)


def _change(tensor: Tensor, how: Callable[[NDArray[Any]], NDArray[Any]]) -> Deferred:
    shape = how(np.broadcast_to(np.int8(0), tensor.shape)).shape
    return Deferred(shape, tensor.dtype, lambda: how(read_tensor(tensor)))


def _change_parts(weight: Weight, axis: int, how: Callable[[NDArray[Any]], NDArray[Any]]) -> Weight:
    """`how` changes the leading axes, after which `axis` is the contracted one."""
    if not isinstance(weight, Coded):
        return _change(weight, how)
    codes, scale = _change(weight.codes, how), _change(weight.scale, how)
    return replace(weight, axes=(axis,), codes=codes, scale=scale)


def as_matrix(weight: Weight, link: Link) -> Weight:
    """A layer of transformers' as [out, in], with its experts one below another. Reads nothing."""
    if len(link.shape) == 2:
        return transpose(weight) if link.is_transposed else weight
    if isinstance(weight, Coded) and weight.axes != (1 if link.is_transposed else 2,):
        weight = Deferred(weight.shape, np.dtype(np.float32), weight.dequantize)
    leading = (link.whole or link.shape)[:2]

    def flatten(part: NDArray[Any]) -> NDArray[Any]:
        part = part.swapaxes(1, 2) if link.is_transposed else part
        spread = np.broadcast_to(part, leading + part.shape[2:])
        return spread.reshape(math.prod(leading), *part.shape[2:])

    return _change_parts(weight, 1, flatten)


def from_matrix(weight: Weight, link: Link) -> Weight:
    """The inverse of `as_matrix`."""
    if len(link.shape) == 2:
        return transpose(weight) if link.is_transposed else weight

    def stack(part: NDArray[Any]) -> NDArray[Any]:
        part = part.reshape(link.shape[0], -1, *part.shape[1:])
        return part.swapaxes(1, 2) if link.is_transposed else part

    return _change_parts(weight, 1 if link.is_transposed else 2, stack)
