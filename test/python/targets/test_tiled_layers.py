"""Layers and whole models on the tiled target, as machine code and as Pallas kernels."""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import quant_peft
from helpers.handwritten import F32
from helpers.reference import assert_close, fake_quantize

SMALL = ["--local-memory=400000"]
BOTH = pytest.mark.parametrize("target", ["tiled", "pallas"])


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, F32) for shape in shapes]


def call(model, *inputs):
    return model(model.weights, *inputs) if hasattr(model, "weights") else model(*inputs)


def lower_for_tpu(model, *inputs):
    if hasattr(model, "weights"):
        exported = jax.export.export(jax.jit(model), platforms=["tpu"])(model.weights, *inputs)
        assert "tpu_custom_call" in exported.mlir_module()


def dense(v, x):
    return jax.nn.relu(x @ v["w"] + v["b"])


@BOTH
@pytest.mark.parametrize(
    ("scheme", "rows", "depth"),
    [
        ("none", 20, 700),
        ("int4", 1, 1024),
        ("int8:channel", 33, 700),
        ("int4:group=128", 20, 1024),
        ("q4_0", 9, 704),
    ],
)
def test_a_layer_is_one_kernel_with_an_accumulator(target, scheme, rows, depth):
    x, w, b = draw((rows, depth), (depth, 300), 300)
    model = quant_peft.compile(
        dense, x, variables={"w": w, "b": b}, quantize=scheme, target=target, flags=SMALL
    )
    assert_close(call(model, x), np.maximum(x @ fake_quantize(w, scheme, [0], 1) + b, 0))
    (kernel,) = model.report["kernels"]
    assert "accumulator" in [buffer["role"] for buffer in kernel["buffers"]]
    lower_for_tpu(model, x)


@BOTH
@pytest.mark.parametrize(
    ("equation", "shapes", "contracted", "last"),
    [
        ("btd,ndh->btnh", [(2, 5, 64), (3, 64, 20)], [1], 2),
        ("btnh,nhd->btd", [(2, 5, 3, 32), (3, 32, 50)], [0, 1], 2),
        ("ebd,efd->ebf", [(3, 4, 96), (3, 130, 96)], [2], 1),
    ],
)
def test_an_einsum(target, equation, shapes, contracted, last):
    x, w = draw(*shapes)
    model = quant_peft.compile(
        lambda v, x: jnp.einsum(equation, x, v), x, variables=w, quantize="q4_0", target=target
    )
    assert_close(call(model, x), np.einsum(equation, x, fake_quantize(w, "q4_0", contracted, last)))
    lower_for_tpu(model, x)


@BOTH
def test_an_adapter_joins_its_layer(target):
    x, w, b, down, up = draw((20, 512), (512, 256), 256, (512, 8), (8, 256))

    def adapted(v, x, down, up):
        return jax.nn.relu(x @ v["w"] + v["b"] + x @ down @ up)

    inputs = x, down, up
    model = quant_peft.compile(
        adapted, inputs, variables={"w": w, "b": b}, quantize="int4", target=target
    )
    expected = np.maximum(x @ fake_quantize(w, "int4", [0], 1) + b + x @ down @ up, 0)
    assert_close(call(model, *inputs), expected)
    # The projection down, and all the rest.
    assert len(model.report["kernels"]) == 2
    lower_for_tpu(model, *inputs)


FUNCTIONS = {
    "sums": lambda x, ids: (x.sum(0), x.sum(1), x.sum(), ids.sum()),
    "extremes": lambda x, ids: (x.max(1), x.min(0), (x > 3).any(1), x.argmax(1)),
    "softmax": lambda x, ids: jax.nn.softmax(x),
    "lookups": lambda x, ids: (x[ids], x[:, ids], x[::-1], jnp.diagonal(x)),
    "flags": lambda x, ids: (x[0] > 0).at[ids].set(True),
    "erf": lambda x, ids: jax.lax.erf(x),
    "scatters": lambda x, ids: (x.at[ids].add(1.5), x[0].at[ids].max(x[1, : len(ids)])),
}


@BOTH
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_ops_equal_jax(target, name):
    (x,), ids = draw((37, 300)), np.array([5, 0, 36, 5, 11], np.int32)
    model = quant_peft.compile(FUNCTIONS[name], (x, ids), target=target, flags=SMALL)
    results = call(model, x, ids), FUNCTIONS[name](jnp.asarray(x), jnp.asarray(ids))
    for got, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert got.dtype == expected.dtype
        assert_close(np.asarray(got, F32), np.asarray(expected, F32))
    lower_for_tpu(model, x, ids)


@BOTH
def test_an_extreme_keeps_a_nan(target):
    x = np.ones((13, 256), F32)
    x[5, 7] = np.nan
    model = quant_peft.compile(lambda x: (x.max(), x.min()), x, target=target)
    assert np.isnan(call(model, x)).all()


@BOTH
def test_dynamic_shapes(target):
    x, w = draw((21, 64), (64, 33))

    def function(v, x):
        return jnp.concatenate([x @ v, (x @ v)[1:]]).reshape(-1)

    options = {"variables": w, "quantize": "q4_0", "target": target}
    model = quant_peft.compile(function, x, dynamic_shapes=[{0: "rows"}], **options)
    for rows in x, x[:3]:
        assert_close(call(model, rows), function(fake_quantize(w, "q4_0", [0], 1), rows))


def test_pallas_refuses_an_integer_that_jax_would_cut():
    model = quant_peft.compile(lambda i: i + 1, np.arange(2), target="pallas")
    with pytest.raises(quant_peft.Error, match="values that int32 cannot hold"):
        model(model.weights, np.array([0, 2**32 + 3]))


def test_the_planner_moves_the_fewest_bytes():
    rows, depth, columns = 256, 512, 512
    x, w = draw((rows, depth), (depth, columns))

    def plan(*flags):
        options = {"quantize": "int4", "target": "pallas", "flags": flags}
        return quant_peft.compile(lambda v, x: x @ v, x, variables=w, **options).report["kernels"][
            0
        ]

    roomy = plan()
    once = 4 * rows * depth + depth * columns // 2 + 4 * columns + 4 * rows * columns
    assert roomy["bytes_moved"] == once
    assert roomy["arithmetic_intensity"] == pytest.approx(2 * rows * depth * columns / once)
    tight, tried = plan("--local-memory=1000000"), []
    for block in itertools.product([8, 64, 256], [128, 512]):
        try:
            tried.append(plan("--local-memory=1000000", "--block={},{}".format(*block)))
        except quant_peft.CompileError as error:
            assert "bytes of local memory" in str(error)
    assert once <= tight["bytes_moved"] <= min(each["bytes_moved"] for each in tried)


def test_pallas_weights_are_int4_and_an_argument():
    x, w, b = draw((8, 256), (256, 128), 128)
    model = quant_peft.compile(
        dense, x, variables={"w": w, "b": b}, quantize="int4", target="pallas"
    )
    (codes,) = (each for each in model.weights.values() if each.ndim == 2 and len(each) == 256)
    assert codes.dtype == jnp.int4
    zeros = jax.tree.map(jnp.zeros_like, model.weights)
    zeros |= {name: array for name, array in model.weights.items() if name.endswith(".scale")}
    assert not jax.jit(model)(zeros, x).any()
    with pytest.raises(TypeError, match="packed `weights`"):
        model(x)
    with pytest.raises(ValueError, match=r"must be float32\(8, 256\)"):
        model(model.weights, x[:4])


def test_a_model_of_transformers_runs_under_jit():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()
    ids = torch.tensor([[3, 49, 0, 7]])
    model = quant_peft.compile(module, ids, target="pallas")
    got = jax.jit(model)(model.weights, ids.numpy())
    assert_close(np.asarray(got.logits), module(ids).logits.detach().numpy())
    lower_for_tpu(model, ids.numpy())


SHARDED = """
import jax, numpy as np, quant_peft
from jax.sharding import PartitionSpec as P
from helpers.reference import assert_close, fake_quantize

x, w = np.split(np.random.default_rng(0).standard_normal((272, 256), np.float32), [16])
model = quant_peft.compile(lambda v, x: x @ v, x[:8], variables=w, quantize="int4", target="pallas")
mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
spread = jax.shard_map(model, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
assert_close(np.asarray(jax.jit(spread)(model.weights, x)), x @ fake_quantize(w, "int4", [0], 1))
"""


def test_pallas_works_under_shard_map():
    settings = {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], env=os.environ | settings, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
