"""A language model that answers prompts."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.language.compilation import compile_checkpoint, load_checkpoint
from quant_peft.language.decoder import BatchDecoder, Decoder
from quant_peft.language.default_scheme import choose_scheme
from quant_peft.language.generation import Generation, finish_together
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.limits import Limits
from quant_peft.language.options import CompileOptions
from quant_peft.language.sampler import Sampler
from quant_peft.language.sampling import Sampling, suit_plain_text, warn_of_other_settings
from quant_peft.runtime.compiled import load
from quant_peft.runtime.model import Model

Prompt = str | Sequence[Mapping[str, Any]]
"""A text to continue, or messages with a `role` and a `content` to answer."""
MOST_TOKENS = 8192
"""Unless the caller or the model sets a limit. Some texts never end."""


def _as_list(strings: str | Sequence[str] | None) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings or ())


class LanguageModel:
    """A model from the hub or a folder. It is compiled, unless cached, when it first generates.

    `context` limits a prompt and its answer together. The default is the model's own limit.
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
        from quant_peft.checkpoints.chat import find_template
        from quant_peft.checkpoints.text import load_tokenizer

        self.tokenizer = load_tokenizer(self.checkpoint)
        self.has_chat_template = find_template(self.checkpoint) is not None
        options = options or CompileOptions()
        self._limits = Limits.of_checkpoint(self.checkpoint).narrow(context, options.sequences)
        self._options, self._threads = dataclasses.replace(options, sequences=1), threads
        self._adapter = Adapter.find(self.checkpoint)
        warn_of_other_settings(self.checkpoint.generation_config, self.checkpoint.name)
        self._loaded: dict[object, tuple[Model, dict[str, Any]]] = {}

    def encode(self, prompt: Prompt) -> list[int]:
        from quant_peft.checkpoints.chat import encode_chat
        from quant_peft.checkpoints.text import encode

        if isinstance(prompt, str):
            return encode(self.tokenizer, prompt)
        return encode_chat(self.checkpoint, self.tokenizer, prompt)

    def _load(self, adapter: Adapter | None) -> tuple[Model, dict[str, Any]]:
        """With the compiler's report, if there is an adapter to place by it."""
        self._options = choose_scheme(self.checkpoint, self._options)
        if adapter is None:
            return load_checkpoint(self.checkpoint, self._options, threads=self._threads), {}
        entry = compile_checkpoint(self.checkpoint, self._options, adapter=adapter)
        return load(entry.path, self._threads), entry.details["report"]

    def _prepare(self, adapter: Adapter | None) -> tuple[Model, dict[str, Any]]:
        """The model, and the adapter as its inputs."""
        adapter = adapter or self._adapter
        key = adapter and adapter.structure
        # Only one is kept, since each holds a copy of the weights. Another thread may replace it.
        model, report = self._loaded.get(key) or self._load(adapter)
        self._loaded = {key: (model, report)}
        return model, adapter.to_inputs(report) if adapter else {}

    def make_decoder(self, context: int | None = None, adapter: Adapter | None = None) -> Decoder:
        context = self._limits.context if context is None else context
        return Decoder(*self._prepare(adapter), context=context)

    def _plan(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None,
        tokens: int | None,
        stop: str | Sequence[str],
    ) -> list[Callable[[Decoder], Generation]]:
        """What starts each of `prompts` on a decoder."""
        from quant_peft.checkpoints.text import TextStream

        config, ends = self.checkpoint.generation_config, self.checkpoint.end_tokens
        stop = _as_list(stop) + _as_list(config.get("stop_strings"))
        if tokens is None:
            tokens = config.get("max_new_tokens") or MOST_TOKENS
        if tokens < 1:
            raise ValueError(f"tokens must be positive, not {tokens}")
        if "" in stop:
            raise ValueError("a stop string cannot be empty")
        encoded = [self.encode(prompt) for prompt in prompts]
        if not all(encoded):
            raise ValueError("the prompt is empty")
        longest, context = max(map(len, encoded)), self._limits.context
        if longest > context:
            raise ValueError(f"the prompt has {longest} tokens, and the context {context}")

        return [
            functools.partial(
                Generation,
                sampler=Sampler(
                    sampling or Sampling(),
                    suit_plain_text(config) if isinstance(prompt, str) else config,
                    ids,
                    ends,
                ),
                stream=TextStream(
                    self.tokenizer, stop, after=ids if isinstance(prompt, str) else ()
                ),
                prompt_tokens=ids,
                limit=tokens,
                end_tokens=ends,
            )
            for prompt, ids in zip(prompts, encoded, strict=True)
        ]

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        tokens: int | None = None,
        stop: str | Sequence[str] = (),
        adapter: Adapter | None = None,
    ) -> Generation:
        """Until the model ends the text, any of the strings `stop` comes, or it has `tokens`.

        An `adapter` takes the place of any that is part of the model.
        """
        (start,) = self._plan([prompt], sampling, tokens, stop)
        return start(self.make_decoder(adapter=adapter))

    def generate_all(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        tokens: int | None = None,
        stop: str | Sequence[str] = (),
        adapter: Adapter | None = None,
    ) -> list[Generation]:
        """Finishes a generation for each prompt, as many at once as the option `sequences` says."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list; `generate` takes a single one")
        if not (prompts := list(prompts)):
            return []
        starts = self._plan(prompts, sampling, tokens, stop)
        batch = BatchDecoder(*self._prepare(adapter), **dataclasses.asdict(self._limits))
        return finish_together(batch, starts)
