"""The Flax definitions in examples/, compiled, with a cache that lives across calls."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import quant_peft
from checkpoint import export_checkpoint, weight_files
from decoder import Decoder
from gpt2 import GPT2
from llama import Llama
from quant_peft._trees import flatten
from reference import assert_close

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
TOKENS = np.random.default_rng(0).integers(0, 99, 43).tolist()


def compiled_logits(folder, scratch):
    """After a prompt of more than one prefill, and after each of three more tokens."""
    output = scratch / "model.qpf"
    report = quant_peft.compile_files(
        export_checkpoint(folder, 128, scratch), output, weights=weight_files(folder)
    )
    assert report["packed_bytes"] < 1.3 * report["source_bytes"], "the functions must share weights"
    decoder = Decoder(quant_peft.load(output))
    return [
        decoder.feed(piece).copy() for piece in (TOKENS[:-3], *([token] for token in TOKENS[-3:]))
    ]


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
    assert_close(compiled_logits(tmp_path, tmp_path), expected)


def assert_matches_transformers(folder, scratch):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0, -4:].numpy()
    got = np.array(compiled_logits(folder, scratch))
    print(f"largest difference: {np.abs(got - expected).max() / np.abs(expected).max():.1e}")
    assert_close(got, expected, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_logits_match_transformers(tmp_path, name):
    from generate import find_checkpoint

    assert_matches_transformers(find_checkpoint(name), tmp_path)


@pytest.mark.full
def test_llama_3_rotary_scaling_matches_transformers(tmp_path):
    import transformers

    rope = {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    config = transformers.LlamaConfig(
        **TINY["llama"][1], vocab_size=99, rope_parameters=rope, initializer_range=0.3
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path, tmp_path)
