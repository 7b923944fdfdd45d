"""A small Llama for the engine's tests, with transformers as the reference for it."""

import numpy as np
import pytest
import torch
import transformers

from helpers.command_line import make_tokenizer
from helpers.tracing import share_traces
from quant_peft.language import CompileOptions, LanguageModel, Sampling

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("engine"), make_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=2,
        max_position_embeddings=700,
        initializer_range=0.2,
        eos_token_id=None,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_PEFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        share_traces(patch, tmp_path_factory)
        yield folder


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def start(folder, sequences=1, options=None, **limits):
    options = CompileOptions(**{"quantize": "none"} | (options or {}), sequences=sequences)
    return LanguageModel(folder, options, threads=1, **limits)


def draw(seed, count):
    return np.random.default_rng(seed).integers(2, 99, count).tolist()


def force(tokens):
    """A mask that dictates the first tokens."""
    rest = iter(tokens)

    def mask(_, allowed):
        if (token := next(rest, None)) is None:
            allowed[:] = 0xFFFFFFFF
        else:
            allowed[token // 32] = 1 << token % 32

    return mask


def run_together(model, generations):
    for generation in generations:
        generation.submit()
    while model.is_busy:
        model.step()
    return generations


def check_scores(reference, generation, tolerance=2e-4):
    """Those of the tokens that it chose, and of the likeliest at each place."""
    with torch.no_grad():
        text = torch.tensor([generation.prompt_tokens + generation.tokens])
        expected = reference(input_ids=text).logits[0, :-1].log_softmax(-1).numpy()
    scores = generation.prompt_scores + generation.scores
    assert len(generation.scores) == len(generation.tokens) and scores
    assert [each.token for each in scores] == text[0, -len(scores) :].tolist()
    for (token, logprob, top), row in zip(scores, expected[-len(scores) :], strict=True):
        wanted = [row[token], *(row[each] for each, _ in top), *np.sort(row)[::-1][: len(top)]]
        np.testing.assert_allclose([logprob, *[x for _, x in top] * 2], wanted, atol=tolerance)
