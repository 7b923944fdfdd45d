"""Layers that share an input, with norms before them and gates after, against NumPy."""

import numpy as np
import pytest

import quant_peft
from helpers.environment import ALL_CHIPS
from helpers.handwritten import F32, as_list, main, seeds, tensor
from helpers.int_dense import Layer
from helpers.reference import assert_close

SCHEMES = ["q4_0", "int4:group=128", "int8", "q4_1", "nf4", "int4:group=20"]
TARGETS = ["", "", "", *ALL_CHIPS, "sm_90a"]


def write_norm(x, rows, depth, is_centered):
    """From %x to %n."""
    row = tensor([rows], F32)

    def spread(name, source, op, value):
        return f"""
          %{name}.sum = linalg.reduce {{arith.addf}} ins(%{value} : {x}) outs(%zeros : {row})
              dimensions = [1]
          %{name} = linalg.generic {{iterator_types = ["parallel", "parallel"], indexing_maps = [
              affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>,
              affine_map<(i, j) -> (i, j)>]}}
              ins(%{source}, %{name}.sum : {x}, {row}) outs(%x : {x}) {{
            ^bb0(%a: f32, %sum: f32, %out: f32):
              %count = arith.constant {depth}.0 : f32
              %mean = arith.divf %sum, %count : f32
              %root = math.sqrt %mean : f32
              %result = {op} : f32
              linalg.yield %result : f32
          }} -> {x}"""

    centered = "c" if is_centered else "x"
    return f"""%c0 = arith.constant 0 : index
        %rows = tensor.dim %x, %c0 : {x}
        %empty = tensor.empty({"%rows" * (rows == "?")}) : {row}
        %zero = arith.constant 0.0 : f32
        %zeros = linalg.fill ins(%zero : f32) outs(%empty : {row}) -> {row}
        {spread("c", "x", "arith.subf %a, %mean", "x")}
        %squares = arith.mulf %{centered}, %{centered} : {x}
        {spread("n", centered, "arith.divf %a, %root", "squares")}"""


@pytest.mark.parametrize("seed", seeds(27, 450))
def test_random_groups(build, seed):
    rng, target = np.random.default_rng(seed), TARGETS[seed % len(TARGETS)]
    count, depth = int(rng.choice([1, 2, 7, 20, 70])), int(rng.choice([24, 128, 320, 1000]))
    inner, other = map(int, rng.choice([5, 32, 96, 200], 2))
    rows, is_centered = "?" if rng.random() < 0.4 else count, rng.random() < 0.5
    schemes = rng.choice(SCHEMES, 4) if rng.random() < 0.5 else [rng.choice(SCHEMES)] * 4
    shapes = (depth, inner), (depth, inner), (depth, other), (inner, other)
    layers = [Layer(rng, str(s), *shape) for s, shape in zip(schemes, shapes, strict=True)]
    x, gated, y = (tensor((rows, columns), F32) for columns in (depth, inner, other))

    def write_layer(number, result, source):
        layer = layers[number]
        (k, n), scale = layer.values.shape, layer.weights["s"]
        codes, scales = tensor((k, n), f"i{layer.bits}"), tensor(scale.shape, scale.dtype)
        return f"""
          %q{number} = quant_peft.weight "q{number}" : {codes}
          %s{number} = quant_peft.weight "s{number}" : {scales}
          %{result} = quant_peft.int_dense <{layer.scheme}> %{source}, %q{number} scale %s{number}
              : ({tensor((rows, k), F32)}, {codes}, {scales}) -> {tensor((rows, n), F32)}"""

    body = f"""{write_norm(x, rows, depth, is_centered)}
        {write_layer(0, "gate", "n")} {write_layer(1, "up", "n")} {write_layer(2, "r0", "n")}
        %gated = arith.mulf %gate, %up : {gated}
        {write_layer(3, "r1", "gated")}"""
    weights = {f"{key}{n}": each.weights[key] for n, each in enumerate(layers) for key in "qs"}
    model = build(main({"x": x}, [y, y], body), weights, chip=target)

    given = rng.standard_normal((count, depth), F32) + 1
    normed = given - given.mean(1, np.float64, keepdims=True) * is_centered
    normed /= np.sqrt((normed**2).mean(1, keepdims=True))
    gate, up, beside, down = (layer.values for layer in layers)
    expected = normed @ beside, (normed @ gate) * (normed @ up) @ down
    for got, wanted in zip(as_list(model(x=given)), expected, strict=True):
        assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("target", ["", "sm_80"])
@pytest.mark.parametrize("shape", [(1, 64), (5, 512), (3, 2048)])
def test_a_norm_is_added_to_state_once(build, target, shape):
    def step(state, x):
        return state + x / (x * x).mean(-1, keepdims=True) ** 0.5

    state, x = np.random.default_rng(0).standard_normal((2, *shape), F32)
    model = build(quant_peft.export(step, state, x, donate="state"), chip=target)
    assert_close(*as_list(model(state=state.copy(), x=x)), step(state, x), 1e-5)


@pytest.mark.parametrize("target", ["", "sm_80", "sm_90a"])
def test_one_layer_needs_only_the_last_of_shared_rows(build, target):
    def heads(w, x):
        return (x @ w["a"])[-1:], x @ w["b"]

    rng = np.random.default_rng(0)
    codes = rng.integers(-127, 128, (2, 64, 64))
    codes[:, 0] = 127
    w, x = dict(zip("ab", codes.astype(F32), strict=True)), rng.standard_normal((2, 64), F32)
    model = build(quant_peft.export(heads, w, x), {"w": w}, chip=target, quantize="int8")
    for got, wanted in zip(as_list(model(x=x)), heads(w, x), strict=True):
        assert_close(got, wanted, 1e-5)
