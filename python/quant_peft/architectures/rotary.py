"""Rotary angles that depend on the length of the text: `longrope` and `dynamic` scaling."""

import functools
import inspect
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quant_peft.architectures.context import get_context


class _WithFrequencies:
    """A rotary module with other frequencies. transformers would write them into its buffer."""

    def __init__(self, module: torch.nn.Module, name: str, frequencies: torch.Tensor) -> None:
        self._module = module
        setattr(self, name, frequencies)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _list_varying(module: Any) -> dict[str | None, str]:
    """The kind of scaling, by the type of layer."""
    kinds = getattr(module, "rope_type", None) or {}
    kinds = kinds if isinstance(kinds, dict) else {None: kinds}
    return {layer: kind for layer, kind in kinds.items() if kind in ("longrope", "dynamic")}


def _find_limit(module: Any, layer_type: str | None) -> int:
    """The longest text that has the usual angles."""
    parameters = module.config.rope_parameters
    parameters = parameters[layer_type] if layer_type else parameters
    if parameters["rope_type"] == "longrope":
        return int(parameters["original_max_position_embeddings"])
    return int(module.config.max_position_embeddings)


def _rotate(
    module: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
) -> Any:
    forward, named = (
        inspect.unwrap(type(module).forward),
        {"layer_type": layer_type} if layer_type else {},
    )
    if (kind := _list_varying(module).get(layer_type)) is None:
        return forward(module, x, position_ids, **named)
    lengths, limit = get_context().lengths, _find_limit(module, layer_type)
    assert lengths is not None
    lengths, parameters = lengths.unsqueeze(-1), module.config.rope_parameters
    if "long_mscale" in parameters:  # Phi-MoE keeps its angles, and only scales them otherwise.
        angles = (position_ids.unsqueeze(-1) * module.inv_freq).repeat(1, 1, 2)
        scale = torch.where(lengths > limit, parameters["long_mscale"], parameters["short_mscale"])
        return angles.cos() * scale, angles.sin() * scale
    length = limit + 1 if kind == "longrope" else lengths
    long, _ = ROPE_INIT_FUNCTIONS[kind](module.config, x.device, seq_len=length, **named)
    name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
    frequencies = torch.where(lengths > limit, long, getattr(module, name))
    return forward(_WithFrequencies(module, name, frequencies), x, position_ids, **named)


def take_over_rotary(model: torch.nn.Module) -> None:
    for module in filter(_list_varying, model.modules()):
        if hasattr(module, "original_max_seq_len"):
            module.forward = functools.partial(_rotate, module)


def name_length(model: torch.nn.Module) -> str | None:
    """The input for the lengths, if the model needs them. It says where all keys change."""
    modules = [each for each in model.modules() if hasattr(each, "original_max_seq_len")]
    found = [(each, *item) for each in modules for item in _list_varying(each).items()]
    limits = {_find_limit(each, layer) for each, layer, kind in found if kind == "longrope"}
    if len(limits) > 1:
        raise NotImplementedError("its layers switch their rotary angles at different lengths")
    return f"switch_{limits.pop()}" if limits else "dynamic" if found else None
