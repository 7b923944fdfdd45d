"""Checkpoints whose tensors transformers stacks, splits or renames as it loads them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import Interleave, WeightConverter
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from helpers import format_checks
from helpers.command_line import edit_json
from helpers.environment import ROOT
from helpers.format_checks import (
    TOKENS,
    assert_same_weights,
    compute_logits,
    read_checkpoint,
    run_compiled,
    slow,
)
from quant_peft import Error
from quant_peft.checkpoints import conversions
from quant_peft.language import CompileOptions, Decoder, open_checkpoint
from quant_peft.language.compilation import load_checkpoint
from quant_peft.tensors.codes import read_weights
from quant_peft.tensors.files import map_tensors

own_cache = format_checks.own_cache
TEXT = {
    **{"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
# With more than ten experts, their order as text is wrong.
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
STACK = "model.layers.0.mlp.experts"


def save(folder, kind, factory=transformers.AutoModelForCausalLM, **settings):
    transformers.set_seed(0)
    model = factory.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for parameter in model.requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) / 8
    model.save_pretrained(folder)
    return model.eval()


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max())


def assert_decodes_like(checkpoint, model):
    options = CompileOptions(quantize="none", activations="float")
    decoder, expected = Decoder(load_checkpoint(checkpoint, options)), compute_logits(model)
    assert_close(decoder.feed(TOKENS[:-1]), expected[-2])
    assert_close(decoder.feed(TOKENS[-1:]), expected[-1])


@pytest.fixture
def mixture(tmp_path):
    return save(tmp_path, "qwen3_moe", **TEXT, **EXPERTS)


def test_experts_are_joined(mixture, tmp_path):
    assert f"{STACK}.10.up_proj.weight" in load_file(tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.list_tensors().keys() == mixture.state_dict().keys()
    assert checkpoint.weight_files[-1].stat().st_size < 4096
    assert_same_weights(read_checkpoint(checkpoint), mixture)
    assert_same_weights(map_tensors(checkpoint.weight_files), mixture)
    assert_close(run_compiled(checkpoint, tmp_path)[0], compute_logits(mixture))


@pytest.mark.full
def test_the_joins_are_cached(mixture, tmp_path):
    files = open_checkpoint(tmp_path).weight_files
    code = f"""if True:
        import subprocess, sys
        sys.path.insert(0, "{ROOT / "python"}")
        subprocess.run = None
        from quant_peft.language import open_checkpoint
        assert str(open_checkpoint("{tmp_path}").weight_files[-1]) == "{files[-1]}"
        assert not {{"torch", "transformers"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("part", "tensor", "cause"),
    [
        ("0.gate_proj", None, "has no tensor '{}'"),
        ("10.down_proj", None, "has no tensor '{}'"),
        ("11.up_proj", torch.zeros(32, 64), "has '{}', but config.json calls for 11 experts"),
        ("3.up_proj", torch.zeros(64, 32), r"'{}' .* \[64, 32\], but .* \[32, 64\]"),
        ("3.up_proj", torch.zeros(32, 64).half(), "'{}' .* is F16, but .* is F32"),
    ],
)
def test_a_bad_expert_is_named(mixture, tmp_path, part, tensor, cause):
    name = f"{STACK}.{part}.weight"
    edit_tensors(tmp_path, lambda x: x.pop(name) if tensor is None else x.update({name: tensor}))
    with pytest.raises(Error, match=cause.format(name)):
        open_checkpoint(tmp_path).list_tensors()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("sarvam_moe", EXPERTS | {"first_k_dense_replace": 1}),
        slow("param2moe", EXPERTS | {"first_k_dense_replace": 0}),
        slow("mixtral", {"num_local_experts": 3}),
        slow("ergo", EXPERTS),
        slow("olmo_hybrid", {"num_hidden_layers": 4}),
    ],
)
def test_other_conversions(tmp_path, kind, settings):
    model = save(tmp_path, kind, **TEXT | settings)
    checkpoint = open_checkpoint(tmp_path)
    weights = read_checkpoint(checkpoint)
    for name, parameter in model.named_parameters():
        if name in weights:  # Others are only renamed.
            np.testing.assert_array_equal(weights[name], parameter, name)
    assert_close(run_compiled(checkpoint, tmp_path)[0], compute_logits(model))


def test_an_unknown_conversion_is_named(mixture, tmp_path, monkeypatch):
    rules = [WeightConverter("q_proj.weight", "q_proj.weight", [Interleave(0)])]
    rules += conversions.get_model_conversion_mapping(mixture)
    monkeypatch.setattr(conversions, "get_model_conversion_mapping", lambda _: rules)
    with pytest.raises(Error, match=r"converts '.*q_proj\.weight' with Interleave"):
        run_compiled(open_checkpoint(tmp_path), tmp_path, TOKENS[:3])


def test_mxfp4_keeps_its_codes(tmp_path):
    settings = {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 8}
    model = save(tmp_path, "gpt_oss", **TEXT | settings)

    def pack(tensors):
        for name in f"{STACK}.gate_up_proj", f"{STACK}.down_proj":
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            scales[0, 0, 0] = 0
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.get_parameter(name).copy_(values)

    edit_tensors(tmp_path, pack)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    checkpoint = open_checkpoint(tmp_path)
    assert_same_weights(read_checkpoint(checkpoint), model)
    logits, schemes = run_compiled(checkpoint, tmp_path)
    assert schemes[f"{STACK}.gate_up_proj"] == schemes[f"{STACK}.down_proj"] == "mxfp4"
    assert_close(logits, compute_logits(model))


def pack_gptq(folder, is_packed, draw_groups=lambda name, plain: plain):
    """Gives random codes to some layers. Returns the model that they stand for."""
    packed = {}

    def draw(tensors):
        for key in list(filter(is_packed, tensors)):
            name, (outputs, inputs) = key.removesuffix(".weight"), tensors[key].shape
            codes, groups = torch.randint(16, (inputs, outputs)), torch.arange(inputs) // 32
            steps = (torch.rand(inputs // 32, outputs) / 16).half()
            groups = draw_groups(name, groups)
            tensors[key] = ((codes - 8) * steps[groups].float()).T.contiguous()
            words = (codes.view(-1, 8, outputs) << 4 * torch.arange(8)[:, None]).sum(1).int()
            zeros = torch.full((inputs // 32, outputs // 8), 0x77777777, dtype=torch.int32)
            parts = {"qweight": words, "qzeros": zeros, "scales": steps, "g_idx": groups.int()}
            packed.update({f"{name}.{part}": tensor for part, tensor in parts.items()})

    def replace(tensors):
        for key in list(filter(is_packed, tensors)):
            del tensors[key]
        tensors |= packed

    edit_tensors(folder, draw)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    edit_tensors(folder, replace)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    edit_json(folder / "config.json", quantization_config=config)
    return model


@pytest.mark.parametrize("is_ordered", [False, slow(True)])
def test_experts_are_stacked_as_codes(mixture, tmp_path, is_ordered):
    def draw_groups(_, plain):
        return plain.roll(5 * is_ordered)

    model = pack_gptq(tmp_path, lambda name: name.startswith(STACK), draw_groups)
    checkpoint = open_checkpoint(tmp_path)
    assert_same_weights(read_checkpoint(checkpoint), model)
    logits, schemes = run_compiled(checkpoint, tmp_path)
    assert schemes[f"{STACK}.gate_up_proj"].startswith("int4")
    assert_close(logits, compute_logits(model))


def test_codes_are_split(tmp_path):
    save(tmp_path, "sarvam_moe", **TEXT, **EXPERTS, first_k_dense_replace=1)
    model = pack_gptq(tmp_path, lambda name: "query_key_value" in name)
    weights = read_weights(open_checkpoint(tmp_path).weight_files)
    for name, parameter in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            np.testing.assert_array_equal(weights[name].dequantize(), parameter.detach())


@pytest.mark.parametrize(
    ("is_packed", "cause"),
    [
        (lambda name: name.startswith(STACK), r"1\.gate_proj.* different orders \(g_idx\)"),
        (lambda name: name.startswith(f"{STACK}.0."), "one is int4.* and the other f32"),
    ],
)
def test_experts_that_cannot_be_stacked(mixture, tmp_path, is_packed, cause):
    pack_gptq(tmp_path, is_packed, lambda name, plain: plain.roll(int(".1.gate" in name)))
    with pytest.raises(Error, match=cause):
        open_checkpoint(tmp_path)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
MROPE = {"rope_parameters": SECTIONS}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def save_with_vision(folder, kind, text, vision):
    """Without the weights for images, which nothing may read."""
    factory = transformers.AutoModelForImageTextToText
    model = save(folder, kind, factory, text_config=TEXT | text, vision_config=dict(vision))
    edit_tensors(folder, lambda tensors: [tensors.pop(x) for x in [*tensors] if "vis" in x])
    return model


def test_stacks_that_are_stored_transposed(tmp_path):
    text = MROPE | EXPERTS | {"moe_intermediate_size": 96}
    model = save_with_vision(tmp_path, "qwen3_vl_moe", text, QWEN_VISION)

    def transpose(tensors):
        tensors |= {name: x.mT.contiguous() for name, x in tensors.items() if x.ndim == 3}

    edit_tensors(tmp_path, transpose)
    checkpoint = open_checkpoint(tmp_path)
    assert sum(bool(each.view) for each in checkpoint.list_tensors().values()) == 2
    assert_close(run_compiled(checkpoint, tmp_path)[0], compute_logits(model))


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        slow("llava", {"model_type": "llama"}, VISION),
        slow("mistral3", {}, VISION),
        slow("gemma3", {"sliding_window": 8}, VISION),
        slow("aya_vision", {"model_type": "cohere2"}, VISION),
        slow("llava_onevision", {}, VISION),
        slow("idefics3", {}, VISION),
        slow("qwen2_5_vl", MROPE, QWEN_VISION),
        slow("qwen3_vl", MROPE, QWEN_VISION),
        slow("qwen3_vl_moe", MROPE | EXPERTS, QWEN_VISION),
        slow("qwen3_5", HYBRID, QWEN_VISION),
        slow("qwen3_5_moe", HYBRID | EXPERTS, QWEN_VISION),
    ],
)
def test_the_text_of_a_vision_language_model(tmp_path, kind, text, vision):
    model = save_with_vision(tmp_path, kind, text, vision)
    checkpoint = open_checkpoint(tmp_path)
    assert_decodes_like(checkpoint, model)
    assert_close(run_compiled(checkpoint, tmp_path)[0], compute_logits(model))
