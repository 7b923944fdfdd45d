"""Batches, shared prefixes, drafts and a full cache leave each request its own logits."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import quant_peft
from helpers import engine_models
from helpers.engine_models import GREEDY, check_scores, draw, force, run_together, start
from helpers.environment import emulate
from helpers.tiny_configs import save_tiny
from quant_peft.language import Sampling

folder, full = engine_models.folder, pytest.mark.full
PASSAGE = draw(0, 12)
COPYING = PASSAGE * 3 + PASSAGE[:7] + [5] + PASSAGE * 2
"""Drafts are right for a while, then wrong, and then right again."""


@pytest.fixture(scope="module")
def reference(folder):
    return engine_models.load_reference(folder)


def ask(model, prompt, tokens=6, sampling=GREEDY, **options):
    return model.generate(prompt, sampling, tokens=tokens, logprobs=3, **options)


def finish(generation):
    generation.finish()
    return generation


def test_a_request_has_the_same_bits_alone_in_a_batch_cached_and_with_drafts(folder, reference):
    prompt, options = draw(1, 290) + PASSAGE, {"quantize": "q4_0"}

    def copy(model):
        return ask(model, prompt, len(COPYING), mask=force(COPYING))

    check_scores(reference, finish(copy(start(folder))))
    alone = finish(copy(start(folder, 1, options, drafts=False)))
    model = start(folder, 4, options)
    others = [ask(model, draw(seed, 3 + 40 * seed), 30) for seed in range(3)]
    *_, batched = run_together(model, [*others, copy(model)])
    cached, counts = finish(copy(model)), model.read_statistics()
    assert alone.scores == batched.scores == cached.scores
    assert batched.cached_tokens < 100 and cached.cached_tokens > 290
    assert counts["drafted_tokens"] > counts["accepted_tokens"] > 0


@full
def test_a_router_chooses_alike_alone_and_in_a_batch(folder, tmp_path):
    save_tiny(tmp_path, "granitemoe", hidden_size=1056, max_position_embeddings=512)
    engine_models.make_tokenizer().save_pretrained(tmp_path)
    model = start(tmp_path, 9, {"quantize": "q4_0"})
    alone = [finish(ask(model, draw(seed, 20))).scores for seed in range(9)]
    together = run_together(model, [ask(model, draw(seed, 20)) for seed in range(9)])
    assert alone == [each.scores for each in together]


def test_a_batch_shares_its_calls_and_reads_prompts_between_them(folder):
    model = start(folder, 8, drafts=False)
    run_together(model, [ask(model, draw(seed, 5), 20) for seed in range(8)])
    assert model.read_statistics()["calls"] == 20
    early = ask(model, [3], 50)
    next(early)
    before, late = len(early.tokens), ask(model, draw(9, 600), 1)
    early.submit()
    late.finish()
    assert len(early.tokens) - before >= 9


def test_drafts_leave_a_sampled_text_as_it_is(folder):
    sampling, texts = Sampling(temperature=0.3, top_k=2, seed=4), []
    for drafts in False, True:
        model = start(folder, drafts=drafts)
        texts.append(finish(ask(model, draw(2, 200), 400, sampling)).tokens)
    assert texts[0] == texts[1] and model.read_statistics()["accepted_tokens"] > 0


def test_drafts_that_are_always_wrong_stay_few(folder):
    """Each phrase comes again and again, and goes on in another way each time."""
    text = [token for last in range(20, 99) for token in (*range(2, 6), last)]
    model = start(folder)
    finish(ask(model, [7], len(text), mask=force(text)))
    counts = model.read_statistics()
    # A further row costs at least 0.35 of a call, and a right draft saves a call.
    assert 0.35 * counts["drafted_tokens"] - counts["accepted_tokens"] <= 0.03 * len(text)
    assert counts["drafted_tokens"] > counts["accepted_tokens"]


def test_a_second_turn_and_a_neighbour_share_a_prefix(folder, reference):
    model, system = start(folder, 3, drafts=False), draw(3, 75)
    first, second = run_together(model, [ask(model, system + draw(n, 20)) for n in (4, 5)])
    later = finish(ask(model, first.prompt_tokens + first.tokens + draw(6, 15)))
    assert [each.cached_tokens for each in (first, second, later)] == [0, 75, 100]
    assert model.read_statistics()["computed_tokens"] == 100 + 25 + 21
    for generation in first, second, later:
        check_scores(reference, generation)


def churn(model, reference, longest):
    """Requests that share starts come, wait, are cancelled and are left paused."""
    random, stem, everyone, running = np.random.default_rng(0), draw(7, longest), [], []
    for seed in range(24):
        prompt = stem[: random.integers(longest // 2)] + draw(seed, random.integers(1, 30))
        mask = force(COPYING) if seed % 3 == 0 else None
        everyone.append(generation := ask(model, prompt, int(random.integers(1, 60)), mask=mask))
        if seed % 8 == 7:
            next(generation, None)
            continue
        generation.submit()
        running.append(generation)
        for _ in range(random.integers(4)):
            model.step()
        if seed % 5 == 4:
            running[random.integers(len(running))].cancel()
    for generation in everyone:
        if finish(generation).tokens:
            check_scores(reference, generation)
    assert {each.stop_reason for each in everyone} <= {"tokens", "end", "cancelled"}
    counts = model.read_statistics()
    assert counts["running"] == counts["waiting"] == counts["cache_tokens_used"] == 0
    return counts


def test_a_full_cache_makes_requests_wait(folder, reference):
    model = start(folder, 6, cache_tokens=256)
    counts = churn(model, reference, 120)
    assert counts["preemptions"] > 0 and counts["cache_tokens_held"] == 256 == model.context
    assert finish(ask(model, draw(0, 250), 50)).stop_reason == "context"
    with pytest.raises(ValueError, match="257 tokens, and the context 256"):
        ask(model, draw(0, 257))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        pytest.param("qwen3_5_moe_text", {}, marks=full),
        pytest.param("qwen3_5_text", {}, marks=full),
        pytest.param("gemma2", {"sliding_window": 20}, marks=full),
        pytest.param("granitemoehybrid", {}, marks=full),
        pytest.param("mamba", {}, marks=full),
        pytest.param("bloom", {}, marks=full),
        ("lfm2", {}),
    ],
)
def test_every_kind_of_layer_is_served(folder, tmp_path, kind, changes):
    save_tiny(tmp_path, kind, **changes, max_position_embeddings=512)
    engine_models.make_tokenizer().save_pretrained(tmp_path)
    model, reference = start(tmp_path, 4, cache_tokens=288), engine_models.load_reference(tmp_path)
    model.end_tokens = []
    churn(model, reference, 120)
    first = finish(ask(model, draw(8, 90) + PASSAGE, len(COPYING), mask=force(COPYING)))
    check_scores(reference, first)
    counts = model.read_statistics()
    assert counts["drafted_tokens"] > counts["accepted_tokens"] > 0 or "moe" in kind
    later = finish(ask(model, first.prompt_tokens + first.tokens + draw(9, 12)))
    check_scores(reference, later)
    assert later.cached_tokens >= len(later.prompt_tokens) - 13


def test_a_prompt_is_scored_whatever_the_cache_has(folder, reference):
    model, prompt = start(folder), draw(10, 150)
    for tokens in 2, 0:
        generation = finish(ask(model, prompt, tokens, scores_prompt=True))
        assert (len(generation.prompt_scores), len(generation.tokens)) == (149, tokens)
        check_scores(reference, generation)


def test_a_failing_request_harms_no_other(folder, reference):
    def fail(*_):
        raise LookupError("no grammar")

    model = start(folder, 3)
    masks = fail, lambda *_: None, None
    raising, empty, good = run_together(model, [ask(model, [4, 5], mask=mask) for mask in masks])
    check_scores(reference, good)
    with pytest.raises(LookupError, match="no grammar"):
        raising.finish()
    with pytest.raises(quant_peft.Error, match="allow no token"):
        empty.finish()
    for options in {"bias": {999: 1.0}}, {"bias": {1: np.nan}}, {"prompt": [-1]}, {"tokens": 0}:
        with pytest.raises(ValueError):
            ask(model, **{"prompt": [1]} | options)


@full
def test_an_overflow_spoils_no_prefix_for_others(folder, tmp_path):
    """Only token 98 has the feature that makes its values too large for an f16 cache."""
    reference = engine_models.load_reference(folder)
    with torch.no_grad():
        reference.model.embed_tokens.weight[:, 0] = torch.arange(reference.config.vocab_size) == 98
        reference.model.layers[0].self_attn.v_proj.weight[:, 0] = 1e6
    reference.save_pretrained(tmp_path)
    engine_models.make_tokenizer().save_pretrained(tmp_path)
    model, stem = start(tmp_path, options={"cache_type": "f16"}), [*range(2, 42)]
    with pytest.raises(quant_peft.Error, match="not finite"):
        ask(model, [*stem, 98, *range(20)]).finish()
    check_scores(reference, finish(ask(model, [*stem, *range(20)], 1)), 2e-2)


def test_a_text_runs_only_while_it_is_read(folder):
    model = start(folder, drafts=False)
    left = ask(model, [9], 100)
    next(left)
    count = len(left.tokens)
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda _: ask(model, [8], 40).finish(), range(3)))
    assert len(left.tokens) == count and len(set(texts)) == 1
    del left
    gc.collect()
    assert model.read_statistics()["cache_tokens_used"] == 0


def test_an_int8_cache_has_a_quarter_of_the_bytes(folder, reference):
    """The reference rounds each head's keys and values as the manual says."""
    model = start(folder, options={"cache_type": "int8"})
    generation = finish(ask(model, draw(11, 70)))
    assert model.read_statistics()["token_bytes"] == 2 * 2 * (16 + 4)

    def attend(module, query, *others, **options):
        steps = [x.abs().amax(-1, keepdim=True) / 127 for x in others[:2]]
        key, value = ((x / step).round() * step for x, step in zip(others, steps, strict=False))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return mixed.transpose(1, 2), None

    engine_models.transformers.AttentionInterface.register("rounded", attend)
    rounding = engine_models.load_reference(folder)
    rounding.set_attn_implementation("rounded")
    check_scores(rounding, generation, 2e-3)
    with pytest.raises(AssertionError):
        check_scores(reference, generation, 2e-3)


def test_a_gpu_sends_only_the_best_logits_where_they_decide(folder, reference, monkeypatch, capfd):
    emulate(monkeypatch, "sm_80")
    model, on_cpu = start(folder, 2, {"gpu": "sm_80"}), start(folder)
    ask(model, [0], 1).finish()
    monkeypatch.setenv("QUANT_PEFT_EMULATED_TRACE", "1")
    for settings, more, fetches in (
        ({"top_k": 40, "repetition_penalty": 1.2}, {}, 0),
        ({"top_k": 0}, {}, 0),
        ({"top_k": 5}, {"bias": {3: 4.0}}, 0),
        ({"top_k": 40}, {"bias": dict.fromkeys(range(0, 99, 2), -50.0)}, 3),
    ):
        sampling, prompt = Sampling(temperature=1, seed=1, **settings), draw(12, 9)
        capfd.readouterr()
        generation = finish(ask(model, prompt, 3, sampling, **more))
        # Each call waits once. So does a fetch of all logits, unless that was foreseen.
        assert min(capfd.readouterr().err.count("cuStreamSynchronize") - 3, 3) == fetches
        assert generation.tokens == finish(ask(on_cpu, prompt, 3, sampling, **more)).tokens
        check_scores(reference, generation)
