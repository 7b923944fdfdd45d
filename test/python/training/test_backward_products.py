"""The products of a backward pass on a CPU, against NumPy."""

import numpy as np
import pytest

from helpers.environment import OTHER_CPUS
from helpers.handwritten import F32, call, main, seeds, tensor
from helpers.reference import assert_close, in_groups, round_q8

SCHEMES = ["q4_0", "int8", "int4:group=64:asym", "q6_k", "iq4_nl"]


def round_to_7_bits(blocks):
    step = abs(blocks).max(-1, keepdims=True) / 63
    return np.rint(blocks / np.where(step, step, 1)) * step


def check_int8_gradient(build, seed, **how):
    rng = np.random.default_rng(seed)
    rows, columns = int(rng.choice([1, 3, 30, 300])), int(rng.choice([7, 32, 48, 1000]))
    depth = int(rng.choice([256, 768] if seed % 5 == 3 else [64, 72, 320]))
    x, w = tensor(["?" if seed % 2 else rows, depth], F32), tensor([depth, columns], F32)
    y = tensor(["?" if seed % 2 else rows, columns], F32)
    body = f"""%w = quant_peft.weight "w" : {w}
        %r0 = quant_peft.dense %x, %w : ({x}, {w}) -> {y}"""
    weights = {"w": (rng.normal(size=(depth, columns)) * rng.uniform(0.1, 2, columns)).astype(F32)}
    options = {"quantize": SCHEMES[seed % 5], "grad": {"wrt": ["x"], "pullback": True}, **how}
    exact = build(main({"x": x}, [y], body), weights, chip="", **options)
    rounded = build(main({"x": x}, [y], body), weights, chip="", activations="int8", **options)
    units = np.eye(-(-depth // rows) * rows, depth, dtype=F32).reshape(-1, rows, depth)
    values = np.concatenate([exact(x=each) for each in units])[:depth]
    cotangent = (rng.normal(size=(rows, columns)) * 1e-6).astype(F32)
    inputs = {"x": np.zeros((rows, depth), F32), "cotangents/output": cotangent}
    got = call(rounded["main_grad"], inputs)["gradients/x"]
    expected = (
        in_groups(cotangent, [1], 32, round_q8) @ in_groups(values, [1], 32, round_to_7_bits).T
    )
    # A level that lies halfway between two may be rounded either way.
    assert np.linalg.norm(got - expected) < 3e-3 * np.linalg.norm(expected)
    assert np.linalg.norm(got - cotangent @ values.T) < 0.025 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", seeds(5, 60))
def test_int8_activations_round_the_backward_pass_too(build, seed):
    check_int8_gradient(build, seed)


@pytest.mark.parametrize("cpu", OTHER_CPUS)
def test_the_same_on_other_cpus(build, cpu):
    check_int8_gradient(build, 0, flags=[f"--cpu={cpu}"])


@pytest.mark.parametrize("seed", seeds(8, 150))
def test_a_product_of_unpacked_floats(build, seed):
    rng = np.random.default_rng(seed)
    equation = ["mk,kr->mr", "bmk,bmr->kr", "mr,mn->rn", "bqd,bkd->bqk", "bmk,nk->nbm"][seed % 5]
    letters = sorted({*equation} - {*",->"})
    extents = {
        x: int(rng.choice([1, 2, 3] if x == "b" else [1, 4, 8, 13, 50, 200])) for x in letters
    }
    spelled = {x: "?" if rng.random() < 0.5 else extent for x, extent in extents.items()}
    *terms, output = equation.replace("->", ",").split(",")
    types = [tensor([spelled[x] for x in term], F32) for term in (*terms, output)]
    maps = ", ".join(
        f"affine_map<({', '.join(letters)}) -> ({', '.join(x)})>" for x in (*terms, output)
    )
    body = f"""%r0 = linalg.contract indexing_maps = [{maps}]
        ins(%x, %y : {types[0]}, {types[1]}) outs(%zeros : {types[2]}) -> {types[2]}"""
    fill = f"""%zero = arith.constant 0.0 : f32
        %zeros = linalg.fill ins(%zero : f32) outs(%z : {types[2]}) -> {types[2]}\n"""
    model = build(main(dict(zip("xyz", types, strict=True)), [types[2]], fill + body), threads=2)
    x, y, z = (rng.normal(size=[extents[x] for x in term]).astype(F32) for term in (*terms, output))
    assert_close(model(x=x, y=y, z=z), np.einsum(equation, x.astype(float), y))
