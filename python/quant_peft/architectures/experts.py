"""Experts as the compiler finds them, plugged into transformers' experts interface."""

from typing import Any

import torch
from torch.fx.traceback import annotate, preserve_node_meta
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

_PICKED_EXPERTS = "quant_peft"


def _mix(module: Any, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """`chosen` and `shares` are [token, choice]. The matrices that it picks are never copied."""

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        # Each stack is a layer of its own, whatever a checkpoint calls its tensor.
        with preserve_node_meta(), annotate({"module": f"{module.layer_path}.{name}"}):
            picked = getattr(module, name)[chosen]
            y = (rows.unsqueeze(-2) @ (picked if module.is_transposed else picked.mT)).squeeze(-2)
        return y + getattr(module, f"{name}_bias")[chosen] if module.has_bias else y

    if module.has_gate:
        inner = module._apply_gate(project(x.unsqueeze(1), "gate_up_proj"))
    else:
        inner = module.act_fn(project(x.unsqueeze(1), "up_proj"))
    y = project(inner, "down_proj")
    if module.has_post_expert_norm:
        y = module._apply_post_expert_norm(y.flatten(0, 1), chosen.flatten()).view_as(y)
    return (y * shares.unsqueeze(-1)).sum(1)


ExpertsInterface.register(_PICKED_EXPERTS, _mix)


def take_over_experts(model: PreTrainedModel) -> None:
    model.config._experts_implementation = _PICKED_EXPERTS
    for path, module in model.named_modules(prefix=type(model).__name__):
        if hasattr(module, "has_gate"):
            vars(module)["layer_path"] = path
