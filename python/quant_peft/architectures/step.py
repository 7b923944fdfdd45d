"""A transformers model as a function from tokens to logits, with a cache or without."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from quant_peft.architectures.attention import keeping_records_apart
from quant_peft.architectures.paging import LayerTensors, PagedLayer, Slots, name_group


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
        self.updates: list[int] = []
        """How often each layer wrote to its cache in the last call."""
        self.model_name = type(model).__name__
        # The path of each layer starts with this name.
        self.add_module(self.model_name, model)

    def forward(
        self,
        tokens: torch.Tensor,
        start: torch.Tensor,
        pages: dict[str, torch.Tensor],
        cache: dict[str, dict[str, LayerTensors]],
    ) -> dict[str, Any]:
        count, start = tokens.shape[1], start.long().unsqueeze(1)
        slots = {
            window: Slots(pages[name_group(window)], start, count, window)
            for window in dict.fromkeys(self.windows)
        }
        inputs: dict[str, Any] = {"input_ids": tokens.long(), "logits_to_keep": 1}
        if self.is_batched or self.needs_mask:
            inputs["position_ids"] = start + torch.arange(count, device=start.device)
        if self.needs_mask:
            inputs["attention_mask"] = torch.ones_like(tokens, dtype=torch.bool)
        if not self.is_batched:
            start = start.view(())
        places = [(name_group(window), str(n)) for n, window in enumerate(self.windows)]
        layers = [
            PagedLayer(cache[group][number], slots[window], start, is_sliding=window is not None)
            for (group, number), window in zip(places, self.windows, strict=True)
        ]
        logits = self.get_submodule(self.model_name)(
            **inputs, cache=Cache(layers=list(layers)), use_cache=True, return_dict=True
        ).logits
        self.updates[:] = [layer.updates for layer in layers]
        updated: dict[str, dict[str, LayerTensors]] = {group: {} for group in cache}
        for (group, number), layer in zip(places, layers, strict=True):
            updated[group][number] = layer.tensors
        return {"logits": logits[:, -1], "cache": updated}


class Pass(torch.nn.Module):
    """The logits after each token of one sequence. With `positions`, that holds several records."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model_name = type(model).__name__
        self.add_module(self.model_name, model)

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        ids = tokens.long().unsqueeze(0)
        # Without a mask, transformers looks for several sequences among the positions.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        if positions is not None:
            inputs["position_ids"] = positions.long().unsqueeze(0)
        with keeping_records_apart(positions):
            model = self.get_submodule(self.model_name)
            return {"logits": model(**inputs, use_cache=False, return_dict=True).logits.squeeze(0)}
