"""Exports in ggml's types and mixes, read back by the `gguf` package and by llama.cpp."""

import gguf
import numpy as np
import pytest

import quant_peft
from helpers.format_checks import (
    TOKENS,
    dequantize,
    own_cache,  # noqa: F401
    read_checkpoint,
    read_gguf,
    run_compiled,
)
from helpers.format_models import save_model
from helpers.reference import assert_close
from quant_peft.language import CompileOptions, open_checkpoint, quantize_checkpoint
from quant_peft.tensors.codes import read_weights

DOWN, UP = "model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.up_proj.weight"
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
FALLBACKS |= {"iq4_xs": "iq4_nl"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only its down projections have whole super-blocks."""
    save_model(
        path := tmp_path_factory.mktemp("model"),
        "llama",
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=8,
    )
    return path


def list_types(path):
    return {name: each.tensor_type.name.lower() for name, each in read_gguf(path)[1].items()}


@pytest.mark.parametrize("scheme", [*FALLBACKS, "q5_0", "q5_1", "iq4_nl", "mxfp4", "nvfp4"])
def test_an_export_holds_the_compiled_values(folder, tmp_path, scheme):
    done = quant_peft.export_model(folder, tmp_path / "m.gguf", "gguf", quantize=scheme)
    types, tensors = list_types(done.path), read_gguf(done.path)[1]
    assert done.inexact == [] and types["blk.0.ffn_down.weight"] == scheme
    assert types["blk.0.ffn_up.weight"] == FALLBACKS.get(scheme, scheme)
    assert done.fallbacks.get(UP) == ((scheme in FALLBACKS and (scheme, FALLBACKS[scheme])) or None)

    codes = quantize_checkpoint(open_checkpoint(folder), CompileOptions(scheme, "q8_0"))
    factor = tensors["blk.0.ffn_down.scale"].data if scheme == "nvfp4" else 1
    values = dequantize(tensors["blk.0.ffn_down.weight"]) * factor
    np.testing.assert_array_equal(values, read_weights([codes])[DOWN].dequantize())
    imported = open_checkpoint(done.path)
    np.testing.assert_array_equal(read_checkpoint(imported)[DOWN], values)
    assert imported.list_tensors()[DOWN].scheme == scheme


@pytest.mark.full
def test_a_mix_gives_some_layers_more_bits(folder, tmp_path):
    done = quant_peft.export_model(folder, tmp_path / "m.gguf", "gguf", quantize="q4_k_m")
    types, finer = list_types(done.path), (0, 3, 6, 7)
    for block in range(8):
        assert types[f"blk.{block}.ffn_down.weight"] == ("q6_k" if block in finer else "q4_k")
        assert types[f"blk.{block}.attn_v.weight"] == ("q8_0" if block in finer else "q5_0")
        assert types[f"blk.{block}.attn_q.weight"] == "q5_0"
    assert done.fallbacks[UP] == ("q4_k", "q5_0") and DOWN not in done.fallbacks


@pytest.mark.full
def test_a_budget_counts_what_falls_back(folder, tmp_path):
    options = {"budget": "0.37 MB", "calibration_tokens": 64, "rules": ["up_proj=q2_k"]}
    options |= {"table": "q4_k", "candidates": ["iq4_nl", "q8_0"]}
    done = quant_peft.export_model(folder, tmp_path / "m.gguf", "gguf", **options)
    assert 0.36e6 < done.bytes <= 0.37e6 and done.fallbacks[UP] == ("q2_k", "q4_0")


@pytest.mark.full
def test_a_budget_keeps_a_table_of_positions_exact(tmp_path):
    save_model(tmp_path, "gpt2")
    options = {"budget": 7.5, "calibration_tokens": 64, "candidates": ["mxfp4", "q8_0"]}
    done = quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf", **options)
    types = list_types(done.path)
    assert types["position_embd.weight"] == "q8_0" and "mxfp4" in types.values()


def test_a_budget_is_the_size_of_the_file(folder, tmp_path):
    """The model writes its own calibration text."""
    options = {"budget": "0.4 MB", "calibration_tokens": 64}
    done = quant_peft.export_model(folder, tmp_path / "m.gguf", "gguf", **options)
    assert 0.39e6 < done.bytes <= 0.4e6 and not done.fallbacks and not done.inexact


def test_a_scale_that_is_not_finite_names_its_tensor(folder, tmp_path):
    path = quant_peft.export_model(folder, tmp_path / "m.gguf", "gguf", quantize="q4_k").path
    tensors = {each.name: each for each in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.3.ffn_down.weight"].data[5, 2:4] = 0, 0x7C
    with pytest.raises(quant_peft.Error, match=r"scale of 'blk.3.ffn_down.weight' .* -inf at \[5"):
        open_checkpoint(path)


def quantize_with_peer(source, path, kind):
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), options) == 0
    return path


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("mix", ["q4_k_m", "q5_k_m"])
def test_a_mix_has_the_types_of_llama_cpp(tmp_path, name, mix):
    sizes = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 9}
    save_model(tmp_path, name, **{"n_embd": 256, "n_layer": 9} if name == "gpt2" else sizes)
    floats, ours = (
        quant_peft.export_model(tmp_path, tmp_path / f"{x}.gguf", "gguf", quantize=x).path
        for x in ("none", mix)
    )
    assert list_types(ours) == list_types(quantize_with_peer(floats, tmp_path / "peer.gguf", mix))


@pytest.mark.full
@pytest.mark.parametrize("scheme", [*FALLBACKS, "q5_0", "q5_1", "iq4_nl", "mxfp4", "nvfp4"])
def test_llama_cpp_runs_each_type(tmp_path, scheme):
    import llama_cpp

    # More random layers would magnify the rounding of activations.
    save_model(
        folder := tmp_path, "llama", hidden_size=64, intermediate_size=256, num_hidden_layers=1
    )

    path = quant_peft.export_model(folder, tmp_path / "m.gguf", "gguf", quantize=scheme).path
    peer = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    peer.eval(TOKENS.tolist())
    # It rounds its activations to 8 bits.
    assert_close(
        np.array(peer.scores[: len(TOKENS)]), run_compiled(open_checkpoint(path), tmp_path)[0], 0.05
    )


def test_nvfp4_gives_no_factor_to_a_feed_forward_layer_with_a_bias(tmp_path):
    save_model(tmp_path, "biased", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    with pytest.raises(quant_peft.Error, match="would scale the bias"):
        quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf", quantize="nvfp4")


@pytest.mark.full
@pytest.mark.parametrize("name", ["biased", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gpt2"])
def test_llama_cpp_applies_the_factors_of_each_architecture(tmp_path, name):
    import llama_cpp

    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1}
    save_model(tmp_path, name, **{"n_embd": 64} if name == "gpt2" else sizes)
    options = {"quantize": "nvfp4", "allow_inexact": True}
    path = quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf", **options).path
    peer = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    peer.eval(TOKENS.tolist())
    ours = run_compiled(open_checkpoint(path), tmp_path)[0]
    # It rounds its activations to 8 bits, in up to six layers.
    assert np.linalg.norm(peer.scores[: len(TOKENS)] - ours) < 0.1 * np.linalg.norm(ours)
