"""A compiled model with parameters that can be trained."""

import base64
import copy
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.adapters.factors import Factors
from quant_peft.errors import Error
from quant_peft.runtime import capi
from quant_peft.runtime.compiled import Compiled
from quant_peft.signatures.signature import Signature
from quant_peft.tensors.dlpack import to_numpy
from quant_peft.tensors.files import map_tensors, write_tensors
from quant_peft.tensors.trees import flatten, is_key, nest

METADATA_KEY = "quant_peft.Trainable"
DROPOUT_KEY, IS_TRAINING = "dropout_key", "is_training"


@dataclass(frozen=True)
class Origin:
    """What is remembered of the original model. Its fields are JSON."""

    fixed: Sequence[str] = ()
    """The inputs that came with the trained weights, but are no parameters."""
    takes_parameters: bool = False
    """Whether they are the model's own first argument."""
    class_name: str = "Model"
    peft_options: Mapping[str, Any] = field(default_factory=dict)
    peft_modules: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The modules and stacks that PEFT can adapt, each with its window if it is a convolution."""
    whole: Sequence[str] = ()
    """The parameters whose modules are trained whole."""
    config: Mapping[str, Any] | None = None
    """Of a model of transformers."""
    loss: str | None = None
    """The kind of loss that it computes if it is given `labels`."""


def name_in_tree(name: str) -> str:
    """From the name of an input to its path among `parameters`."""
    return name.removeprefix("weights/").removeprefix("variables/")


class Trainable(Compiled):
    """What `quant_peft.compile` gives for a JAX or Flax model with `lora` or `trainable`."""

    def __init__(
        self,
        handles: capi.Handles,
        signature: Signature,
        report: dict[str, Any],
        unflatten: Callable[[Sequence[Any]], Any] | None,
        values: Mapping[str, NDArray[Any]],
        origin: Origin,
    ) -> None:
        """`values` has one for each input that the model itself lacks, but those for dropout."""
        super().__init__(handles, signature, report, unflatten)
        self.origin = origin
        self._extras = [each.name for each in self["main"].inputs[len(signature.inputs) :]]
        self._fixed = {name: values[name] for name in origin.fixed}
        self._trained = [name for name in self._extras if name in values.keys() - {*origin.fixed}]
        self.parameters: Any = nest({name_in_tree(name): values[name] for name in self._trained})
        """A tree of the trained weights, as in the model's variables, and of the `adapters`."""

    def _gather(self, parameters: Any) -> dict[str, Any]:
        """By the names of the inputs."""
        given = dict(flatten(parameters))
        names = {name_in_tree(name): name for name in (*self._trained, *self._fixed)}
        for path in sorted(given.keys() - names.keys()):
            if not self.origin.takes_parameters:
                raise Error(f"'{path}' is not among the parameters that were compiled as trainable")
        for path in (name_in_tree(name) for name in self._trained):
            if path not in given:
                raise Error(f"the parameters lack '{path}'")
        return self._fixed | {name: given[path] for path, name in names.items() if path in given}

    def _order(self, values: Mapping[str, Any], key: Any, args: Any, kwargs: Any) -> list[Any]:
        """The inputs of the compiled function. There is dropout only with a `key`."""
        values = {**values, IS_TRAINING: np.array(key is not None)}
        values[DROPOUT_KEY] = np.zeros(2, np.uint32) if key is None else key
        return [*self._signature.order(args, kwargs), *(values[name] for name in self._extras)]

    def apply(self, parameters: Any, /, *args: Any, dropout_key: Any = None, **kwargs: Any) -> Any:
        """Calls the model with other `parameters`. This is the function to differentiate."""
        if is_key(dropout_key):
            import jax

            dropout_key = jax.random.key_data(dropout_key)
        # Trained weights are inputs in f32, whatever type the model has them in.
        values = {
            name: x if name.startswith("adapters/") or x.dtype.itemsize > 2 else x.astype("f4")
            for name, x in self._gather(parameters).items()
        }
        return self._unflatten(self._caller(self._order(values, dropout_key, args, kwargs)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.origin.takes_parameters:
            return self.apply(*args, **kwargs)
        return self.apply(self.parameters, *args, **kwargs)

    def insert(self, parameters: Any, original: Any) -> Any:
        """A copy of the `original` variables or NNX module, with the weights of `parameters`."""
        import jax

        nnx, trained = sys.modules.get("flax.nnx"), dict(flatten(parameters))
        if nnx and isinstance(original, nnx.Module):
            graph, state = nnx.split(original)
            nnx.replace_by_pure_dict(state, self.insert(parameters, nnx.to_pure_dict(state)))
            return nnx.merge(graph, state, copy=True)
        if any(name.startswith("adapters/") for name in self._trained):
            raise Error("the original model has no place for adapters; save this one instead")

        def choose(path: Any, leaf: Any) -> Any:
            own = trained.get(jax.tree_util.keystr(path, simple=True, separator="/"))
            return leaf if own is None else own.astype(leaf.dtype)

        return jax.tree.map_with_path(choose, original)

    def _read_values(self) -> dict[str, NDArray[Any]]:
        return {name: to_numpy(x) for name, x in self._gather(self.parameters).items()}

    def _rebuild(self, handles: capi.Handles) -> "Trainable":
        values = {name: array.copy() for name, array in self._read_values().items()}
        report = copy.deepcopy(self.report)
        return Trainable(handles, self._signature, report, self._unflatten, values, self.origin)

    def _describe(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            write_tensors(path := Path(scratch, "values"), self._read_values())
            values = base64.b64encode(path.read_bytes()).decode()
        (fields,) = super()._describe().values()
        return {METADATA_KEY: {**fields, "origin": vars(self.origin), "values": values}}

    @staticmethod
    def decode_values(text: str) -> dict[str, NDArray[Any]]:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "values")).write_bytes(base64.b64decode(text))
            return {name: np.array(tensor) for name, tensor in map_tensors([path]).items()}

    def get_adapter(self) -> Adapter:
        """The adapters and the fully trained weights, as they are now."""
        values, origin, layers = self._read_values(), self.origin, {}
        for site in self.report.get("adapters", []):
            name, factors = site["name"].replace("/", "."), Factors.of_site(site, values)
            if self._signature.framework == "torch":
                name = name if name in origin.peft_modules else site["layer"].replace("/", ".")
                if name not in origin.peft_modules:
                    raise Error(f"PEFT has no adapter for a layer such as '{site['name']}'")
                factors = replace(factors, window=tuple(origin.peft_modules[name]))
            layers[name] = factors
        if not layers:
            raise Error("the model has no adapter; its trained weights are among its parameters")
        trained = {name_in_tree(x): values[x] for x in self._trained if x.startswith("weights/")}
        saved = {name: trained.pop(name) for name in origin.whole if name in trained}
        options = dict(origin.peft_options)
        if self._signature.framework == "torch" and origin.config is None:
            # PEFT takes a list as the ends of names, and `0` is also the end of `1.0`.
            options["target_modules"] = "|".join(map(re.escape, sorted(layers)))
        return Adapter(layers, options, saved, trained)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapter: in PEFT's layout for a PyTorch model, and else in gemma.peft's."""
        self.get_adapter().save(folder, "peft" if self._signature.framework == "torch" else "gemma")

    def as_torch_module(self) -> NoReturn:
        raise Error("a JAX model with parameters is trained in JAX, through its apply()")
