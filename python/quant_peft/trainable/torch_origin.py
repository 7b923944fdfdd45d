"""What a PyTorch module says about how it is to be trained, and how PEFT will see it."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from quant_peft.checkpoints.layers import drop_routers, list_stacks
from quant_peft.query.rules import write_patterns
from quant_peft.trainable.model import Origin
from quant_peft.trainable.options import Training

_LOSSES = {
    "ForCausalLM": "ForCausalLM",
    "LMHeadModel": "ForCausalLM",
    "ForMaskedLM": "ForMaskedLM",
    "ForSequenceClassification": "ForSequenceClassification",
    "ForImageClassification": "ForSequenceClassification",
    "ForTokenClassification": "ForTokenClassification",
}
"""By the end of a class's name, transformers' function that computes its loss from its logits."""
_CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d


def _is_of_transformers(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("transformers"), "PreTrainedModel", ()))


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def _list_peft_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """PyTorch's own attention never calls its last layer, so PEFT's adapter there is idle."""
    attention = torch.nn.MultiheadAttention
    idle = {id(each.out_proj) for each in model.modules() if isinstance(each, attention)}
    return {
        name: module
        for name, module in model.named_modules()
        if (_is_linear(module) and id(module) not in idle)
        or isinstance(module, torch.nn.Embedding)
        or (isinstance(module, _CONVOLUTIONS) and module.groups == 1)
    }


def find_loss(model: Any) -> str | None:
    """If the loss can be computed outside, one compiled function both trains and predicts."""
    if not _is_of_transformers(model) or model.config.is_encoder_decoder:
        return None
    return next((kind for end, kind in _LOSSES.items() if type(model).__name__.endswith(end)), None)


def drop_labels(model: Any, example: Any) -> Any:
    if not find_loss(model) or not isinstance(example, Mapping):
        return example
    return {name: value for name, value in example.items() if name != "labels"}


def _list_new_heads(model: Any) -> list[str]:
    """The parameters that a task's class adds to its base. They start at random."""
    if not _is_of_transformers(model) or model.get_output_embeddings() is not None:
        return []
    inner = {id(parameter) for parameter in model.base_model.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) not in inner]


def _join(names: Sequence[str]) -> str:
    """One pattern, since a layer that the model never calls must not be an error."""
    return "|".join(f"({pattern})" for pattern in write_patterns(names))


def choose_defaults(model: torch.nn.Module, training: Training, chooses_heads: bool) -> Training:
    """Adapters go on linear layers and experts, but not on routers or a language model's head."""
    if training.lora is None:
        return training
    is_dora = training.lora.get("dora")
    if chooses_heads and (heads := _list_new_heads(model)):
        training = replace(training, patterns=[_join(heads)])
    head = model.get_output_embeddings() if _is_of_transformers(model) else None  # type: ignore[operator]
    modules = _list_peft_modules(model)
    linear = [name for name, each in modules.items() if _is_linear(each) and each is not head]
    convolutions = [name for name, each in modules.items() if isinstance(each, _CONVOLUTIONS)]
    # A model's only linear layer is its head.
    chosen = linear if len(linear) > 1 else linear + convolutions
    stacks = list_stacks(model)
    weights = [f"{name}.weight" for name in drop_routers(chosen, stacks)]
    weights += () if is_dora else stacks
    layers = {"layers": [_join(weights)]} if weights and all(chosen) else {}
    seed = int(torch.randint(1 << 62, ())) if training.seed is None else training.seed
    return replace(training, lora={"init": "peft", **layers, **(training.lora or {})}, seed=seed)


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """The model's own dropout is off, and its norms keep their statistics."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def _list_whole(model: torch.nn.Module, trained: set[str]) -> list[str]:
    """PEFT saves a module by copying it, which would untie it and needs all its tensors."""
    uses = [id(each) for _, each in model.named_parameters(remove_duplicate=False)]
    whole: list[str] = []
    for path, module in model.named_modules():
        own = {f"{path}.{name}": each for name, each in module.state_dict(keep_vars=True).items()}
        is_leaf = path and not module._modules
        if is_leaf and own.keys() <= trained and all(uses.count(id(x)) == 1 for x in own.values()):
            whole += own
    # PEFT would also copy any other module whose name ends in the same way.
    paths, modules = {name.rpartition(".")[0] for name in whole}, dict(model.named_modules())
    clashing = {x for x in paths if any(y.endswith(x) and y not in paths for y in modules)}
    return [name for name in whole if name.rpartition(".")[0] not in clashing]


def describe_origin(model: Any, trained: set[str], lora: Mapping[str, Any]) -> Origin:
    """`trained` are the names of the parameters that are trained whole."""
    modules, kind = _list_peft_modules(model), type(model)
    options = {
        "task_type": "CAUSAL_LM" if find_loss(model) == "ForCausalLM" else None,
        "use_rslora": lora.get("rslora", False),
        "lora_dropout": lora.get("dropout", 0.0),
        "fan_in_fan_out": any(type(each).__name__ == "Conv1D" for each in modules.values()),
    }
    config = None
    if _is_of_transformers(model):
        config = json.loads(model.config.to_json_string(use_diff=False))
        options["base_model_name_or_path"] = model.name_or_path or None
        options["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    windows = {
        name: [*each.weight.shape[1:]] if isinstance(each, _CONVOLUTIONS) else []
        for name, each in modules.items()
    }
    windows |= {name: [] for name in list_stacks(model)}
    whole = _list_whole(model, trained)
    return Origin((), False, kind.__name__, options, windows, whole, config, find_loss(model))
