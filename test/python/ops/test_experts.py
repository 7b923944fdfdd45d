"""Layers whose rows pick their weights, against NumPy and the frameworks that wrote them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch

import quant_peft
from helpers.environment import OTHER_CPUS
from helpers.handwritten import F32, call, main, seeds, tensor
from helpers.reference import assert_close, fake_quantize, in_groups, round_q8

full = pytest.mark.full


def write_layer(x, w, ids, transposed, is_dynamic):
    def spell(shape, dtype):
        return tensor(["?", *shape[1:]] if is_dynamic else shape, dtype)

    rows, chosen = spell(x.shape, F32), spell(ids.shape, "i32")
    result, stack = spell((*ids.shape, w.shape[1 if transposed else 2]), F32), tensor(w.shape, F32)
    body = f"""%w = quant_peft.weight "w" : {stack}
        %r0 = quant_peft.experts %x, %w[%ids] {"transposed" * transposed}
            : ({rows}, {stack}, {chosen}) -> {result}"""
    return main({"x": rows, "ids": chosen}, [result], body)


def multiply(x, w, ids, transposed):
    rows = x.reshape(*x.shape[:-1], *[1] * (ids.ndim + 1 - x.ndim), 1, -1).astype(np.float64)
    return (rows @ (w.swapaxes(1, 2) if transposed else w)[ids])[..., 0, :]


def check(build, seed, most=300, **options):
    rng = np.random.default_rng(seed)
    scheme, activations = [
        ("q4_0", "int8"),
        ("int4", "float"),
        (None, "float"),
        ("int8", "int8"),
        ("q4_0", "float"),
    ][seed % 5]
    count, (depth, columns) = rng.choice([1, 3, 8]), [(64, 40), (96, 16), (32, 130)][seed % 3]
    transposed, is_shared, is_dynamic = seed % 2 == 1, seed % 4 < 2, seed % 7 < 4
    w = rng.normal(size=(count, columns, depth) if transposed else (count, depth, columns)).astype(
        F32
    )
    rounded = (
        fake_quantize(
            w,
            scheme.replace("int4", "int4:channel").replace("int8", "int8:channel"),
            [1 + transposed],
            None,
        )
        if scheme
        else w
    )
    model = None
    for tokens in (1, 5, most) if is_dynamic else [rng.choice([1, 9, most])]:
        # Most rows choose the first expert, and none the last.
        ids = (rng.random((tokens, 2)) ** 2 * max(count - 1, 1)).astype(np.int32)
        x = rng.normal(size=(tokens, depth) if is_shared else (tokens, 2, depth)).astype(F32)
        text = write_layer(x, w, ids, transposed, is_dynamic)
        model = model or build(text, {"w": w}, quantize=scheme, activations=activations, **options)
        seen = in_groups(x, [x.ndim - 1], 32, round_q8) if activations == "int8" else x
        assert_close(model(x=x, ids=ids), multiply(seen, rounded, ids, transposed), 1e-4)


@pytest.mark.parametrize("seed", seeds(8, 70))
def test_each_row_takes_its_expert(build, seed):
    check(build, seed)


@pytest.mark.parametrize("seed", seeds(2, 10))
def test_the_plain_lowering(build, seed):
    check(build, seed, 20, flags=["--plain"])


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("seed", seeds(3, 15))
def test_on_a_gpu(build, seed, chip):
    check(build, seed, 80, chip=chip)


@pytest.mark.parametrize("seed", [4, pytest.param(5, marks=full), pytest.param(12, marks=full)])
def test_on_the_tiled_target(build, seed):
    check(build, seed, 9, flags=["--target=tiled"], chip="")


@full
@pytest.mark.parametrize("cpu", OTHER_CPUS)
@pytest.mark.parametrize("seed", [0, 1, 3])
def test_other_cpus(build, cpu, seed):
    check(build, seed, flags=[f"--cpu={cpu}"])


@full
@pytest.mark.parametrize("chip", ["", "sm_80"])
@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize(
    "scheme",
    [
        "q4_1",
        "q5_0",
        "q8_0",
        "q2_k",
        "q3_k",
        "q4_k",
        "q5_k",
        "q6_k",
        "iq4_nl",
        "iq4_xs",
        "mxfp4",
        "nvfp4",
        "nf4",
        "fp8",
        "int4:group=64:asym",
    ],
)
def test_a_scheme_gives_what_it_does_in_a_dense_layer(build, scheme, activations, chip):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(3, 256, 24)).astype(F32), rng.normal(size=(40, 256)).astype(F32)
    ids = rng.integers(0, 3, 40, np.int32)
    options = {"quantize": scheme, "activations": activations}
    # By default an einsum shares a scale among its batches, and a stack does not.
    apart = options | {"quantize": scheme.replace("fp8", "fp8:channel")}
    dense = quant_peft.export(lambda w, x: jnp.einsum("ri,eio->ero", x, w), w, x)
    expected = build(dense, {"w": w}, chip="", **apart)(x=x)[ids, np.arange(40)]
    assert_close(
        build(write_layer(x, w, ids, False, True), {"w": w}, chip=chip, **options)(x=x, ids=ids),
        expected,
        1e-4,
    )


def test_codes_that_were_stored_for_each_matrix(tmp_path):
    """Earlier releases wrote them so. They are not what rounding the floats would give."""
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((3, 32, 16), F32), rng.standard_normal((2, 32), F32)
    codes, scale = rng.integers(-8, 8, w.shape, np.int8), rng.random((3, 1, 16), F32)
    tensors, metadata = {"w": w}, {}
    for n, name in enumerate(["w", "w#2", "w#3"]):
        view = f"slice({n},0,0,1,1,1) to 1x32x16; reshape() to 32x16"
        entry = {"scheme": "int4:group=32", "axes": [0], "weight": "w", "view": view}
        tensors |= {f"{name}:codes": codes[n], f"{name}:scale": scale[n]}
        metadata[f"quant_peft:{name}"] = json.dumps(entry)
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors", metadata)
    (tmp_path / "m.mlir").write_text(quant_peft.export(lambda w, x, i: x @ w[i], w, x, np.int32(0)))
    options = {"weights": tmp_path / "w.safetensors", "quantize": "int4:group=32"}
    quant_peft.compile_files(tmp_path / "m.mlir", tmp_path / "m.qpf", **options)
    model = quant_peft.load(tmp_path / "m.qpf")
    for n in range(3):
        assert_close(model(x=x, i=np.int32(n)), x @ (codes[n] / scale[n]), 1e-5)


@pytest.mark.parametrize("options", [{}, {"flags": ["--plain"]}, {"chip": "sm_80"}], ids=str)
def test_an_expert_out_of_range_is_an_error(build, options):
    w, x, ids = np.ones((3, 32, 16), F32), np.ones((2, 32), F32), np.int32([0, 1])
    model = build(write_layer(x, w, ids, False, False), {"w": w}, quantize="q4_0", **options)
    for wrong in 3, -1:
        with pytest.raises(quant_peft.Error, match="needs experts from 0 to 2"):
            model(x=x, ids=np.int32([0, wrong]))


def draw(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, F32) / 4 for name, shape in shapes.items()}


WEIGHTS = draw(router=(32, 4), up=(4, 32, 64), bias=(4, 64), down=(4, 32, 64))
X = draw(x=(11, 32))["x"] * 4


def mixture(w, x):
    shares, chosen = jax.lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
    inner = jax.nn.gelu(jnp.einsum("ti,tkio->tko", x, w["up"][chosen]) + w["bias"][chosen])
    return jnp.einsum("tki,tkoi->to", inner * shares[..., None], w["down"][chosen])


def round_experts(w):
    return w | {
        name: fake_quantize(w[name], "q4_0", [axis], None).astype(F32)
        for name, axis in (("up", 1), ("down", 2))
    }


def list_kinds(model):
    return {row["weight"]: (row["kind"], row["scheme"]) for row in model.report["layers"]}


def test_a_gather_in_jax_is_raised_and_its_router_stays_in_float(build):
    model = build(quant_peft.export(mixture, WEIGHTS, X), WEIGHTS, quantize="q4_0")
    stack = "experts", "q4_0"
    assert list_kinds(model) == {
        "router": ("dense", "f32"),
        "up": stack,
        "down": stack,
        "bias": ("other", "f32"),
    }
    assert_close(model(x=X), mixture(round_experts(WEIGHTS), X))


def test_ragged_dot(build):
    def forward(w, x, sizes):
        return jax.lax.ragged_dot(x, w["up"], sizes)

    sizes = np.int32([3, 0, 5, 1])
    model = build(quant_peft.export(forward, WEIGHTS, X, sizes), WEIGHTS, quantize="q4_0")
    assert list_kinds(model) == {"up": ("experts", "q4_0")}
    assert_close(model(x=X, sizes=sizes), forward(round_experts(WEIGHTS), X, sizes))


def test_one_pick_of_matrices_that_have_a_batch_axis(build):
    def forward(w, x, which):
        return jnp.einsum("thi,hio->toh", x, w["heads"][which])

    w, x = draw(heads=(3, 2, 16, 8)), X.reshape(11, 2, 16)
    model = build(quant_peft.export(forward, w, x, np.int32(0)), w)
    assert list_kinds(model) == {"heads": ("experts", "f32")}
    for which in map(np.int32, (2, -1, 7)):
        assert_close(model(x=x, which=which), jax.jit(forward)(w, x, which))


@pytest.mark.parametrize("is_grouped", [False, True])
def test_pytorch(is_grouped):
    class Stack(torch.nn.Module):
        def __init__(self, w):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(w["down"]))

        def forward(self, x, ids):
            if is_grouped:
                return torch._grouped_mm(x, self.w.mT, ids)
            return torch.bmm(self.w[ids], x.unsqueeze(-1)).squeeze(-1)

    x, ids = (
        torch.randn(4, 64),
        torch.tensor([1, 1, 3, 4] if is_grouped else [3, 0, 0, -2], dtype=torch.int32),
    )
    model = quant_peft.compile(Stack(WEIGHTS), (x, ids), quantize="q4_0")
    assert list_kinds(model) == {"w": ("experts", "q4_0")}
    owners = [0, 2, 2, 3] if is_grouped else ids.numpy()
    assert_close(
        model(x, ids).detach().numpy(),
        multiply(x.numpy(), round_experts(WEIGHTS)["down"], np.array(owners), True),
    )


@pytest.mark.parametrize("chip", ["", pytest.param("sm_80", marks=full)])
@pytest.mark.parametrize("tokens", [11, pytest.param(300, marks=full)])
def test_adapters_have_the_gradients_of_merged_weights(build, chip, tokens):
    def loss(w, x):
        return (mixture(w, x) ** 2).sum()

    x = draw(x=(tokens, 32))["x"] * 4
    options = {"lora": {"rank": 2, "layers": ["up", "down"]}, "grad": {"wrt": ["x", "adapters"]}}
    model = build(
        quant_peft.export(loss, WEIGHTS, x), WEIGHTS, quantize="q4_0", chip=chip, **options
    )
    shapes = {
        f"adapters/{each['name']}/lora/{part}": each[f"{part}_shape"]
        for each in model.report["adapters"]
        for part in "ab"
    }
    assert [*shapes.values()] == [[4, 32, 2], [4, 2, 64], [4, 64, 2], [4, 2, 32]]
    factors, base = draw(**shapes), round_experts(WEIGHTS)

    def merged(inputs):
        up, down = (
            inputs[f"adapters/{name}/lora/a"] @ inputs[f"adapters/{name}/lora/b"]
            for name in ("up", "down")
        )
        return loss(base | {"up": base["up"] + up, "down": base["down"] + down.mT}, inputs["x"])

    got = call(model["main_grad"], factors | {"x": x})
    for name, expected in jax.grad(merged)(factors | {"x": x}).items():
        assert_close(got[f"gradients/{name}"], expected, 1e-4)


def test_the_gradient_of_the_stacks_themselves(build):
    def loss(w, x):
        return (mixture(w, x) ** 2).sum()

    model = build(
        quant_peft.export(loss, WEIGHTS, X), WEIGHTS, grad={"wrt": ["up", "down", "router"]}
    )
    got, expected = call(model["main_grad"], {"x": X}), jax.grad(loss)(WEIGHTS, X)
    for name in "up", "down", "router":
        (own,) = (x for key, x in got.items() if key.startswith("gradients") and key.endswith(name))
        assert_close(own, expected[name], 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gptq"},
        *(
            pytest.param(x, marks=full)
            for x in ({"method": "best"}, {"method": "mse"}, {"budget": 5})
        ),
    ],
    ids=str,
)
def test_calibration_serves_each_expert_even_one_that_it_never_reaches(options):
    def forward(w, x, ids):
        return jnp.einsum("ti,tio->to", x, w["up"][ids])

    # Each expert sees inputs from a few directions of its own.
    rng = np.random.default_rng(0)
    directions, ids = rng.normal(size=(4, 4, 32)), np.arange(64, dtype=np.int32) % 3

    def sample(ids):
        return np.einsum("tj,tji->ti", rng.normal(size=(64, 4)), directions[ids]).astype(F32), ids

    options = {"quantize": None if "budget" in options else "q4_0", **options}
    models = [
        quant_peft.compile(forward, sample(ids), variables={"up": WEIGHTS["up"]}, **own)
        for own in (
            {"quantize": "q4_0"},
            {"calibration": [sample(ids) for _ in range(16)], **options},
        )
    ]
    for expert in range(4):
        inputs = sample(np.full(64, expert, np.int32))
        nearest, tuned = (
            np.linalg.norm(each(*inputs) - forward(WEIGHTS, *inputs)) for each in models
        )
        assert tuned < nearest * (
            0.5 if expert < 3 and options.get("method") in ("gptq", "best") else 1.2
        )
