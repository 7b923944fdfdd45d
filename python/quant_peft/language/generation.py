"""Generates text."""

import functools
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from quant_peft.language.adapter import Adapter
from quant_peft.language.compilation import choose_context, compile_checkpoint, load_checkpoint
from quant_peft.language.decoder import BatchDecoder, Decoder
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.options import CompileOptions
from quant_peft.language.progress import progress_bar
from quant_peft.language.sampling import Sampler, Sampling
from quant_peft.runtime import Model, load

if TYPE_CHECKING:
    from quant_peft.language.text import TextStream

Prompt = str | Sequence[Mapping[str, Any]]
"""A text to continue, or messages with a `role` and a `content` to answer."""
DEFAULT_TOKENS = 64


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
        tokens, window = self.prompt_tokens, self._decoder.window
        with progress_bar("Reading the prompt", len(tokens), "token", delay=0.5) as advance:
            started = time.perf_counter()
            for first in range(0, len(tokens), window):
                piece = tokens[first : first + window]
                logits = self._decoder.feed(piece)
                advance(len(piece))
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

    def _generate(self) -> Iterator[str]:
        if self.stop_reason is None:
            yield self._take(self._read_prompt())
        while self.stop_reason is None:
            started = time.perf_counter()
            token = self._sampler.choose(self._decoder.feed(self.tokens[-1:]))
            self.decode_seconds += time.perf_counter() - started
            yield self._take(token)


def _finish_together(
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
        running = {place: each for place, each in running.items() if each.stop_reason is None}


class LanguageModel:
    """A model from the hub or a folder. It is compiled, unless cached, when it first generates.

    Without a `context`, each generation takes one that just holds its prompt and its tokens.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: CompileOptions | None = None,
        *,
        revision: str | None = None,
        context: int | None = None,
        threads: int = 0,
    ) -> None:
        if threads < 0:
            raise ValueError(f"threads must be 0 or more, not {threads}")
        self.checkpoint = open_checkpoint(model, revision)
        # Opening has checked that the optional packages are there.
        from quant_peft.language.chat import find_template
        from quant_peft.language.text import load_tokenizer

        self.tokenizer = load_tokenizer(self.checkpoint)
        self.has_chat_template = find_template(self.checkpoint) is not None
        self._options, self._context, self._threads = options or CompileOptions(), context, threads
        self._loaded: dict[object, tuple[Model, dict[str, Any]]] = {}

    def encode(self, prompt: Prompt) -> list[int]:
        from quant_peft.language.chat import render_chat

        text = prompt if isinstance(prompt, str) else render_chat(self.checkpoint, prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError("the prompt is not valid UTF-8") from error
        # A template writes the special tokens itself.
        return self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids

    def _load(self, context: int, adapter: Adapter | None) -> tuple[Model, dict[str, Any]]:
        """With the compiler's report, if there is an adapter to place by it."""
        if adapter is None:
            return load_checkpoint(self.checkpoint, self._options, context, self._threads), {}
        entry = compile_checkpoint(self.checkpoint, self._options, context, adapter)
        return load(entry.path, self._threads), entry.details["report"]

    def _prepare(self, context: int, adapter: Adapter | None) -> tuple[Model, dict[str, Any]]:
        """The model, and the adapter as its inputs."""
        key = context, adapter and tuple(adapter.list_ranks())
        # Only one is kept, since each holds a copy of the weights. Another thread may replace it.
        model, report = self._loaded.get(key) or self._load(context, adapter)
        self._loaded = {key: (model, report)}
        return model, adapter.to_inputs(report) if adapter else {}

    def make_decoder(self, context: int, adapter: Adapter | None = None) -> Decoder:
        return Decoder(*self._prepare(context, adapter))

    def _plan(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None,
        tokens: int,
        stop: str | Sequence[str],
    ) -> tuple[int, list[Callable[[Decoder], Generation]]]:
        """A context that holds each of `prompts`, and what starts each on a decoder."""
        from quant_peft.language.text import TextStream

        stop = [stop] if isinstance(stop, str) else stop
        if tokens < 1:
            raise ValueError(f"tokens must be positive, not {tokens}")
        if "" in stop:
            raise ValueError("a stop string cannot be empty")
        encoded = [self.encode(prompt) for prompt in prompts]
        if not all(encoded):
            raise ValueError("the prompt is empty")
        longest, context = max(map(len, encoded)), self._context
        if context is None:
            context = choose_context(self.checkpoint, longest + tokens)
        if longest > context:
            raise ValueError(f"the prompt has {longest} tokens, and the context {context}")
        return context, [
            functools.partial(
                Generation,
                sampler=Sampler(sampling or Sampling()),
                stream=TextStream(
                    self.tokenizer, stop, after=ids if isinstance(prompt, str) else ()
                ),
                prompt_tokens=ids,
                limit=tokens,
                end_tokens=self.checkpoint.end_tokens,
            )
            for prompt, ids in zip(prompts, encoded, strict=True)
        ]

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        tokens: int = DEFAULT_TOKENS,
        stop: str | Sequence[str] = (),
        adapter: Adapter | None = None,
    ) -> Generation:
        """At most `tokens` tokens, which end before any of the strings `stop`."""
        context, (start,) = self._plan([prompt], sampling, tokens, stop)
        return start(self.make_decoder(context, adapter))

    def generate_all(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        tokens: int = DEFAULT_TOKENS,
        stop: str | Sequence[str] = (),
        adapter: Adapter | None = None,
    ) -> list[Generation]:
        """Finishes a generation for each prompt, as many at once as the option `sequences` says."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list; `generate` takes a single one")
        if not (prompts := list(prompts)):
            return []
        context, starts = self._plan(prompts, sampling, tokens, stop)
        if self._options.sequences > 1:
            return _finish_together(BatchDecoder(*self._prepare(context, adapter)), starts)
        decoder, finished = self.make_decoder(context, adapter), []
        for start in starts:
            decoder.position = 0
            finished.append(start(decoder))
            finished[-1].finish()
        return finished
