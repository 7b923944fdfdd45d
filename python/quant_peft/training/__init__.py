"""Fine-tuning on a quantized base. Gradients, the optimizer and merges are compiled code."""

from quant_peft.adapters.adapter import Adapter
from quant_peft.adapters.factors import Factors, lora_scale
from quant_peft.training.compilation import TrainingProgram, compile_training
from quant_peft.training.finetuning import Run, finetune
from quant_peft.training.history import Record
from quant_peft.training.merge_kernel import MergedWeight, merge_weight
from quant_peft.training.merging import LossyMergeError, MergedLayer, MergeReport, merge
from quant_peft.training.recipe import Recipe
from quant_peft.training.relora import pack_master, restart
from quant_peft.training.trainer import DivergenceError, Trainer, Update

__all__ = [
    "Adapter",
    "DivergenceError",
    "Factors",
    "LossyMergeError",
    "MergeReport",
    "MergedLayer",
    "MergedWeight",
    "Recipe",
    "Record",
    "Run",
    "Trainer",
    "TrainingProgram",
    "Update",
    "compile_training",
    "finetune",
    "lora_scale",
    "merge",
    "merge_weight",
    "pack_master",
    "restart",
]
