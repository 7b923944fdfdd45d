"""Merging an adapter into a model, against PEFT and transformers."""

import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import quant_peft
from helpers import command_line, tiny_llama
from helpers.handwritten import BF16, F32
from helpers.peft_adapters import add_adapter
from helpers.reference import assert_close
from helpers.short_chats import CHATS, write_chats
from helpers.tiny_llama import compute_logits, load_dequantized, load_float, round_to_q4_0
from quant_peft.evaluation.forward import Forward
from quant_peft.language import Checkpoint, CompileOptions, open_checkpoint
from quant_peft.support import cache
from quant_peft.training import Adapter, Factors, LossyMergeError, Recipe, merge_weight

tiny, run, refuse = tiny_llama.tiny, command_line.run, command_line.refuse
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")

TOKENS = [0, 40, 7, 93, 12, 12, 55]
Q_PROJ = "model.layers.0.self_attn.q_proj"
TEXT = "Why does the reef matter? Arr! The reef be a pirate's joy, and so be the storm."
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_adapter(scale):
    """Each weight of one layer changes by about twice `scale`."""
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, F32) for shape in ((32, 4), (4, 32)))
    return Adapter({Q_PROJ: Factors(a, b, scale)})


def encode_chats(folder, chats):
    """With the answers as labels."""
    tokenizer, batches = transformers.AutoTokenizer.from_pretrained(folder), []
    for chat in chats:
        tokens = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
        question = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        labels = tokens.clone()
        labels[:, : len(question)] = -100
        batches.append({"input_ids": tokens, "labels": labels})
    return batches


@torch.no_grad()
def measure_loss(model, batches):
    return np.mean([model(**batch).loss.item() for batch in batches])


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """PEFT's adapter after a short run, whose update is far below a step of 4 bits."""
    options = {"target_modules": "all-linear", "r": 8, "lora_alpha": 16, "init_lora_weights": True}
    folder = tmp_path_factory.mktemp("trained")
    model = add_adapter(
        load_dequantized(tiny), folder, **options, rank_pattern={}, alpha_pattern={}
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for batch in encode_chats(tiny, CHATS):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def load_three(base, adapter, merged, load=load_dequantized):
    return load(base), peft.PeftModel.from_pretrained(load(base), adapter), load(merged)


# One weight


def test_rounding_erases_a_small_update(build):
    w, x = F32.type([[7], [2], [-3]]), np.ones((1, 3), F32)
    a, b = F32.type([[0], [0.25], [0.25]]), np.ones((1, 1), F32)
    text = quant_peft.export(lambda w, x: x @ w, w, x)
    apart = build(text, {"w": w}, quantize="int4", lora={"rank": 1})
    assert apart(x=x, adapters={"w": {"lora": {"a": a, "b": b}}}) == 6.5
    merged = merge_weight(w, a, b, 1, contracted_axis=0, scheme="int4")
    assert build(text, {"w": merged.weight}, quantize="int4")(x=x) == 6
    assert merged.kept == 0
    assert merge_weight(w, a, b, 4, contracted_axis=0, scheme="int4").kept == 1
    assert merge_weight(w, a, b, 0, contracted_axis=0, scheme="int4").kept == 1


@pytest.mark.parametrize(("dtype", "axis"), [(F32, 0), (BF16, 1)])
def test_the_share_that_is_kept(dtype, axis):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((5, 64)).astype(dtype)
    a, b = (rng.integers(-8, 8, shape).astype(F32) / 8 for shape in ((64, 3), (3, 5)))
    wanted = (a @ b).T / 2
    expected = (w.astype(F32) + wanted).astype(dtype)
    achieved = round_to_q4_0(expected.astype(F32)) - round_to_q4_0(w.astype(F32))
    merged = merge_weight(w if axis else w.T, a, b, 0.5, contracted_axis=axis, scheme="q4_0")
    assert merged.weight.dtype == dtype
    np.testing.assert_array_equal(merged.weight if axis else merged.weight.T, expected)
    assert merged.kept == pytest.approx(1 - ((achieved - wanted) ** 2).sum() / (wanted**2).sum())


def test_bad_merges():
    w = np.ones((2, 2), F32)
    with pytest.raises(quant_peft.Error, match=r"\[1, 2\] and \[2, 2\], but .* \[2, 2\]"):
        merge_weight(w, w[:1], w, 1, contracted_axis=0)
    with pytest.raises(quant_peft.Error, match="not finite"):
        merge_weight(w, w * 1e30, w * 1e30, 1, contracted_axis=0)
    with pytest.raises(ValueError, match="invalid scheme"):
        merge_weight(w, w, w, 1, contracted_axis=0, scheme="int4> %x")


# The verdict


@pytest.mark.full
def test_an_update_that_survives_only_on_average(tiny, trained, tmp_path):
    report = quant_peft.merge(tiny, trained, tmp_path, quantize="q4_0")
    assert [layer.kept for layer in report] == [0] * 7
    batches = encode_chats(tiny, CHATS[::4])
    base, apart, merged = (measure_loss(x, batches) for x in load_three(tiny, trained, tmp_path))
    assert report.kept == pytest.approx((base - merged) / (base - apart), abs=0.15)
    assert "answers" in report.verdict.sample

    with pytest.raises(LossyMergeError, match=r"q4_0 keeps .*% of .* 100.0% is needed") as refusal:
        quant_peft.merge(tiny, trained, tmp_path / "again", quantize="q4_0", threshold=1)
    assert refusal.value.layers.verdict == report.verdict


def test_the_figures_on_a_given_text(tiny, trained, tmp_path, run):
    text, output = tmp_path / "text.txt", tmp_path / "out"
    text.write_text(TEXT, encoding="utf-8-sig")
    flags = "--adapter", trained, "-o", output, "--quantize=q4_0", "--text", text
    found = run("merge", tiny, *flags, "--json")
    tokens = transformers.AutoTokenizer.from_pretrained(tiny).encode(TEXT)
    base, apart, merged = (
        torch.distributions.Categorical(logits=torch.tensor(compute_logits(x, tokens)).double())
        for x in load_three(tiny, trained, output)
    )

    def kl(p, q):
        return torch.distributions.kl_divergence(p, q).mean().item()

    def lean(model):
        return kl(base, model) - kl(apart, model)

    share = (lean(merged) - lean(base)) / (lean(apart) - lean(base))
    assert 0 < share < 0.98, "the text must give a share that is not clipped"
    assert found["verdict"] == {
        "sample": str(text),
        "tokens": len(tokens),
        "effect": pytest.approx((kl(base, apart) + kl(apart, base)) / 2, rel=1e-3),
        "deviation": pytest.approx((kl(merged, apart) + kl(apart, merged)) / 2, rel=1e-3),
        "kept": pytest.approx(share, rel=1e-3),
        "is_drowned": False,
    }
    assert (found["path"], found["rounding"]) == (str(output), ["q4_0"])


def test_the_command_judges_the_default_scheme(tiny, trained, tmp_path, capfd, run):
    arguments = ["merge", str(tiny), f"--adapter={trained}", f"-o={tmp_path}/first"]
    assert command_line.main(arguments) == 0
    printed, notes = capfd.readouterr()
    assert "Scheme: q6_k" in notes and len(printed.splitlines()) == 4
    assert re.search(r"q6_k keeps (9\d|100)\.\d% of the adapter's effect", printed)
    assert {x.name for x in (tmp_path / "first").iterdir()} == {x.name for x in tiny.iterdir()}

    cached = set(cache.cache_folder().iterdir())
    run("merge", tiny, "--adapter", trained, "-o", tmp_path / "second", "--quantize=int8")
    assert set(cache.cache_folder().iterdir()) == cached


def test_a_mix_is_judged_in_the_types_that_it_gives(tiny, trained, tmp_path):
    """No row of this model is a multiple of 256, so all fall back."""
    report = quant_peft.merge(tiny, trained, tmp_path / "out", quantize="q4_k_m", force=True)
    assert {layer.scheme for layer in report} == {"q5_0", "q8_0"}


@pytest.mark.full
def test_four_bits_drown_a_tiny_update(tiny, tmp_path, run, refuse):
    folder, output = tmp_path / "adapter", tmp_path / "out"
    make_adapter(4e-4).save(folder)
    arguments = "merge", tiny, "--adapter", folder, "-o", output, "--quantize=q4_0"
    refuse("q4_0 drowns .* generate --adapter.* --quantize q8_0 or none", *arguments)
    assert list(tmp_path.iterdir()) == [folder]

    assert run(*arguments, "--force", "--json")["kept"] == 0
    base, apart, merged = (compute_logits(x, TOKENS) for x in load_three(tiny, folder, output))
    assert np.linalg.norm(merged - apart) > 5 * np.linalg.norm(base - apart)


def test_an_update_that_changes_hardly_a_code_is_erased(tiny, tmp_path):
    with pytest.raises(LossyMergeError, match=r"q4_0 keeps \d\.\d%"):
        quant_peft.merge(tiny, make_adapter(1e-4), tmp_path, quantize="q4_0")
    assert not list(tmp_path.iterdir())


def test_sixteen_bits_erase_a_small_update_too(tiny, tmp_path):
    arguments = tiny, make_adapter(1e-5), tmp_path
    with pytest.raises(LossyMergeError, match=r"bf16 keeps \d\.\d% .* leave out --keep-type"):
        quant_peft.merge(*arguments, quantize="none", keep_type=True)
    report = quant_peft.merge(*arguments, quantize="none")
    assert report.kept == 1 and report[0].kept > 0.999


def test_an_adapter_that_does_nothing_loses_nothing(tiny, tmp_path):
    report = quant_peft.merge(tiny, make_adapter(0), tmp_path, quantize="q4_0")
    assert (report.kept, report.verdict.effect, report.verdict.deviation) == (1, 0, 0)


def test_a_pass_takes_an_adapter(tiny, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path))
    options, adapter = CompileOptions("q4_0", activations="float").resolve(), Adapter.load(trained)
    forward = Forward(Checkpoint(tiny), options, len(TOKENS), adapter=adapter)
    expected = compute_logits(
        peft.PeftModel.from_pretrained(load_dequantized(tiny), trained), TOKENS
    )
    assert_close(forward(np.array(TOKENS, np.int32)), expected)


# The folder


def test_transformers_loads_the_merged_model(tiny, trained, tmp_path, run):
    base, output = shutil.copytree(tiny, tmp_path / "base"), tmp_path / "out"
    command_line.edit_json(base / "generation_config.json", do_sample=True, temperature=0.3)
    printed = run("merge", base, "--adapter", trained, "-o", output, "--quantize=none")
    assert "whole effect is kept" in printed
    expected = peft.PeftModel.from_pretrained(load_float(base), trained).merge_and_unload()
    merged = transformers.AutoModelForCausalLM.from_pretrained(output)
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    assert merged.generation_config == expected.generation_config
    before, after = (transformers.AutoTokenizer.from_pretrained(x) for x in (base, output))
    assert after.special_tokens_map == before.special_tokens_map
    assert after.apply_chat_template(CHATS[0]) == before.apply_chat_template(CHATS[0])


@pytest.mark.parametrize("holds_the_base", [False, True])
def test_a_model_that_comes_with_an_adapter(tiny, trained, tmp_path, run, refuse, holds_the_base):
    model, output = shutil.copytree(trained, tmp_path / "model"), tmp_path / "out"
    if holds_the_base:
        shutil.copytree(tiny, model, dirs_exist_ok=True)
    refuse("already comes with the adapter", "merge", model, "--adapter", trained, "-o", output)
    refuse("holds no adapter", "merge", tiny, "-o", output)
    run("merge", model, "-o", output, "--quantize=none")
    assert not list(output.glob("adapter*"))
    expected = compute_logits(load_float(model), TOKENS)
    assert_close(compute_logits(load_float(output), TOKENS), expected)


@pytest.mark.parametrize(
    ("stored", "scheme"), [("model.embed_tokens.weight", None), ("lm_head.weight", "none")]
)
def test_a_tied_head_is_untied(tiny, tmp_path, stored, scheme):
    """The model also has no tokenizer, and only three positions."""
    sizes = {"vocab_size": 2, "hidden_size": 2, "intermediate_size": 2, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        **sizes,
        num_hidden_layers=1,
        max_position_embeddings=3,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    weights = load_file(tmp_path / "base/model.safetensors")
    del weights["model.embed_tokens.weight"]
    save_file(weights | {stored: np.eye(2, dtype=F32)}, tmp_path / "base/model.safetensors")
    adapter = Adapter({"lm_head": Factors(F32.type([[0], [1]]), F32.type([[1, 0]]))})
    assert (
        quant_peft.merge(tmp_path / "base", adapter, tmp_path / "merged", quantize=scheme).kept
        > 0.99
    )
    merged = load_float(tmp_path / "merged")
    assert merged.lm_head.weight.tolist() == [[1, 1], [0, 1]]
    assert merged.model.embed_tokens.weight.tolist() == [[1, 0], [0, 1]]


def test_bad_arguments_leave_everything_as_it_was(tiny, trained, tmp_path, refuse):
    text, link = tmp_path / "text.txt", tmp_path / "link"
    text.touch()
    link.symlink_to(tiny)
    arguments = "merge", tiny, "--adapter", trained, "-o"
    for output in link, trained, text:
        refuse("would destroy the input", *arguments, output, "--text", text)
    refuse("not an empty folder", *arguments, tmp_path)
    for cause, flag in [
        ("threshold", "--threshold=nan"),
        ("invalid scheme", "--quantize=int5"),
        ("too little text", f"--text={text}"),
        ("No such file", f"--text={tmp_path / 'missing.txt'}"),
    ]:
        refuse(cause, *arguments, tmp_path / "out", flag)
    assert set(tmp_path.iterdir()) == {text, link}


# Other models


@pytest.mark.full
def test_gpt2_whose_kernels_lie_the_other_way(tiny, tmp_path):
    """It has no chat template, and fewer tokens than its tokenizer."""
    base, adapter, output = (tmp_path / name for name in ("base", "adapter", "out"))
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(base)
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(base)
    (base / "chat_template.jinja").unlink()
    adapted = add_adapter(
        load_float(base), adapter, target_modules="all-linear", fan_in_fan_out=True
    )
    report = quant_peft.merge(base, adapter, output)
    assert report.kept > 0.95 and "continuations" in report.verdict.sample
    assert_close(compute_logits(load_float(output), TOKENS), compute_logits(adapted, TOKENS))


@pytest.mark.full
def test_smollm2_after_a_short_run(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path / "cache"))
    data, adapter = write_chats(tmp_path / "chats.jsonl"), tmp_path / "adapter"
    quant_peft.finetune(SMOL, data, adapter, Recipe(steps=30, context=64), CompileOptions("q4_0"))
    folder = open_checkpoint(SMOL).folder
    batches = encode_chats(folder, CHATS[::7])
    # Eight bits are close enough to floats.
    for scheme, load in (None, load_float), ("q4_0", load_dequantized):
        output = tmp_path / str(scheme)
        report = quant_peft.merge(SMOL, adapter, output, quantize=scheme)
        losses = [measure_loss(x, batches) for x in load_three(folder, adapter, output, load)]
        print(report.rounding, report.verdict, "losses:", losses)
        base, apart, merged = losses
        assert apart < base - 1
        assert report.kept == pytest.approx((base - merged) / (base - apart), abs=0.1)
