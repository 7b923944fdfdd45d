"""Whether a run fits into memory."""

import bisect
import math
from collections.abc import Iterable

from quant_peft.checkpoints.layers import Layer
from quant_peft.errors import Error
from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.model import Model
from quant_peft.support.formatting import format_size
from quant_peft.support.memory import count_available_bytes
from quant_peft.training.recipe import Recipe
from quant_peft.training.windows import limit_call

_KEPT_BYTES = 1 << 30
"""Of activations. Up to this, or to a byte for each weight, speed counts for more."""


def should_recompute(layers: Iterable[Layer], tokens: int) -> bool:
    """A step keeps about one float for each input and output of a layer."""
    inner = [layer for layer in layers if not (layer.is_head or layer.is_lookup)]
    kept = 4 * tokens * sum(x.rows_per_token * (x.inputs + x.outputs) for x in inner)
    return kept > max(_KEPT_BYTES, sum(max(x.experts, 1) * x.inputs * x.outputs for x in inner))


def _count_step_bytes(model: Model, tokens: int) -> int:
    state = sum(math.prod(each.shape) * each.dtype.itemsize for each in model["update"].inputs)
    shapes = dict.fromkeys(("tokens", "positions", "targets"), (tokens,))
    arenas = (
        model[name].count_arena_bytes(shapes) for name in ("accumulate", "evaluate", "update")
    )
    return state + max(arenas)


def _measure_room(model: Model, wanted: int) -> int:
    """A GPU is asked by allocating, since that takes its memory at once."""
    if model.target != "cuda":
        return count_available_bytes()

    def fails(size: int) -> bool:
        try:
            DeviceArray(model, (size,), "u1")
        except Error:
            return True
        return False

    sizes = range(0, wanted, 1 << 20)
    return sizes[max(bisect.bisect(sizes, False, key=fails) - 1, 0)] if fails(wanted) else wanted


def fits(model: Model, tokens: int) -> bool:
    needed = _count_step_bytes(model, tokens)
    return needed <= _measure_room(model, needed)


def check_memory(model: Model, recipe: Recipe, tokens: int) -> None:
    """For calls of so many `tokens`, before any state is allocated."""
    needed = _count_step_bytes(model, tokens)
    if needed <= (room := _measure_room(model, needed)):
        return
    longest = bisect.bisect(
        range(1, tokens), room, key=lambda context: _count_step_bytes(model, limit_call(context))
    )
    if longest:
        remedies = [f"--context {longest} would fit"]
        remedies += [] if recipe.recompute else ["--recompute would allow several times that"]
    else:
        least = format_size(_count_step_bytes(model, limit_call(1)))
        smaller = "LoRA in place of qat" if recipe.method == "qat" else "a lower --rank"
        remedies = [f"even one token needs {least}, so use fewer --layers, or {smaller}"]
    raise Error(
        f"a training step on {tokens:,} tokens needs {format_size(needed)} of memory beside the "
        f"model, and {format_size(room)} is available; {', and '.join(remedies)}"
    )
