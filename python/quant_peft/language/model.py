"""A language model that answers prompts."""

import operator
import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.language.decoder import Decoder
from quant_peft.language.generation import Generation, Mask
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.limits import Limits
from quant_peft.language.options import CompileOptions
from quant_peft.language.requests import LARGEST_COUNT, describe_sampling
from quant_peft.language.room import check_room
from quant_peft.language.sampling import Sampling, suit_plain_text, warn_of_other_settings
from quant_peft.language.session import Session, choose_cache_tokens
from quant_peft.language.sources import CheckpointSource, FileSource, Loaded
from quant_peft.language.standalone import Standalone, is_standalone
from quant_peft.runtime.engine_capi import Request, Tokens
from quant_peft.support.extras import require

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""A text to continue, or messages with a `role` and a `content` to answer, or tokens."""
MOST_TOKENS = 8192
"""Unless the caller or the model sets a limit. Some texts never end."""
_ANY_ADAPTER = "any"
"""The key of a session that has room for several."""


def _as_list(strings: str | Sequence[str] | None) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings or ())


def _is_tokens(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and len(prompt) > 0 and isinstance(prompt[0], Integral)


class LanguageModel:
    """A model from the hub, a folder or a file. It is compiled, unless cached, when first used.

    `context` limits a prompt and its answer together. The default is the model's own limit.
    `cache_tokens` limits all texts together; "auto" goes by the free memory.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: CompileOptions | None = None,
        *,
        revision: str | None = None,
        context: int | None = None,
        threads: int = 0,
        cache_tokens: int | Literal["auto"] | None = None,
        drafts: bool = True,
    ) -> None:
        if threads < 0:
            raise ValueError(f"threads must be 0 or more, not {threads}")
        is_count = isinstance(cache_tokens, int) and 0 < cache_tokens <= LARGEST_COUNT
        if not is_count and cache_tokens not in (None, "auto"):
            raise ValueError(
                f"cache_tokens must be from 1 to {LARGEST_COUNT}, not {cache_tokens!r}"
            )
        options = options or CompileOptions()
        self._text: Checkpoint | Standalone
        self._source: CheckpointSource | FileSource
        if is_standalone(model):
            require("text", "generating text")
            self._text = file = Standalone.load(model, threads)
            self._source, limits = FileSource(file, options, revision), file.limits
            self._adapter = None
        else:
            self._text = self.checkpoint = checkpoint = open_checkpoint(model, revision)
            self._source = CheckpointSource(checkpoint, options, threads)
            self._adapter, limits = Adapter.find(checkpoint), Limits.of_checkpoint(checkpoint)
        # Opening has checked that the optional packages are there.
        from quant_peft.checkpoints.chat import find_template
        from quant_peft.checkpoints.text import load_tokenizer

        self.name, self.end_tokens = self._text.name, self._text.end_tokens
        self.tokenizer, self.chat_template = load_tokenizer(self._text), find_template(self._text)
        self.has_chat_template = self.chat_template is not None
        self._limits = limits.narrow(context, options.sequences)
        self.context = self._limits.context
        self._cache_tokens, self._drafts = cache_tokens, drafts
        warn_of_other_settings(self._text.generation_config, self.name)
        self._loaded: tuple[object, Session] | None = None
        """Only one is kept, since each holds a copy of the weights."""
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        """With earlier ones that generations still use."""

    def encode(self, prompt: Prompt, **variables: Any) -> list[int]:
        """`variables`, such as `tools`, go to the chat template."""
        from quant_peft.checkpoints.chat import encode_chat
        from quant_peft.checkpoints.text import encode

        given: Any = prompt
        if isinstance(prompt, str):
            return encode(self.tokenizer, prompt)
        if _is_tokens(prompt):
            return list(map(operator.index, given))
        return encode_chat(self._text, self.tokenizer, given, **variables)

    def _start(self, key: object, loaded: Loaded) -> Session:
        tokens = self._cache_tokens or 0
        if isinstance(tokens, str):
            tokens = choose_cache_tokens(loaded[0], self._limits)
        session = Session(
            *loaded,
            context=self._limits.context,
            sequences=self._limits.sequences,
            cache_tokens=tokens,
            never_drafts=not self._drafts,
        )
        self._sessions.add(session)
        self._loaded, self.context = (key, session), session.context
        return session

    def _check_shares_base(self, adapter: Adapter) -> None:
        if self._source.changes_weights(adapter):
            raise Error(
                "an adapter with fully trained weights cannot share its base with others; "
                "give its folder as the model"
            )

    def _prepare(self, adapter: Adapter | None) -> Session:
        """The session that runs `adapter`."""
        loaded = self._loaded
        if loaded and adapter and loaded[1].is_attached(adapter):
            return loaded[1]
        if isinstance(self._source, FileSource):
            whole = self._source.load(adapter)
            return loaded[1] if loaded else self._start(_ANY_ADAPTER, whole)
        key = adapter and adapter.structure
        if not loaded or loaded[0] not in (key, _ANY_ADAPTER):
            return self._start(key, self._source.load(adapter))
        if adapter:
            if loaded[0] == _ANY_ADAPTER:
                self._check_shares_base(adapter)
            check_room(adapter, loaded[1].report)
        return loaded[1]

    def _get_session(self) -> Session:
        return self._loaded[1] if self._loaded else self._prepare(self._adapter)

    def prepare(self, adapter: Adapter | None = None) -> None:
        """Compiles and loads now what generating with `adapter` needs."""
        self._prepare(adapter or self._adapter)

    def load(self, adapters: Sequence[Adapter] = ()) -> None:
        """Compiles and loads the model now. With `adapters`, it then runs them side by side."""
        if not adapters:
            return self.prepare()
        adapters = [*adapters, *filter(None, [self._adapter])]
        for adapter in adapters:
            self._check_shares_base(adapter)
        session = self._start(_ANY_ADAPTER, self._source.load_for_all(adapters))
        for adapter in adapters:
            session.attach(adapter)

    def attach(self, adapter: Adapter) -> None:
        """Keeps a copy of one more adapter in the engine. The model must have room for it."""
        has_room = self._loaded and self._loaded[0] == _ANY_ADAPTER
        if isinstance(self._source, CheckpointSource) and not has_room:
            raise Error("the model has no room for adapters; give some to `load` first")
        self._prepare(adapter).attach(adapter)

    def detach(self, adapter: Adapter) -> None:
        """Generations that have begun with it go on with it."""
        self._get_session().detach(adapter)

    @property
    def vocabulary(self) -> int:
        return self._get_session().vocabulary

    @property
    def is_busy(self) -> bool:
        """Whether a submitted generation has not ended."""
        return any(session.is_busy for session in self._sessions)

    def step(self) -> list[Generation]:
        """Advances the submitted generations together, and returns those that have changed."""
        return [changed for session in [*self._sessions] for changed in session.step()]

    def read_statistics(self) -> dict[str, int]:
        """The fields of `qpf_engine_status`."""
        return self._get_session().read_status()

    def make_decoder(self, context: int | None = None, adapter: Adapter | None = None) -> Decoder:
        session = self._prepare(adapter := adapter or self._adapter)
        inputs = session.list_inputs(adapter) if adapter else {}
        return Decoder(session.model, inputs, context=self.context if context is None else context)

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        tokens: int | None = None,
        stop: str | Sequence[str] = (),
        adapter: Adapter | None = None,
        is_answer: bool | None = None,
        logprobs: int | None = None,
        scores_prompt: bool = False,
        bias: Mapping[int, float] | None = None,
        mask: Mask | None = None,
        shown_tokens: Collection[int] = (),
    ) -> Generation:
        """Until the model ends the text, any of the strings `stop` comes, or it has `tokens`.

        An `adapter` takes the place of any that is part of the model. docs/engine.md has the rest.
        """
        from quant_peft.checkpoints.text import TextStream

        config: Mapping[str, Any] = self._text.generation_config
        stop = _as_list(stop) + _as_list(config.get("stop_strings"))
        if tokens is None:
            tokens = config.get("max_new_tokens") or MOST_TOKENS
        if tokens < (0 if scores_prompt else 1):
            raise ValueError(f"tokens must be positive, not {tokens}")
        if logprobs is not None and logprobs < 0:
            raise ValueError(f"logprobs must be 0 or more, not {logprobs}")
        if "" in stop:
            raise ValueError("a stop string cannot be empty")
        if not (ids := self.encode(prompt)):
            raise ValueError("the prompt is empty")
        if is_answer is None:
            is_answer = not isinstance(prompt, str) and not _is_tokens(prompt)
        config = config if is_answer else suit_plain_text(config)
        sampling = (sampling or Sampling()).complete(config)
        # Before compiling, and again once the cache may have narrowed the context.
        self._check_length(ids)
        session = self._prepare(adapter := adapter or self._adapter)
        self._check_length(ids)
        for token in min(ids), max(ids):
            if not 0 <= token < session.vocabulary:
                raise ValueError(
                    f"token {token} is outside the model's {session.vocabulary} tokens"
                )
        request = Request(
            prompt=Tokens.of(ids),
            limit=min(tokens, LARGEST_COUNT),
            end_tokens=Tokens.of(self.end_tokens),
            sampling=describe_sampling(
                sampling,
                config,
                bias or {},
                prompt_length=len(ids),
                end_tokens=self.end_tokens,
                vocabulary=session.vocabulary,
            ),
            scores_tokens=logprobs is not None,
            scores_prompt=scores_prompt,
            top_count=min(logprobs or 0, LARGEST_COUNT),
        )
        stream = TextStream(self.tokenizer, stop, () if is_answer else ids, shown_tokens)
        return Generation(session, request, sampling, stream, adapter, mask)

    def _check_length(self, prompt: Sequence[int]) -> None:
        if len(prompt) > self.context:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and the context {self.context}")

    def generate_all(
        self, prompts: Sequence[Prompt], sampling: Sampling | None = None, **options: Any
    ) -> list[Generation]:
        """Finishes a generation for each prompt, as many at once as the option `sequences` says.

        The `options` are those of `generate`.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list; `generate` takes a single one")
        generations = [self.generate(prompt, sampling, **options) for prompt in prompts]
        try:
            for generation in generations:
                generation.submit()
            for generation in generations:
                generation.finish()
        finally:
            for generation in generations:
                generation.cancel()
        return generations
