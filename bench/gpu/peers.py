"""How PyTorch's and JAX's calls are timed beside ours: as graphs, waited for by the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from timing import time_interleaved

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""The host only in a rehearsal."""
COLD_BYTES = 256 << 20
"""Several times any L2. Each side reads this much before it meets its data again."""

Call = Callable[[], Any]


def wait() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def waited(call: Call, kept: object = None) -> Call:
    """The result holds on to `kept`."""

    def run(_: object = kept) -> None:
        call()
        wait()

    return run


def can_be_captured(call: Call) -> bool:
    """Whether `call` never waits for the GPU. A capture that fails can spoil later ones."""
    if DEVICE == "cpu":
        return True
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


def as_graph(call: Call) -> Call:
    """Captures `call`, after running it once on the same stream so that libraries are set up."""
    if DEVICE == "cpu":
        return call
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    wait()
    with torch.cuda.stream(stream):
        call()
    wait()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        call()
    # A graph does not keep its tensors alive, but `call` does.
    return waited(graph.replay, kept=call)


def measure(*sides: Sequence[Call]) -> list[float]:
    """Seconds per call. Every call has run twice before, which builds our graphs."""
    for calls in sides:
        for call in [*calls, *calls]:
            call()
    return time_interleaved(*sides, turn_seconds=0.02, settle_seconds=0)


@functools.cache
def memory_rate() -> float:
    """In bytes per second: the better of reading, and of reading plus writing."""
    source = torch.ones((8 * COLD_BYTES if DEVICE == "cuda" else 1 << 20) // 4, device=DEVICE)
    target = torch.empty_like(source)
    reading, copying = measure([as_graph(source.sum)], [as_graph(lambda: target.copy_(source))])
    return source.nbytes * max(1 / reading, 2 / copying)


def round_to_int4(weight: torch.Tensor, group: int) -> torch.Tensor:
    """The values of `int4:group=N` along the last axis, in f32."""
    rounded = []
    for part in weight.float().split(group, -1):
        scale = 7 * (1 / part.abs().amax(-1, keepdim=True))
        rounded.append((part * scale).round().clamp(-8, 7) / scale)
    return torch.cat(rounded, -1)
