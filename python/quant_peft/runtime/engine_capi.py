"""The declarations of quant-peft/Runtime/qpf_engine.h, for ctypes."""

import ctypes
import enum
import functools
from collections.abc import Sequence
from ctypes import (
    POINTER,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from quant_peft.runtime import capi


def _declare(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Options(ctypes.Structure):
    _fields_ = _declare(c_int64, "context sequences cache_tokens window never_drafts")


class Status(ctypes.Structure):
    _fields_ = _declare(
        c_int64,
        """context sequences vocabulary token_bytes running waiting cache_tokens_used
        cache_tokens_held prompt_tokens cached_tokens generated_tokens computed_tokens
        drafted_tokens accepted_tokens preemptions calls""",
    )


class Tokens(ctypes.Structure):
    _fields_ = ("data", POINTER(c_int32)), ("count", c_int64)

    @staticmethod
    def of(tokens: Sequence[int]) -> "Tokens":
        return Tokens((c_int32 * len(tokens))(*tokens), len(tokens))


class Bias(ctypes.Structure):
    _fields_ = ("tokens", Tokens), ("amount", c_double)


Mask = ctypes.CFUNCTYPE(c_int, c_void_p, c_int32, POINTER(c_uint32))


class Sampling(ctypes.Structure):
    _fields_ = (
        ("biases", POINTER(Bias)),
        ("bias_count", c_int64),
        *_declare(c_double, "repetition_penalty frequency_penalty presence_penalty"),
        *_declare(c_int64, "no_repeat_ngram_size min_length"),
        ("banned_first", Tokens),
        ("mask", Mask),
        ("mask_user", c_void_p),
        ("temperature", c_double),
        ("top_k", c_int64),
        *_declare(c_double, "top_p min_p typical_p epsilon_cutoff eta_cutoff"),
        ("seed", c_uint64),
    )


class Request(ctypes.Structure):
    _fields_ = (
        ("prompt", Tokens),
        ("limit", c_int64),
        ("end_tokens", Tokens),
        ("adapter", c_int64),
        ("sampling", Sampling),
        *_declare(c_int64, "scores_tokens scores_prompt top_count"),
    )


class Kind(enum.IntEnum):
    PROGRESS, PROMPT_TOKEN, TOKEN, END, LIMIT, CONTEXT, ERROR = range(7)


class Score(ctypes.Structure):
    _fields_ = ("token", c_int32), ("log_probability", c_float)


class Event(ctypes.Structure):
    _fields_ = (
        ("request", c_int64),
        ("kind", c_int),
        ("chosen", Score),
        ("top", POINTER(Score)),
        *_declare(c_int64, "top_count cached_tokens read_tokens"),
        ("message", c_char_p),
    )


class Events(ctypes.Structure):
    _fields_ = ("data", POINTER(Event)), ("count", c_int64)


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "qpf_engine_create": (c_void_p, POINTER(Options)),
    "qpf_engine_destroy": (None,),
    "qpf_engine_get_status": (None, POINTER(Status)),
    "qpf_engine_load_adapter": (c_int64, c_int64, POINTER(c_char_p), POINTER(capi.Tensor)),
    "qpf_engine_unload_adapter": (c_int, c_int64),
    "qpf_engine_submit": (c_int64, POINTER(Request)),
    "qpf_engine_pause": (None, c_int64, c_int),
    "qpf_engine_cancel": (None, c_int64),
    "qpf_engine_step": (c_int, POINTER(Events)),
    "qpf_text_open": (c_int64, c_int64),
    "qpf_text_feed": (c_int, c_int64, POINTER(c_int64), POINTER(Tokens), c_void_p),
    "qpf_text_rewind": (c_int, c_int64, c_int64),
    "qpf_text_save_state": (c_int, c_int64),
}
"""The result, and the arguments after the first, which is a handle."""


@functools.cache
def library() -> ctypes.CDLL:
    loaded = capi.library()
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, [c_void_p, *arguments]
    return loaded
