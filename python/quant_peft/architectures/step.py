"""A transformers model as a function from tokens to logits, with a cache or without."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from quant_peft.architectures.context import Context, tracing_in
from quant_peft.architectures.paging import (
    STATE_GROUP,
    LayerTensors,
    PagedCache,
    PagedLayer,
    Slots,
    name_group,
)
from quant_peft.architectures.recurrence import replacing_recurrences
from quant_peft.architectures.rotary import name_length

_BEST_COUNT = 64
"""Enough for the usual top-k of 40 or 50."""


def _call_for_rows(model: Any, wanted: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """The logits of the `wanted` tokens, which are numbered through all sequences."""
    picks = []

    def pick(states: torch.Tensor) -> torch.Tensor:
        picks.append(states.flatten(0, 1)[wanted].unsqueeze(0))
        return picks[-1]

    with contextlib.ExitStack() as stack:
        if (head := model.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(lambda _, x: (pick(x[0]), *x[1:])))
        logits = model(**inputs, use_cache=True, return_dict=True).logits
    return (logits if picks else pick(logits)).squeeze(0)


class Step(torch.nn.Module):
    """Appends equally many tokens to each of some sequences. docs/generate.md has the signature."""

    def __init__(
        self,
        model: PreTrainedModel,
        windows: Sequence[int | None],
        is_batched: bool,
        needs_mask: bool,
    ) -> None:
        """`windows` says how far back each layer sees.

        A model that `needs_mask` would else make one whose length is the position, which is data.
        """
        super().__init__()
        self.windows, self.is_batched, self.needs_mask = windows, is_batched, needs_mask
        self.gives_best = False
        """Whether it also returns the largest logits, which spares a GPU from sending all."""
        self.updates: list[int] = []
        """How often each layer wrote keys to its cache in the last call."""
        self.seen_windows: dict[int, int | None] = {}
        """Those of the masks in that call."""
        self.model_name = type(model).__name__
        # The path of each layer starts with this name.
        self.add_module(self.model_name, model)

    def forward(
        self,
        tokens: torch.Tensor,
        start: torch.Tensor,
        wanted: torch.Tensor,
        pages: dict[str, torch.Tensor],
        cache: dict[str, dict[str, LayerTensors]],
        length: dict[str, torch.Tensor] | None = None,
    ) -> dict[str, Any]:
        count, start = tokens.shape[1], start.long().unsqueeze(1)
        slots = {
            window: Slots(pages[name_group(window)], start, count, window)
            for window in dict.fromkeys(self.windows)
        }
        inputs: dict[str, Any] = {"input_ids": tokens.long()}
        if self.is_batched or self.needs_mask:
            inputs["position_ids"] = start + torch.arange(count, device=start.device)
        if self.needs_mask:
            inputs["attention_mask"] = torch.ones_like(tokens, dtype=torch.bool)
        if not self.is_batched:
            start = start.view(())
        places = [(name_group(window), str(n)) for n, window in enumerate(self.windows)]
        layers = [
            PagedLayer(
                cache.get(group, {}).get(number, {}),
                slots[window],
                start,
                is_sliding=window is not None,
            )
            for (group, number), window in zip(places, self.windows, strict=True)
        ]
        model = self.get_submodule(self.model_name)
        expands_keys = any(hasattr(module, "expand_kv") for module in model.modules())
        paged = PagedCache(
            layers, cache.get(STATE_GROUP, {}), pages.get(STATE_GROUP), start, expands_keys
        )
        lengths = next(iter(length.values())).long().unsqueeze(1) if length else None
        with tracing_in(Context(paged, lengths=lengths)), replacing_recurrences(model):
            logits = _call_for_rows(model, wanted.long(), **inputs, cache=paged)
        if paged.layers != layers:
            raise NotImplementedError("it adds layers of its own to the cache")
        self.updates[:] = [layer.updates for layer in layers]
        self.seen_windows.update(paged.windows)
        updated = {STATE_GROUP: paged.states} if paged.states else {}
        for (group, number), layer in zip(places, layers, strict=True):
            if layer.tensors:
                updated.setdefault(group, {})[number] = layer.tensors
        results = {"logits": logits, "cache": updated}
        if self.gives_best:
            best, tokens = logits.topk(min(_BEST_COUNT, logits.shape[1]))
            results["best"] = {"logits": best, "tokens": tokens.int(), "total": logits.logsumexp(1)}
        return results


def _measure_records(tokens: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
    """For each token, the length of its record."""
    if positions is None:
        return (tokens >= 0).sum().view(1, 1)
    firsts = torch.arange(tokens.shape[0], device=tokens.device) - positions
    lengths = torch.zeros_like(firsts).index_put((firsts,), torch.ones_like(firsts), True)
    return lengths[firsts].unsqueeze(0)


class Pass(torch.nn.Module):
    """The logits after each token of one sequence. With `positions`, that holds several records.

    Without them, negative tokens pad its end.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model_name = type(model).__name__
        self.add_module(self.model_name, model)

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        ids = tokens.long().clamp(min=0).unsqueeze(0)
        # Without a mask, transformers looks for several sequences among the positions.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        if positions is not None:
            inputs["position_ids"] = positions.long().unsqueeze(0)
        model = self.get_submodule(self.model_name)
        lengths = _measure_records(tokens, positions) if name_length(model) else None
        with tracing_in(Context(None, positions, lengths)), replacing_recurrences(model):
            return {"logits": model(**inputs, use_cache=False, return_dict=True).logits.squeeze(0)}
