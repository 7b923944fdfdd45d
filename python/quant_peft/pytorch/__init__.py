"""PyTorch modules as input to the compiler, by way of `torch.export`."""

from quant_peft.pytorch.exporter import Exported, export, save_weights

__all__ = ["Exported", "export", "save_weights"]
