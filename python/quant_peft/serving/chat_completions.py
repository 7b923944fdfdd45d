"""The choices of /v1/chat/completions."""

import json
import secrets
import string
from collections.abc import Iterator
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.language.generation import Generation
from quant_peft.language.model import LanguageModel
from quant_peft.serving.answer_parser import THINK_CLOSER, THINK_OPENER, AnswerParser
from quant_peft.serving.bodies import ChatBody
from quant_peft.serving.call_formats import MISTRAL_MARKERS, Call
from quant_peft.serving.chat_prompt import ChatPrompter
from quant_peft.serving.choices import (
    Choice,
    find_finish_reason,
    read_bias,
    read_sampling,
    to_finite,
)
from quant_peft.serving.grammar import compile_mask
from quant_peft.serving.jobs import Update
from quant_peft.serving.vocabulary import Vocabulary


def _describe_call(call: Call) -> dict[str, Any]:
    # The id comes back in later turns, and Mistral's templates take only nine letters or digits.
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": name, "type": "function", "function": function}


class _ChatChoice:
    def __init__(
        self, generation: Generation, body: ChatBody, parser: AnswerParser, vocabulary: Vocabulary
    ) -> None:
        self.generation = generation
        self._body, self._parser, self._vocabulary = body, parser, vocabulary
        self._has_begun = False

    def _describe_token(self, token: int, logprob: float) -> dict[str, Any]:
        text, spelt = self._vocabulary.spell(token)
        return {"token": text, "logprob": to_finite(logprob), "bytes": list(spelt)}

    def _describe_scores(self, update: Update) -> dict[str, Any] | None:
        if not self._body.logprobs:
            return None
        content = [
            self._describe_token(score.token, score.logprob)
            | {"top_logprobs": [self._describe_token(*each) for each in score.top]}
            for score in update.scores
        ]
        return {"content": content, "refusal": None}

    def _parse(self, update: Update) -> tuple[dict[str, Any], str | None]:
        """The fields of the message that are not empty, and the reason to finish."""
        reason = find_finish_reason(update)
        parts = self._parser.add(update.text, is_last=reason is not None)
        calls = parts.calls if self._body.parallel_tool_calls else parts.calls[:1]
        fields = {
            "reasoning_content": parts.reasoning,
            "content": parts.content,
            "tool_calls": list(map(_describe_call, calls)),
        }
        reason = "tool_calls" if calls and reason == "stop" else reason
        return {name: value for name, value in fields.items() if value}, reason

    def describe_whole(self, update: Update) -> dict[str, Any]:
        fields, reason = self._parse(update)
        content = None if "tool_calls" in fields else ""
        message = {"role": "assistant", "content": content, "refusal": None} | fields
        scores = self._describe_scores(update)
        return {"message": message, "logprobs": scores, "finish_reason": reason}

    def describe_piece(self, update: Update) -> Iterator[dict[str, Any]]:
        empty: dict[str, Any] = {"delta": {}, "logprobs": None, "finish_reason": None}
        if not self._has_begun:
            self._has_begun = True
            yield empty | {"delta": {"role": "assistant", "content": ""}}
        fields, reason = self._parse(update)
        calls = fields.pop("tool_calls", [])
        if fields or update.scores:
            yield empty | {"delta": fields, "logprobs": self._describe_scores(update)}
        for index, call in enumerate(calls):
            yield empty | {"delta": {"tool_calls": [{"index": index, **call}]}}
        if reason is not None:
            yield empty | {"finish_reason": reason}


class ChatCompletions:
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._prompter = ChatPrompter(model, vocabulary)

    def count_choices(self, body: ChatBody) -> int:
        return body.n

    def plan(self, body: ChatBody, adapter: Adapter | None) -> list[Choice]:
        prompt = self._prompter.encode(body)
        self._vocabulary.check_tokens(len(prompt))
        format, thinking = self._prompter.call_format, self._prompter.find_thinking(prompt)
        mask = compile_mask(body, self._vocabulary, format, thinking)
        schemas = {function.name: function.parameters for function in body.list_functions()}
        markers = [THINK_OPENER, THINK_CLOSER]
        markers += [format.opener, format.closer, *MISTRAL_MARKERS] if schemas else []
        limit = body.max_completion_tokens or body.max_tokens

        def make_choice(index: int) -> Choice:
            generation = self._model.generate(
                prompt,
                read_sampling(body, index),
                tokens=limit and min(limit, self._model.context),
                stop=body.stop,
                adapter=adapter,
                is_answer=True,
                logprobs=body.top_logprobs if body.logprobs else None,
                bias=read_bias(body),
                mask=mask and mask.copy(),
                shown_tokens=self._vocabulary.find_tokens(*markers),
            )
            parser = AnswerParser(thinking == "opened", format if schemas else None, schemas)
            return _ChatChoice(generation, body, parser, self._vocabulary)

        return list(map(make_choice, range(body.n)))
