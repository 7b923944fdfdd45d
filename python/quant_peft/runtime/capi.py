"""The declarations of quant-peft/Runtime/qpf.h, for ctypes."""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from quant_peft.errors import Error
from quant_peft.support.paths import find_built


class Parameter(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("donor", c_int64),
    )


class Function(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("input_count", c_int64),
        ("inputs", POINTER(Parameter)),
        ("result_count", c_int64),
        ("results", POINTER(Parameter)),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("dtype", c_char_p),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("layer", c_char_p),
        ("kernel", c_uint64),
        ("bytes", c_uint64),
        ("products", c_uint64),
        ("cycles", c_uint64),
        ("start_seconds", c_double),
        ("end_seconds", c_double),
        ("is_parallel", c_uint64),
    )


LaunchReport = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Launch))
_InterruptCheck = ctypes.CFUNCTYPE(c_int)

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "qpf_last_error": (c_char_p,),
    "qpf_module_open": (c_void_p, c_char_p),
    "qpf_module_close": (None, c_void_p),
    "qpf_module_function_count": (c_int64, c_void_p),
    "qpf_module_function": (POINTER(Function), c_void_p, c_int64),
    "qpf_module_find_function": (POINTER(Function), c_void_p, c_char_p),
    "qpf_module_weights": (c_void_p, c_void_p, POINTER(c_size_t)),
    "qpf_module_target": (c_char_p, c_void_p),
    "qpf_module_metadata": (c_char_p, c_void_p),
    "qpf_module_save": (c_int, c_void_p, c_char_p, c_char_p),
    "qpf_context_create": (c_void_p, c_void_p, c_int),
    "qpf_context_destroy": (None, c_void_p),
    "qpf_context_bind_weights": (c_int, c_void_p, c_void_p, c_size_t),
    "qpf_context_arena_size": (c_size_t, c_void_p),
    "qpf_device_allocate": (c_void_p, c_void_p, c_size_t),
    "qpf_device_free": (None, c_void_p, c_void_p),
    "qpf_device_copy": (c_int, c_void_p, c_void_p, c_void_p, c_size_t),
    "qpf_infer_results": (c_int, POINTER(Function), POINTER(Tensor), POINTER(Tensor)),
    "qpf_infer_arena_size": (c_int, POINTER(Function), POINTER(Tensor), POINTER(c_size_t)),
    "qpf_call": (c_int, c_void_p, POINTER(Function), POINTER(Tensor), POINTER(Tensor)),
    "qpf_call_on_stream": (c_int, c_void_p, POINTER(Function), *[POINTER(Tensor)] * 2, c_void_p),
    "qpf_default_threads": (c_int,),
    "qpf_set_interrupt_check": (None, _InterruptCheck),
    "qpf_context_profile": (c_int, c_void_p, LaunchReport, c_void_p),
    "qpf_xla_bind": (None, c_int64, c_void_p, POINTER(Function)),
}


_raised_by_signal: list[BaseException] = []


def _run_signal_handlers() -> Iterator[int]:
    """Python runs them as soon as it runs any code. A function would not yet be in its `try`."""
    has_raised = False
    while True:
        try:
            yield has_raised
            while True:
                yield False
        except GeneratorExit:
            raise
        except BaseException as error:
            _raised_by_signal[:], has_raised = [error], True


_handlers = _run_signal_handlers()
next(_handlers)
_INTERRUPT_CHECK = _InterruptCheck(_handlers.__next__)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(find_built("lib/libQuantPeftRuntime.so")))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    loaded.qpf_set_interrupt_check(_INTERRUPT_CHECK)
    return loaded


@contextlib.contextmanager
def deferring_interruptions() -> Iterator[None]:
    """For calls that must not be left half done. Python sees a signal once they have ended."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main:
        library().qpf_set_interrupt_check(_InterruptCheck())
    try:
        yield
    finally:
        if is_main:
            library().qpf_set_interrupt_check(_INTERRUPT_CHECK)


def raise_if_interrupted() -> None:
    """Raises what a signal's handler, such as that of Ctrl-C, ended the last call with."""
    if _raised_by_signal and threading.current_thread() is threading.main_thread():
        raise _raised_by_signal.pop() from None


def last_error() -> Error:
    raise_if_interrupted()
    return Error(library().qpf_last_error().decode(errors="replace"))


_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [lock._at_fork_reinit() for lock in _locks])


def make_lock() -> threading.Lock:
    """One that is free in the child of a fork, where a thread that held it is gone."""
    _locks.add(lock := threading.Lock())
    return lock


def _close(module: int, context: int | None) -> None:
    library().qpf_context_destroy(context)
    library().qpf_module_close(module)


class Handles:
    """A module and its context, which last as long as a model or any of its device arrays."""

    def __init__(self, path: str | os.PathLike[str], threads: int) -> None:
        self.threads = threads
        self.module = library().qpf_module_open(os.fsencode(path))
        if not self.module:
            raise last_error()
        self.context = library().qpf_context_create(self.module, threads)
        weakref.finalize(self, _close, self.module, self.context).atexit = False
        if not self.context:
            raise last_error()

    def free(self, address: int) -> None:
        library().qpf_device_free(self.context, address)
