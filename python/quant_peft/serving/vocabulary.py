"""Tokens as bytes, for grammars and for log-probabilities."""

import functools

import llguidance

from quant_peft.language.model import LanguageModel
from quant_peft.serving.api_error import ApiError


class Vocabulary:
    def __init__(self, model: LanguageModel) -> None:
        self._tokenizer, self._context = model.tokenizer, model.context
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._guide: llguidance.LLTokenizer | None = None
        self._problem = None if model.end_tokens else "it has no end token"
        size = max(model.vocabulary, self._tokenizer.get_vocab_size())
        try:
            ends = list(model.end_tokens) or None
            self._guide = llguidance.LLTokenizer(self._tokenizer.to_str(), size, ends)
        except ValueError as error:
            self._problem = f"llguidance cannot read its tokenizer: {error}"
        self.spell = functools.cache(self._spell)

    def get_guide(self) -> llguidance.LLTokenizer:
        if self._guide is None or self._problem:
            raise ApiError(f"this model cannot be held to a schema, because {self._problem}")
        return self._guide

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def find_tokens(self, *texts: str) -> list[int]:
        """Of those that are single tokens."""
        return [token for token in map(self._tokenizer.token_to_id, texts) if token is not None]

    def _spell(self, token: int) -> tuple[str, bytes]:
        """A token that holds part of a character is named by its bytes, as in OpenAI's answers."""
        spelt = self._guide.decode_bytes([token]) if self._guide else self.decode([token]).encode()
        try:
            return spelt.decode(), spelt
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt), spelt

    def check_characters(self, count: int) -> None:
        """Spares the seconds of tokenizing a text that cannot fit."""
        if count > self._context * self._longest_token:
            self._refuse_length(f"{count} characters")

    def check_tokens(self, count: int, unit: str = "tokens") -> None:
        """Another `unit` must take at least a token each."""
        if count > self._context:
            self._refuse_length(f"{count} {unit}")

    def _refuse_length(self, length: str) -> None:
        message = (
            f"the prompt has {length}, and the maximum context length is {self._context} tokens"
        )
        raise ApiError(message, code="context_length_exceeded")
