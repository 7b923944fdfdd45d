"""How long and how many the sequences of a language model's file are, unless its caller says."""

import dataclasses
import json
from dataclasses import dataclass

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.runtime.compiled import read_metadata
from quant_peft.runtime.model import Model

KEY = "quant_peft.language"
UNLIMITED = (1 << 31) - 1
"""The context of a model that states none. Positions have 32 bits."""


@dataclass(frozen=True)
class Limits:
    context: int
    sequences: int = 1

    @staticmethod
    def of_checkpoint(checkpoint: Checkpoint) -> "Limits":
        return Limits(checkpoint.max_context or UNLIMITED)

    @staticmethod
    def read(model: Model) -> "Limits | None":
        """None unless the model has a cache in pages."""
        return read_metadata(
            model, KEY, lambda own: Limits(UNLIMITED).narrow(own["context"], own["sequences"])
        )

    def to_metadata(self) -> str:
        return json.dumps({KEY: dataclasses.asdict(self)})

    def narrow(self, context: int | None, sequences: int | None = None) -> "Limits":
        """Any number of sequences is possible, but no longer context."""
        context = self.context if context is None else context
        sequences = self.sequences if sequences is None else sequences
        if context < 1:
            raise ValueError(f"the context must be positive, not {context}")
        if context > self.context:
            most = self.context
            raise Error(f"the context is {context}, and the model has only {most} positions")
        if not isinstance(sequences, int) or sequences < 1:
            raise ValueError(f"sequences must be a positive integer, not {sequences!r}")
        return Limits(context, sequences)
