"""The message that each error case must give.

They are keyed by a case's op and by a condition on its parameters and inputs, so that they also
apply to a folder of other cases with other names.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Refusal(NamedTuple):
    ops: str
    message: str
    """A regular expression."""
    condition: Callable
    """Takes the case's parameters and its inputs."""
    is_at_run_time: bool = False


def has_three_terms(params):
    return bool(re.fullmatch("[^,>]*,[^,>]*->[^>]*", params["einsum"]))


def has_partial_block(params, inputs):
    axis, shape = {"q4_0": -1, "q4_0_transpose": -2}.get(params["method"]), inputs["w"].shape
    return axis is not None and len(shape) >= -axis and shape[axis] % 32 != 0


def has_one_rank(inputs):
    return inputs["data"].ndim == inputs["indices"].ndim == inputs["updates"].ndim


def has_axis(params, inputs):
    rank = max(inputs["data"].ndim, 1)
    return -rank <= params["axis"] < rank


def exceeds_updates(_, inputs):
    indices, updates = inputs["indices"].shape, inputs["updates"].shape
    return has_one_rank(inputs) and np.greater(indices, updates).any()


def exceeds_data(params, inputs):
    if not (has_one_rank(inputs) and has_axis(params, inputs) and inputs["data"].ndim):
        return False
    is_longer = np.greater(inputs["indices"].shape, inputs["data"].shape)
    return np.delete(is_longer, params["axis"]).any()


def has_index_out_of_range(params, inputs):
    if not has_axis(params, inputs):
        return False
    extent, indices = np.atleast_1d(inputs["data"]).shape[params["axis"]], inputs["indices"]
    lowest = -extent if params["semantics"] == "onnx" else 0
    return ((indices < lowest) | (indices >= extent)).any()


REFUSALS = [
    Refusal(
        "lora_rewrite",
        "must have the form input,kernel->output",
        lambda params, _: not has_three_terms(params),
    ),
    Refusal(
        "lora_rewrite",
        r"may have '\.\.\.' only in both the input and the output",
        lambda params, _: has_three_terms(params) and re.search(r",.*\.\.\..*->", params["einsum"]),
    ),
    Refusal(
        "reset_optimizer",
        "Unknown prune_method '.*'; expected magnitude, random or reset",
        lambda params, _: params["method"] not in ("magnitude", "random", "reset"),
    ),
    Refusal(
        "magnitude_prune random_prune reset_optimizer",
        r"has ratio \S+, expected one in \[0, 1\]",
        lambda params, _: not 0 <= params["ratio"] <= 1,
    ),
    Refusal(
        "magnitude_prune",
        "cannot find a threshold in the empty",
        lambda _, inputs: inputs["x"].size == 0,
    ),
    Refusal(
        "quantize",
        r"cannot quantize along the empty axis \d",
        lambda params, inputs: any(
            extent == 0 and axis in params["reduce_axes"]
            for axis, extent in enumerate(inputs["w"].shape)
        ),
    ),
    Refusal("simulate", r"axis \d has extent \d+, expected a multiple of 32", has_partial_block),
    Refusal(
        "scatter",
        r"has indices of rank \d and updates of rank \d, expected the data's rank \d",
        lambda _, inputs: not has_one_rank(inputs),
    ),
    Refusal(
        "scatter",
        r"has axis -?\d+, expected one in \[-\d, \d\)",
        lambda params, inputs: not has_axis(params, inputs),
    ),
    Refusal("scatter", r"indices on axis \d, expected at most .* of the updates", exceeds_updates),
    Refusal("scatter", r"indices on axis \d, expected at most .* of the data", exceeds_data),
    Refusal(
        "scatter",
        r"'main' failed: 'quant_peft\.scatter' .* needs indices in .*, but one is out of range",
        has_index_out_of_range,
        is_at_run_time=True,
    ),
]


def list_refusals(case, inputs):
    """A case that breaks several rules may be refused for any of them."""
    rows = [x for x in REFUSALS if "error" in case and case["op"] in x.ops.split()]
    return [x for x in rows if x.condition(case["params"], inputs)]
