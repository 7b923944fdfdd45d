"""Calls the functions that `--train` compiles, and holds their state."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.runtime.capi import deferring_interruptions
from quant_peft.runtime.model import BoundCall, Function, Model, Parameter
from quant_peft.tensors.dlpack import to_numpy
from quant_peft.tensors.files import Deferred, read_tensor
from quant_peft.tensors.trees import flatten

_DROPOUT_KEY = "dropout_key"
_SUMS = "gradients/", "totals/"


class DivergenceError(Error):
    """A loss or a gradient is not finite."""


@dataclass(frozen=True)
class Update:
    loss: float
    """The mean over the step's targets, before the update."""
    gradient_norm: float
    """Before clipping."""
    learning_rate: float


def _conform(value: Any, wanted: Parameter) -> NDArray[Any]:
    """Integers may have any width, as long as their values fit."""
    array = to_numpy(value)
    if array.dtype != wanted.dtype and {array.dtype.kind, wanted.dtype.kind} <= {"i", "u"}:
        array, wide = array.astype(wanted.dtype), array
        if (array != wide).any():
            raise Error(f"'{wanted.name}' has values that {wanted.dtype} cannot hold")
    pairs = zip(array.shape, wanted.shape, strict=False)
    fits = array.ndim == len(wanted.shape) and all(to in (extent, -1) for extent, to in pairs)
    if array.dtype != wanted.dtype or not fits:
        shape = ", ".join("?" if extent < 0 else str(extent) for extent in wanted.shape)
        is_batch = array.dtype == wanted.dtype and array.shape[1:] == wanted.shape[1:]
        advice = "; for batches of any size, export the model with dynamic_shapes" * is_batch
        found = f"{array.dtype}{list(array.shape)}"
        raise Error(f"'{wanted.name}' is {found}, but must be {wanted.dtype}[{shape}]{advice}")
    return array


class Trainer:
    """Trains a model that was compiled with `train`. Its state stays where the kernels run.

    Adapters start as `seed` draws them. `weights` gives the first values of trained weights, by
    their names in the weights file. External weights must be bound first.
    """

    def __init__(
        self, model: Model, *, seed: int = 0, weights: Mapping[str, Any] | None = None
    ) -> None:
        if not {"accumulate", "update", "evaluate"} <= set(model.function_names):
            raise Error("the model was not compiled with --train")
        if not 0 <= seed < 1 << 64:
            raise ValueError(f"the seed must be from 0 to 2^64 - 1, not {seed}")
        self.model, self._seed, self._batches = model, seed, 0
        self._state = {
            p.name: model.upload(np.zeros(p.shape, p.dtype)) for p in model["update"].inputs
        }
        self.parameters = {
            name: array for name, array in self._state.items() if f"gradients/{name}" in self._state
        }
        """`adapters/LAYER/lora/a`, `adapters/LAYER/lora/b` and `weights/NAME`."""
        self._functions = {name: model[name] for name in ("accumulate", "evaluate")}
        self._update, self._calls = self._bind(model["update"]), dict[str, BoundCall]()
        self._draw_adapters(np.array(divmod(seed, 1 << 32), np.uint32))
        given = dict(flatten(weights or {})) | dict(flatten(weights or {}, "weights"))
        for name, array in self.parameters.items():
            if name.startswith("weights/") or name.endswith("/saved"):
                if name not in given:
                    raise Error(f"training needs the first value of '{name}'")
                array.write(to_numpy(given[name]).astype(array.dtype, copy=False))

    def _bind(self, function: Function, given: Mapping[str, Any] | None = None) -> BoundCall:
        arrays = {**self._state, **(given or {})}
        return function.bind({each.name: arrays[each.name] for each in function.inputs})

    def _make_key(self, purpose: str) -> NDArray[np.uint32]:
        """It depends on no history, so a resumed run draws what an unbroken one does."""
        digest = hashlib.sha256(f"{self._seed} {self.step} {purpose}".encode()).digest()
        return np.frombuffer(digest, "<u4", 2)

    def _draw_adapters(self, key: NDArray[np.uint32]) -> None:
        if "init_adapters" in self.model.function_names:
            call = self.model["init_adapters"].bind(key=key)
            call()
            for name, values in call.results.items():
                self._state[name].write(values)

    def _feed(self, name: str, inputs: Mapping[str, Any]) -> BoundCall:
        """A call of `accumulate` or `evaluate`. It is bound again only for other shapes."""
        given, function = dict(flatten(inputs)), self._functions[name]
        # There, `step` can only be an input of the model's own.
        wanted = {
            x.name: x for x in function.inputs if x.name not in self._state or x.name == "step"
        }
        if "labels" in given.keys() - wanted.keys() and "targets" not in given:
            given["targets"] = given.pop("labels")
        if "positions" in wanted.keys() - given.keys() and np.ndim(given.get("tokens", 0)) == 1:
            given["positions"] = np.arange(len(given["tokens"]))
        if _DROPOUT_KEY in wanted:
            given[_DROPOUT_KEY] = self._make_key(f"batch {self._batches}")
        for key in sorted(given.keys() ^ wanted.keys()):
            problem = "takes no input" if key in given else "needs the input"
            raise Error(f"the model {problem} '{key}'")
        arrays = {key: _conform(value, wanted[key]) for key, value in given.items()}
        call = self._calls.get(name)
        if call is None or any(call.inputs[key].shape != x.shape for key, x in arrays.items()):
            call = self._bind(function, {key: x.copy() for key, x in arrays.items()})
            self._calls[name] = call
        for key, array in arrays.items():
            call.inputs[key][...] = array
        return call

    def _drop_batches(self) -> None:
        self._batches = 0
        for name, array in self._state.items():
            if name.startswith(_SUMS):
                array.write(np.zeros(array.shape, array.dtype))

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return int(self._state["step"].read())

    def accumulate(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Adds a batch to the next update: the model's inputs, and `targets` or `labels`.

        If the call fails or is interrupted, the batches since the last update are dropped.
        """
        call = self._feed("accumulate", {**(inputs or {}), **named})
        try:
            call()
        except BaseException:
            self._drop_batches()  # The sums hold a part of this one.
            raise
        self._batches += 1

    def update(self) -> Update:
        """One step of AdamW. After a `DivergenceError` the state is spoilt; set an older one."""
        if not self._batches:
            raise Error("there is no batch to learn from; call accumulate first")
        self._batches = 0
        with deferring_interruptions():
            self._update()
        results = self._update.results
        done = Update(*(float(results[key]) for key in ("loss", "gradient_norm", "learning_rate")))
        for what, value in ("loss", done.loss), ("gradient's norm", done.gradient_norm):
            if not math.isfinite(value):
                raise DivergenceError(f"the {what} is {value} at step {self.step}")
        return done

    def evaluate(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> tuple[float, float]:
        """The sum of a batch's losses, without dropout, and their number."""
        sums = self._feed("evaluate", {**(inputs or {}), **named})()
        return float(sums["loss"]), float(sums["count"])

    def reset_adapters(self) -> None:
        """Draws them again and prunes their moments, as ReLoRA does once they are merged."""
        if "prune" not in self.model.function_names:
            raise Error("the model was compiled without restarts")
        with deferring_interruptions():
            self._draw_adapters(self._make_key("restart"))
            self._bind(self.model["prune"])()

    def get_state(self) -> dict[str, Deferred]:
        """The parameters, their moments and the step. Each is copied only when it is read."""
        if self._batches:
            raise Error("the state is whole only between steps; call update first")
        return {
            name: Deferred(array.shape, array.dtype, array.read)
            for name, array in self._state.items()
            if not name.startswith(_SUMS)
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes the arrays that `get_state` gave, and drops any batches of the current step."""
        self._drop_batches()
        for name in sorted(state.keys() ^ self.get_state().keys()):
            raise Error(f"the state {'has the unknown' if name in state else 'lacks'} '{name}'")
        for name, values in state.items():
            self._state[name].write(read_tensor(values))
