"""The choices of /v1/completions."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.language.generation import Generation, TokenScore
from quant_peft.language.model import LanguageModel
from quant_peft.serving.bodies import CompletionBody
from quant_peft.serving.choices import (
    Choice,
    find_finish_reason,
    read_bias,
    read_sampling,
    to_finite,
)
from quant_peft.serving.jobs import Update
from quant_peft.serving.vocabulary import Vocabulary


class _TextChoice:
    def __init__(
        self, generation: Generation, body: CompletionBody, prompt: str, vocabulary: Vocabulary
    ) -> None:
        self.generation = generation
        self._body, self._prompt, self._vocabulary = body, prompt, vocabulary
        self._owes_echo = body.echo
        self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def _name_likeliest(self, score: TokenScore) -> dict[str, float]:
        """With the token itself. Where two tokens have one name, the likelier keeps it."""
        named: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            named.setdefault(self._vocabulary.spell(token)[0], to_finite(logprob))
        return named

    def _advance(self, token: int) -> int:
        """Returns where the token starts among the characters of all tokens."""
        start = self._offset
        self._offset += len(self._characters.decode(self._vocabulary.spell(token)[1]))
        return start

    def _describe_scores(self, unscored: Sequence[int], scores: Sequence[TokenScore]) -> Any:
        tokens = [*unscored, *(score.token for score in scores)]
        nothing = [None] * len(unscored)
        return {
            "tokens": [self._vocabulary.spell(token)[0] for token in tokens],
            "token_logprobs": [*nothing, *(to_finite(score.logprob) for score in scores)],
            "top_logprobs": [*nothing, *map(self._name_likeliest, scores)],
            "text_offset": list(map(self._advance, tokens)),
        }

    def describe_whole(self, update: Update) -> dict[str, Any]:
        text, scores, unscored = update.text, list(update.scores), []
        if self._owes_echo:
            self._owes_echo = False
            text, scores = self._prompt + text, self.generation.prompt_scores + scores
            unscored = self.generation.prompt_tokens[:1]
        # lm-eval takes the last entry for the generated token, so an end token needs one too.
        if update.stop_reason == "end" and self.generation.end_score is not None:
            scores.append(self.generation.end_score)
        logprobs = None if self._body.logprobs is None else self._describe_scores(unscored, scores)
        return {"text": text, "logprobs": logprobs, "finish_reason": find_finish_reason(update)}

    def describe_piece(self, update: Update) -> Iterator[dict[str, Any]]:
        if update.text or update.scores or update.stop_reason or self._owes_echo:
            yield self.describe_whole(update)


class Completions:
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary

    def count_choices(self, body: CompletionBody) -> int:
        return body.n * len(body.prompt)

    def _encode(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._vocabulary.check_characters(len(prompt))
            prompt = self._model.encode(prompt)
        self._vocabulary.check_tokens(len(prompt))
        return prompt

    def plan(self, body: CompletionBody, adapter: Adapter | None) -> list[Choice]:
        # The engine generates nothing only for a request that scores its prompt.
        scores_prompt = (body.echo and body.logprobs is not None) or body.max_tokens == 0
        choices: list[Choice] = []
        for prompt in body.prompt:
            tokens = self._encode(prompt)
            for index in range(body.n):
                generation = self._model.generate(
                    tokens,
                    read_sampling(body, index),
                    tokens=min(body.max_tokens, self._model.context),
                    stop=body.stop,
                    adapter=adapter,
                    is_answer=False,
                    logprobs=body.logprobs,
                    scores_prompt=scores_prompt,
                    bias=read_bias(body),
                )
                text = prompt if isinstance(prompt, str) else self._vocabulary.decode(tokens)
                choices.append(_TextChoice(generation, body, text, self._vocabulary))
        return choices
