"""GGUF files of models with experts or recurrent layers."""

import functools

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

import quant_peft
from helpers.command_line import edit_json
from helpers.format_checks import (
    TOKENS,
    compute_logits,
    dequantize,
    own_cache,  # noqa: F401
    read_checkpoint,
    read_gguf,
    run_compiled,
    slow,
)
from helpers.format_models import draw
from helpers.gguf_cases import rewrite
from helpers.gguf_families import FAMILIES, save_family
from helpers.llama_peer import load_peer, run_peer
from helpers.reference import assert_close
from quant_peft.formats import InexactExportError
from quant_peft.language import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp chooses longrope's factors")
QWEN, WIDE_QWEN = "qwen3_5_text", {"linear_num_value_heads": 8}


def export(source, path=None, quantize="none", **options):
    return quant_peft.export_model(
        source, path or source / "m.gguf", "gguf", quantize=quantize, **options
    )


def load_in_transformers(path):
    folder = open_checkpoint(path).folder
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def assert_same_weights(path, other):
    got, expected = (read_checkpoint(open_checkpoint(each)) for each in (path, other))
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(got[name], values, name)


@pytest.fixture(scope="module")
def in_float(tmp_path_factory):
    """Gives the file of a family, and its logits."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        logits = compute_logits(save_family(folder, name, **WIDE_QWEN if name == QWEN else {}))
        return export(folder).path, logits

    return make


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_runs_each_family(in_float, name):
    path, expected = in_float(name)
    assert_close(run_peer(load_peer(path), TOKENS), expected, 2e-3)  # Its cache is in f16.


@pytest.mark.parametrize("name", [x if x in (QWEN, "gpt_oss") else slow(x) for x in FAMILIES])
def test_each_family_is_read_back(in_float, name):
    path, expected = in_float(name)
    assert_close(compute_logits(load_in_transformers(path)), expected, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_what_llama_cpp_has_quantized_is_read(in_float, tmp_path, name):
    import llama_cpp

    path, options = in_float(name)[0], llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, 1
    assert llama_cpp.llama_model_quantize(bytes(path), bytes(tmp_path / "q.gguf"), options) == 0
    got = read_checkpoint(open_checkpoint(tmp_path / "q.gguf"))
    for key, expected in read_checkpoint(open_checkpoint(path)).items():
        assert_close(got[key], expected, 1 / 127)


def quantize_file(path, folder, choose_type):
    """The file with codes, and the same values in float. `choose_type` may return None."""
    codes, floats = {}, {}
    for key, tensor in read_gguf(path)[1].items():
        if not (kind := choose_type(key)):
            continue
        if kind == Type.Q6_K:  # The gguf package cannot round to it.
            blocks = draw(key, 0, 256, (tensor.data.size // 256, 210)).astype(np.uint8)
            blocks[:, 208:] = np.array([1e-4], np.float16).view(np.uint8)
            data = blocks.reshape(len(tensor.data), -1)
        else:
            data = gguf.quantize(tensor.data, kind)
        codes[key], floats[key] = (data, kind), (gguf.dequantize(data, kind), None)
    assert codes
    return [rewrite(path, folder / f"{n}.gguf", {}, x) for n, x in enumerate([codes, floats])]


@pytest.mark.parametrize(
    ("name", "ends", "kind"),
    [
        ("gpt_oss", "_exps.weight", Type.MXFP4),
        (QWEN, ("qkv.weight", "gate.weight", "alpha.weight", "ssm_out.weight"), Type.Q4_1),
        (QWEN, "ssm_out.weight", Type.Q6_K),  # Its blocks span several heads.
        slow("granitemoehybrid", ("_exps.weight", "_shexp.weight"), Type.Q5_0),
        slow("qwen3_next", ("_exps.weight", "qkv.weight", "attn_gate.weight"), Type.Q8_0),
    ],
)
def test_codes_are_kept_where_tensors_are_joined_or_reordered(in_float, tmp_path, name, ends, kind):
    coded, floats = quantize_file(
        in_float(name)[0], tmp_path, lambda key: key.endswith(ends) and kind
    )
    assert_same_weights(coded, floats)
    again = read_gguf(export(coded, tmp_path / "again.gguf").path)[1]
    for key, tensor in read_gguf(coded)[1].items():
        assert again[key].tensor_type == tensor.tensor_type
        if key.endswith(ends):
            np.testing.assert_array_equal(dequantize(again[key]), dequantize(tensor))


def test_halves_of_different_types_keep_their_values(in_float, tmp_path):
    kinds = {"blk.0.ffn_gate_exps.weight": Type.Q4_0, "blk.0.ffn_up_exps.weight": Type.Q8_0}
    with pytest.warns(match=r"cannot run packed \(1 Q4_0, 1 Q8_0\)"):
        assert_same_weights(*quantize_file(in_float("gpt_oss")[0], tmp_path, kinds.get))


@pytest.mark.parametrize(
    ("name", "fusions"),
    [
        (QWEN, {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}),
        slow("qwen3_5_moe_text", {"ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}),
    ],
)
def test_a_file_may_fuse_layers_and_have_a_draft_layer(in_float, tmp_path, name, fusions):
    path = in_float(name)[0]
    settings, tensors = read_gguf(path)
    changes = {"blk.2.nextn.enorm.weight": (np.ones(32, "f4"), None)}
    for fused, parts in fusions.items():
        keys = [f"blk.0.{part}.weight" for part in parts.split()]
        joined = np.concatenate([tensors[key].data for key in keys], -2)
        changes |= dict.fromkeys(keys) | {f"blk.0.{fused}.weight": (joined, None)}
    drafts = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    drafts = {f"{settings['general.architecture']}.{key}": value for key, value in drafts.items()}
    assert_same_weights(rewrite(path, tmp_path / "m.gguf", drafts, changes), path)


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        (QWEN, {"qwen35.rope.dimension_sections": [4, 2, 2, 0]}, {}),
        (QWEN, {"qwen35.attention.layer_norm_rms_epsilon": 1e-5}, {}),
        (QWEN, {"qwen35.attention.recurrent_layers": [True]}, {}),
        (QWEN, {"qwen35.ssm.group_count": 3}, {}),
        (QWEN, {"qwen35.ssm.inner_size": 64}, {}),
        (QWEN, {}, {"blk.0.ssm_a": (np.zeros(8, "f4"), None)}),
        ("gpt_oss", {"gpt-oss.expert_used_count": 5}, {}),
        ("gpt_oss", {"gpt-oss.expert_group_count": 2}, {}),
        ("gpt_oss", {}, {"blk.1.ffn_up_exps.weight": None}),
        ("gpt_oss", {}, {"blk.1.ffn_up_exps.scale": (np.ones(4, "f4"), None)}),
        slow("lfm2_moe", {"lfm2moe.expert_gating_func": 1}, {}),
        slow("lfm2", {"lfm2.attention.sliding_window": 4}, {}),
        slow("granite", {"granite.rope.scaling.finetuned": False}, {}),
        slow("phi3", {}, {"rope_factors_long.weight": None}),
    ],
)
def test_what_cannot_be_read_is_named(in_float, tmp_path, name, settings, tensors):
    (key,) = settings | tensors
    with pytest.raises(quant_peft.Error, match=f"'{key}'"):
        open_checkpoint(rewrite(in_float(name)[0], tmp_path / "m.gguf", settings, tensors))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gpt_oss", {"swiglu_limit": 5.0}, "take swiglu_limit to be 7.0"),
        (QWEN, {"rms_norm_eps": 1e-5}, "would normalize DeltaNet's keys"),
        slow("qwen3_moe", {"norm_topk_prob": False}, "take norm_topk_prob to be True"),
        slow("lfm2_moe", {"routed_scaling_factor": 2.0}, "take routed_scaling_factor to be 1.0"),
        slow("granitemoehybrid", {"time_step_limit": (0.1, 1.0)}, "take time_step_limit"),
        slow("olmoe", {"clip_qkv": 1.0}, "take clip_qkv to be None"),
        slow("phi3", {"sliding_window": 4}, "take sliding_window to be None"),
    ],
)
def test_what_llama_cpp_would_not_follow_is_inexact(tmp_path, name, changes, cause):
    save_family(tmp_path, name, **changes)
    with pytest.raises(InexactExportError, match=cause):
        export(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0]}, "has no 'model.layers.0.mlp.gate.weight'"),
        ("olmoe", {"num_key_value_heads": 1}, r"k_norm.weight' .* llama.cpp needs \[32\]"),
        ("lfm2", {"conv_bias": True}, "conv.bias' in .* has no place"),
        (QWEN, {"linear_value_head_dim": 16}, "to be equally wide"),
        (QWEN, {"layer_types": ["linear_attention"] * 2}, "both attention and recurrent layers"),
    ],
)
def test_what_llama_cpp_would_not_load_is_refused(tmp_path, name, changes, cause):
    save_family(tmp_path, name, **changes)
    with pytest.raises(quant_peft.Error, match=cause):
        export(tmp_path, allow_inexact=True)


@pytest.mark.full
def test_what_no_file_can_hold_is_only_reported(tmp_path):
    rope = FAMILIES["gpt_oss"]["rope_parameters"] | {"truncate": False, "beta_fast": 32.0}
    save_family(tmp_path, "gpt_oss", rope_parameters=rope)
    assert export(tmp_path).inexact == [
        "llama.cpp rounds the range of frequencies that YaRN blends"
    ]


@pytest.mark.full
def test_gpt_oss_keeps_the_codes_that_it_is_published_with(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, tensors = save_family(tmp_path, "gpt_oss"), load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.tensor(draw(name, 0, 256, (experts, outputs, inputs // 32, 16))).byte()
        scales = torch.tensor(draw(name, 120, 123, blocks.shape[:3])).byte()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(
            convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        )
    save_file(tensors, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    done = export(tmp_path)
    assert (done.elements.keys(), done.inexact) == ({"MXFP4", "F32"}, [])
    assert_same_weights(done.path, tmp_path)
    assert_close(run_peer(load_peer(done.path), TOKENS), compute_logits(model), 0.03)


@pytest.mark.full
def test_the_compiler_runs_blocks_that_span_reordered_heads(in_float, tmp_path):
    paths = quantize_file(in_float(QWEN)[0], tmp_path, {"blk.0.ssm_out.weight": Type.Q6_K}.get)
    logits, schemes = run_compiled(open_checkpoint(paths[0]), tmp_path)
    assert schemes["model.layers.0.linear_attn.out_proj.weight"] == "q6_k"
    assert_close(logits, compute_logits(load_in_transformers(paths[1])), 0.03)


@pytest.mark.full
@pytest.mark.parametrize("name", [QWEN, "qwen3_next", "granitemoehybrid dense"])
def test_llama_cpp_applies_an_adapter_to_split_or_reordered_layers(tmp_path, name):
    import peft

    base = save_family(tmp_path / "base", name)
    layers = r".*(linear_attn\.(in|out)_proj.*|q_proj|put_linear)"
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=layers))
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            parameter.data = torch.tensor(draw(key, -9, 10, parameter.shape) / 64).float()
    model.save_pretrained(tmp_path / "run")
    lora = export(
        tmp_path / "base", tmp_path / "a.gguf", None, adapter=tmp_path / "run", adapter_only=True
    )
    peer = load_peer(export(tmp_path / "base").path, lora_path=str(lora.path))
    assert_close(run_peer(peer, TOKENS), compute_logits(model), 3e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", QWEN])
def test_the_compilers_codes_are_written_and_run(tmp_path, name):
    expected = compute_logits(save_family(tmp_path, name, **WIDE_QWEN if name == QWEN else {}))
    done = export(tmp_path, quantize="q6_k")
    # Only DeltaNet's way out has rows of 256, which are reordered in smaller pieces.
    assert (done.elements.keys(), done.inexact) == ({"Q8_0", "F32"}, [])
    assert_close(run_peer(load_peer(done.path), TOKENS), expected, 0.1)
    assert_close(run_compiled(open_checkpoint(done.path), tmp_path)[0], expected, 0.1)
