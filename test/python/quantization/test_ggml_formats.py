"""ggml's formats. The `gguf` package says what their bytes mean."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from helpers.environment import CHIPS, list_kernels
from helpers.handwritten import BF16, F16, F32, as_list, main, tensor
from helpers.reference import assert_close, in_groups, round_q8
from helpers.scheme_layers import IDS, draw_weight, write_layer
from quant_peft.foreign.gguf.blocks import pack_blocks, unpack_codes, unpack_scale
from quant_peft.tensors.codes import Coded, read_weights, write_weights
from quant_peft.tensors.files import read_tensor

NAMES = [f"q{bits}_k" for bits in range(2, 7)]
NAMES += "q5_0", "q5_1", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"
each_format = pytest.mark.parametrize("scheme", NAMES)
RNG = np.random.default_rng(0)
# A short last group, a short last block and a short last panel.
W = draw_weight(RNG, (21, 1100))


def round_activations(x):
    return in_groups(x, [1], 32, round_q8)


def find_type(scheme):
    return gguf.GGMLQuantizationType[scheme.upper()]


def draw_blocks(scheme, rows, width):
    """Random bytes that stand for finite values of like size, and those values."""
    kind, rng = find_type(scheme), np.random.default_rng(1)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = rows * width // size
    blocks = rng.integers(0, 256, (64 * count, block_bytes), np.uint8)
    if scheme == "nvfp4":
        blocks[:, :4] %= 127
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    blocks = blocks[(sizes > 0.01) & (sizes < 3000)][:count].reshape(rows, -1)
    return blocks, gguf.dequantize(blocks, kind)


def read_blocks(scheme, blocks):
    kind = find_type(scheme)
    return Coded(scheme, (1,), unpack_codes(blocks, kind), unpack_scale(blocks, kind))


@each_format
def test_blocks_are_read_stored_and_written_exactly(scheme, tmp_path):
    blocks, values = draw_blocks(scheme, 32, 2304)
    write_weights(path := tmp_path / "w.safetensors", {"w": read_blocks(scheme, blocks)}, {})
    assert path.stat().st_size < 1.03 * blocks.size
    stored = read_weights([path])["w"]
    np.testing.assert_array_equal(stored.dequantize(), values)
    again = pack_blocks(read_tensor(stored.codes), read_tensor(stored.scale), find_type(scheme))
    np.testing.assert_array_equal(again, blocks)


@pytest.mark.parametrize("where", ["host", "x86-64-v3", "x86-64-v2", "sm_80"])
@each_format
def test_stored_blocks_run_with_int8_activations(build, scheme, where, tmp_path):
    blocks, values = draw_blocks(scheme, 37, 512)
    write_weights(path := tmp_path / "w.safetensors", {"w": read_blocks(scheme, blocks)}, {})
    target = {"chip": where} if where == "sm_80" else {"chip": "", "flags": [f"--cpu={where}"]}
    rows = "?" if where == "host" else 5
    model = build(write_layer(rows, 512, 37), path, activations="int8", **target)
    assert model.report["layers"][0]["activations"] == "int8"
    for count in (1, 3, 30) if rows == "?" else [rows]:
        # Large products of one sign would overflow a narrow sum.
        x = np.concatenate([np.sign(values[:1]), RNG.standard_normal((count - 1, 512), F32)])
        product, found = as_list(model(x=x, ids=IDS))
        assert_close(product, round_activations(x).astype(np.float64) @ values.T, 3e-6)
        np.testing.assert_array_equal(found, values[IDS])


@pytest.mark.parametrize("scheme", ["q4_0", "q4_1", "q2_k", "q4_k", "q6_k", "iq4_xs"])
def test_many_rows_give_the_bits_of_few(build, scheme, tmp_path):
    """Without VNNI, many rows share weights that are decoded a stretch at a time."""
    blocks, values = draw_blocks(scheme, 19, 1792)
    write_weights(path := tmp_path / "w.safetensors", {"w": read_blocks(scheme, blocks)}, {})
    options = {"chip": "", "activations": "int8", "flags": ["--cpu=x86-64-v3"]}
    model = build(write_layer("?", 1792, 19), path, **options)
    x = RNG.standard_normal((131, 1792), F32)
    many, few = (as_list(model(x=rows, ids=IDS))[0] for rows in (x, x[:9]))
    assert_close(many, round_activations(x).astype(np.float64) @ values.T, 3e-6)
    np.testing.assert_array_equal(many[:9], few)


@pytest.mark.parametrize("chip", CHIPS)
@each_format
def test_stored_blocks_run_on_tensor_cores(build, scheme, chip, tmp_path):
    """Many rows take a slab in halves, and each 16-bit type has its own decoding."""
    rows, dtype = (70, F16) if (NAMES.index(scheme) + CHIPS.index(chip)) % 2 else (3, BF16)
    blocks, values = draw_blocks(scheme, 37, 768)
    write_weights(path := tmp_path / "w.safetensors", {"w": read_blocks(scheme, blocks)}, {})
    x, w, y = tensor((rows, 768), dtype), tensor(values.shape, F32), tensor((rows, 37), F32)
    body = f'%r0 = quant_peft.einsum "mk,nk->mn" %x, %w : ({x}, {w}) -> {y}'
    model = build(main({"x": x, "w": w}, [y], body), path, chip=chip)
    assert list_kernels(model.path) & {"matmul_direct", "matmul_mma", "matmul_wgmma"}
    assert model.copy_weights().size < 1.06 * blocks.size * 48 / 37
    x = RNG.standard_normal((rows, 768)).astype(dtype)
    assert_close(model(x=x), x.astype(np.float64) @ values.T, 3e-6)


def simulate(build, scheme, w, is_constant=True):
    kind = tensor(w.shape, F32)
    body = f"%r0 = quant_peft.simulate_quant <{scheme}> %w along [1] : {kind}"
    text = main({"w": kind}, [kind], body)
    return build(text, {"w": w}, chip="")() if is_constant else build(text, chip="")(w=w)


@pytest.mark.parametrize("scheme", ["q5_0", "q5_1", "mxfp4"])
def test_rounding_equals_that_of_ggml(build, scheme):
    w, kind = np.ascontiguousarray(W[:, :1088]), find_type(scheme)
    w[0, :8] = 4, 0.25, -0.25, 0.75, -1.25, 2.5, -3.5, 5  # Ties between 4-bit floats.
    np.testing.assert_array_equal(
        simulate(build, scheme, w), gguf.dequantize(gguf.quantize(w, kind), kind)
    )


def test_fp8_rounds_as_ml_dtypes_does(build):
    step = np.abs(W).max(axis=1, keepdims=True) / F32.type(448)
    inverse = np.divide(1, step, np.zeros_like(step), where=step > 0)
    expected = (W * inverse).astype(ml_dtypes.float8_e4m3fn).astype(F32) * step
    np.testing.assert_array_equal(simulate(build, "fp8", W), expected)


@pytest.mark.parametrize("scheme", [*NAMES, "fp8:group=128"])
def test_any_shape_runs_packed(build, scheme, tmp_path):
    """Generated code also rounds and packs as the host does."""
    values = simulate(build, scheme, W)
    np.testing.assert_array_equal(simulate(build, scheme, W, is_constant=False), values)
    text, x = write_layer(7, 1100, 21), RNG.standard_normal((7, 1100), F32)
    for activations in ["float"] if "fp8" in scheme else ["float", "int8"]:
        model = build(text, {"w": W}, chip="", table=scheme, activations=activations)
        product, found = as_list(model(x=x, ids=IDS))
        rounded = x if activations == "float" else round_activations(x)
        assert_close(product, rounded.astype(np.float64) @ values.T, 3e-6)
        np.testing.assert_array_equal(found, values[IDS])
    hollow = build(text, {"w": W}, chip="", table=scheme, flags=["--external-weights"])
    np.testing.assert_array_equal(hollow["pack_weights"](w=W).view(np.uint8), model.copy_weights())
    assert model.report["layers"][0]["bits_per_weight"] * 32 * 1100 / 8 == pytest.approx(
        model.copy_weights().size, rel=0.02
    )


@each_format
def test_any_shape_runs_on_a_gpu(build, scheme):
    values, text = simulate(build, scheme, W), write_layer(7, 1100, 21)
    x, options = RNG.standard_normal((7, 1100), F32), {"chip": "sm_80", "table": scheme}
    model = build(text, {"w": W}, **options)
    product, found = as_list(model(x=x, ids=IDS))
    assert_close(product, x.astype(np.float64) @ values.T, 3e-6)
    np.testing.assert_array_equal(found, values[IDS])
    hollow = build(text, {"w": W}, flags=["--external-weights"], **options)
    np.testing.assert_array_equal(hollow["pack_weights"](w=W).view(np.uint8), model.copy_weights())


@each_format
def test_a_gradient_reads_the_packed_weights(build, scheme, tmp_path):
    blocks, values = draw_blocks(scheme, 21, 256)
    write_weights(path := tmp_path / "w.safetensors", {"w": read_blocks(scheme, blocks)}, {})
    x, w, y = tensor((9, 256), F32), tensor(values.shape, F32), tensor((9, 21), F32)
    body = f'%r0 = quant_peft.einsum "mk,nk->mn" %x, %w : ({x}, {w}) -> {y}'
    model = build(main({"x": x, "w": w}, [y], body), path, chip="", grad={"wrt": ["x"]})
    dy = RNG.standard_normal((9, 21), F32)
    found = model["main_grad"]({"x": np.ones((9, 256), F32), "cotangents/output": dy})
    assert_close(found["gradients"]["x"], dy.astype(np.float64) @ values, 3e-6)
