"""The settings for choosing each next token: the caller's, or else the model's."""

import dataclasses
import math
import secrets
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quant_peft.errors import Error

NEUTRAL = {
    "top_p": 1.0,
    "min_p": 0.0,
    "repeat_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
OUR_DEFAULTS = {"temperature": 0.7, "top_k": 40}
"""For the answers of a model that says nothing of sampling. Greedy text tends to repeat itself."""
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50}
_FILTERS = "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"
_NOT_FOLLOWED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "top_h", "dola_layers", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "token_healing")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
}
"""transformers' other settings, each with the value at which it does nothing."""


def _list_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    known = {*NEUTRAL, *OUR_DEFAULTS} - {"repeat_penalty", "presence_penalty"}
    return {key: value for key, value in config.items() if key in known and value is not None}


def _is_silent(config: Mapping[str, Any]) -> bool:
    return not _list_settings(config) and config.get("do_sample") is None


def suit_plain_text(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An open-ended text falls into loops at the temperature that suits an answer."""
    return {**config, "do_sample": True} if _is_silent(config) else config


@dataclass(frozen=True)
class Sampling:
    """What is None follows the model's generation_config.json. Penalties apply first, then the
    temperature, and then the filters in their order here."""

    temperature: float | None = None
    """0 takes the likeliest token."""
    top_k: int | None = None
    """Keeps so many of the likeliest tokens; 0 keeps all."""
    top_p: float | None = None
    """Keeps the fewest tokens whose probabilities add up to this."""
    min_p: float | None = None
    """Keeps the tokens that have at least this share of the largest probability."""
    repeat_penalty: float | None = None
    """Taken from a token's logit for each time that it was generated."""
    seed: int | None = None
    """By default a fresh one."""
    # These are as in transformers.
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    presence_penalty: float | None = None
    """Taken once from the logit of each token that was generated."""

    def __post_init__(self) -> None:
        for names, is_valid, requirement in (
            ("temperature", lambda x: 0 <= x < math.inf, "finite and not negative"),
            ("top_k seed no_repeat_ngram_size", lambda x: x >= 0, "0 or more"),
            ("top_p typical_p", lambda x: 0 < x <= 1, "above 0 and at most 1"),
            ("min_p epsilon_cutoff eta_cutoff", lambda x: 0 <= x <= 1, "from 0 to 1"),
            ("repeat_penalty presence_penalty", math.isfinite, "finite"),
            ("repetition_penalty", lambda x: 0 < x < math.inf, "finite and positive"),
        ):
            for name in names.split():
                if (value := getattr(self, name)) is not None and not is_valid(value):
                    raise ValueError(f"{name} must be {requirement}, not {value}")

    def complete(self, config: Mapping[str, Any]) -> "Sampling":
        """With nothing left at None. `config` holds the settings of a GenerationConfig."""
        given = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        models = _list_settings(config)
        if _is_silent(config):
            models = dict(OUR_DEFAULTS)
        elif not config.get("do_sample") and not any(name in given for name in _FILTERS):
            models["temperature"] = 0.0
        if models.get("top_k") == -1:  # As servers spell it.
            models["top_k"] = 0
        defaults: dict[str, Any] = {"seed": secrets.randbits(32)} | NEUTRAL | _TRANSFORMERS_DEFAULTS
        try:
            return Sampling(**defaults | models | given)
        except (TypeError, ValueError) as error:
            raise Error(f"the model's generation_config.json is not valid: {error}") from error


def warn_of_other_settings(config: Mapping[str, Any], name: str) -> None:
    others = [key for key, idle in _NOT_FOLLOWED.items() if config.get(key) not in (None, idle)]
    if others := [key for key in others if config[key] is not False]:
        message = f"{name} asks for {', '.join(others)} when generating, which is not applied"
        warnings.warn(message, stacklevel=2)
