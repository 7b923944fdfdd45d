"""`quant_peft.recurrence` and its gradient, against a loop in PyTorch in f64."""

import numpy as np
import pytest
import torch

import quant_peft
from helpers.environment import OTHER_CPUS
from helpers.handwritten import F32, as_list, call, main, seeds, tensor
from helpers.reference import assert_close


def recur(q, k, v, g, s, e=None):
    mixed = []
    for t in range(q.shape[1]):
        s = s * g[:, t].exp()
        seen = torch.einsum("bhk,bhkv->bhv", k[:, t], s)
        written = v[:, t] if e is None else v[:, t] - e[:, t, :, None] * seen
        s = s + k[:, t, :, :, None] * written[:, :, None]
        mixed.append(torch.einsum("bhk,bhkv->bhv", q[:, t], s))
    return torch.stack(mixed, 1), s


def draw_case(seed, decays=4):
    rng = np.random.default_rng(seed)
    depth, features = [(16, 32), (5, 3), (128, 64), (24, 48), (1, 7)][seed % 5]
    lead = rng.integers(1, 3), rng.choice([1, 4, 7, 19]), rng.integers(1, 4)
    decay = [(1, 1), (1, 1), (depth, 1), (1, features), (depth, features)][seed // 2 % (decays + 1)]
    inputs = {
        "q": rng.normal(size=(*lead, depth)),
        "k": rng.normal(size=(*lead, depth)) / depth**0.5 / 1.5,
        "v": rng.normal(size=(*lead, features)),
        "g": np.where(rng.random((*lead, 1, 1)) < 0.1, -np.inf, -rng.random((*lead, *decay))),
        "s": rng.normal(size=(lead[0], lead[2], depth, features)),
    } | ({"e": rng.random(lead)} if seed % 2 == 0 else {})
    hidden = {name: seed % 3 and (1 if name == "s" else 2) for name in inputs}
    types = {
        name: tensor(["?"] * hidden[name] + [*x.shape[hidden[name] :]], F32)
        for name, x in inputs.items()
    }
    erasure = "erasure %e" if "e" in inputs else ""
    body = f"""%r0, %r1 = quant_peft.recurrence %q, %k, %v log_decay %g {erasure}
        from %s : ({", ".join(types.values())}) -> ({types["v"]}, {types["s"]})"""
    return main(types, [types["v"], types["s"]], body), {
        name: x.astype(F32) for name, x in inputs.items()
    }


def check(build, seed, **options):
    text, inputs = draw_case(seed)
    expected = recur(*(torch.tensor(x).double() for x in inputs.values()))
    for got, wanted in zip(as_list(build(text, **options)(inputs)), expected, strict=True):
        assert_close(got, wanted.numpy())


@pytest.mark.parametrize("seed", seeds(10, 60))
def test_it_follows_the_definition(build, seed):
    check(build, seed)


@pytest.mark.parametrize("seed", seeds(3, 20))
def test_the_plain_lowering(build, seed):
    check(build, 3 * seed + seed % 3, flags=["--plain"])


@pytest.mark.parametrize("seed", seeds(4, 30))
def test_on_a_gpu(build, seed):
    check(build, seed * 7, chip="sm_80")


@pytest.mark.full
@pytest.mark.parametrize("cpu", OTHER_CPUS)
def test_other_cpus(build, cpu):
    check(build, 2, flags=[f"--cpu={cpu}"])


@pytest.mark.parametrize("chip", [None, pytest.param("sm_80", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "seed", [0, 1, 4, *(pytest.param(n, marks=pytest.mark.full) for n in range(5, 20))]
)
def test_the_gradient(build, seed, chip):
    text, inputs = draw_case(seed, decays=2)
    leaves = [torch.tensor(x).double().requires_grad_() for x in inputs.values()]
    results = recur(*leaves)
    rng = np.random.default_rng(seed)
    cotangents = [rng.normal(size=each.shape).astype(F32) for each in results]
    expected = torch.autograd.grad(results, leaves, [torch.tensor(each) for each in cotangents])
    function = build(text, grad={"wrt": [*inputs]}, chip=chip)["main_grad"]
    names = [each.name for each in function.inputs][len(inputs) :]
    got = call(function, inputs | dict(zip(names, cotangents, strict=True)))
    for name, wanted in zip(inputs, expected, strict=True):
        assert_close(got[f"gradients/{name}"], wanted.numpy(), 3e-5)


def test_operands_must_agree(build):
    text, inputs = draw_case(1)
    with pytest.raises(quant_peft.Error, match="the same sequences and tokens in all operands"):
        build(text)(inputs | {"k": np.concatenate([inputs["k"]] * 2, 1)})


def test_a_decay_for_each_feature_has_no_gradient(build):
    with pytest.raises(quant_peft.CompileError, match="whose decay varies along its features"):
        build(draw_case(8)[0], grad={"wrt": ["q"]})
