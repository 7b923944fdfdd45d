"""The one thread that steps the engine."""

import asyncio
import concurrent.futures
import contextlib
import functools
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from quant_peft.language.generation import Generation
from quant_peft.language.model import LanguageModel
from quant_peft.serving.api_error import ApiError, blaming_the_request
from quant_peft.serving.jobs import Job, Update

Result = TypeVar("Result")
_Deliveries = list[tuple[Job, Update | ApiError]]


@dataclass
class _Progress:
    job: Job
    index: int
    streams: bool
    submitted_at: float
    has_started: bool = False
    scores_sent: int = 0


def _deliver(deliveries: _Deliveries) -> None:
    for job, update in deliveries:
        job.receive(update)


class EngineThread:
    """Only this thread touches a running generation. The public methods are for the event loop."""

    def __init__(
        self,
        model: LanguageModel,
        on_first_token: Callable[[float], object],
        on_failure: Callable[[Exception], object],
    ) -> None:
        """`on_first_token` takes the seconds that a generation waited for it. `on_failure` is
        called on the event loop if a step raises, after which nothing more is generated."""
        self._model, self._on_first_token, self._on_failure = model, on_first_token, on_failure
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._progress: dict[Generation, _Progress] = {}
        self._has_failed = False
        self._thread = threading.Thread(target=self._run, name="engine")
        self._thread.start()

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    async def call(self, function: Callable[[], Result]) -> Result:
        """Runs it between two steps."""
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._commands.put(run)
        return await asyncio.wrap_future(future)

    @contextlib.asynccontextmanager
    async def running(
        self, job: Job, generations: Sequence[Generation], streams: bool
    ) -> AsyncIterator[None]:
        """Cancels what is unfinished on leaving. Without `streams`, each has only one update."""
        now = time.monotonic()
        progress = {each: _Progress(job, i, streams, now) for i, each in enumerate(generations)}
        try:
            await self.call(functools.partial(self._submit, progress))
            yield
        finally:
            if job.unfinished:
                self._commands.put(functools.partial(self._cancel, generations))

    def _submit(self, progress: dict[Generation, _Progress]) -> None:
        if self._has_failed:
            raise ApiError("the engine has failed", 503)
        for generation, each in progress.items():
            with blaming_the_request():
                generation.submit()
            self._progress[generation] = each

    def _cancel(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            if self._progress.pop(generation, None):
                generation.cancel()

    def _take_update(self, generation: Generation, progress: _Progress) -> Update | ApiError | None:
        if generation.stop_reason is not None:
            del self._progress[generation]
        elif not generation.tokens:
            return None
        if generation.stop_reason in ("error", "cancelled"):
            return ApiError(f"the generation failed: {generation.error or 'cancelled'}", 500)
        if not progress.has_started:
            progress.has_started = True
            self._on_first_token(time.monotonic() - progress.submitted_at)
        if generation.stop_reason is None and not progress.streams:
            return None
        scores = generation.scores[progress.scores_sent :]
        progress.scores_sent += len(scores)
        return Update(progress.index, generation.take_text(), scores, generation.stop_reason)

    def _step(self) -> None:
        deliveries: _Deliveries = []
        try:
            for generation in self._model.step():
                progress = self._progress.get(generation)
                if progress and (update := self._take_update(generation, progress)):
                    deliveries.append((progress.job, update))
        finally:
            if deliveries:
                self._loop.call_soon_threadsafe(_deliver, deliveries)

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        jobs = {progress.job for progress in self._progress.values()}
        self._progress.clear()
        failures: _Deliveries = [(job, ApiError("the engine has failed", 500)) for job in jobs]
        self._loop.call_soon_threadsafe(_deliver, failures)
        self._loop.call_soon_threadsafe(self._on_failure, error)

    def _run(self) -> None:
        while True:
            try:
                if self._commands.empty() and not self._has_failed and self._model.is_busy:
                    self._step()
                elif command := self._commands.get():
                    command()
                else:
                    return
            except Exception as error:
                self._fail(error)
