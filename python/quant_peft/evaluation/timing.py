"""The time of each kernel in a call, from the runtime's profile."""

import ctypes
import statistics
from ctypes import POINTER, c_char_p, c_double, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from quant_peft import _capi
from quant_peft.runtime import BoundCall

_CALLS = 3


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("layer", c_char_p),
        ("kernel", c_uint64),
        ("bytes", c_uint64),
        ("products", c_uint64),
        ("cycles", c_uint64),
        ("start_seconds", c_double),
        ("end_seconds", c_double),
    )


_Report = ctypes.CFUNCTYPE(None, c_void_p, POINTER(_Launch))


@dataclass(frozen=True)
class Launch:
    kind: str
    layer: str
    seconds: float


def _profile(call: BoundCall) -> list[Launch]:
    launches = []

    @_Report
    def report(_: Any, pointer: Any) -> None:
        each = pointer.contents
        kind, layer = (name.decode(errors="replace") for name in (each.kind, each.layer))
        launches.append(Launch(kind, layer, each.end_seconds - each.start_seconds))

    set_report, context = _capi.library().qpf_context_profile, c_void_p(call._model._context)
    if set_report(context, report, None):
        raise _capi.last_error()
    try:
        call()
    finally:
        set_report(context, None, None)
    return launches


def time_kernels(call: BoundCall) -> list[Launch]:
    """Medians over a few calls on a CPU."""
    calls = [_profile(call) for _ in range(_CALLS)]
    return [
        Launch(runs[0].kind, runs[0].layer, statistics.median(run.seconds for run in runs))
        for runs in zip(*calls, strict=True)
    ]
