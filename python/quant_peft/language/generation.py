"""The loop that generates text."""

import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Literal

from quant_peft.language.decoder import BatchDecoder, Decoder
from quant_peft.language.sampler import Sampler
from quant_peft.support.progress import progress_bar

if TYPE_CHECKING:
    from quant_peft.checkpoints.text import TextStream


class Generation:
    """Iterate over it to generate the text piece by piece. Its attributes keep up."""

    def __init__(
        self,
        decoder: Decoder,
        sampler: Sampler,
        stream: "TextStream",
        prompt_tokens: list[int],
        limit: int,
        end_tokens: Collection[int],
    ) -> None:
        self.sampling = sampler.sampling
        """The settings that apply, with the seed."""
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        self.text = ""
        self.stop_reason: Literal["end", "stop", "tokens", "context"] | None = None
        self.prompt_seconds = self.decode_seconds = 0.0
        self._decoder, self._sampler, self._stream = decoder, sampler, stream
        self._limit, self._end_tokens = limit, end_tokens
        self._pieces = self._generate()

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        piece = next(filter(None, self._pieces))
        self.text += piece
        return piece

    def finish(self) -> str:
        """Generates what is left, and returns the whole text."""
        for _ in self:
            pass
        return self.text

    @property
    def prompt_rate(self) -> float | None:
        """In tokens per second."""
        return len(self.prompt_tokens) / self.prompt_seconds if self.prompt_seconds else None

    @property
    def decode_rate(self) -> float | None:
        """In tokens per second, with sampling. The first token comes with the prompt."""
        steps = len(self.tokens) - (self.stop_reason != "end")
        return steps / self.decode_seconds if self.decode_seconds else None

    def _read_prompt(self) -> int:
        """Returns the first token."""
        tokens = self.prompt_tokens
        with progress_bar("Reading the prompt", len(tokens), "token", delay=0.5) as advance:
            started = time.perf_counter()
            logits = self._decoder.feed(tokens, advance)
            self.prompt_seconds = time.perf_counter() - started
        return self._sampler.choose(logits)

    def _take(self, token: int) -> str:
        """Returns the text that `token` completes, and decides whether it is the last."""
        if token in self._end_tokens:
            self.stop_reason = "end"
            return self._stream.get_rest()
        self.tokens.append(token)
        piece = self._stream.add(token)
        if self._stream.has_stopped:
            self.stop_reason = "stop"
        elif len(self.tokens) == self._limit:
            self.stop_reason = "tokens"
        elif self._decoder.position == self._decoder.context:
            self.stop_reason = "context"
        return piece + self._stream.get_rest() if self.stop_reason else piece

    def explain_cut(self) -> str | None:
        """Why the text ends before the model ended it, if it does."""
        if self.stop_reason == "tokens":
            return f"the text is cut off at the limit of {self._limit} tokens"
        if self.stop_reason == "context":
            return f"the text is cut off because the context of {self._decoder.context} is full"
        return None

    def _generate(self) -> Iterator[str]:
        if self.stop_reason is None and not self.tokens:
            yield self._take(self._read_prompt())
        while self.stop_reason is None:
            started = time.perf_counter()
            token = self._sampler.choose(self._decoder.feed(self.tokens[-1:]))
            self.decode_seconds += time.perf_counter() - started
            yield self._take(token)


def finish_together(
    batch: BatchDecoder, starts: list[Callable[[Decoder], Generation]]
) -> list[Generation]:
    """A generation that ends hands its sequence to the next one."""
    started: list[Generation] = []
    running: dict[int, Generation] = {}

    while True:
        for place, decoder in enumerate(batch.sequences):
            while place not in running and len(started) < len(starts):
                decoder.position = 0
                started.append(generation := starts[len(started)](decoder))
                generation.text += generation._take(generation._read_prompt())
                if generation.stop_reason is None:
                    running[place] = generation
        if not running:
            return started
        began = time.perf_counter()
        places = range(len(batch.sequences))
        logits = batch.feed([running[p].tokens[-1] if p in running else None for p in places])
        chosen = {place: each._sampler.choose(logits[place]) for place, each in running.items()}
        seconds = time.perf_counter() - began
        for place, generation in running.items():
            generation.decode_seconds += seconds
            generation.text += generation._take(chosen[place])
        for place in [place for place, each in running.items() if each.stop_reason]:
            del running[place]
            batch.sequences[place].position = 0  # The others can use its pages.
