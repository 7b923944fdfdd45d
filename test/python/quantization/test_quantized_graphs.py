"""Graphs whose weights are quantized already become integer layers with the same values."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torchao import quantization as ao

import quant_peft
from helpers.environment import run_tool
from helpers.handwritten import F32, call, main, tensor
from helpers.reference import assert_close, fake_quantize
from quant_peft.pytorch.backend import backend

DEPTH, COLUMNS = 128, 24
SHARING = {"tensor": (DEPTH, COLUMNS), "channel": (DEPTH, 1), "group": (32, 1)}


def list_schemes(model):
    return [layer["scheme"] for layer in model.report["layers"] if layer["kind"] != "other"]


def draw_codes(sharing, lowest, highest, has_zero):
    """Codes, their scales and zero points, and the values that they stand for."""
    rng = np.random.default_rng(0)
    shape = DEPTH // sharing[0], COLUMNS // sharing[1]
    codes = rng.integers(lowest, highest + 1, (DEPTH, COLUMNS))
    scale = rng.uniform(0.01, 0.1, shape).astype(F32)
    zero = rng.integers(lowest, highest + 1, shape) * has_zero
    spread = np.ones(sharing, np.int32)
    return codes, scale, zero, (codes - np.kron(zero, spread)).astype(F32) * np.kron(scale, spread)


@pytest.mark.parametrize("has_zero", [False, True])
@pytest.mark.parametrize(
    ("sharing", "dtype", "lowest", "highest", "bits"),
    [
        ("tensor", np.int8, -128, 127, 8),
        ("channel", np.uint8, 0, 255, 8),
        ("channel", np.int8, -8, 7, 4),
        ("group", np.uint8, 0, 15, 4),
        ("group", np.int8, -128, 127, 8),
    ],
)
def test_a_dequantization_in_jax(sharing, dtype, lowest, highest, bits, has_zero):
    codes, scale, zero, values = draw_codes(SHARING[sharing], lowest, highest, has_zero)
    stored = {"codes": codes.astype(dtype), "scale": scale, "zero": zero.astype(dtype)}

    def apply(v, x):
        levels = v["codes"].astype(F32).reshape(len(scale), -1, COLUMNS)
        levels = levels - v["zero"][:, None].astype(F32) if has_zero else levels
        return x @ (levels * v["scale"][:, None]).reshape(DEPTH, COLUMNS)

    x = np.eye(DEPTH, dtype=F32)
    model = quant_peft.compile(apply, x, variables=stored)
    (scheme,) = list_schemes(model)
    assert scheme.startswith(f"int{bits}")
    np.testing.assert_allclose(model(x), values, rtol=2e-7, atol=1e-6 * has_zero)


def spell_type(storage, sharing, scale, zero):
    pairs = np.vectorize(lambda step, offset: f"{float(step):.17e}:{offset}")(scale, zero)
    rows = [f"{{{','.join(row)}}}" for row in pairs]
    parameters = {
        "tensor": f", {pairs[0, 0]}",
        "channel": f":1, {rows[0]}",
        "group": f":{{0:32, 1:1}}, {{{','.join(rows)}}}",
    }
    return f"!quant.uniform<{storage}:f32{parameters[sharing]}>"


@pytest.mark.parametrize(
    ("sharing", "storage", "lowest", "highest", "has_zero"),
    [
        ("tensor", "i8", -128, 127, True),
        ("channel", "i4", -8, 7, False),
        ("channel", "u8", 0, 255, True),
        ("group", "i4", -8, 7, True),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_stablehlo_s_quantized_types(build, sharing, storage, lowest, highest, has_zero, is_stored):
    codes, scale, zero, values = draw_codes(SHARING[sharing], lowest, highest, has_zero)
    x, w = tensor((DEPTH, DEPTH), F32), tensor(values.shape, F32)
    q = tensor(values.shape, spell_type(storage, sharing, scale, zero))
    kept = tensor(values.shape, storage.replace("u", "ui"))
    source = (
        f'%q = "stablehlo.constant"() <{{value = dense<{codes.tolist()}> : {kept}}}> : () -> {q}'
        if is_stored
        else f"""%f = stablehlo.constant dense<"0x{values.astype(F32).tobytes().hex()}"> : {w}
            %q = stablehlo.uniform_quantize %f : ({w}) -> {q}"""
    )
    body = f"""{source}
        %w = stablehlo.uniform_dequantize %q : ({q}) -> {w}
        %r0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({x}, {w}) -> {w}"""
    model = build(main({"x": x}, [w], body))
    (scheme,) = list_schemes(model)
    assert scheme.startswith(f"int{storage[1:]}")
    got = model({"x": np.eye(DEPTH, dtype=F32)})
    np.testing.assert_allclose(got, values, rtol=2e-7, atol=1e-6 * has_zero)


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("scheme", ["int4", "int8:channel", "int4:group=32", "q4_0"])
def test_our_plain_lowering_reads_back(build, tmp_path, scheme, folds):
    weight = np.random.default_rng(0).standard_normal((DEPTH, COLUMNS), F32)
    x, w = tensor((DEPTH, DEPTH), F32), tensor(weight.shape, F32)
    body = f"""%w = arith.constant dense<"0x{weight.tobytes().hex()}"> : {w}
        %r0 = quant_peft.dense %x, %w : ({x}, {w}) -> {w}"""
    (source := tmp_path / "source.mlir").write_text(main({"x": x}, [w], body))
    passes = [f"--quant-peft-quantize=scheme={scheme}", *["--quant-peft-fold-weights"] * folds]
    plain = run_tool("opt", source, *passes, "--convert-quant-peft-to-linalg").stdout
    assert "linalg" in plain and "= quant_peft" not in plain
    model = build(plain)
    (found,) = list_schemes(model)
    assert found.partition(":")[0] == scheme.partition(":")[0]
    assert_close(model({"arg0": np.eye(DEPTH, dtype=F32)}), fake_quantize(weight, scheme, [0], 1))


@pytest.mark.parametrize(
    "apply",
    [
        lambda v, ids: v["codes"][ids].astype(F32) * v["scale"][ids // 32],
        lambda v, ids: v["codes"].astype(F32) * v["scale"][np.arange(DEPTH) // 32],
    ],
)
def test_scales_that_are_looked_up_are_no_table(apply):
    codes, scale, _, _ = draw_codes(SHARING["group"], -8, 7, False)
    stored, ids = {"codes": codes.astype(np.int8), "scale": scale}, np.array([3, 99], np.int32)
    model = quant_peft.compile(
        apply, ids, variables=stored, quantize="int4", flags=["--table=int4"]
    )
    np.testing.assert_array_equal(model(ids), apply(stored, ids))


def test_a_scale_has_a_gradient_and_unsigned_codes_can_be_packed_later(build):
    codes, scale, _, _ = draw_codes(SHARING["channel"], 0, 255, False)
    stored, x = {"codes": codes.astype(np.uint8), "scale": scale}, np.ones((1, DEPTH), F32)
    text = quant_peft.export(lambda v, x: (x @ (v["codes"] * v["scale"])).sum(), stored, x)
    weights = {f"v/{name}": array for name, array in stored.items()}
    derived = build(text, weights, grad={"wrt": ["v/scale"]})["main_grad"]
    assert_close(call(derived, {"x": x})["gradients/v/scale"], x @ codes)
    external = build(text, weights, flags=["--external-weights"])
    external.pack_weights(weights)
    assert_close(external(x=x), (codes * scale).sum())


def test_codes_that_are_inputs_make_no_layer():
    codes, scale, _, values = draw_codes(SHARING["channel"], -128, 127, False)
    inputs = np.eye(DEPTH, dtype=F32), codes.astype(np.int8), scale
    model = quant_peft.compile(lambda x, q, s: x @ (q * s), inputs)
    assert not list_schemes(model)
    np.testing.assert_array_equal(model(*inputs), values.astype(F32))


@pytest.mark.parametrize("scheme", [None, "int8:channel"])
def test_an_axis_that_only_the_kernel_has_is_summed(scheme):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((3, 40), F32), rng.standard_normal((40, 5, 7), F32)
    model = quant_peft.compile(
        lambda v, x: jnp.einsum("bi,ijo->bo", x, v["w"]), x, variables={"w": w}, quantize=scheme
    )
    assert len(model.report["layers"]) == 1
    assert_close(model(x), x @ fake_quantize(w, scheme or "none", [0, 1], 2).sum(1))


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        (ao.Int8WeightOnlyConfig(), 8),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), 4),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC), 4),
        (ao.Int8DynamicActivationInt8WeightConfig(), 8),
        (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), 4),
    ],
)
def test_a_module_that_torchao_has_quantized(config, bits):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(DEPTH, COLUMNS), torch.nn.ReLU()).eval()
    ao.quantize_(module, config)
    names, x = list(module.state_dict()), torch.randn(5, DEPTH)
    model = quant_peft.compile(module, x)
    assert list(module.state_dict()) == names
    (scheme,) = list_schemes(model)
    assert scheme.startswith(f"int{bits}")
    with torch.no_grad():
        torch.testing.assert_close(model(x), module(x), atol=1e-5, rtol=1e-5)


def test_a_lone_torchao_layer_in_bf16_stays_in_four_bits():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(DEPTH, COLUMNS).bfloat16(), torch.randn(5, DEPTH).bfloat16()
    ao.quantize_(layer, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    model = quant_peft.compile(layer, x)
    assert list_schemes(model) == ["int4:group=32:step=bf16"]
    with torch.no_grad():
        torch.testing.assert_close(model(x), layer(x), atol=2**-6, rtol=0)
        with pytest.warns(UserWarning, match="only quant_peft.compile takes torchao's weights"):
            torch.compile(layer, backend=backend)(x)
