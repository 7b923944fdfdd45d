"""Our side of `bench/run serve`: the engine as the server drives it, but without HTTP."""

import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.language import CompileOptions, LanguageModel, Sampling
from quant_peft.language.generation import Generation, TokenScore
from quant_peft.language.model import Prompt
from serve_answers import Answer, Texts
from timing import THREADS

GREEDY = Sampling(temperature=0)


class OurServer:
    def __init__(
        self,
        model: str | Path,
        options: CompileOptions,
        drafts: bool,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        """With `adapters`, each client has its own."""
        self._model = LanguageModel(model, options, threads=THREADS, drafts=drafts)
        self._model.load(adapters)
        self._adapters = dict(enumerate(adapters))

    def _submit(
        self, prompts: Sequence[Prompt], tokens: int, may_end: bool, logprobs: int | None = None
    ) -> list[Generation]:
        bias = None if may_end else dict.fromkeys(self._model.end_tokens, -math.inf)
        start = functools.partial(self._model.generate, tokens=tokens, bias=bias, logprobs=logprobs)
        generations = [
            start(prompt, GREEDY, adapter=self._adapters.get(client))
            for client, prompt in enumerate(prompts)
        ]
        for generation in generations:
            generation.submit()
        return generations

    def answer(self, prompts: Sequence[Prompt], tokens: int, may_end: bool = False) -> list[Answer]:
        arrived = time.perf_counter()
        generations = self._submit(prompts, tokens, may_end)
        times: list[list[float]] = [[] for _ in prompts]
        while self._model.is_busy:
            self._model.step()
            now = time.perf_counter() - arrived
            for generation, own in zip(generations, times, strict=True):
                own += [now] * (len(generation.tokens) - len(own))
        return [
            Answer(each.tokens, own, each.cached_tokens, each.finish())
            for each, own in zip(generations, times, strict=True)
        ]

    def score(self, prompts: Texts, tokens: int, candidates: int) -> list[list[TokenScore]]:
        """The likeliest tokens at each place of each answer, with all clients in one batch."""
        generations = self._submit(prompts, tokens, False, candidates)
        for generation in generations:
            generation.finish()
        return [generation.scores for generation in generations]

    def compute_logits(self, prompts: Texts, answers: Texts) -> NDArray[np.float32]:
        """Those before each token of each answer, with each client alone and without the engine."""
        logits = []
        for client, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            decoder = self._model.make_decoder(adapter=self._adapters.get(client))
            pieces = prompt, *([token] for token in answer[:-1])
            logits.append([decoder.feed(piece).copy() for piece in pieces])
        return np.array(logits)
