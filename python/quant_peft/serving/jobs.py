"""The work of one request, and the limit on how much of it may wait."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

from quant_peft.language.generation import TokenScore
from quant_peft.serving.api_error import ApiError


@dataclass(frozen=True)
class Update:
    """What the generation of one choice has added since its last update."""

    index: int
    text: str
    scores: Sequence[TokenScore]
    stop_reason: str | None


class Job:
    """Updates pile up here while the client is slow, so the engine never waits for it."""

    def __init__(self, choices: int) -> None:
        self.unfinished = choices
        self._updates: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    def receive(self, update: Update | ApiError) -> None:
        if isinstance(update, Update) and update.stop_reason is not None:
            self.unfinished -= 1
        self._updates.put_nowait(update)

    async def __aiter__(self) -> AsyncIterator[Update]:
        while self.unfinished or not self._updates.empty():
            if isinstance(update := await self._updates.get(), ApiError):
                raise update
            yield update


class Admission:
    """Each choice takes a place until its generation ends, however far behind its reader is."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._jobs: set[Job] = set()

    @contextlib.contextmanager
    def admit(self, choices: int) -> Iterator[Job]:
        if choices > self._places:
            limit = f"the server holds at most {self._places}"
            raise ApiError(f"the request asks for {choices} choices, and {limit}")
        if choices + sum(job.unfinished for job in self._jobs) > self._places:
            raise ApiError("the queue is full; try again later", 429, code="queue_full")
        self._jobs.add(job := Job(choices))
        try:
            yield job
        finally:
            self._jobs.remove(job)
