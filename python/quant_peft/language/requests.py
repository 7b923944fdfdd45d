"""Spells settings for sampling as the engine takes them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from quant_peft.language.sampling import Sampling
from quant_peft.runtime import engine_capi
from quant_peft.runtime.engine_capi import Bias, Tokens

LARGEST_COUNT = (1 << 31) - 1
"""No text is longer, and no vocabulary larger."""


def _list_biases(config: Mapping[str, Any], ends: Sequence[int]) -> list[tuple[list[int], float]]:
    """Each applies to the last of its tokens, where the others have just come."""
    biases = [(list(tokens), bias) for tokens, bias in config.get("sequence_bias") or ()]
    words = (word for word in config.get("bad_words_ids") or () if word[1:] or word[0] not in ends)
    banned = [*words, *([token] for token in config.get("suppress_tokens") or ())]
    return biases + [(tokens, -math.inf) for tokens in banned]


def describe_sampling(
    sampling: Sampling,
    config: Mapping[str, Any],
    bias: Mapping[int, float],
    *,
    prompt_length: int,
    end_tokens: Sequence[int],
    vocabulary: int,
) -> engine_capi.Sampling:
    """`sampling` is complete. `config` holds the settings of a GenerationConfig."""
    for token, amount in bias.items():
        if not 0 <= token < vocabulary:
            raise ValueError(f"token {token} of the bias is outside the model's {vocabulary}")
        if not amount < math.inf:
            raise ValueError(f"the bias of token {token} is {amount}")
    biases = [each for each in _list_biases(config, end_tokens) if each[0][-1] < vocabulary]
    biases += [([token], amount) for token, amount in bias.items()]
    fields, new = dataclasses.asdict(sampling), config.get("min_new_tokens")
    fields["frequency_penalty"] = fields.pop("repeat_penalty")
    fields["min_length"] = (config.get("min_length") or 0) if new is None else prompt_length + new
    for name in "top_k", "no_repeat_ngram_size", "min_length":
        fields[name] = min(int(fields[name]), LARGEST_COUNT)
    return engine_capi.Sampling(
        biases=(Bias * len(biases))(*(Bias(Tokens.of(tokens), x) for tokens, x in biases)),
        bias_count=len(biases),
        banned_first=Tokens.of(config.get("begin_suppress_tokens") or ()),
        **fields,
    )
