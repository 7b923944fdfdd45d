"""An exported model reads, stops and samples in llama.cpp as it does in transformers."""

# ruff: noqa: F811

import re

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

import quant_peft
from helpers import gguf_cases
from helpers.command_line import edit_json, refuse  # noqa: F401
from helpers.environment import ROOT
from helpers.format_checks import dequantize, own_cache, read_gguf, slow  # noqa: F401
from helpers.format_models import CHAT, MODELS, make_tokenizer, save_model
from quant_peft.formats import InexactExportError
from quant_peft.language import open_checkpoint


def export(folder, quantize="none", **options):
    return quant_peft.export_model(folder, folder / "m.gguf", "gguf", quantize=quantize, **options)


@pytest.mark.parametrize("case", gguf_cases.TOKENIZERS)
def test_other_tokens_are_reported(tmp_path, case):
    folder, reason = gguf_cases.save_tokenizer_case(case, tmp_path), gguf_cases.TOKENIZERS[case][2]
    expected = transformers.AutoTokenizer.from_pretrained(folder)(gguf_cases.PROBES).input_ids
    is_same = gguf_cases.read_answers("tokenizers")[case] == expected
    assert is_same == (reason is None)
    if is_same:
        done = export(folder)
        assert done.inexact == []
        tokenizer = transformers.AutoTokenizer.from_pretrained(open_checkpoint(done.path).folder)
        assert tokenizer(gguf_cases.PROBES).input_ids == expected
    elif case in ("metaspace", "NFC"):  # No file of such a model does better.
        assert re.search(reason, "\n".join(export(folder).inexact))
    else:
        with pytest.raises(InexactExportError, match=reason):
            export(folder)


def test_what_gguf_cannot_say_is_not_dropped(tmp_path):
    save_model(tmp_path, "llama")
    edit_json(tmp_path / "tokenizer_config.json", split_special_tokens=True)
    with pytest.raises(InexactExportError, match="against split_special_tokens"):
        export(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(quant_peft.Error, match="sets peft_type to null"):
        export(tmp_path, allow_inexact=True)


def save_with_ends(folder, special, ends):
    save_model(folder, "llama", "gpt-2")
    tokenizer = make_tokenizer("gpt-2")
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(ends)
    edit_json(folder / "generation_config.json", eos_token_id=ids)
    return ids


def test_each_end_token_gets_a_role_unless_llama_cpp_knows_its_text(tmp_path):
    ends = ["<|im_end|>", "<|eot_id|>", "<a>", "</s>", "<b>"]
    ids = save_with_ends(tmp_path, ends, ends)
    done = export(tmp_path)
    roles = [read_gguf(done.path)[0][f"tokenizer.ggml.{x}_token_id"] for x in ("eot", "eos", "eom")]
    assert (done.inexact, roles) == ([], ids[2:])


def test_other_end_tokens_are_reported(tmp_path):
    save_with_ends(tmp_path, ["<a>", "<b>", "<c>"], ["<a>", "<b>", "<c>"])
    with pytest.raises(InexactExportError, match="would not stop at '<c>'"):
        export(tmp_path)
    save_with_ends(tmp_path, ["<|end|>", "<|return|>", "<|call|>"], ["<|end|>"])
    with pytest.raises(InexactExportError, match=re.escape("would not stop at '<|end|>'")):
        export(tmp_path)
    (tokenizer := make_tokenizer("gpt-2")).add_tokens(["[EOS]"])
    save_with_ends(tmp_path, [], ["</s>"])
    tokenizer.save_pretrained(tmp_path)
    assert export(tmp_path).inexact == ["llama.cpp also stops at '[EOS]'"]


def test_named_templates_and_sampling_are_carried(tmp_path):
    save_model(tmp_path, "llama")
    tokenizer = make_tokenizer("llama-bpe")
    tokenizer.chat_template = templates = {"default": CHAT, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(tmp_path)
    sampling = {"do_sample": True, "temperature": 0.5, "repetition_penalty": 1.25}
    edit_json(tmp_path / "generation_config.json", **sampling, suppress_tokens=[7])
    settings = read_gguf(path := export(tmp_path).path)[0]
    assert settings["tokenizer.chat_template.tool_use"] == templates["tool_use"]
    assert {k.split(".")[2]: v for k, v in settings.items() if "general.sampling" in k} == {
        "temp": 0.5,
        **{"top_k": 50, "top_p": 1, "min_p": 0},  # As transformers has them, unlike llama.cpp.
        **{"penalty_repeat": 1.25, "penalty_last_n": 128},
    }
    folder = open_checkpoint(path).folder
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == templates
    config = transformers.GenerationConfig.from_pretrained(folder).to_dict()
    assert config.items() >= (sampling | {"suppress_tokens": [7]}).items()

    edit_json(tmp_path / "generation_config.json", do_sample=False)
    assert read_gguf(export(tmp_path).path)[0]["general.sampling.temp"] == 0

    (tmp_path / "chat_template.jinja").write_text("{{ pad_token }}")
    edit_json(tmp_path / "tokenizer_config.json", pad_token="</s>")
    with pytest.raises(InexactExportError, match="the pad_token '', not '</s>'"):
        export(tmp_path)


def store_head(folder, name, change=0):
    """A copy of the table in another type, as a saved state dict has it."""
    table = save_model(folder, name, tie_word_embeddings=True).get_input_embeddings().weight.clone()
    table[-1, -1] += change
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"lm_head.weight": table}, path, {"format": "pt"})
    return table.numpy()


@pytest.mark.parametrize(
    ("name", "scheme"), [*((name, "none") for name in MODELS), slow("gemma2", None)]
)
def test_an_equal_copy_of_a_tied_head_is_left_out(tmp_path, name, scheme):
    table = store_head(tmp_path, name)
    tensors = read_gguf(export(tmp_path, scheme).path)[1]
    assert "output.weight" not in tensors
    tolerance = 0 if scheme else np.abs(table).max() / 127
    np.testing.assert_allclose(dequantize(tensors["token_embd.weight"]), table, 0, tolerance)


@pytest.mark.full
def test_a_copy_that_is_quantized_otherwise(tmp_path):
    store_head(tmp_path, "gemma2")
    with pytest.raises(InexactExportError, match="whose copy is quantized otherwise"):
        export(tmp_path, "q8_0", rules=["lm_head=q4_0"])
    done = export(
        tmp_path, "q8_0", method="gptq", calibration=ROOT / "LICENSE", calibration_tokens=256
    )
    assert "output.weight" not in read_gguf(done.path)[1]


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_another_head_is_written(tmp_path, name):
    head = store_head(tmp_path, name, change=1)
    written = read_gguf(export(tmp_path).path)[1]["output.weight"]
    np.testing.assert_array_equal(dequantize(written), head)


@pytest.mark.parametrize("name", ["gemma", "gemma2"])
def test_or_refused_where_llama_cpp_reads_none(tmp_path, refuse, name):
    store_head(tmp_path, name, change=1)
    flags = "-o", tmp_path / "m.gguf", "--allow-inexact"
    refuse(
        f"differs from its table, and llama.cpp ties that of a '{name}'", "export", tmp_path, *flags
    )


def test_a_bias_of_zeros_needs_no_place(tmp_path):
    source = gguf_cases.write_file("Qwen3 with a bias", tmp_path / "in.gguf")
    done = quant_peft.export_model(source, tmp_path / "out.gguf", "gguf", quantize="none")
    biases = {k: dequantize(v) for k, v in read_gguf(done.path)[1].items() if k.endswith("bias")}
    assert biases.keys() == {f"blk.0.attn_{x}.bias" for x in "qkv"}
    expected = dequantize(read_gguf(source)[1]["blk.0.attn_v.bias"])
    np.testing.assert_array_equal(biases["blk.0.attn_v.bias"], expected)
