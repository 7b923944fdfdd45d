"""Experts as the compiler finds them, plugged into transformers' experts interface."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

PICKED_EXPERTS = "quant_peft"


def _mix(module: Any, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """`chosen` and `shares` are [token, choice]. The matrices that it picks are never copied."""

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        matrices = getattr(module, name)[chosen]
        y = (rows.unsqueeze(-2) @ (matrices if module.is_transposed else matrices.mT)).squeeze(-2)
        return y + getattr(module, f"{name}_bias")[chosen] if module.has_bias else y

    if module.has_gate:
        inner = module._apply_gate(project(x.unsqueeze(1), "gate_up_proj"))
    else:
        inner = module.act_fn(project(x.unsqueeze(1), "up_proj"))
    y = project(inner, "down_proj")
    if module.has_post_expert_norm:
        y = module._apply_post_expert_norm(y.flatten(0, 1), chosen.flatten()).view_as(y)
    return (y * shares.unsqueeze(-1)).sum(1)


ExpertsInterface.register(PICKED_EXPERTS, _mix)
