"""Chooses each next token."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error


@dataclass(frozen=True)
class Sampling:
    """The repeat penalty applies first, and then the others in their order here."""

    temperature: float = 0.7
    """0 takes the likeliest token."""
    top_k: int = 40
    """Keeps so many of the likeliest tokens; 0 keeps all."""
    top_p: float = 1.0
    """Keeps the fewest tokens whose probabilities add up to this."""
    min_p: float = 0.0
    """Keeps the tokens that have at least this share of the largest probability."""
    repeat_penalty: float = 0.5
    """Taken from a token's logit for each time that it was generated."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, is_valid, requirement in (
            ("temperature", 0 <= self.temperature < math.inf, "finite and not negative"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repeat_penalty", math.isfinite(self.repeat_penalty), "finite"),
            ("seed", self.seed >= 0, "0 or more"),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {requirement}, not {getattr(self, name)}")


class Sampler:
    """The state of sampling for one sequence."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed)
        self._repeats: Counter[int] = Counter()

    def find_candidates(
        self, logits: NDArray[np.float32]
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may come next, and their log probabilities up to a constant."""
        sampling, logits = self._sampling, logits.copy()
        repeats = np.array(list(self._repeats.values()))
        logits[list(self._repeats)] -= sampling.repeat_penalty * repeats
        best = logits.argmax()
        if not np.isfinite(logits[best]):
            raise Error("the model's logits are not finite")
        if sampling.temperature == 0:
            return np.array([best]), np.zeros(1)

        count = min(sampling.top_k or len(logits), len(logits))
        tokens = np.argpartition(logits, -count)[-count:]
        with np.errstate(over="ignore"):
            scores = (logits[tokens].astype(np.float64) - logits[best]) / sampling.temperature
        shares = np.exp(scores)
        kept = shares >= sampling.min_p
        if sampling.top_p < 1:
            order = np.argsort(-scores)
            likelier = np.cumsum(shares[order]) - shares[order]
            kept[order] &= likelier < sampling.top_p * shares.sum()
        return tokens[kept], scores[kept]

    def choose(self, logits: NDArray[np.float32]) -> int:
        tokens, scores = self.find_candidates(logits)
        token = int(tokens[np.argmax(scores + self._random.gumbel(size=len(tokens)))])
        self._repeats[token] += 1
        return token
