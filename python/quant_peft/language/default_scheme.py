"""The scheme and the types of a language model for which none are named."""

import dataclasses
import math
from collections import Counter

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.language.options import CACHE_TYPES, CompileOptions
from quant_peft.support.progress import LOG

FOUR_BITS, SIX_BITS, EIGHT_BITS = "q4_0", "q6_k", "q8_0"
LARGE = 1_000_000_000
"""In weights. Rounding costs a model less the larger it is, and its size matters more."""
RULE = f"{FOUR_BITS} from a billion weights on, and {SIX_BITS} for a smaller model"


def choose_scheme(
    checkpoint: Checkpoint, options: CompileOptions, fine: str = SIX_BITS
) -> CompileOptions:
    """Names a scheme, and says why, unless the options, a budget or stored codes decide.

    `fine` is for a small model. At 5 bits, one of 135M has a KL divergence above 0.05.
    """
    if options.quantize is not None or options.budget is not None or checkpoint.is_quantized:
        return options
    weights = sum(math.prod(tensor.shape) for tensor in checkpoint.list_tensors().values())
    if weights < LARGE:
        scheme, other = fine, f"{FOUR_BITS} is smaller and faster"
        reason = "4 bits cost a model of under a billion too much accuracy"
    else:
        scheme, other = FOUR_BITS, f"{fine} is more accurate"
        reason = "a model of a billion or more stays usable at 4 bits"
    note = "Scheme: %s, because %s has %s weights, and %s (--quantize %s)"
    LOG.info(note, scheme, checkpoint.name, f"{weights:,}", reason, other)
    return dataclasses.replace(options, quantize=scheme)


def choose_types(checkpoint: Checkpoint, options: CompileOptions) -> CompileOptions:
    """On a GPU, a model in 16 bits computes in the type that it was made for."""
    counts: Counter[str] = Counter(f32=0)
    for tensor in checkpoint.list_tensors().values() if options.gpu else ():
        if (name := tensor.dtype.lower()) in CACHE_TYPES:
            counts[name] += math.prod(tensor.shape)
    if (own := max(counts, key=counts.__getitem__)) == "f32":
        return options
    return dataclasses.replace(
        options, activations=options.activations or own, cache_type=options.cache_type or own
    )
