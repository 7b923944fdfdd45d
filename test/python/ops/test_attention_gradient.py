"""The gradient of attention, against PyTorch's in f64."""

import numpy as np
import pytest
import torch

from helpers import attention
from helpers.environment import OTHER_CPUS
from helpers.handwritten import BF16, F16, F32, call, hide_some, seeds
from helpers.reference import assert_close

LOWEST = float(np.finfo(F32).min)


def differentiate(inputs, cotangent, scale, soft_cap=None, hidden_score=-np.inf):
    leaves = {
        name: torch.tensor(x.astype(np.float64), requires_grad=True)
        for name, x in inputs.items()
        if name != "m"
    }
    q, k, v = (leaves[name] for name in "qkv")
    scores = (q.reshape(*k.shape[:-2], -1, q.shape[-1]) @ k.mT * scale).reshape(*q.shape[:-1], -1)
    scores = scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)
    scores = scores + leaves.get("b", 0)
    if "m" in inputs:
        scores = torch.where(torch.tensor(inputs["m"]), scores, hidden_score)
    shares = torch._safe_softmax(scores, -1).reshape(*k.shape[:-2], -1, k.shape[-2])
    (shares @ v).backward(torch.tensor(cotangent).double().reshape(*shares.shape[:-1], -1))
    return {f"gradients/{name}": leaf.grad.numpy() for name, leaf in leaves.items()}


def draw_case(seed, most):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batches, groups = pick((), (2,), (1, 2)), pick((), (), (3,))
    rows, keys = (min(pick(1, 5, 24, 33, 70, 150), most) for _ in range(2))
    depth, features = pick((8, 8), (64, 64), (20, 7), (3, 40), (80, 130))
    shapes = {"q": (*batches, *groups, rows, depth)}
    shapes |= {"k": (*batches, keys, depth), "v": (*batches, keys, features)}
    dtype = pick(F32, F32, F32, F16, BF16)
    inputs = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    scores, options = (*shapes["q"][:-1], keys), {"scale": 0.25}
    if seed % 4:
        causal = np.arange(keys) <= np.arange(rows)[:, None] - seed % 3
        inputs["m"] = np.broadcast_to(causal, scores) & (rng.random(scores) < pick(1, 0.6))
        options |= pick({}, {"hidden_score": LOWEST}, {"hidden_score": -2.0})
    if seed % 5 == 2:
        inputs["b"] = rng.normal(size=scores).astype(F32)
    options |= pick({}, {}, {"soft_cap": 2.0})
    spelled = {name: list(x.shape) for name, x in inputs.items()}
    if seed % 2:
        spelled = {name: [*hide_some(rng, x[:-1]), x[-1]] for name, x in spelled.items()}
    cotangent = rng.normal(size=(*scores[:-1], features)).astype(F32)
    return attention.write(spelled, inputs, **options), inputs, cotangent, options


def check(build, seed, most=1000, **how):
    text, inputs, cotangent, options = draw_case(seed, most)
    model = build(text, grad={"wrt": ["q|k|v|b"], "pullback": True}, **how)
    got = call(model["main_grad"], inputs | {"cotangents/output": cotangent})
    tolerance = {F32: 1e-5, F16: 1e-3, BF16: 8e-3}[inputs["q"].dtype]
    for name, expected in differentiate(inputs, cotangent, **options).items():
        # A row with one key has no gradient, but for the rounding of two equal products.
        scale = max(abs(expected).max(), 1)
        np.testing.assert_allclose(
            got[name].astype(float), expected, 0, tolerance * scale, err_msg=name
        )
    return got


@pytest.mark.parametrize("seed", seeds(14, 200))
def test_on_a_cpu(build, seed):
    check(build, seed, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", seeds(4, 30))
def test_the_plain_lowering(build, seed):
    check(build, seed, flags=["--plain"])


@pytest.mark.parametrize("cpu", OTHER_CPUS)
def test_other_cpus(build, cpu):
    check(build, 7, chip="", flags=[f"--cpu={cpu}"])


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_on_a_gpu(build, seed):
    check(build, seed, most=70, chip=["sm_80", "sm_86", "sm_90a"][seed % 3])


def test_threads_change_no_bit(build):
    alone, together = (check(build, 9, chip="", threads=threads) for threads in (1, 3))
    for name in alone:
        assert_close(alone[name].astype(F32), together[name].astype(F32), 0)
