"""A trainable compiled model as a `torch.nn.Module`."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from quant_peft.adapters.adapter import Adapter
from quant_peft.runtime.torch_op import call_op, register
from quant_peft.trainable.model import DROPOUT_KEY, Trainable


def _name_in_module(name: str) -> str:
    return name.partition("/")[2].replace("/", ".")


def _compute_loss(kind: str, logits: Any, labels: Any, config: Any, **more: Any) -> Any:
    from transformers.loss.loss_utils import LOSS_MAPPING

    arguments = {"labels": labels, "config": config, "vocab_size": logits.shape[-1], **more}
    function: Any = LOSS_MAPPING[kind]
    return function(logits=logits, pooled_logits=logits, **arguments)


class TrainableModule(torch.nn.Module):
    """Its parameters are the adapters and the fully trained weights, under their modules' names."""

    def __init__(self, compiled: Trainable) -> None:
        super().__init__()
        self.compiled, self.report, origin = compiled, compiled.report, compiled.origin
        register(compiled._caller)
        self._places: dict[str, tuple[torch.nn.Module, str]] = {}
        for name, values in compiled._read_values().items():
            owner: torch.nn.Module = self
            *path, last = _name_in_module(name).split(".")
            for part in path:
                owner = owner._modules.setdefault(part, torch.nn.Module())  # type: ignore[assignment]
            if name in origin.fixed:
                owner._buffers[last] = torch.tensor(values)
            else:
                owner._parameters[last] = torch.nn.Parameter(torch.tensor(values))
            self._places[name] = owner, last
        # From now on the module's tensors are the only ones.
        compiled.parameters = self._view_parameters()
        if origin.config is not None:
            from transformers import PreTrainedConfig

            self.config = PreTrainedConfig.from_dict(dict(origin.config))
        self.accepts_loss_kwargs = origin.loss in ("ForCausalLM", "ForMaskedLM")
        """Tells transformers' `Trainer` to pass the number of a whole step's targets."""
        self.loss_type = origin.loss
        """Tells it whether the first label is one of those."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy has its own model."""
        super().__setstate__(state)
        register(self.compiled._caller)

    def _list_tensors(self) -> dict[str, Any]:
        """Not by `getattr`, since a module's name may be that of an attribute."""
        return {
            name: {**owner._parameters, **owner._buffers}[last]
            for name, (owner, last) in self._places.items()
        }

    def _view_parameters(self) -> dict[str, Any]:
        return {
            name.removeprefix("weights/"): x.detach() for name, x in self._list_tensors().items()
        }

    def _run(self, args: Any, kwargs: Mapping[str, Any]) -> Any:
        compiled, kwargs, more = self.compiled, dict(kwargs), {}
        labels = kwargs.pop("labels", None) if compiled.origin.loss else None
        if self.accepts_loss_kwargs:
            more["num_items_in_batch"] = kwargs.pop("num_items_in_batch", None)
        draws = self.training and DROPOUT_KEY in compiled._extras
        key = torch.randint(1 << 32, (2,)).to(torch.uint32) if draws else None
        inputs = compiled._order(self._list_tensors(), key, args, kwargs)
        tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]
        # The module may have been cast, and so may its inputs under `autocast`.
        wanted = (getattr(torch, each.dtype.name, None) for each in compiled["main"].inputs)
        tensors = [
            x.to(dtype)
            if dtype == torch.float32 and x.dtype in (torch.float16, torch.bfloat16)
            else x
            for x, dtype in zip(tensors, wanted, strict=True)
        ]
        output = compiled._unflatten(call_op(compiled._key, tensors))
        if labels is None or not compiled.origin.loss:
            return output
        loss = _compute_loss(compiled.origin.loss, output["logits"], labels, self.config, **more)
        return type(output)(loss=loss, **output)

    def _synchronize(self) -> Trainable:
        """Moving the module to a device has replaced its tensors."""
        self.compiled.parameters = self._view_parameters()
        return self.compiled

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """For transformers' `Trainer`. The backward pass always computes the forward one again."""

    activation_checkpointing_enable = gradient_checkpointing_enable

    def as_torch_module(self) -> "TrainableModule":
        return self

    def get_adapter(self) -> Adapter:
        return self._synchronize().get_adapter()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapters and the fully trained weights as a folder that PEFT loads."""
        self._synchronize().save_pretrained(folder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.qpf` file with the parameters as they are now, for `quant_peft.load`."""
        self._synchronize().save(path)


def make_module(compiled: Trainable) -> TrainableModule:
    """Its class names the model's arguments, by which transformers picks columns and labels."""
    signature, kinds = compiled._signature, inspect.Parameter
    names = [*signature.arguments, *(["labels"] if compiled.origin.loss else [])]
    parameters = [kinds("self", kinds.POSITIONAL_ONLY), kinds("args", kinds.VAR_POSITIONAL)]
    parameters += [
        kinds(name, kinds.KEYWORD_ONLY, default=None)
        for name in names
        if name.isidentifier() and name not in ("self", "args")
    ]

    def forward(self: TrainableModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    vars(forward)["__signature__"] = inspect.Signature(parameters)
    return type(compiled.origin.class_name, (TrainableModule,), {"forward": forward})(compiled)
