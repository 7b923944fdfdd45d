"""Reads and writes the quantized checkpoints of other tools, and keeps their codes as they are."""

from quant_peft.formats.exporting import Exported, export_model
from quant_peft.formats.importing import Imported, import_weights
from quant_peft.formats.losses import InexactExportError

__all__ = ["Exported", "Imported", "InexactExportError", "export_model", "import_weights"]
