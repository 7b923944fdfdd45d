"""Tuned kernels inside a host's module, with stock tools alone."""

import os

import jax
import numpy as np
import pytest

import quant_peft
from helpers import host
from helpers.handwritten import F32, tensor
from helpers.reference import assert_close, fake_quantize

CONVERSIONS = {
    "cpu": "convert-quant-peft-to-llvm{%s}",
    "threads": "convert-quant-peft-to-llvm{threads=3 %s}",
    "gpu": "convert-quant-peft-to-nvvm{%s}",
}
EVERYWHERE = pytest.mark.parametrize("lowering", ["cpu", "gpu"])


def write_layer(rows, weight, source):
    """The host has ops of its own before and after the layer."""
    depth, columns = weight.shape
    x, w, y = (tensor(shape, F32) for shape in ((rows, depth), weight.shape, (rows, columns)))
    text = f"""func.func @main(%x: {x}) -> {y} {{
      %w = {source} : {w}
      %negated = arith.negf %x : {x}
      %y = quant_peft.dense %negated, %w : ({x}, {w}) -> {y}
      %twice = arith.addf %y, %y : {y}
      return %twice : {y}
    }}"""
    return text, x, y


@pytest.mark.parametrize(
    ("lowering", "scheme", "rows", "declared"),
    [
        ("cpu", "int4", 1, 1),
        ("cpu", "q4_0", 70, "?"),
        ("threads", "int4:group=32", 70, 70),
        ("gpu", "q4_0", 1, 1),
        ("gpu", "int8:channel", 19, "?"),
    ],
)
def test_a_layer_with_packed_weights(tmp_path, lowering, scheme, rows, declared):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, F32) for shape in ((rows, 512), (512, 150)))
    quant_peft.save_weights({"w": weight}, file := tmp_path / "w.safetensors")
    text, given, taken = write_layer(declared, weight, 'quant_peft.weight "w"')
    passes = f"quant-peft-quantize{{scheme={scheme}}},{CONVERSIONS[lowering] % f'files={file}'}"
    converted = host.transform(text, passes)
    assert "ml_program" not in converted and "512x150xf32" not in converted
    expected = (-2 * x.astype(float) @ fake_quantize(weight, scheme, [0], 1)).astype(F32)
    (got,) = host.run(text, passes, [(given, x)], [(taken, expected)], lowering)
    assert_close(got, expected)


@EVERYWHERE
def test_codes_and_weights_that_are_known_only_at_run_time(lowering):
    w = np.random.default_rng(0).standard_normal((64, 20), F32)
    x, kind, rows = np.eye(64, dtype=F32), tensor(w.shape, F32), tensor((64, 64), F32)
    codes, scale = tensor(w.shape, "i4"), tensor((1, 20), F32)
    text = f"""func.func @main(%x: {rows}, %w: {kind}) -> {kind} {{
      %codes, %scale = quant_peft.quantize <int4> %w along [0] : ({kind}) -> ({codes}, {scale})
      %y = quant_peft.int_dense <int4> %x, %codes scale %scale
          : ({rows}, {codes}, {scale}) -> {kind}
      return %y : {kind}
    }}"""
    expected = fake_quantize(w, "int4", [0], 1)
    passes = CONVERSIONS[lowering] % ""
    (got,) = host.run(text, passes, [(rows, x), (kind, w)], [(kind, expected)], lowering)
    assert_close(got, expected)


@EVERYWHERE
def test_keys_pass_as_their_words(lowering):
    key, words, drawn = "tensor<!quant_peft.key<threefry>>", "tensor<2xi32>", "tensor<5x33xf32>"
    text = f"""func.func @main(%words: {words}) -> {drawn} {{
      %key = quant_peft.wrap_key %words : {words} -> {key}
      %u = quant_peft.uniform %key : {key} -> {drawn}
      return %u : {drawn}
    }}"""
    expected = np.asarray(jax.random.uniform(jax.random.key(42), (5, 33)))
    inputs = [(words, np.array([0, 42], np.int32))]
    (got,) = host.run(text, CONVERSIONS[lowering] % "", inputs, [(drawn, expected)], lowering)
    np.testing.assert_array_equal(got, expected)


@EVERYWHERE
def test_checks_on_shapes_and_on_data_stop_the_program(lowering):
    data, ids = "tensor<?xf32>", "tensor<?xi32>"
    text = f"""func.func @main(%x: {data}, %at: {ids}, %new: {data}) -> {data} {{
      %y = quant_peft.scatter add %new into %x at %at axis 0 : {data}, {data}, {ids}
      return %y : {data}
    }}"""

    def scatter(*places):
        x = np.arange(4, dtype=F32)
        inputs = [(data, x), (ids, np.array(places, np.int32)), (data, np.ones(3, F32))]
        return host.run(text, CONVERSIONS[lowering] % "", inputs, [(data, x)], lowering)[0]

    assert scatter(3, 0, 3).tolist() == [1, 1, 2, 5]
    for places in (3, 0, 4), (0, 0, 0, 0):
        with pytest.raises(AssertionError):
            scatter(*places)


def test_the_gpu_module_assembles():
    text, *_ = write_layer("?", np.ones((256, 64)), "arith.constant dense<0.5>")
    passes = "quant-peft-quantize{scheme=q4_0},convert-quant-peft-to-nvvm,gpu-module-to-binary"
    binary = host.transform(text, f"{passes}{{format=bin toolkit={os.environ['CUDA_HOME']}}}")
    assert "gpu.binary @qpf_kernels" in binary and r"\7FELF" in binary
