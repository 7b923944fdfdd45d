"""A model as Pallas kernels, which JAX itself compiles and runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import lax

from quant_peft.errors import Error
from quant_peft.signatures.results import Record, make_builder
from quant_peft.signatures.signature import Signature
from quant_peft.tensors.dlpack import to_numpy
from quant_peft.tensors.files import map_tensors


def _flatten(record: Record) -> tuple[Any, Any]:
    return tuple(dict.values(record)), tuple(dict.keys(record))


def _unflatten(names: Any, values: Any) -> Record:
    return Record(zip(names, values, strict=True))


jax.tree_util.register_pytree_node(Record, _flatten, _unflatten)


def _take(name: str, value: Any) -> Any:
    """JAX would cut a 64-bit integer to 32 bits without a word."""
    if isinstance(value, jax.Array):
        return value
    array = to_numpy(value)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and (array.astype(narrow) != array).any():
        raise Error(f"argument '{name}' has values that {narrow} cannot hold; set jax_enable_x64")
    return array


class PallasFunction:
    """A pure JAX function of packed weights and the model's inputs.

    A TPU runs its kernels natively, and any other device in Pallas's interpreter.
    """

    def __init__(
        self,
        source: Path,
        packed: Path,
        signature: Signature,
        report: dict[str, Any],
        unflatten: Callable[[Sequence[Any]], Any],
    ) -> None:
        self.source = source.read_text(encoding="utf-8")
        """The Python module that holds the kernels."""
        self.report = report
        """The layers and the kernels, as in the compiler's `--report`."""
        names: dict[str, Any] = {"__name__": "quant_peft_kernels"}
        exec(compile(self.source, "<quant_peft kernels>", "exec"), names)
        # A compilation may happen while JAX traces something else.
        with jax.ensure_compile_time_eval():
            self.weights: dict[str, jax.Array] = names["load_weights"](map_tensors([packed]))
            """The first argument of a call. Codes of four bits are `jnp.int4`."""
        main = names["FUNCTIONS"]["main"]
        self._run = jax.jit(
            functools.partial(
                lax.platform_dependent, tpu=main, default=functools.partial(main, interpret=True)
            )
        )
        self._signature = signature
        # JAX cannot look into the classes that a PyTorch model returns.
        is_torch = signature.framework == "torch"
        self._unflatten = make_builder(signature.results) if is_torch else unflatten

    def __call__(self, weights: Mapping[str, jax.Array], /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(weights, Mapping) or weights.keys() != self.weights.keys():
            raise TypeError("the first argument must be the function's packed `weights`")
        inputs = map(_take, self._signature.inputs, self._signature.order(args, kwargs))
        results = self._run(dict(weights), *inputs)
        return self._unflatten(results if isinstance(results, tuple) else [results])
