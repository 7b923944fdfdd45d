"""One text that the engine generates."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.errors import Error
from quant_peft.language.sampling import Sampling
from quant_peft.language.session import Session
from quant_peft.runtime import engine_capi
from quant_peft.runtime.engine_capi import Event, Kind, Request
from quant_peft.support.progress import progress_bar

if TYPE_CHECKING:
    from quant_peft.checkpoints.text import TextStream

Mask = Callable[[int | None, NDArray[np.uint32]], object]
"""Takes the token that was generated last, and sets a bit for each token that may come next."""
StopReason = Literal["end", "stop", "tokens", "context", "cancelled", "error"]
_REASONS: dict[int, StopReason] = {
    Kind.END: "end",
    Kind.LIMIT: "tokens",
    Kind.CONTEXT: "context",
    Kind.ERROR: "error",
}


class TokenScore(NamedTuple):
    """The model's own log-probabilities, before any setting for sampling."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens at that place."""


def _read_score(event: Event) -> TokenScore:
    top = [(each.token, each.log_probability) for each in event.top[: event.top_count]]
    return TokenScore(event.chosen.token, event.chosen.log_probability, top)


def _wrap_mask(mask: Mask, vocabulary: int, failures: list[BaseException]) -> Any:
    def fill(_: object, last: int, allowed: Any) -> bool:
        try:
            mask(None if last < 0 else last, np.ctypeslib.as_array(allowed, [-(-vocabulary // 32)]))
        except BaseException as error:  # It cannot pass through the engine.
            failures.append(error)
        return bool(failures)

    return engine_capi.Mask(fill)


class Generation:
    """Iterate over it to generate the text piece by piece. Its attributes keep up."""

    def __init__(
        self,
        session: Session,
        request: Request,
        sampling: Sampling,
        stream: "TextStream",
        adapter: Adapter | None,
        mask: Mask | None,
    ) -> None:
        self.sampling = sampling
        """The settings that apply, with the seed."""
        self.prompt_tokens: list[int] = request.prompt.data[: request.prompt.count]
        self.cached_tokens = 0
        """Those of the prompt that an earlier text had left in the cache."""
        self.tokens: list[int] = []
        self.text = ""
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        self.end_score: TokenScore | None = None
        """That of the end token, which is not among `tokens`."""
        self.stop_reason: StopReason | None = None
        self.error: str | None = None
        self.prompt_seconds = self.decode_seconds = 0.0
        self._session, self._request, self._adapter = session, request, adapter
        self._stream, self._untaken, self._read_tokens = stream, "", 0
        self._number: int | None = None
        self._is_submitted = False
        self._mask_failures: list[BaseException] = []
        if mask:
            request.sampling.mask = _wrap_mask(mask, session.vocabulary, self._mask_failures)

    def _resume(self) -> int:
        if self._number is None:
            self._number = self._session.submit(self._request, self._adapter, self)
        self._session.resume(self._number, self)
        return self._number

    def submit(self) -> None:
        """Lets every step of the model advance it, until it ends."""
        self._is_submitted = True
        if self.stop_reason is None:
            self._resume()

    def _end(self, reason: StopReason) -> None:
        self.stop_reason = reason
        if self._number is not None:
            self._session.end(self._number)
        self._untaken += self._stream.get_rest()

    def cancel(self) -> None:
        if self.stop_reason is None:
            self._end("cancelled")

    def _receive(self, event: Event, seconds: float) -> None:
        if self.tokens:
            self.decode_seconds += seconds
        else:
            self.prompt_seconds += seconds
            self.cached_tokens, self._read_tokens = event.cached_tokens, event.read_tokens
        if event.kind == Kind.TOKEN:
            self.tokens.append(event.chosen.token)
            if self._request.scores_tokens:
                self.scores.append(_read_score(event))
            self._untaken += self._stream.add(event.chosen.token)
            if self._stream.has_stopped:
                self._end("stop")
        elif event.kind == Kind.PROMPT_TOKEN:
            self.prompt_scores.append(_read_score(event))
        elif event.kind != Kind.PROGRESS:
            if event.kind == Kind.END and self._request.scores_tokens:
                self.end_score = _read_score(event)
            elif event.kind == Kind.ERROR:
                self.error = ": ".join([event.message.decode(), *map(str, self._mask_failures)])
            self._end(_REASONS[event.kind])

    def take_text(self) -> str:
        """What has become certain since the last time."""
        piece, self._untaken = self._untaken, ""
        self.text += piece
        return piece

    def _wait_for_text(self) -> None:
        with contextlib.ExitStack() as stack:
            if not self.tokens:
                bar = progress_bar("Reading the prompt", len(self.prompt_tokens), "token", 0.5)
                advance, shown = stack.enter_context(bar), 0
            number = self._resume()
            if not self._is_submitted:
                stack.callback(self._session.pause, number)
            while not self._untaken and self.stop_reason is None:
                self._session.step()
                if not self.tokens:
                    advance(self._read_tokens - shown)
                    shown = self._read_tokens

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if not self._untaken and self.stop_reason is None:
            self._wait_for_text()
        if piece := self.take_text():
            return piece
        if self._mask_failures:
            raise self._mask_failures[0]
        if self.error:
            raise Error(self.error)
        raise StopIteration

    def finish(self) -> str:
        """Generates what is left, and returns the whole text."""
        for _ in self:
            pass
        return self.text

    @property
    def prompt_rate(self) -> float | None:
        """In tokens per second, without those that were cached."""
        count = len(self.prompt_tokens) - self.cached_tokens
        return count / self.prompt_seconds if self.prompt_seconds else None

    @property
    def decode_rate(self) -> float | None:
        """In tokens per second, with sampling. The first token comes with the prompt."""
        steps = len(self.tokens) - (self.stop_reason != "end")
        return steps / self.decode_seconds if self.decode_seconds else None

    def explain_cut(self) -> str | None:
        """Why the text ends before the model ended it, if it does."""
        if self.stop_reason == "tokens":
            return f"the text is cut off at the limit of {self._request.limit} tokens"
        if self.stop_reason == "context":
            return f"the text is cut off because the context of {self._session.context} is full"
        return None
