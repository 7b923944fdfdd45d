"""A gradient through a compiled call is the framework's own, or an error."""

import io
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import quant_peft
from quant_peft.pytorch.backend import backend

X = torch.tensor([1.0, -2.0, 3.0])
SHIFT = torch.tensor([0.5, 0.25, 4.0])
LEAF = X.clone().requires_grad_()
REFUSAL = "computes no gradient"


def function(x, rest):
    return {"y": x * x + rest["shift"], "half": x.astype(jnp.bfloat16), "best": x.argmax()}


def square(x):
    return x * x + SHIFT


@pytest.fixture(scope="module")
def compiled():
    return quant_peft.compile(function, (X.numpy(), {"shift": SHIFT.numpy()}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Updates `x` in place."""
    text, path = (tmp_path_factory.mktemp("model") / name for name in ("m.mlir", "m.qpf"))
    text.write_text(quant_peft.export(function, X.numpy(), {"shift": X.numpy()}, donate=["x"]))
    quant_peft.compile_files(text, path)
    return quant_peft.load(path)


@pytest.fixture(scope="module")
def calls(compiled, model):
    """Each computes `square`."""
    torch.compiler.reset()
    rest, module = {"shift": SHIFT}, compiled.as_torch_module()
    exported = torch.export.export(module, (X, rest)).module()
    return {
        "Compiled": lambda x: compiled(x, rest)["y"],
        "mixed": lambda x: compiled(x, {"shift": SHIFT.numpy()})["y"],
        "module": lambda x: module(x, rest)["y"],
        "exported": lambda x: exported(x, rest)["y"],
        "traced": torch.compile(lambda x: module(x, rest)["y"], backend="aot_eager"),
        "backend": torch.compile(square, backend=backend),
        "Model": lambda x: torch.as_tensor(model(x=x, rest=rest)["y"]),
        "bind": lambda x: torch.as_tensor(model["main"].bind(x=x, rest=rest)()["y"]),
    }


DIFFERENTIABLE, INFERENCE = (
    ["Compiled", "mixed", "module", "exported", "traced"],
    ["backend", "Model", "bind"],
)
WAYS = DIFFERENTIABLE + INFERENCE


@pytest.mark.parametrize("way", DIFFERENTIABLE)
def test_backward_gives_the_gradient(calls, way):
    x = X.clone().requires_grad_()
    y = calls[way](x)
    assert torch.equal(y, square(X)) and torch.equal(x, X)
    (x + y.mul_(2)).sum().backward()
    assert torch.equal(x.grad, 1 + 4 * X)


def test_a_second_derivative_is_refused(calls):
    (slope,) = torch.autograd.grad(calls["Compiled"](LEAF).sum(), LEAF, create_graph=True)
    with pytest.raises(quant_peft.Error, match=REFUSAL):
        slope.sum().backward()


def test_a_model_that_cannot_give_a_gradient_says_why(compiled, tmp_path, monkeypatch):
    compiled.save(tmp_path / "lazy.qpf")
    plain = quant_peft.compile(lambda x: x * x, X.numpy(), differentiable=False)
    sorting = quant_peft.compile(lambda x: jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, x), X.numpy())
    monkeypatch.setattr("quant_peft.trainable.sources.MOST_BYTES", 0)
    large = quant_peft.compile(lambda x: x * x, X.numpy())
    for call, cause in [
        (lambda x: quant_peft.load(tmp_path / "lazy.qpf")(x, {"shift": SHIFT})["y"], "without one"),
        (plain, "differentiable=True"),
        (sorting, "'scf.if' has no gradient rule"),
        (large, "were not kept.*differentiable=True"),
    ]:
        with pytest.raises(quant_peft.Error, match=cause):
            call(LEAF).sum().backward()
    quant_peft.compile(lambda x: x * x, X.numpy(), differentiable=True).save(tmp_path / "at once")
    assert torch.equal(pull_back(quant_peft.load(tmp_path / "at once")), 2 * X)


@pytest.mark.parametrize("way", INFERENCE)
def test_inference_works_and_backward_fails(calls, way):
    x = X.clone().requires_grad_()
    y = calls[way](x)
    assert torch.equal(y, square(X)) and torch.equal(x, X)
    with pytest.raises(quant_peft.Error, match=REFUSAL):
        (x + y.mul_(2)).sum().backward()
    x.grad = None
    (x * calls[way](x).detach()).sum().backward()
    assert torch.equal(x.grad, square(X))
    with torch.no_grad():
        assert not calls[way](x).requires_grad


@pytest.mark.parametrize("way", [way for way in WAYS if way != "traced"])
def test_a_tangent_is_refused(calls, way):
    with forward_ad.dual_level(), torch.no_grad():
        assert torch.equal(calls[way](X), square(X))
        with pytest.raises(quant_peft.Error, match=REFUSAL):
            calls[way](forward_ad.make_dual(X, SHIFT))


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(lambda x: f(x).sum())(X),
    "vjp": lambda f: torch.func.vjp(f, X)[1](SHIFT)[0],
    "jvp": lambda f: torch.func.jvp(f, (X,), (SHIFT,))[1],
    "jacfwd": lambda f: torch.func.jacfwd(f)(X),
    "grad of vmap": lambda f: torch.func.grad(lambda x: torch.vmap(f)(x).sum())(X[None]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("way", ["Compiled", "module", "exported", "Model"])
def test_transforms_that_differentiate_are_refused(calls, way, transform):
    with pytest.raises(quant_peft.Error, match=REFUSAL):
        TRANSFORMS[transform](lambda x: x + calls[way](x))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_call_on_detached_inputs_is_a_constant(calls, transform):
    got = TRANSFORMS[transform](lambda x: x * calls["Compiled"](x.detach()))
    assert torch.equal(got, TRANSFORMS[transform](lambda x: x * square(x.detach())))


def push_forward(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(X, SHIFT))).tangent


def pull_back(f):
    return torch.autograd.grad(f(LEAF).sum(), LEAF)[0].detach()


@pytest.mark.parametrize("derive", [push_forward, pull_back, TRANSFORMS["grad"], TRANSFORMS["jvp"]])
def test_the_backend_leaves_derivatives_to_pytorch(derive):
    with (
        torch._dynamo.config.patch(trace_autograd_ops=True),
        pytest.warns(UserWarning, match="it computes derivatives"),
    ):
        got = torch.compile(derive, backend=backend)(square)
    assert torch.equal(got, derive(square))


def test_backward_fails_inside_a_compiled_function():
    with pytest.raises(quant_peft.Error, match=REFUSAL):
        torch.compile(lambda x: square(x).sum().backward(), backend=backend)(LEAF)


def test_vmap_keeps_the_history(calls):
    columns = torch.stack([X, SHIFT], 1).requires_grad_()
    rows = torch.vmap(calls["Compiled"], 1)(columns)
    assert torch.equal(rows, square(columns.T))
    (columns.T + rows).sum().backward()
    assert torch.equal(columns.grad, 1 + 2 * columns)


def test_a_tracer_records_a_direct_call(calls):
    assert torch.equal(make_fx(calls["Compiled"])(X)(SHIFT), square(SHIFT))


def test_results_with_a_history_are_read_as_others_are(compiled, model):
    rest = {"shift": torch.nn.Parameter(SHIFT)}
    for results in compiled(X, rest), model(x=X, rest=rest):
        y, saved = results["y"], io.BytesIO()
        torch.save(y, saved)
        saved.seek(0)
        for read in y.numpy(), y.cpu().numpy(), np.asarray(y), np.from_dlpack(y), torch.load(saved):
            np.testing.assert_array_equal(read, square(X))
        assert type(y + 1) is torch.Tensor and results["best"].numpy() == 2
        assert torch.equal(results["half"], X.bfloat16())
        assert y.requires_grad


def test_where_no_history_can_go_the_tensor_is_refused(compiled, model):
    x, rest = torch.nn.Parameter(X), {"shift": SHIFT}
    for call in (
        lambda: model.upload(x),
        lambda: model.upload(X).write(x),
        lambda: model["main"].bind_on_device(x=x, rest=rest),
        lambda: compiled(jnp.asarray(X), {"shift": x}),
    ):
        with pytest.raises(quant_peft.Error, match="requires a gradient would lose it"):
            call()
        with torch.no_grad():
            call()


def test_jax_differentiates_in_reverse_mode(compiled):
    def loss(x, shift, call):
        results = call(x, {"shift": shift})
        return (results["y"] * x).sum() + results["half"].astype(jnp.float32).sum()

    x, shift = jnp.asarray(X), jnp.asarray(SHIFT)
    for wrap in (lambda f: f), jax.jit:
        got, expected = (
            wrap(jax.grad(partial(loss, call=f), (0, 1)))(x, shift) for f in (compiled, function)
        )
        np.testing.assert_array_equal(got, expected)
    rows = jax.vmap(jax.grad(partial(loss, call=compiled)), (0, None))(jnp.stack([x, shift]), shift)
    np.testing.assert_array_equal(rows[0], expected[0])
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(partial(loss, call=compiled))(x, shift)


def test_jax_is_refused_where_its_arrays_are_copied(compiled, model):
    x, rest = jnp.asarray(X), {"shift": SHIFT.numpy()}
    for call, message in [
        (lambda x: compiled(X, {"shift": x}), REFUSAL),
        (lambda x: model(x=x, rest=rest), REFUSAL),
    ]:

        def loss(x, call=call):
            return (x + call(x)["y"]).sum()

        for derive in jax.grad(loss), jax.jit(jax.jacfwd(loss)), partial(jax.vjp, loss):
            with pytest.raises((quant_peft.Error, ValueError), match=message):
                derive(x)
    got = jax.grad(lambda x: (x * compiled(jax.lax.stop_gradient(x), rest)["y"]).sum())(x)
    np.testing.assert_array_equal(got, square(X))
