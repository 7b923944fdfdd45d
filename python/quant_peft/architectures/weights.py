"""Finds each of a model's parameters in its checkpoint."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quant_peft.checkpoints.checkpoint import StoredTensor
from quant_peft.checkpoints.conversions import check_is_unconverted, match_names
from quant_peft.checkpoints.layers import Layer, list_stacks
from quant_peft.errors import Error
from quant_peft.from_torch.modules import ViewName

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _match_names(model: PreTrainedModel, stored_names: list[str]) -> dict[str, str]:
    """From names in the model to names in the files, by transformers' rules for renaming."""
    matches = {}
    for match in match_names(model, stored_names):
        check_is_unconverted(match)
        matches[match.name] = match.stored
    return matches


def untie(model: PreTrainedModel, name: str) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    copy = torch.nn.Parameter(torch.empty_like(getattr(module, attribute)), requires_grad=False)
    setattr(module, attribute, copy)


def bind_weights(
    model: PreTrainedModel, model_name: str, tensors: Mapping[str, StoredTensor]
) -> dict[str, tuple[str, torch.dtype]]:
    """The stored name and type of each parameter. Unties those that are stored apart."""
    matches = _match_names(model, list(tensors))
    state = model.state_dict(keep_vars=True)
    stored_as: defaultdict[int, list[str]] = defaultdict(list)
    for name, stored in matches.items():
        stored_as[id(state[name])].append(stored)

    bound = {}
    for name, parameter in state.items():
        candidates = stored_as[id(parameter)]
        if not candidates:
            raise Error(f"{model_name} has no tensor '{name}'")
        stored = matches.get(name, candidates[0])
        tensor, shape = tensors[stored], tuple(parameter.shape)
        if tensor.dtype not in _FLOATS or tensor.shape != shape:
            raise Error(
                f"'{stored}' in {model_name} is {tensor.dtype}{list(tensor.shape)}, "
                f"but config.json calls for floats of the shape {list(shape)}"
            )
        # Their values may differ, and then transformers does not tie them either.
        if len(candidates) > 1:
            untie(model, name)
        key = ViewName(stored, tensor.view) if tensor.view else stored
        bound[name] = key, _FLOATS[tensor.dtype]
    return bound


def list_layers(model: PreTrainedModel, bound: dict[str, tuple[str, torch.dtype]]) -> list[Layer]:
    """With the lookups, and then the stacks of experts."""
    layers = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D | torch.nn.Embedding):
            own, axis = f"{name}.weight", int(isinstance(module, torch.nn.Linear))
            if own not in bound:
                continue
            stored, shape = bound[own][0], module.weight.shape
            others = [other for other, (at, _) in bound.items() if at == stored and other != own]
            is_head = module is model.get_output_embeddings()
            sizes, is_lookup = (
                (shape[axis], shape[1 - axis]),
                isinstance(module, torch.nn.Embedding),
            )
            layers.append(Layer(name, stored, axis, *sizes, is_head, others, is_lookup))
    for name, module in list_stacks(model).items():
        shape, axis = model.get_parameter(name).shape, 1 if module.is_transposed else 2
        block = model.get_submodule(name.rsplit(".", 2)[0])
        counts = [getattr(each, "top_k", None) for each in block.modules()]
        rows = next(filter(None, counts), getattr(module.config, "num_experts_per_tok", 1))
        sizes = shape[axis], shape[3 - axis]
        layers.append(Layer(name, bound[name][0], axis, *sizes, False, [], False, shape[0], rows))
    return layers
