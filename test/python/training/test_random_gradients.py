"""Gradients through seeded random programs, against `jax.grad` and eager PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import quant_peft
from helpers.environment import emulate
from helpers.handwritten import F32, seeds
from helpers.reference import assert_close

WIDTH = 16
NAMES = {
    jnp: {"softmax": jax.nn.softmax, "gelu": jax.nn.gelu},
    torch: {"softmax": torch.softmax, "gelu": torch.nn.functional.gelu},
}


def attend(xp, x, y, w):
    split = (*x.shape[:2], 2, WIDTH // 2)
    scores = xp.einsum("bqhd,bkhd->bhqk", (x @ w).reshape(split), y.reshape(split)) / 3
    places = xp.arange(x.shape[1])
    shares = NAMES[xp]["softmax"](xp.where(places[:, None] >= places, scores, -1e30), -1)
    return xp.einsum("bhqk,bkhd->bqhd", shares, x.reshape(split)).reshape(x.shape)


def normalize(xp, x, y, w):
    centered = x - x.mean(-1)[..., None]
    return centered / xp.sqrt((centered * centered).mean(-1)[..., None] + 0.1) * w[0]


STEPS = [
    attend,
    normalize,
    lambda xp, x, y, w: x @ w,
    lambda xp, x, y, w: xp.tanh(x @ w.T + w[1]) + y,
    lambda xp, x, y, w: NAMES[xp]["gelu"](x) * y,
    lambda xp, x, y, w: x / (1 + y * y),
    lambda xp, x, y, w: NAMES[xp]["softmax"](x, 1) + y,
    lambda xp, x, y, w: x + y.mean(1)[:, None] + x.sum(0) / 4,
    lambda xp, x, y, w: x * xp.amax(y, 1)[:, None],
    lambda xp, x, y, w: xp.concatenate([-x[..., 5:], y[..., :5]], 2),
    lambda xp, x, y, w: xp.concatenate([x, y * y], 1).sum(1)[:, None] / 8 + x,
    lambda xp, x, y, w: x - y[:, :1] + x[:, -1:] * y[:1],
    lambda xp, x, y, w: (x.reshape(-1, WIDTH) @ w).reshape(x.shape),
    lambda xp, x, y, w: x @ xp.einsum("bti,btj->bij", x, y) / 40,
    lambda xp, x, y, w: x + y[:, xp.arange(x.shape[1]) // 2],
    lambda xp, x, y, w: xp.where(x > y, x, 0.3 * y) + xp.sin(x).swapaxes(0, 1).swapaxes(1, 0),
]


def run_program(xp, seed, x, w):
    rng, values = np.random.default_rng(seed), [x]
    for _ in range(4):
        other = values[rng.integers(len(values))]
        values.append(STEPS[rng.integers(len(STEPS))](xp, values[-1], xp.cos(other), w))
    return values[-1]


class Program(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, x, w):
        return run_program(torch, self.seed, x, w)


def draw(seed, batch, length):
    rng = np.random.default_rng(seed)
    x, cotangent = rng.normal(size=(2, batch, length, WIDTH)).astype(F32)
    return x, rng.normal(size=(WIDTH, WIDTH)).astype(F32) / 4, cotangent


def pull_back(framework, function, x, w, cotangent):
    if framework == "jax":
        return jax.grad(lambda *own: (function(*own) * cotangent).sum(), (0, 1))(x, w)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, w)]
    (function(*leaves) * torch.tensor(cotangent)).sum().backward()
    return [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]


@pytest.mark.parametrize("seed", seeds(4, 80))
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_random_program(framework, seed, monkeypatch):
    """Odd seeds take any shape, and every other pair runs on the emulated GPU."""
    seed += 1000 * (framework == "torch")
    model = Program(seed) if framework == "torch" else lambda x, w: run_program(jnp, seed, x, w)
    options = {"dynamic_shapes": {"x": ["batch", "length"]}} if seed % 2 else {}
    if seed & 2:
        emulate(monkeypatch, "sm_80")
        options["target"] = "cuda"
    compiled = quant_peft.compile(model, draw(seed, 2, 19)[:2], **options)
    for shape in [(2, 19), (3, 40), (1, 1)][: 3 if seed % 2 else 1]:
        case = draw(seed, *shape)
        got, expected = (pull_back(framework, each, *case) for each in (compiled, model))
        for ours, theirs in zip(got, expected, strict=True):
            assert_close(np.asarray(ours), np.asarray(theirs), 1e-4)
