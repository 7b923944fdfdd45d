"""A loaded language model, with its engine, its adapters and the requests under way."""

import time
import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from quant_peft.adapters.adapter import Adapter
from quant_peft.language.decoder import derive_gains
from quant_peft.language.limits import Limits
from quant_peft.language.room import fill_room
from quant_peft.runtime import capi
from quant_peft.runtime.engine import Engine
from quant_peft.runtime.engine_capi import Event, Request
from quant_peft.runtime.model import Model
from quant_peft.support.memory import count_available_bytes

_GPU_CACHE_BYTES = 2 << 30


class Listener(Protocol):
    def _receive(self, event: Event, seconds: float) -> None:
        """`seconds` is the time of the step, or 0 for its further events."""

    def cancel(self) -> None: ...


def choose_cache_tokens(model: Model, limits: Limits) -> int:
    """A quarter of the free memory, unless all sequences fit in less."""
    room = _GPU_CACHE_BYTES if model.target == "cuda" else count_available_bytes() // 4
    token_bytes = Engine(model).read_status()["token_bytes"]
    return max(min(room // max(token_bytes, 1), limits.context * limits.sequences, 1 << 30), 1)


class Session:
    """`report` is the compiler's, or has at least its `adapters`."""

    def __init__(self, model: Model, report: Mapping[str, Any], **options: int) -> None:
        self.model, self.report, self.engine = model, report, Engine(model, **options)
        status = self.engine.read_status()
        self.context, self.vocabulary = status["context"], status["vocabulary"]
        self._lock = capi.make_lock()
        self._attached: dict[int, tuple[Adapter, int]] = {}
        """By identity."""
        self._recent: tuple[dict[str, Any], int] = {}, 0
        self._listeners: dict[int, weakref.ref[Any]] = {}
        self._awaited: dict[int, Listener] = {}
        """Those that run whether or not someone iterates over them."""
        self._requests: dict[int, Request] = {}
        """They keep their masks alive for as long as the engine may call those."""
        self._abandoned: list[int] = []
        """A finalizer may run within a step, so it cannot call the engine."""

    def is_attached(self, adapter: Adapter) -> bool:
        return id(adapter) in self._attached

    def list_inputs(self, adapter: Adapter) -> dict[str, Any]:
        inputs, plain_gains = fill_room(adapter, self.report)
        return derive_gains(self.model, inputs) | plain_gains

    def attach(self, adapter: Adapter) -> None:
        inputs = self.list_inputs(adapter)
        with self._lock:
            if id(adapter) not in self._attached:
                self._attached[id(adapter)] = adapter, self.engine.load_adapter(inputs)

    def detach(self, adapter: Adapter) -> None:
        with self._lock:
            if entry := self._attached.pop(id(adapter), None):
                self.engine.unload_adapter(entry[1])

    def _find_adapter(self, adapter: Adapter) -> int:
        """One that is not attached stays until another comes, and with it what it has read."""
        if entry := self._attached.get(id(adapter)):
            return entry[1]
        inputs, (earlier, number) = self.list_inputs(adapter), self._recent
        if not number or not all(np.array_equal(x, earlier[name]) for name, x in inputs.items()):
            copies = {name: x.copy() for name, x in inputs.items()}
            self._recent = copies, self.engine.load_adapter(copies)
            if number:
                self.engine.unload_adapter(number)
        return self._recent[1]

    def submit(self, request: Request, adapter: Adapter | None, listener: Listener) -> int:
        """The request starts paused."""
        with self._lock:
            request.adapter = self._find_adapter(adapter) if adapter else 0
            number, abandoned = self.engine.submit(request), self._abandoned
            self.engine.pause(number, True)
            self._requests[number] = request
            self._listeners[number] = weakref.ref(listener, lambda _: abandoned.append(number))
        return number

    def resume(self, number: int, listener: Listener) -> None:
        with self._lock:
            if number in self._listeners:
                self._awaited[number] = listener
                self.engine.pause(number, False)

    def pause(self, number: int) -> None:
        with self._lock:
            self.engine.pause(number, True)
            self._awaited.pop(number, None)

    def end(self, number: int) -> None:
        """It takes effect before the next step, so any thread may call it at any time."""
        self._listeners.pop(number, None)
        self._abandoned.append(number)
        self._awaited.pop(number, None)

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            self.engine.cancel(number := self._abandoned[0])
            self._listeners.pop(number, None)
            self._requests.pop(number, None)
            del self._abandoned[0]

    @property
    def is_busy(self) -> bool:
        return bool(self._awaited)

    def read_status(self) -> dict[str, int]:
        with self._lock:
            self._cancel_abandoned()
            return self.engine.read_status()

    def step(self) -> list[Any]:
        """Returns the listeners that have had an event."""
        changed: dict[int, Listener] = {}
        with self._lock:
            self._cancel_abandoned()
            started, seconds, listener = time.perf_counter(), 0.0, None
            try:
                for event in self.engine.step():
                    seconds = seconds or time.perf_counter() - started
                    known = self._listeners.get(event.request)
                    if listener := known and known():
                        listener._receive(event, 0 if event.request in changed else seconds)
                        changed[event.request] = listener
            except BaseException:
                if listener:  # After Ctrl-C, its text could lack a token, or get it twice.
                    listener.cancel()
                raise
        return [*changed.values()]
