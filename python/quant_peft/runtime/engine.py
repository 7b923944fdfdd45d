"""The runtime's engine for a language model. qpf_engine.h says what each call does."""

import ctypes
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.runtime import capi
from quant_peft.runtime.device import DeviceArray
from quant_peft.runtime.engine_capi import Event, Events, Options, Request, Status, Tokens, library
from quant_peft.runtime.model import Model, as_tensor
from quant_peft.tensors.dlpack import to_numpy


def _require(has_succeeded: Any) -> Any:
    if not has_succeeded:
        raise capi.last_error()
    return has_succeeded


def _destroy(engine: int, _: capi.Handles) -> None:
    """The context has to last until here."""
    library().qpf_engine_destroy(engine)


class Engine:
    def __init__(self, model: Model, **options: int) -> None:
        self.model, self._events, self._delivered = model, Events(), 0
        self._handle = _require(library().qpf_engine_create(model._context, Options(**options)))
        weakref.finalize(self, _destroy, self._handle, model._handles).atexit = False

    def read_status(self) -> dict[str, int]:
        library().qpf_engine_get_status(self._handle, status := Status())
        return {name: getattr(status, name) for name, *_ in Status._fields_}

    def load_adapter(self, inputs: Mapping[str, Any]) -> int:
        arrays = [x if isinstance(x, DeviceArray) else to_numpy(x) for x in inputs.values()]
        names = (ctypes.c_char_p * len(arrays))(*(name.encode() for name in inputs))
        tensors = (capi.Tensor * len(arrays))(*(as_tensor(x, self.model) for x in arrays))
        return _require(
            library().qpf_engine_load_adapter(self._handle, len(arrays), names, tensors)
        )

    def unload_adapter(self, adapter: int) -> None:
        _require(library().qpf_engine_unload_adapter(self._handle, adapter) == 0)

    def submit(self, request: Request) -> int:
        return _require(library().qpf_engine_submit(self._handle, request))

    def pause(self, request: int, is_paused: bool) -> None:
        library().qpf_engine_pause(self._handle, request, is_paused)

    def cancel(self, request: int) -> None:
        library().qpf_engine_cancel(self._handle, request)

    def step(self) -> Iterator[Event]:
        """If Ctrl-C has kept the caller from reading some events, it gives those instead."""
        if self._delivered >= self._events.count:
            self._events.count = self._delivered = 0
            _require(library().qpf_engine_step(self._handle, self._events) == 0)
        while self._delivered < self._events.count:
            yield self._events.data[self._delivered]
            self._delivered += 1

    def open_text(self, adapter: int) -> int:
        return _require(library().qpf_text_open(self._handle, adapter))

    def feed(self, pieces: Mapping[int, Sequence[int]], logits: NDArray[np.float32]) -> None:
        """`logits` has a row for each text."""
        count = len(pieces)
        texts = (ctypes.c_int64 * count)(*pieces)
        tokens = (Tokens * count)(*map(Tokens.of, pieces.values()))
        address = logits.ctypes.data
        _require(library().qpf_text_feed(self._handle, count, texts, tokens, address) == 0)

    def rewind(self, text: int, length: int) -> None:
        _require(library().qpf_text_rewind(self._handle, text, length) == 0)

    def save_state(self, text: int) -> None:
        _require(library().qpf_text_save_state(self._handle, text) == 0)
