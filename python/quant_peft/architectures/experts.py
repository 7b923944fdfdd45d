"""Experts as the compiler finds them, plugged into transformers' experts interface."""

import functools
from typing import Any

import torch
from torch.fx.traceback import annotate, preserve_node_meta
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

_PICKED_EXPERTS = "quant_peft"


def _project(
    module: Any, name: str, rows: torch.Tensor, chosen: torch.Tensor, is_input_first: bool
) -> torch.Tensor:
    """The matrices that it picks are never copied."""
    # Each stack is a layer of its own, whatever a checkpoint calls its tensor.
    with preserve_node_meta(), annotate({"module": f"{module.layer_path}.{name}"}):
        picked = getattr(module, name)[chosen]
        return (rows.unsqueeze(-2) @ (picked if is_input_first else picked.mT)).squeeze(-2)


def _mix(module: Any, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """`chosen` and `shares` are [token, choice]."""

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        y = _project(module, name, rows, chosen, module.is_transposed)
        return y + getattr(module, f"{name}_bias")[chosen] if module.has_bias else y

    if module.has_gate:
        inner = module._apply_gate(project(x.unsqueeze(1), "gate_up_proj"))
    else:
        inner = module.act_fn(project(x.unsqueeze(1), "up_proj"))
    y = project(inner, "down_proj")
    if module.has_post_expert_norm:
        y = module._apply_post_expert_norm(y.flatten(0, 1), chosen.flatten()).view_as(y)
    return (y * shares.unsqueeze(-1)).sum(1)


def _mix_llama4(block: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its own code runs every expert. The shares weigh their inputs."""
    x, experts = x.flatten(0, -2), block.experts
    _, logits = block.router(x)
    scores, chosen = logits.topk(block.top_k)
    rows = x.unsqueeze(1) * scores.sigmoid().unsqueeze(-1)
    gate, up = _project(experts, "gate_up_proj", rows, chosen, True).chunk(2, -1)
    y = _project(experts, "down_proj", up * experts.act_fn(gate), chosen, True)
    return block.shared_expert(x) + y.sum(1), logits


ExpertsInterface.register(_PICKED_EXPERTS, _mix)


def take_over_experts(model: PreTrainedModel) -> None:
    model.config._experts_implementation = _PICKED_EXPERTS
    for path, module in model.named_modules(prefix=type(model).__name__):
        vars(module)["layer_path"] = path
        if type(module).__name__ == "Llama4TextMoe":
            module.forward = functools.partial(_mix_llama4, module)
