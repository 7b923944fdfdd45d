"""Recurrent layers as the compiler likes them, in place of the functions that models share."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.masking_utils import create_chunked_causal_mask

from quant_peft.architectures.context import get_context
from quant_peft.from_torch.converters.recurrences import recurrence


def _convolve(
    conv1d: torch.nn.Conv1d,
    hidden_states: torch.Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **_: Any,
) -> torch.Tensor:
    """A causal convolution of each channel, as a sum of shifted tokens."""
    x, taps = hidden_states.mT, conv1d.weight.squeeze(1).T
    (sequences, tokens, channels), reach = x.shape, (len(taps) - 1) * dilation
    name, positions = f"convolution{state_idx}", get_context().positions
    past = x.new_zeros(sequences, 1, reach, channels)
    if cache is not None and reach:
        past = cache.read_state(layer_idx, name, past)
    whole = torch.cat([past.squeeze(1), x], 1)
    if cache is not None and reach:
        cache.write_state(layer_idx, name, whole[:, tokens:].unsqueeze(1))
    y = x * taps[-1] if conv1d.bias is None else x * taps[-1] + conv1d.bias
    for number in range(len(taps) - 1):
        first = number * dilation
        earlier = whole[:, first : first + tokens]
        if positions is not None:
            earlier = torch.where(positions[:, None] >= reach - first, earlier, 0)
        y = y + earlier * taps[number]
    return (y if activation is None else ACT2FN[activation](y)).mT


def _recur(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    erasure: torch.Tensor | None = None,
) -> torch.Tensor:
    """Goes on from the state of the layer that last asked the cache for one."""
    context, (sequences, _, heads, features) = get_context(), value.shape
    query, key = (x.repeat_interleave(heads // x.shape[2], 2) for x in (query, key))
    if context.positions is not None:
        log_decay = torch.where(context.positions.view(-1, 1, 1, 1) > 0, log_decay, -torch.inf)
    state, cache = value.new_zeros(sequences, heads, key.shape[-1], features), context.cache
    if cache is not None:
        state = cache.read_state(cache.recurring, "recurrence", state)
    mixed: torch.Tensor
    mixed, state = recurrence(query, key, value, log_decay, state, erasure)
    if cache is not None:
        cache.write_state(cache.recurring, "recurrence", state)
    return mixed


def _follow_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """`g` has one logarithm for each head, or for each of its keys' features."""
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    log_decay = g[..., None] if g.dim() == 4 else g[..., None, None]
    return _recur(
        query * query.shape[-1] ** -0.5, key, value * beta[..., None], log_decay, beta
    ), None


def _scan_mamba2(
    module: Any,
    x: torch.Tensor,
    keys: torch.Tensor,
    queries: torch.Tensor,
    dt: torch.Tensor,
    cache: Any,
    **_: Any,
) -> torch.Tensor:
    if cache is not None:
        cache.get_recurrent_state(module.layer_idx)
    x = x.unflatten(-1, (module.num_heads, -1))
    keys, queries = (each.unflatten(-1, (module.n_groups, -1)) for each in (keys, queries))
    dt = functional.softplus(dt + module.dt_bias).clamp(*module.time_step_limit)[..., None]
    mixed = _recur(queries, keys, x * dt, -(dt * module.A_log.exp()[:, None])[..., None])
    return (mixed + x * module.D[:, None]).flatten(2)


def _scan_mamba(
    module: Any,
    x: torch.Tensor,
    dt: torch.Tensor,
    keys: torch.Tensor,
    queries: torch.Tensor,
    gate: torch.Tensor,
    cache: Any,
    **_: Any,
) -> torch.Tensor:
    """One head, whose every entry has a decay of its own."""
    if cache is not None:
        cache.get_recurrent_state(module.layer_idx)
    x, bias = x.mT, module.dt_proj.bias
    dt = functional.softplus(dt.mT if bias is None else dt.mT + bias)
    log_decay = -dt[:, :, None, None] * module.A_log.T.exp()
    mixed = _recur(queries[:, :, None], keys[:, :, None], (x * dt)[:, :, None], log_decay)
    return ((mixed.squeeze(2) + x * module.D) * functional.silu(gate.mT)).mT


_REPLACEMENTS = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _follow_delta_rule,
    "chunk_kimi_delta_attention": _follow_delta_rule,
    "mamba2_scan_forward": _scan_mamba2,
    "mamba_scan_forward": _scan_mamba,
    # Nothing is ever padded.
    "create_recurrent_attention_mask": lambda *_, **__: None,
    "create_chunked_causal_mask": lambda **given: create_chunked_causal_mask(
        **given | {"attention_mask": None, "position_ids": None}
    ),
}


def has_known_recurrence(definition: type) -> bool:
    return "causal_conv1d_forward" in vars(sys.modules[definition.__module__])


@contextlib.contextmanager
def replacing_recurrences(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in {type(module).__module__ for module in model.modules()}:
            known = vars(sys.modules[name])
            for key in _REPLACEMENTS.keys() & known.keys():
                stack.enter_context(mock.patch.object(sys.modules[name], key, _REPLACEMENTS[key]))
        yield
