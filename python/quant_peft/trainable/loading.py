"""Loads any `.qpf` file as what it was saved from."""

import os
from typing import Any

from quant_peft.runtime import compiled
from quant_peft.signatures.signature import read_signature
from quant_peft.support.extras import require
from quant_peft.trainable.model import METADATA_KEY, Origin, Trainable


def suit_framework(trainable: Trainable) -> Any:
    """PyTorch trains modules."""
    if trainable._signature.framework != "torch":
        return trainable
    require("torch", "a trainable PyTorch model")
    from quant_peft.trainable.torch_module import make_module

    return make_module(trainable)


def load(path: str | os.PathLike[str], threads: int = 0) -> Any:
    """Loads a `.qpf` file, which holds machine code. 0 threads means one per usable CPU.

    It gives a `Model`. A file that the result of `compile` saved gives such a result again.
    """
    model = compiled.load(path, threads)

    def rebuild(fields: dict[str, Any]) -> Trainable:
        signature, origin = read_signature(fields["signature"]), Origin(**fields["origin"])
        values = Trainable.decode_values(fields["values"])
        return Trainable(model._handles, signature, fields["report"], None, values, origin)

    if (trainable := compiled.read_metadata(model, METADATA_KEY, rebuild)) is None:
        return model
    return suit_framework(trainable)
