"""Calls on PyTorch's and JAX's arrays on the GPU, which must stay there and keep their order."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import quant_peft
from gpu.bundle import Bundle, Job, Result, WrongResultError, require_close

NAME, SHAPE, STEPS, BUSY_CYCLES = "frameworks", (64, 256), 20, 200_000_000
EMULATOR = Path(__file__).resolve().parents[2] / "build/test/libQuantPeftEmulator.so"


def step(x: Any, y: Any) -> Any:
    """The sum makes it use the arena."""
    return x - x.sum(0) / SHAPE[0] + y


def apply_steps(function: Any, x: Any, y: Any) -> Any:
    for _ in range(STEPS):
        x = function(x, y) * 0.5
    return x


def draw() -> list[Any]:
    return list(np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32))


def prepare(bundle: Bundle) -> None:
    # A model is saved after it has been loaded.
    with mock.patch.dict(os.environ, QUANT_PEFT_CUDA_DRIVER=str(EMULATOR)):
        quant_peft.compile(step, draw(), target="cuda").save(bundle.locate(NAME))


def check_torch(bundle: Bundle) -> list[Result]:
    import torch

    if not torch.cuda.is_available():
        raise NotImplementedError("PyTorch has no GPU")
    compiled = quant_peft.Compiled.load(bundle.locate(NAME))
    x, y = (torch.from_numpy(each).cuda() for each in draw())
    expected, stream = apply_steps(step, x, y), torch.cuda.Stream()
    require_close("strided", compiled(x.T.contiguous().T, y.cpu()), step(x, y), 1e-5)
    with torch.cuda.stream(stream):
        apply_steps(compiled, x.clone(), y)
        stream.synchronize()
        torch.cuda._sleep(BUSY_CYCLES)
        got = apply_steps(compiled, x.clone(), y)
    if stream.query():
        raise WrongResultError("a call has waited for the stream")
    stream.synchronize()
    require_close("on a stream", got, expected, 1e-5)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        got = apply_steps(compiled, x, y)
    x.neg_()
    graph.replay()
    require_close("in a graph", got, apply_steps(step, x, y), 1e-5)
    traced = torch.compile(compiled.as_torch_module(), backend="aot_eager", fullgraph=True)
    require_close("in torch.compile", traced(x, y), step(x, y), 1e-5)
    return []


def check_jax(bundle: Bundle) -> list[Result]:
    import jax

    if jax.default_backend() != "gpu":
        raise NotImplementedError("JAX has no GPU")
    compiled = quant_peft.Compiled.load(bundle.locate(NAME))
    x, y = jax.device_put(draw())
    with jax.transfer_guard("disallow"):
        alone, jitted = compiled(x, y), jax.jit(partial(apply_steps, compiled))(x, y)
    require_close("alone", np.asarray(alone), step(*draw()), 1e-5)
    require_close("in jax.jit", np.asarray(jitted), apply_steps(step, *draw()), 1e-5)
    return []


def list_jobs(bundle: Bundle) -> Iterator[Job]:
    yield f"{NAME}-torch", partial(check_torch, bundle)
    yield f"{NAME}-jax", partial(check_jax, bundle)
