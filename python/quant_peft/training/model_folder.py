"""Writes a model with new weights as a folder in the Hugging Face layout."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.support.files import write_text, write_texts
from quant_peft.tensors.codes import Weight, write_weights


def write_model(
    folder: Path, base: Checkpoint, weights: Mapping[str, Weight], **changes: Any
) -> Checkpoint:
    """Returns `base` with the new weights and config, which saves opening the folder.

    `changes` are to the config. That comes last, so a folder that has one is whole.
    """
    file = folder / "model.safetensors"
    write_weights(file, weights, {})
    write_texts(folder, base.read_side_files())
    config = base.config | changes
    config.pop("transformers_weights", None)  # It names the file of the base's weights.
    if "dtype" in changes:
        config.pop("torch_dtype", None)
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    written = copy.copy(base)
    written.config, written.weight_files = config, [file]
    written.adapter_folder = None
    vars(written).pop("is_quantized", None)
    return written
