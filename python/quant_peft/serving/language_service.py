"""Serves the answers of a language model."""

import asyncio
import concurrent.futures
import functools
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from quant_peft.adapters.adapter import Adapter
from quant_peft.language.model import LanguageModel
from quant_peft.serving.api_error import blaming_the_request
from quant_peft.serving.bodies import ChatBody, CompletionBody, GenerationBody
from quant_peft.serving.catalog import Catalog
from quant_peft.serving.chat_completions import ChatCompletions
from quant_peft.serving.choices import Choice
from quant_peft.serving.completions import Completions
from quant_peft.serving.engine_thread import EngineThread
from quant_peft.serving.jobs import Admission, Job, Update
from quant_peft.serving.metrics import Metrics
from quant_peft.serving.served_adapters import ServedAdapters
from quant_peft.serving.transport import read_body, send_events
from quant_peft.serving.vocabulary import Vocabulary

Body = TypeVar("Body", bound=GenerationBody, contravariant=True)
_PLANNING_THREADS = 4
"""Several, so that a huge prompt or schema does not hold up the other requests."""


class _Endpoint(Protocol[Body]):
    id_prefix: str
    kind: str
    chunk_kind: str

    def count_choices(self, body: Body) -> int: ...
    def plan(self, body: Body, adapter: Adapter | None) -> list[Choice]:
        """Tokenizes and checks, which may take long."""


def _count_usage(body: GenerationBody, choices: Sequence[Choice]) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    generations = [choice.generation for choice in choices]
    prompt = sum(len(each.prompt_tokens) for each in generations[:: body.n])
    cached = sum(each.cached_tokens for each in generations[:: body.n])
    generated = sum(len(each.tokens) for each in generations)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


async def _list_chunks(
    head: dict[str, Any], body: GenerationBody, choices: Sequence[Choice], job: Job
) -> AsyncIterator[dict[str, Any]]:
    if body.stream_options.include_usage:
        head = head | {"usage": None}
    async for update in job:
        for piece in choices[update.index].describe_piece(update):
            yield head | {"choices": [{"index": update.index, **piece}]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _count_usage(body, choices)}


def _write_whole(
    head: dict[str, Any], body: GenerationBody, choices: Sequence[Choice], updates: Sequence[Update]
) -> str:
    described = [
        {"index": update.index, **choices[update.index].describe_whole(update)}
        for update in sorted(updates, key=lambda update: update.index)
    ]
    return json.dumps(head | {"choices": described, "usage": _count_usage(body, choices)})


class LanguageService:
    def __init__(self, model: LanguageModel, adapters: Mapping[str, str], places: int) -> None:
        """Loads the model. `adapters` are paths by name, and `places` limits the choices that
        run or wait."""
        self.catalog = Catalog(model.name, adapters)
        self._model, self._adapters = model, ServedAdapters(adapters)
        model.load(self._adapters.list_adapters())
        vocabulary = Vocabulary(model)
        self._chat, self._text = ChatCompletions(model, vocabulary), Completions(model, vocabulary)
        self._admission = Admission(places)
        self._planners = concurrent.futures.ThreadPoolExecutor(_PLANNING_THREADS, "planner")

    def start(self, metrics: Metrics, on_failure: Callable[[Exception], object]) -> None:
        self._engine = EngineThread(self._model, metrics.first_token_seconds.observe, on_failure)

    def list_handlers(self) -> Mapping[str, Handler]:
        return {
            "/v1/chat/completions": functools.partial(self._answer, ChatBody, self._chat),
            "/v1/completions": functools.partial(self._answer, CompletionBody, self._text),
        }

    async def read_statistics(self) -> Mapping[str, int]:
        return await self._engine.call(self._model.read_statistics)

    async def reload(self) -> None:
        await self._adapters.reload(self._model, self._engine)

    def close(self) -> None:
        self._planners.shutdown(cancel_futures=True)
        self._engine.close()

    async def _answer(
        self, kind: type[Body], endpoint: _Endpoint[Body], request: web.Request
    ) -> web.StreamResponse:
        """If the client leaves, aiohttp cancels this, which cancels the generations."""
        body = await read_body(request, kind)
        name = self.catalog.resolve(body.model)
        head = {
            "id": f"{endpoint.id_prefix}-{uuid.uuid4().hex}",
            "object": endpoint.chunk_kind if body.stream else endpoint.kind,
            "created": int(time.time()),
            "model": name,
        }
        with (
            self._admission.admit(endpoint.count_choices(body)) as job,
            self._adapters.using(name) as adapter,
        ):
            with blaming_the_request():
                choices = await asyncio.wrap_future(
                    self._planners.submit(endpoint.plan, body, adapter)
                )
            async with self._engine.running(job, [c.generation for c in choices], body.stream):
                if body.stream:
                    return await send_events(request, _list_chunks(head, body, choices, job))
                updates = [update async for update in job]
        # The scores of long prompts take a while to write.
        text = await asyncio.to_thread(_write_whole, head, body, choices, updates)
        return web.json_response(text=text)
