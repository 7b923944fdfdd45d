"""Language models with a cache that lives across calls: from transformers, and from examples/."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import quant_peft
from checkpoint import export_checkpoint, weight_files
from gpt2 import GPT2
from helpers.environment import WIKITEXT, list_kernels
from helpers.reference import assert_close
from llama import Llama
from quant_peft.language import (
    BatchDecoder,
    Checkpoint,
    CompileOptions,
    Decoder,
    LanguageModel,
    compile_checkpoint,
    load_checkpoint,
    open_checkpoint,
)
from quant_peft.tensors.trees import flatten

TINY = {
    "gpt2": (
        GPT2,
        {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 128, "layer_norm_epsilon": 1e-5},
    ),
    "llama": (
        Llama,
        {
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "max_position_embeddings": 128,
            "rms_norm_eps": 1e-5,
        },
    ),
}
FLOAT = CompileOptions(quantize="none")
SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
WINDOWS = {
    "head_dim": 16,
    "num_hidden_layers": 2,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TOKENS = np.random.default_rng(0).integers(0, 99, 43).tolist()


def feed_tokens(decoder):
    """The logits after a prompt of more than one prefill, and after each of three more tokens."""
    pieces = TOKENS[:-3], *([token] for token in TOKENS[-3:])
    return np.array([decoder.feed(piece).copy() for piece in pieces])


def load_flax_example(folder, scratch):
    output = scratch / "model.qpf"
    report = quant_peft.compile_files(
        export_checkpoint(folder, 128, scratch), output, weights=weight_files(folder)
    )
    assert report["packed_bytes"] < 1.3 * report["source_bytes"], "the functions must share weights"
    return Decoder(quant_peft.load(output))


@pytest.mark.parametrize("name", TINY)
def test_cached_decoding_matches_one_pass_in_jax(tmp_path, name):
    definition, config = TINY[name]
    config = config | {"model_type": name, "vocab_size": 99}
    model, tokens = definition(config), jnp.array(TOKENS)
    cache = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), model.cache_shapes(len(TOKENS)))
    variables = jax.jit(model.init)(jax.random.key(0), tokens, 0, 0, cache)
    weights = {
        key.replace("/", "."): np.asarray(value) * 8 for key, value in flatten(variables["params"])
    }
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected, _ = jax.jit(model.apply)(
        jax.tree.map(lambda w: w * 8, variables), tokens, 0, jnp.arange(-4, 0), cache
    )
    assert_close(feed_tokens(load_flax_example(tmp_path, tmp_path)), expected)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path / "cache"))


def save_random(folder, config, dtype=torch.float32, **saving):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases and norms start out neutral, which would hide a missing one.
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    model.to(dtype).save_pretrained(folder, **saving)


def configure(kind, **settings):
    return transformers.AutoConfig.for_model(kind, **(SIZES | settings))


def load_float(folder, context=64):
    return Decoder(load_checkpoint(Checkpoint(folder), FLOAT, context))


def assert_matches_transformers(decoder, folder):
    """In its logits, and in eight greedy tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0, -4:].numpy()
    got = feed_tokens(decoder)
    print(f"largest difference: {np.abs(got - expected).max() / np.abs(expected).max():.1e}")
    assert_close(got, expected, 1e-4)

    greedy = [int(got[-1].argmax())]
    while len(greedy) < 8:
        greedy.append(int(decoder.feed(greedy[-1:]).argmax()))
    # Without a mask, it would take any padding token in the text for padding.
    prompt = torch.tensor([TOKENS])
    text = model.generate(prompt, attention_mask=prompt >= 0, max_new_tokens=8, do_sample=False)
    wanted = text[0, len(TOKENS) :].tolist()
    assert wanted and greedy[: len(wanted)] == wanted


@pytest.mark.parametrize(
    ("kind", "settings", "saving"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE}, {"max_shard_size": "10KB"}),
        ("qwen2", {"tie_word_embeddings": True}, {"dtype": torch.bfloat16}),
        ("gemma3_text", WINDOWS | {"final_logit_softcapping": 5.0}, {"dtype": torch.float16}),
        *(
            pytest.param(kind, settings, {}, marks=pytest.mark.full)
            for kind, settings in {
                "bloom": {},
                "gemma2": WINDOWS | {"attn_logit_softcapping": 1.0},
                "gpt_neox": {},
                "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
                "mistral": {"sliding_window": 5},
                "olmo2": {},
                "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "pad_token_id": 1},
                "phi": {},
                "phi3": {},
                "qwen2": WINDOWS | {"use_sliding_window": True},
                "qwen3": {"head_dim": 16},
                "smollm3": {},
            }.items()
        ),
    ],
)
def test_architectures_match_transformers(tmp_path, kind, settings, saving):
    save_random(tmp_path, configure(kind, **settings), **saving)
    assert (len(Checkpoint(tmp_path).weight_files) > 1) == ("max_shard_size" in saving)
    assert_matches_transformers(load_float(tmp_path), tmp_path)


@pytest.mark.parametrize("cache_type", [pytest.param("f32", marks=pytest.mark.full), "f16"])
def test_a_prompt_may_have_any_length(tmp_path, cache_type):
    save_random(tmp_path, configure("llama"))
    tokens = np.random.default_rng(1).integers(0, 99, 100).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    options = CompileOptions(quantize="none", cache_type=cache_type)
    decoder = Decoder(load_checkpoint(Checkpoint(tmp_path), options, len(tokens)))
    for length in range(1, len(tokens) + 1):
        decoder.position = 0
        tolerance = {"f32": 1e-4, "f16": 1e-2}[cache_type]
        assert_close(decoder.feed(tokens[:length]), expected[length - 1], tolerance)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        pytest.param("gemma3_text", WINDOWS, marks=pytest.mark.full),
        pytest.param("gpt2", {}, marks=pytest.mark.full),
    ],
)
def test_sequences_decode_together_at_their_own_positions(tmp_path, kind, settings):
    save_random(tmp_path, configure(kind, **settings))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    options = CompileOptions(quantize="none", sequences=3)
    batch = BatchDecoder(load_checkpoint(Checkpoint(tmp_path), options, 40))
    texts = [TOKENS[:2], TOKENS[3:40], TOKENS[20:31]]
    for sequence, text in zip(batch.sequences, texts, strict=True):
        sequence.feed(text)
    for step in [5, 6, 7], [None, 8, 9], [10, 11, None], [12, None, 13]:
        for text, token, got in zip(texts, step, batch.feed(step), strict=True):
            if token is not None:
                text.append(token)
                assert_close(got, model(torch.tensor([text])).logits[0, -1].detach().numpy(), 1e-4)
    for step, cause in ([1, 2], "3 sequences"), ([1, 2, 3], "only 40"), ([99, None, 1], "99"):
        with pytest.raises(ValueError, match=cause):
            batch.feed(step)


def test_gpt2_as_the_hub_stores_it_and_up_to_its_last_position(tmp_path):
    save_random(tmp_path, configure("gpt2", max_position_embeddings=51))
    path = tmp_path / "model.safetensors"
    save_file({k.removeprefix("transformer."): v for k, v in load_file(path).items()}, path)
    # The last calls of prefill do not fit.
    decoder = load_float(tmp_path, 51)
    assert_matches_transformers(decoder, tmp_path)
    for tokens, cause in ([], "no token"), ([99], "token 99 is outside"), ([1, 2], "only 51"):
        with pytest.raises(ValueError, match=cause):
            decoder.feed(tokens)
    with pytest.raises(quant_peft.Error, match="only 51 positions"):
        load_float(tmp_path, 52)


@pytest.mark.full
def test_a_tied_head_that_is_stored_apart_keeps_its_own_values(tmp_path):
    save_random(tmp_path, configure("llama"))
    configure("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    assert_matches_transformers(load_float(tmp_path), tmp_path)


@pytest.mark.full
def test_the_text_half_of_gemma_3_with_vision(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=SIZES | WINDOWS, vision_config=vision, mm_tokens_per_image=4
    )
    save_random(tmp_path, config)
    assert_matches_transformers(load_float(tmp_path), tmp_path)


@pytest.mark.full
def test_a_gpu_gets_attention_as_one_kernel(tmp_path):
    save_random(tmp_path, configure("gemma3_text", **WINDOWS))
    options = CompileOptions(quantize="none", gpu="sm_80")
    path = compile_checkpoint(Checkpoint(tmp_path), options, 64).path
    assert any("attention" in kernel for kernel in list_kernels(path))
    assert_matches_transformers(Decoder(quant_peft.load(path)), tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("t5", {}, "no decoder-only"),
        ("bert", {}, "an encoder, which generates no text"),
        ("deepseek_v32", {}, "indexed_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, kind, settings, cause):
    configure(kind, **settings).save_pretrained(tmp_path)
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(quant_peft.Error, match=f"a '{kind}' model: .*{cause}"):
        load_float(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("route", ["transformers", "flax"])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_match_transformers(tmp_path, name, route):
    folder = open_checkpoint(name).folder
    decoder = load_flax_example(folder, tmp_path) if route == "flax" else load_float(folder)
    assert_matches_transformers(decoder, folder)


@pytest.mark.full
@pytest.mark.skipif(not WIKITEXT.is_dir(), reason="WikiText-2 is not beside the checkout")
def test_int8_activations_and_an_f16_cache_keep_the_perplexity():
    text = (WIKITEXT / "wikitext2-test.txt").read_text()[:50_000]

    def measure(**options):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = LanguageModel(name, CompileOptions(table="q4_0", **options))
        decoder, losses = model.make_decoder(512), []
        for window in np.reshape(model.encode(text)[: 16 * 512], (16, 512)).tolist():
            decoder.position = 0
            logits = decoder.feed(window[:256])
            for token in window[256:]:
                losses.append(np.logaddexp.reduce(logits, dtype=np.float64) - logits[token])
                logits = decoder.feed([token])
        return np.exp(np.mean(losses))

    rounded, exact = measure(activations="int8", cache_type="f16"), measure(activations="float")
    print(f"perplexity {rounded:.3f}, and {exact:.3f} with float activations")
    assert rounded == pytest.approx(exact, rel=0.01)


@pytest.mark.full
def test_llama_3_rotary_scaling_in_flax_matches_transformers(tmp_path):
    save_random(tmp_path, configure("llama", rope_parameters=LLAMA_3_ROPE))
    assert_matches_transformers(load_flax_example(tmp_path, tmp_path), tmp_path)
