"""Compiled models in a user's own JAX loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import quant_peft
from helpers.handwritten import F32
from helpers.reference import assert_close

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 16)).astype(F32), RNG.normal(size=(12, 4)).astype(F32)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Dense(32)(x))
        return nn.Dense(4, name="head")(jnp.tanh(x))


VARIABLES = Mlp().init(jax.random.key(0), X)


def simulate(kernel):
    """gemma.peft's int4, with its straight-through gradient."""
    scale = 7 / jnp.abs(kernel).max(0, keepdims=True)
    return kernel + jax.lax.stop_gradient(jnp.round(kernel * scale) / scale - kernel)


def map_kernels(function, tree):
    return jax.tree.map(lambda x: function(x) if x.ndim == 2 else x, tree)


def train(forward, parameters, steps=8):
    optimizer = optax.adam(0.01)

    @jax.jit
    def step(parameters, state):
        loss, gradients = jax.value_and_grad(lambda p: jnp.mean((forward(p, X) - Y) ** 2))(
            parameters
        )
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, loss

    state, losses = optimizer.init(parameters), []
    for _ in range(steps):
        parameters, state, loss = step(parameters, state)
        losses.append(float(loss))
    return parameters, losses


def test_simulated_layers_train_under_optax_and_deploy_with_the_same_values():
    model = quant_peft.compile(Mlp(), X, variables=VARIABLES, simulate="int4", trainable=True)
    assert jax.tree.structure(model.parameters) == jax.tree.structure(
        {"params": VARIABLES["params"]}
    )
    trained, losses = train(model.apply, model.parameters)
    _, expected = train(
        lambda p, x: Mlp().apply(VARIABLES | map_kernels(simulate, p), x), model.parameters
    )
    np.testing.assert_allclose(losses, expected, 1e-4)
    assert losses[-1] < 0.8 * losses[0]
    deployed = quant_peft.compile(
        Mlp(), X, variables=model.insert(trained, VARIABLES), quantize="int4"
    )
    assert_close(deployed(X), model.apply(trained, X), 1e-6)
    assert_close(model.apply(trained, X[:5]), deployed(X)[:5], 1e-6)


def test_a_function_that_takes_its_weights_has_them_simulated():
    apply = quant_peft.compile(Mlp().apply, (VARIABLES, X), simulate="int4")
    got, expected = (
        jax.grad(lambda v, x, f=f: (f(v, x) ** 2).sum(), (0, 1))(VARIABLES, X)
        for f in (apply, lambda v, x: Mlp().apply(map_kernels(simulate, v), x))
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert_close(ours, theirs)


def test_adapters_and_a_head_train_on_an_int4_base(tmp_path):
    options = {"quantize": "int4", "lora": {"rank": 2, "alpha": 4}, "trainable": ["head"]}
    model = quant_peft.compile(Mlp(), X, variables=VARIABLES, **options)
    assert [each["name"] for each in model.report["adapters"]] == ["Dense_0"]

    def forward(parameters, x):
        factors, dense = parameters["adapters"]["Dense_0"]["lora"], VARIABLES["params"]["Dense_0"]
        merged = dense | {"kernel": simulate(dense["kernel"]) + 2 * factors["a"] @ factors["b"]}
        own = VARIABLES["params"] | parameters["params"] | {"Dense_0": merged}
        return Mlp().apply(VARIABLES | {"params": own}, x)

    model.parameters, losses = train(model.apply, first := model.parameters)
    np.testing.assert_allclose(losses, train(forward, first)[1], 1e-4)
    model.save(tmp_path / "model.qpf")
    loaded = quant_peft.load(tmp_path / "model.qpf")
    assert_close(loaded(X[:3]), forward(model.parameters, X[:3]))
    assert train(loaded.apply, loaded.parameters, 1)[1][0] < losses[-1]
    with pytest.raises(quant_peft.Error, match=r"'batch_stats/.*' is not among the parameters"):
        model.apply(VARIABLES | {"adapters": first["adapters"]}, X)
    with pytest.raises(quant_peft.Error, match="the parameters lack 'params/head/"):
        model.apply({"adapters": first["adapters"]}, X)


def test_trained_weights_go_back_into_an_nnx_module():
    module = nnx.Sequential(nnx.Linear(16, 4, rngs=nnx.Rngs(0)))
    before, model = module(X), quant_peft.compile(module, X, trainable=True)
    parameters = jax.tree.map(lambda x: x + 1, model.parameters)
    assert_close(model.insert(parameters, module)(X), before + X.sum(1, keepdims=True) + 1)
    assert_close(module(X), before)
    with pytest.raises(ValueError, match="give the weights as variables="):
        quant_peft.compile(Mlp().apply, (VARIABLES, X), simulate="int4", trainable=["head"])


def test_dropout_acts_only_with_a_key():
    layer = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    model = quant_peft.compile(layer, X, lora={"dropout": 0.5})
    parameters = jax.tree.map(lambda x: x + 0.1, model.parameters)
    (factors,) = (each["lora"] for each in parameters["adapters"].values())
    assert_close(model.apply(parameters, X), layer(X) + X @ factors["a"] @ factors["b"])
    key = jax.random.key(3)
    dropped = X * jax.random.bernoulli(jax.random.fold_in(key, 0), 0.5, X.shape) * 2
    got = jax.grad(lambda p: model.apply(p, X, dropout_key=key).sum())(parameters)
    expected = jax.grad(lambda f: (dropped @ f["a"] @ f["b"]).sum())(factors)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"lora": {"r": 4}}, ValueError, "lora has no option 'r'; it has rank"),
        ({"lora": 4}, TypeError, "lora must be a dictionary"),
        ({"trainable": ["absent"]}, quant_peft.CompileError, "'absent' matches no float weight"),
        ({"lora": {}, "target": "tiled"}, ValueError, "the target cpu or cuda"),
    ],
)
def test_bad_options(options, error, cause):
    with pytest.raises(error, match=cause):
        quant_peft.compile(Mlp(), X, variables=VARIABLES, **options)
