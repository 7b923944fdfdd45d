"""Imports and exports whole models in other tools' formats, and keeps their codes as they are."""

from quant_peft.foreign.losses import InexactExportError
from quant_peft.formats.exporting import Exported, export_model
from quant_peft.formats.importing import Imported, import_weights
from quant_peft.formats.tuned import HeldOutLosses, LossyExportError

__all__ = [
    "Exported",
    "HeldOutLosses",
    "Imported",
    "InexactExportError",
    "LossyExportError",
    "export_model",
    "import_weights",
]
