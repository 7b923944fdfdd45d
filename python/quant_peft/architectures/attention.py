"""Attention as the compiler likes it, plugged into transformers' attention interface."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from quant_peft.architectures.context import get_context

GROUPED_ATTENTION = "quant_peft"


def _add_sink(
    key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """A last key and value of zeros, which every query sees."""
    key, value = (torch.cat([x, x.new_zeros(*x.shape[:2], 1, x.shape[3])], 2) for x in (key, value))
    return (
        key,
        value,
        torch.cat([mask, mask.new_full((*mask.shape[:3], 1), mask.dtype == torch.bool)], 3),
    )


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The heads that share keys form a group, where transformers would repeat the whole cache.

    `s_aux` has the score of each head's sink.
    """
    context = get_context()
    for name, other in others.items():
        if isinstance(other, torch.Tensor) and name != "position_ids":
            raise NotImplementedError(f"its attention takes '{name}'")
    if attention_mask is None or attention_mask.shape[1] != 1:
        raise NotImplementedError("its attention has no mask that all heads share")
    if context.positions is not None and not hasattr(attention_mask, "window"):
        raise NotImplementedError("it makes its own mask")
    if context.cache is not None:
        key, value = context.cache.attend(key, value, getattr(attention_mask, "window", None))
    if s_aux is not None:
        key, value, attention_mask = _add_sink(key, value, attention_mask)
    query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    # With the keys on the left, the compiler reads them in the order in which they are stored.
    scores = (key.unsqueeze(2) @ query.unflatten(1, (key.shape[1], -1)).mT).mT
    attention_mask = attention_mask.unsqueeze(1)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if s_aux is not None:
        is_sink = torch.arange(key.shape[2], device=key.device) == key.shape[2] - 1
        scores = scores + torch.where(is_sink, s_aux.view(key.shape[1], -1, 1, 1), 0)
    if attention_mask.dtype == torch.bool:
        scores = torch.where(attention_mask, scores, -torch.inf)
    else:
        scores = scores + attention_mask
    mixed = scores.softmax(-1) @ value.unsqueeze(2)
    return mixed.flatten(1, 2).transpose(1, 2).contiguous(), None


def _make_mask(**arguments: Any) -> torch.Tensor | None:
    """transformers' own boolean mask, windows included, and never left out as implied."""
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    starts, is_visible = arguments.get("q_offset"), arguments["mask_function"]
    if isinstance(starts, torch.Tensor):
        arguments.update(attention_mask=None)  # A step has no padding.
    if isinstance(starts, torch.Tensor) and starts.dim() == 2:
        # transformers has one pair of offsets for all sequences.
        shifts = [each[:, :, None, None] for each in (starts, arguments["kv_offset"])]

        def shift(sequence: Any, head: Any, query: Any, key: Any) -> Any:
            return is_visible(sequence, head, query + shifts[0], key + shifts[1])

        arguments.update(q_offset=0, kv_offset=0, mask_function=shift)
    if (positions := get_context().positions) is not None:

        def within_record(sequence: Any, head: Any, query: Any, key: Any) -> Any:
            own = positions[None, None, :, None]
            key = key.int() - (query.int() - own)
            return is_visible(sequence, head, own, key) & (key >= 0)

        arguments.update(attention_mask=None, mask_function=within_record)
    mask: Any = sdpa_mask(**arguments)
    mask.window = arguments.get("local_size")
    return mask


AttentionInterface.register(GROUPED_ATTENTION, _attend)
AttentionMaskInterface.register(GROUPED_ATTENTION, _make_mask)
