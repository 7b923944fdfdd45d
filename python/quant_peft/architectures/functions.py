"""Exports a checkpoint's model for the engine, or for training. No weight is read."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from transformers import PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from quant_peft.architectures.attention import GROUPED_ATTENTION
from quant_peft.architectures.definition import compute_buffers, define_model, read_config
from quant_peft.architectures.paging import STATE_GROUP, LayerTensors, name_group
from quant_peft.architectures.rotary import name_length
from quant_peft.architectures.step import Pass, Step
from quant_peft.architectures.weights import bind_weights, list_layers, untie
from quant_peft.checkpoints.checkpoint import StoredTensor
from quant_peft.checkpoints.layers import Layer, name_copy
from quant_peft.errors import CompileError, Error
from quant_peft.from_torch.modules import Stored, export
from quant_peft.from_torch.shortcuts import Shortcuts
from quant_peft.from_torch.text import quote


@contextlib.contextmanager
def _naming_the_architecture(name: str, config: dict[str, Any]) -> Iterator[None]:
    """Whatever keeps transformers or PyTorch from defining or tracing a model is a refusal."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error | OSError) and not isinstance(error, CompileError):
            raise
        kind = config.get("model_type")
        cause = str(error).strip() or type(error).__name__
        raise Error(f"cannot compile {name}, a '{kind}' model: {cause}") from error


Groups = dict[str, dict[str, LayerTensors]]
"""A cache, by group and by layer."""
_CACHE_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
}


def _make_inputs(step: Step, cache: Groups, sequences: int, device: str) -> dict[str, Any]:
    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(sequences, *shape, dtype=torch.int32, device=device)

    pages = {group: integers(3) for group in map(name_group, step.windows)}
    pages |= {STATE_GROUP: integers(1)} if STATE_GROUP in cache else {}
    inputs: dict[str, Any] = {"tokens": integers(5), "start": integers()}
    inputs["wanted"] = torch.zeros(4, dtype=torch.int32, device=device)
    inputs |= {"pages": pages, "cache": cache}
    return inputs | ({"length": {name: integers()}} if (name := name_length(step)) else {})


def _is_pluggable(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == GROUPED_ATTENTION


def _takes_positions(model: PreTrainedModel) -> bool:
    """Whether it can be told both where each token stands, and what that sees."""
    return _is_pluggable(model) and "position_ids" in inspect.signature(model.forward).parameters


def _check_past_is_kept(model: PreTrainedModel, step: Step, found: Groups) -> None:
    """A layer that keeps its past elsewhere would silently lose it."""
    config: Any = model.config.get_text_config(decoder=True)
    kinds = dict(enumerate(get_layer_types_and_kwargs(config)[0]))
    owners = len(step.updates) - getattr(config, "num_kv_shared_layers", 0)
    for number, updates in enumerate(step.updates):
        needs_none = number >= owners or kinds.get(number) == "dummy"
        if updates > 1 or not (updates or needs_none or str(number) in found.get(STATE_GROUP, {})):
            raise NotImplementedError("its layers do not each keep keys and values in the cache")


def _survey(model: PreTrainedModel, needs_mask: bool = False) -> tuple[Step, Groups]:
    """Finds the cache's shapes and windows by a dry run: each config spells them differently."""
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    step = Step(model, [None] * count, is_batched=False, needs_mask=needs_mask).eval()
    try:
        # Fake tensors tell transformers not to look at values.
        with FakeTensorMode(allow_non_fake_inputs=True), Shortcuts():
            found = step(**_make_inputs(step, {}, 1, "meta"))["cache"]
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        if not needs_mask and _takes_positions(model):
            return _survey(model, needs_mask=True)
        raise NotImplementedError(
            f"its shapes or branches depend on data ({error.func})"
        ) from error
    _check_past_is_kept(model, step, found)
    keys, windows = found.pop(name_group(None), {}), step.seen_windows
    # transformers makes one mask for all layers that have a window.
    if len(windows) == len(keys) and len({*windows.values()} - {None}) == 1:
        step.windows = [windows.get(number) for number in range(count)]
    for number, tensors in keys.items():
        found.setdefault(name_group(step.windows[int(number)]), {})[number] = tensors
    return step, found


def _export_step(step: Step, cache: Groups, stored: Stored) -> str:
    inputs = _make_inputs(step, cache, 2 if step.is_batched else 1, "cpu")
    rows = {0: "sequences"} if step.is_batched else {}
    shapes = {
        "tokens": rows | {1: "tokens"},
        "start": rows,
        "wanted": {0: "wanted"},
        "pages": {
            group: rows if group == STATE_GROUP else rows | {1: f"pages/{group}"}
            for group in inputs["pages"]
        },
        "cache": {
            group: {n: {name: {1: group} for name in layer} for n, layer in members.items()}
            for group, members in inputs["cache"].items()
        },
    }
    if "length" in inputs:
        shapes["length"] = dict.fromkeys(inputs["length"], rows)
    options: dict[str, Any] = {"donate": ["cache"], "stored": stored, "differentiable": False}
    exported = export(step, (), inputs, dynamic_shapes=shapes, **options)
    if narrowed := [axis.name for axis in exported.axes if axis.low > 1]:
        raise CompileError(f"its code takes another path if there is only one of its {narrowed[0]}")
    return exported.text


def _make_pages(layer: LayerTensors, dtype: torch.dtype) -> LayerTensors:
    pages = {name: torch.empty(len(x), 7, *x.shape[2:], dtype=dtype) for name, x in layer.items()}
    if dtype == torch.int8:
        pages |= {f"{name}_step": torch.empty(*x.shape[:-1], 1) for name, x in pages.items()}
    return pages


class Architecture:
    """A model without its weights."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self._identity = name, config
        self._stored: Stored = {}
        with _naming_the_architecture(name, config):
            self._model = define_model(read_config(name, config))

    def export_step(
        self, cache_type: str = "f32", metadata: str = "", gives_best: bool = False
    ) -> str:
        """The MLIR of a function for any number of sequences, tokens and pages."""
        model = self._model
        dtype = _CACHE_TYPES[cache_type]
        with _naming_the_architecture(*self._identity):
            step, found = _survey(model)
            # A state adds up its roundings, so it stays in f32.
            layers = {
                group: {
                    number: _make_pages(layer, torch.float32 if group == STATE_GROUP else dtype)
                    for number, layer in members.items()
                }
                for group, members in found.items()
            }
            compute_buffers(model)
            # A model with its own attention has one position for all sequences.
            step.is_batched, step.gives_best = _is_pluggable(model), gives_best
            try:
                text = _export_step(step, layers, self._stored)
            except CompileError:
                if not step.is_batched:
                    raise
                step.is_batched = False
                text = _export_step(step, layers, self._stored)
        return f"module attributes {{quant_peft.metadata = {quote(metadata)}}} {{\n{text}}}\n"

    def export_pass(self, context: int | None, in_f32: bool = False) -> str:
        """The MLIR of a pass over the context. `in_f32` takes f32 weights, whatever is stored.

        Without a `context` it takes any length and, if the model can, several records at once.
        """
        stored = {
            name: (key, torch.float32 if in_f32 else dtype)
            for name, (key, dtype) in self._stored.items()
        }

        def export_with(*names: str) -> str:
            inputs = {name: torch.zeros(context or 5, dtype=torch.int32) for name in names}
            shapes = None if context else dict.fromkeys(names, ("tokens",))
            return export(module, (), inputs, stored=stored, dynamic_shapes=shapes).text

        with _naming_the_architecture(*self._identity):
            _survey(self._model)  # What cannot generate is not worth training.
            compute_buffers(self._model)
            module = Pass(self._model).eval()
            # Chunks of attention would not start anew with each record.
            kinds = getattr(self._model.config.get_text_config(decoder=True), "layer_types", None)
            is_chunked = "chunked_attention" in (kinds or ())
            if context is None and _takes_positions(self._model) and not is_chunked:
                with contextlib.suppress(CompileError):
                    return export_with("tokens", "positions")
            return export_with("tokens")


class Exporter(Architecture):
    """Its functions take the weights under the names and types that a checkpoint has."""

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        tensors: Mapping[str, StoredTensor],
        copied: Sequence[str] = (),
    ) -> None:
        """The `copied` parameters are arguments of their own, in f32."""
        super().__init__(name, config)
        model = self._model
        with _naming_the_architecture(*self._identity):
            weights = bind_weights(model, name, tensors)
            self.layers: list[Layer] = list_layers(model, weights)
            self.parameters = {key: stored for key, (stored, _) in weights.items()}
            """The stored name of each. Tied ones have the same."""
            for key in copied:
                untie(model, key)
                weights[key] = name_copy(key), torch.float32
            tables = model.get_input_embeddings(), model.get_output_embeddings()
        self._stored = {f"{type(model).__name__}.{name}": at for name, at in weights.items()}
        self.table_layers = [
            name.rpartition(".")[2] for name, module in model.named_modules() if module in tables
        ]
        """The names of the modules that hold the vocabulary table."""
