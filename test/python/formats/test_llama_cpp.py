"""llama.cpp runs the files that we write, and we run those that it writes."""

import ctypes

import numpy as np
import pytest
import torch

import quant_peft
from helpers.environment import ROOT
from helpers.format_checks import TOKENS, compute_logits, own_cache, run_compiled  # noqa: F401
from helpers.format_models import GEMMA_3_ROPE, MODELS, TEXT, make_tokenizer, save_model
from helpers.llama_peer import load_peer, run_peer
from helpers.reference import assert_close
from quant_peft.checkpoints.text import load_tokenizer
from quant_peft.language import open_checkpoint

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_each_architecture(tmp_path, name):
    # Older versions do not read the angles of Gemma 3's sliding layers.
    usual = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    changes = {"rope_parameters": GEMMA_3_ROPE | usual} if name == "gemma3" else {}
    model = save_model(tmp_path, name, **changes)
    model.save_pretrained(tmp_path)  # With narrower weights it would round activations too.
    done = quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf", quantize="none")
    # Its cache and its GELU are in f16.
    assert_close(run_peer(load_peer(done.path), TOKENS), compute_logits(model), 3e-3)


@pytest.mark.parametrize(
    "kind", [*sorted({m[1] for m in MODELS.values()}), "smaug-bpe", "metaspace", "qwen35", "gpt-4o"]
)
def test_it_finds_the_same_tokens(tmp_path, kind):
    save_model(tmp_path, "llama", kind)
    peer = load_peer(
        quant_peft.export_model(tmp_path, tmp_path / "m.gguf", "gguf", quantize="none").path
    )
    for text in TEXT, "in<tool></s>":
        assert peer.tokenize(text.encode(), special=True) == make_tokenizer(kind).encode(text)


def compute_perplexity(logits, tokens):
    scores = torch.tensor(logits[:-1]).log_softmax(-1)
    return np.exp(-scores[range(len(scores)), tokens[1:]].mean().item())


def quantize_with_peer(model, path):
    import llama_cpp

    floats = quant_peft.export_model(model, path.with_name("float.gguf"), "gguf", quantize="none")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    status = llama_cpp.llama_model_quantize(bytes(floats.path), bytes(path), ctypes.byref(options))
    assert status == 0


def check_perplexity(model, path):
    peer, checkpoint, text = load_peer(path), open_checkpoint(path), (ROOT / "LICENSE").read_text()
    tokens = load_tokenizer(open_checkpoint(model)).encode(text).ids
    assert peer.tokenize(text.encode()) == load_tokenizer(checkpoint).encode(text).ids == tokens
    window = np.array(tokens[:512], np.int32)
    expected = compute_perplexity(run_peer(peer, window), window)
    got = compute_perplexity(run_compiled(checkpoint, path.parent, window)[0], window)
    assert got == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_models_have_the_same_perplexity(tmp_path, model):
    check_perplexity(
        model, quant_peft.export_model(model, tmp_path / "ours.gguf", "gguf", quantize="q4_0").path
    )
    quantize_with_peer(model, tmp_path / "theirs.gguf")
    check_perplexity(model, tmp_path / "theirs.gguf")
