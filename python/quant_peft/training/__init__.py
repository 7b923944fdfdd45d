"""Fine-tuning on a quantized base. Gradients, the optimizer and merges are compiled code."""

from quant_peft.language.factors import lora_scale
from quant_peft.training.merge_kernel import MergedWeight, merge_weight
from quant_peft.training.trainer import DivergenceError, Trainer, Update

__all__ = ["DivergenceError", "MergedWeight", "Trainer", "Update", "lora_scale", "merge_weight"]
