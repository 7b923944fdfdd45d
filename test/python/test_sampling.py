"""Choosing the next token."""

import numpy as np
import pytest
import torch
import transformers

import quant_peft
from quant_peft.language import Sampling
from quant_peft.language.sampling import Sampler


@pytest.mark.parametrize("top_k", [0, 1, 12, 999])
@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0), (0.8, 0), (1, 0.1), (0.9, 0.3), (0.01, 1)])
def test_sampling_keeps_the_tokens_that_transformers_keeps(top_k, top_p, min_p):
    logits = np.random.default_rng(0).standard_normal(200, np.float32)
    expected = torch.tensor(logits[None])
    for warper in (
        transformers.TemperatureLogitsWarper(0.6),
        transformers.TopKLogitsWarper(top_k or 200),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    tokens, scores = Sampler(Sampling(0.6, top_k, top_p, min_p)).find_candidates(logits)
    shares = np.zeros(200)
    shares[tokens] = np.exp(scores) / np.exp(scores).sum()
    np.testing.assert_allclose(shares, expected.softmax(-1)[0], rtol=1e-4)


def test_draws_follow_the_probabilities_and_the_penalty():
    shares = np.array([0.6, 0.3, 0.1], np.float32)
    sampler = Sampler(Sampling(temperature=1, repeat_penalty=0))
    draws = [sampler.choose(np.log(shares)) for _ in range(3000)]
    np.testing.assert_allclose(np.bincount(draws) / 3000, shares, atol=0.03)

    sampler = Sampler(Sampling(temperature=0, repeat_penalty=0.5))
    assert [sampler.choose(np.float32([1.2, 0])) for _ in range(5)] == [0, 0, 0, 1, 0]
    with pytest.raises(quant_peft.Error, match="not finite"):
        sampler.choose(np.float32([1, np.nan]))
