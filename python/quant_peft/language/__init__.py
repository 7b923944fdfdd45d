"""Causal language models from the Hugging Face hub or a folder: compile them and generate text.

Only compiling imports PyTorch and transformers.
"""

from quant_peft.adapters.adapter import Adapter
from quant_peft.adapters.factors import Factors
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.language.compilation import compile_checkpoint, load_checkpoint
from quant_peft.language.decoder import BatchDecoder, Decoder
from quant_peft.language.generation import Generation, TokenScore
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.model import LanguageModel
from quant_peft.language.options import CompileOptions
from quant_peft.language.quantization import choose_rules, quantize_checkpoint
from quant_peft.language.sampling import Sampling
from quant_peft.support.cache import CacheEntry

__all__ = [
    "Adapter",
    "BatchDecoder",
    "CacheEntry",
    "Checkpoint",
    "CompileOptions",
    "Decoder",
    "Factors",
    "Generation",
    "LanguageModel",
    "Sampling",
    "TokenScore",
    "choose_rules",
    "compile_checkpoint",
    "load_checkpoint",
    "open_checkpoint",
    "quantize_checkpoint",
]
