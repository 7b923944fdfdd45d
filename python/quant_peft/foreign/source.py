"""A checkpoint as an exporter needs it."""

from dataclasses import dataclass
from typing import Any

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.layers import Layer
from quant_peft.errors import Error


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    config: dict[str, Any]
    """With transformers' defaults. Of a model that also takes images, it may be the text's part."""
    stored: dict[str, str]
    """The stored name of each parameter. Tied ones have the same."""
    layers: list[Layer]


def describe_source(checkpoint: Checkpoint) -> Source:
    # Importing PyTorch takes seconds, and only exporting needs it.
    from quant_peft.architectures.definition import define_model, read_config
    from quant_peft.architectures.weights import bind_weights, list_layers

    try:
        model = define_model(read_config(checkpoint.name, checkpoint.config))
        bound = bind_weights(model, checkpoint.name, checkpoint.list_tensors())
    except (Error, OSError):
        raise
    except Exception as error:  # Whatever keeps transformers from defining a model is a refusal.
        kind = checkpoint.config.get("model_type")
        raise Error(f"cannot export {checkpoint.name}, a '{kind}' model: {error}") from error
    stored = {name: at for name, (at, _) in bound.items()}
    layers = [layer for layer in list_layers(model, bound) if not layer.is_lookup]
    return Source(checkpoint, model.config.to_dict(), stored, layers)
