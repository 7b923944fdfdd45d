"""Choosing the next token."""

import numpy as np
import pytest
import scipy.stats
import torch

from helpers import engine_models
from helpers.engine_models import force, start
from quant_peft.language import Sampling

folder = engine_models.folder
PROMPT = [3, 5, 3, 9, 5]
DRAWS = 1500


@pytest.fixture(scope="module")
def pair(folder):
    model = start(folder, 64)
    model.load()
    return model, engine_models.load_reference(folder)


def finish(generation):
    generation.finish()
    return generation.tokens


def count_draws(model, forced):
    """Of the token that follows the prompt and then `forced`."""
    count = len(forced) + 1
    generations = [
        model.generate(
            PROMPT, Sampling(seed=seed), tokens=count, mask=force(forced) if forced else None
        )
        for seed in range(DRAWS)
    ]
    engine_models.run_together(model, generations)
    return np.bincount(
        [(each.tokens + model.end_tokens)[count - 1] for each in generations],
        minlength=model.vocabulary,
    )


@pytest.mark.parametrize(
    "config",
    [
        {"do_sample": False},
        {"repetition_penalty": 1.7},
        {"temperature": 0.3, "top_k": 5},
        {"do_sample": True},
        *({"do_sample": True, "temperature": 0.6, "top_k": k} for k in (0, 1, 12, 999)),
        {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.3},
        {"do_sample": True, "min_p": 0.1},
        {"do_sample": True, "top_k": 12, "top_p": 0.9, "min_p": 0.3},
        {"do_sample": True, "top_p": 0.01, "min_p": 1.0},
        {"do_sample": True, "top_k": 15, "typical_p": 0.5},
        {"do_sample": True, "epsilon_cutoff": 0.05},
        {"do_sample": True, "eta_cutoff": 0.1},
        *({"do_sample": True, "no_repeat_ngram_size": size} for size in (1, 2, 3)),
        {"do_sample": True, "suppress_tokens": [1, 2], "begin_suppress_tokens": [7]},
        {"do_sample": True, "bad_words_ids": [[4], [5, 6], [0]], "eos_token_id": 0},
        {"do_sample": True, "sequence_bias": [[[9, 5, 2], 3.0], [[8], -1.0]]},
        {"do_sample": True, "eos_token_id": 0, "min_new_tokens": 3},
        {"do_sample": True, "eos_token_id": 0, "min_length": 7},
    ],
    ids=str,
)
def test_draws_have_the_probabilities_of_transformers(pair, config, monkeypatch):
    model, reference = pair
    monkeypatch.setattr(type(model.checkpoint), "generation_config", config)
    monkeypatch.setattr(model, "end_tokens", [0] * ("eos_token_id" in config))
    torch.manual_seed(1)
    options = {"max_new_tokens": 3, "output_scores": True, "return_dict_in_generate": True}
    done = reference.generate(torch.tensor([PROMPT]), **config, **options)
    tokens = done.sequences[0, len(PROMPT) :].tolist()
    if not config.get("do_sample"):
        assert finish(model.generate(PROMPT, tokens=3)) == tokens
        return
    for step in 0, 2:
        shares, counts = (
            done.scores[step][0].double().softmax(-1).numpy(),
            count_draws(model, tokens[:step]),
        )
        assert not counts[shares == 0].any()
        # Each count by itself, with room for there being thousands of them.
        low, high = scipy.stats.binom.interval(1 - 1e-6, DRAWS, shares)
        assert ((low <= counts) & (counts <= high)).all()


def test_the_callers_settings_come_first():
    config = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    done = Sampling(top_p=0.5).complete(config)
    assert (done.temperature, done.top_k, done.top_p) == (0.6, 50, 0.5)
    assert Sampling(top_k=3).complete({"do_sample": False}).temperature == 1


def test_without_settings_there_is_no_penalty_and_a_fresh_seed():
    first, second = (Sampling().complete({"eos_token_id": 1}) for _ in range(2))
    assert (first.repeat_penalty, first.repetition_penalty) == (0, 1)
    assert first.temperature > 0 and first.seed != second.seed


@pytest.mark.parametrize(("frequency", "presence"), [(0.5, 0), (0, 1.5), (-0.2, 0.7)])
def test_penalties_count_only_generated_tokens(pair, frequency, presence):
    model, reference = pair
    sampling = Sampling(temperature=0, repeat_penalty=frequency, presence_penalty=presence)
    tokens = finish(model.generate(PROMPT, sampling, tokens=80))
    with torch.no_grad():
        rows = reference(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].numpy()
    for step, row in enumerate(rows):
        counts = np.bincount(tokens[:step], minlength=len(row))
        assert tokens[step] == np.argmax(row - frequency * counts - presence * (counts > 0))
