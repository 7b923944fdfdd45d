"""A key-value cache in pages, as transformers' layers see it. The engine hands them out."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

PAGE_SIZE = 32
"""In positions. The attention kernels take as many keys at a time."""
LayerTensors = dict[str, torch.Tensor]
"""`k` and `v`, each as [head, page, position, feature]. A state has one page for a sequence.

In int8, `k_step` and `v_step` have one feature: what a code of 1 stands for."""
STATE_GROUP = "state"


def name_group(window: int | None) -> str:
    """Layers that see equally far back share a table of pages."""
    return "all" if window is None else f"last_{window}"


class Slots:
    """Where the sequences of a call have their keys, among the positions of all pages."""

    def __init__(
        self, table: torch.Tensor, start: torch.Tensor, tokens: int, window: int | None
    ) -> None:
        """`start` is a column. A row of `table` starts with the first page that is still seen."""
        self.first = torch.zeros_like(start)
        """The position at which that page starts."""
        if window is not None:
            self.first = (start - (window - 1)).clamp(min=0) // PAGE_SIZE * PAGE_SIZE

        def look_up(offsets: torch.Tensor) -> torch.Tensor:
            pages = table.long().gather(1, offsets // PAGE_SIZE)
            return pages * PAGE_SIZE + offsets % PAGE_SIZE

        earlier = start - self.first
        self.written = look_up(earlier + torch.arange(tokens, device=start.device))
        # A hidden key has a share of 0, which would not cancel an infinity that was left there.
        offsets = torch.arange(table.shape[1] * PAGE_SIZE, device=start.device)
        self.read = look_up(torch.minimum(offsets, earlier + (tokens - 1)))


class PagedLayer(CacheLayerMixin):
    """With no `tensors`, it makes some, which shows their shapes."""

    def __init__(
        self, tensors: LayerTensors, slots: Slots, start: torch.Tensor, is_sliding: bool
    ) -> None:
        super().__init__()
        self.tensors, self._slots, self._start = dict(tensors), slots, start
        self.is_sliding, self.is_initialized, self.updates = is_sliding, True, 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        for name, states in ("k", key_states), ("v", value_states):
            _, heads, _, features = states.shape
            self.tensors[name] = states.new_zeros(heads, 1, PAGE_SIZE, features)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.tensors:
            self.lazy_initialization(key_states, value_states)
        self.updates += 1
        return self._append("k", key_states), self._append("v", value_states)

    def _store(self, name: str, states: torch.Tensor) -> torch.Tensor:
        pages = self.tensors[name]
        rows = states.transpose(0, 1).to(pages.dtype)
        slots = torch.ops.aten.index_put(pages.flatten(1, 2), [None, self._slots.written], rows)
        self.tensors[name] = slots.view(pages.shape)
        return slots[:, self._slots.read].transpose(0, 1).to(states.dtype)

    def _append(self, name: str, states: torch.Tensor) -> torch.Tensor:
        if self.tensors[name].dtype != torch.int8:
            return self._store(name, states)
        step = states.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return self._store(name, (states / step).round()) * self._store(f"{name}_step", step)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.get_max_length(), self._slots.first.view(self._start.shape)

    def get_seq_length(self) -> Any:
        return self._start

    def get_max_length(self) -> int:
        return self._slots.read.shape[1]


class PagedCache(Cache):
    """With the states of recurrent layers. A layer that has none yet makes them."""

    def __init__(
        self,
        layers: Sequence[PagedLayer],
        states: dict[str, LayerTensors],
        table: torch.Tensor | None,
        start: torch.Tensor,
        expands_keys: bool,
    ) -> None:
        """`table` has each sequence's page of state.

        A model that `expands_keys` would expand its whole cache in each step. So the cache
        takes its keys only when they reach the attention.
        """
        super().__init__(layers=list(layers))
        self.states = {number: dict(tensors) for number, tensors in states.items()}
        self._pages = torch.zeros_like(start).view(-1) if table is None else table[:, 0].long()
        self._is_new, self._expands_keys = start.view(-1, 1, 1, 1) == 0, expands_keys
        self._attending: int | None = None
        self.recurring = -1
        """The layer that last asked for its state."""
        self.windows: dict[int, int | None] = {}
        """How far back each layer's mask lets it see. A config may say otherwise."""

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._attending = layer_idx
        return (
            (key_states, value_states)
            if self._expands_keys
            else super().update(key_states, value_states, layer_idx)
        )

    def attend(self, key: torch.Tensor, value: torch.Tensor, window: int | None) -> Any:
        """The keys and values for an attention, from those that the model has given it."""
        number, self._attending = self._attending, None
        if number is None:  # It shares those of an earlier layer.
            return key, value
        self.windows[number] = window
        return super().update(key, value, number) if self._expands_keys else (key, value)

    def read_state(self, layer: int, name: str, zeros: torch.Tensor) -> torch.Tensor:
        """Like `zeros`, which has the sequences first."""
        own = self.states.setdefault(str(layer), {})
        if name not in own:
            own[name] = zeros[:1].transpose(0, 1)
        return torch.where(self._is_new, 0, own[name][:, self._pages].transpose(0, 1))

    def write_state(self, layer: int, name: str, state: torch.Tensor) -> None:
        own = self.states[str(layer)]
        own[name] = torch.ops.aten.index_put(own[name], [None, self._pages], state.transpose(0, 1))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """With none, a layer takes its path for many tokens, where our recurrence reads it."""
        self.recurring = layer_idx

    def update_recurrent_state(self, recurrent_states: Any, *args: Any, **kwargs: Any) -> Any:
        if recurrent_states is not None:
            raise NotImplementedError("it has a recurrent layer of a kind of its own")

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("it has a convolution of a kind of its own")

    get_conv_state = update_conv_state
