"""Reading GGUF. The files in test/formats are from llama.cpp's converter and its quantizer."""

# ruff: noqa: F811

import contextlib
import os
import re
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers

import quant_peft
from helpers import format_models
from helpers.command_line import MESSAGES, refuse, run  # noqa: F401
from helpers.format_checks import (
    RECORDED,
    TOKENS,
    assert_same_weights,
    compute_logits,
    dequantize,
    own_cache,  # noqa: F401
    read_checkpoint,
    read_gguf,
    run_compiled,
    slow,
)
from helpers.format_models import MODELS, TEXT, make_tokenizer, save_model
from helpers.gguf_cases import rewrite
from helpers.reference import assert_close
from quant_peft.checkpoints.chat import render_chat
from quant_peft.checkpoints.text import load_tokenizer
from quant_peft.foreign.gguf import file as gguf_file
from quant_peft.language import CompileOptions, Decoder, load_checkpoint, open_checkpoint
from quant_peft.support import cache

Type = gguf.GGMLQuantizationType
pytestmark = pytest.mark.filterwarnings("ignore:.*are dequantized to f32")


def load_dequantized(folder, name):
    """The model in a file of llama-quantize, by the gguf package's names and values."""
    model, tensors = save_model(folder, name), read_gguf(RECORDED / f"{name}-q4_0.gguf")[1]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], 1)
    for key, parameter in model.named_parameters():
        values = dequantize(tensors[names.get_name(key, (".weight", ".bias"))])
        if re.search("[qk]_proj", key):
            values = values.reshape(-1, 8, 2, 32).swapaxes(1, 2).reshape(values.shape)
        parameter.data = torch.tensor(values.T if ".c_" in key else values)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_file_gives_back_its_model(tmp_path, name):
    model, checkpoint = save_model(tmp_path, name), open_checkpoint(RECORDED / f"{name}.gguf")
    assert not checkpoint.is_quantized
    assert_same_weights(read_checkpoint(checkpoint), model)
    imported = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32, attn_implementation="eager"
    )
    assert_close(compute_logits(imported), compute_logits(model), 1e-6)

    original, tokenizer = make_tokenizer(MODELS[name][1]), load_tokenizer(checkpoint)
    for text in TEXT, "the</s> in<s>", "":
        tokens = original.encode(text)
        assert tokenizer.encode(text).ids == tokens
        assert tokenizer.decode(tokens) == original.decode(tokens, skip_special_tokens=True)
    assert render_chat(checkpoint, MESSAGES) == original.apply_chat_template(
        MESSAGES, tokenize=False
    )
    assert checkpoint.end_tokens[0] == original.eos_token_id


@pytest.mark.parametrize("name", ["llama", slow("gpt2")])
def test_a_quantized_file_keeps_its_values(tmp_path, name):
    checkpoint = open_checkpoint(RECORDED / f"{name}-q4_0.gguf")
    model = load_dequantized(tmp_path, name)
    assert checkpoint.is_quantized
    assert_same_weights(read_checkpoint(checkpoint), model)
    logits, schemes = run_compiled(checkpoint, tmp_path)
    assert_close(logits, compute_logits(model))
    assert {"q4_0", "q8_0", "q4_1" if name == "llama" else "q4_0"} <= set(schemes.values())


@pytest.mark.full
def test_compiling_and_generating_from_a_file(tmp_path, run):
    path, flags = RECORDED / "llama-q4_0.gguf", ["--activations=float", "--context=32"]
    layers = run("compile", path, *flags, "--json")["report"]["layers"]
    schemes = {each["weight"].split(".")[-2]: each["scheme"] for each in layers}
    assert [schemes[x] for x in ("embed_tokens", "down_proj", "lm_head")] == [
        "q4_0",
        "q4_1",
        "q8_0",
    ]
    assert not schemes["q_proj"].startswith(("q", "int")), "Q5_0 must not be rounded again"

    model = load_dequantized(tmp_path, "llama")
    compiled = load_checkpoint(open_checkpoint(path), CompileOptions(activations="float"), 32, 1)
    assert_close(Decoder(compiled).feed(TOKENS.tolist()), compute_logits(model)[-1])
    greedy = ["--raw", "--prompt=the", "--temperature=0", "--repeat-penalty=0", "--tokens=4"]
    answer = run("generate", path, *flags, *greedy, "--json")
    prompt = make_tokenizer("llama-bpe").encode("the")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    assert answer["prompt_tokens"] + answer["tokens"] == expected[0].tolist()

    assert len(run("inspect", path, "--json")["compiled"]) == 1


def test_inspecting_and_importing_a_file(tmp_path, run, refuse):
    path = RECORDED / "llama-q4_0.gguf"
    facts = run("inspect", path, "--json")
    assert facts["imported_from"] == {"format": "gguf", "path": str(path)}
    assert (facts["elements"]["q4_1"], facts["elements"]["q8_0"]) == (32 * 64, 32 * 320)
    assert "Imported from" in run("inspect", path)
    output = tmp_path / "codes.safetensors"
    assert run("import", path, "-o", output, "--json")["elements"]["q4_1"] == 32 * 64
    assert output.read_bytes() == open_checkpoint(path).weight_files[0].read_bytes()
    refuse("only a model on the hub has revisions", "inspect", path, "--revision=main")
    refuse("only a tree of gemma.peft", "import", path, "-o", output, "--kernel-key=w")


@pytest.mark.parametrize(
    "kind", [Type.Q4_K, Type.Q6_K, Type.Q5_1, Type.IQ4_NL, Type.IQ3_S, Type.TQ2_0]
)
def test_a_type_stays_packed_or_says_what_it_will_take(tmp_path, kind):
    shape = gguf.quant_shape_to_byte_shape((32, 256), kind)
    blocks = format_models.draw("blocks", 0, 64, shape).astype(np.uint8)
    tensors = {f"blk.0.ffn_{x}.weight": (np.ones((256, 32), "f4"), None) for x in ("up", "gate")}
    tensors["blk.0.ffn_down.weight"] = blocks, kind
    path = rewrite("llama", tmp_path / "k.gguf", {"llama.feed_forward_length": 256}, tensors)
    is_packed = kind not in (Type.IQ3_S, Type.TQ2_0)
    notice = rf"\(1 {kind.name}\), such as 'blk.0.ffn_down.weight', are dequant.* take 32.8 kB in"
    for _ in "converted", "cached":
        with contextlib.nullcontext() if is_packed else pytest.warns(match=notice):
            checkpoint = open_checkpoint(path)
    stored = checkpoint.list_tensors()["model.layers.0.mlp.down_proj.weight"]
    assert checkpoint.is_quantized and stored.scheme == (kind.name.lower() if is_packed else None)
    values = read_checkpoint(checkpoint)["model.layers.0.mlp.down_proj.weight"]
    np.testing.assert_array_equal(values, gguf.dequantize(blocks, kind))


def spell(text):
    return struct.pack("<Q", len(text)) + text.encode()


def write_aligned(path, alignment):
    """The header ends at byte 112, which the default alignment of 32 would make 128."""
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 1)
    header += spell("general.alignment") + struct.pack("<II", 4, alignment)
    header += spell("t" * 23) + struct.pack("<IQIQ", 1, 8, Type.F32, 0)
    assert len(header) == 112
    path.write_bytes(header + np.arange(12, dtype="f4").tobytes())
    return path


def test_data_starts_at_the_files_own_alignment(tmp_path, refuse):
    path = write_aligned(tmp_path / "16.gguf", 16)
    assert gguf.GGUFReader(path).data_offset == 112
    (tensor,) = gguf_file.read_gguf([path])[1].values()
    assert tensor.rows.view("f4").tolist() == [[*range(8)]]
    for alignment in 0, 24:
        refuse(
            f"alignment {alignment},", "inspect", write_aligned(tmp_path / "bad.gguf", alignment)
        )


def test_a_split_model_and_a_file_without_a_suffix(tmp_path, refuse):
    model = save_model(tmp_path / "float", "llama")
    rewrite("llama", tmp_path / "m.gguf", split_max_tensors=5)
    parts = sorted(tmp_path.glob("m-*-of-00003.gguf"))
    blob = shutil.copy(RECORDED / "llama.gguf", tmp_path / "sha256-0123")
    for path in parts[0], parts[2], blob:
        assert_same_weights(read_checkpoint(open_checkpoint(path)), model)
    refuse("is one of 3 parts", "inspect", shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    shutil.copy(parts[2], parts[1])
    refuse("is part 3 of its model, and not part 2", "inspect", parts[0])
    parts[1].unlink()
    refuse("m-00002-of-00003.gguf", "inspect", parts[0])


def test_a_file_in_the_hubs_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    shutil.copy(RECORDED / "gpt2.gguf", repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_checkpoint("owner/name/gpt2.gguf", commit).config["model_type"] == "gpt2"
    with pytest.raises(quant_peft.Error, match=r"owner/name has no file other\.gguf"):
        open_checkpoint("owner/name/other.gguf", commit)


def test_the_conversion_is_cached_until_either_side_changes(tmp_path):
    path = shutil.copy(RECORDED / "llama.gguf", tmp_path / "m.gguf")
    with ThreadPoolExecutor(3) as pool:
        ((weights,),) = {tuple(each.weight_files) for each in pool.map(open_checkpoint, [path] * 3)}
    whole, written = weights.read_bytes(), weights.stat().st_mtime_ns
    assert open_checkpoint(path).weight_files[0].stat().st_mtime_ns == written
    os.truncate(weights, 1000)
    assert open_checkpoint(path).weight_files[0].read_bytes() == whole
    shutil.copy(RECORDED / "qwen2.gguf", path)
    assert open_checkpoint(path).config["model_type"] == "qwen2"


ONES = np.ones(32, "f4"), None
INFINITE = np.full((32, 18), 0x7C, np.uint8) * (np.arange(18) == 1), Type.Q4_0


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture 'mamba'"),
        ({"llama.expert_count": 8}, {}, "lacks the setting 'llama.expert_used_count'"),
        ({"llama.attention.causal": False}, {}, "bidirectional"),
        ({"llama.block_count": None}, {}, "lacks the setting 'llama.block_count'"),
        ({"llama.block_count": "1"}, {}, "'llama.block_count' in .* has the type str"),
        ({"llama.attention.head_count": 0}, {}, "head_count' in .* is 0"),
        ({"llama.block_count": 1 << 30}, {}, "has no tensor 'blk.1.attn_norm.weight'"),
        ({"llama.feed_forward_length": 96}, {}, r"'blk.0.ffn_gate.weight' .* call for \[96, 32\]"),
        ({"llama.rope.dimension_count": 8}, {}, "rotates 8 of the 16"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({}, {"token_embd.weight": None}, "has no tensor 'token_embd.weight'"),
        ({}, {"blk.0.attn_sinks.weight": ONES}, "'blk.0.attn_sinks.weight' in .* has no place"),
        ({}, {"output_norm.weight": (np.ones(32, "i4"), None)}, "'output_norm.weight' .* type I32"),
        ({}, {"rope_freqs.weight": (np.arange(1, 9, dtype="f4"), None)}, "'rope_freqs.weight' in"),
        ({}, {"blk.0.attn_v.weight": INFINITE}, "scale of 'blk.0.attn_v.weight' in .* is inf"),
    ],
)
def test_a_file_that_contradicts_itself(tmp_path, refuse, settings, tensors, cause):
    before = set(cache.cache_folder().glob("*.imported"))
    refuse(cause, "compile", rewrite("llama", tmp_path / "bad.gguf", settings, tensors))
    assert set(cache.cache_folder().glob("*.imported")) == before


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"tokenizer.ggml.pre": "falcon"}, "left out: .* the pre-tokenizer 'falcon'"),
        ({"tokenizer.ggml.pre": None}, "left out: .* the pre-tokenizer 'default'"),
        ({"tokenizer.ggml.model": "bert"}, "left out: .* the tokenizer 'bert'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "left out: .* is damaged"),
        ({"tokenizer.ggml.token_type": [1]}, "left out: .* 1 token types for 320"),
        ({"llama.attention.novel": 2.0}, "not applied: llama.attention.novel$"),
    ],
)
def test_what_is_not_read_gets_a_notice(tmp_path, settings, notice):
    with pytest.warns(match=notice):
        checkpoint = open_checkpoint(rewrite("llama", tmp_path / "odd.gguf", settings))
    assert (checkpoint.read_text("tokenizer.json") is None) == ("left out" in notice)


def test_damaged_files(tmp_path, refuse):
    whole, path = (RECORDED / "llama.gguf").read_bytes(), tmp_path / "bad.gguf"
    entry = spell("blk.0.attn_v.weight") + struct.pack("<I", 2)

    def retype(width, kind):
        old = entry + struct.pack("<QQI", 32, 32, Type.BF16)
        return whole.replace(old, entry + struct.pack("<QQI", width, 32, kind))

    for cause, content in {
        "is not a GGUF file": b"",
        "not a GGUF file": b"version https://git-lfs",
        "has version 1": whole[:4] + b"\1" + whole[5:],
        "big-endian": whole[:4] + b"\0\0\0\3" + whole[8:],
        "ends within its header": whole[:3000],
        "within its header": whole[:24] + b"\xff" * 8 + whole[32:],
        r"'\S+weight' in .* is truncated: 64 bytes": whole[:-64],
        "'blk.0.attn_v.weight' in .* unknown quantization type 999": retype(32, 999),
        "'blk.0.attn_v.weight' in .* Q4_0 has blocks of 32": retype(48, Type.Q4_0),
        "'blk.0.attn_k.weight' twice": whole.replace(b"attn_v.weight", b"attn_k.weight"),
    }.items():
        path.write_bytes(content)
        refuse(cause, "inspect", path)
    refuse("there is no file", "generate", tmp_path / "absent.gguf")
