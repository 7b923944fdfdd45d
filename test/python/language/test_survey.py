"""A tiny model of each causal class in transformers. docs/classes.md says which ones run."""

import re

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import quant_peft
from helpers.environment import ROOT, emulate
from helpers.reference import assert_close
from helpers.tiny_configs import configure_usual, save_tiny
from helpers.tracing import share_traces
from quant_peft.architectures.functions import Architecture
from quant_peft.evaluation.forward import Forward
from quant_peft.language import BatchDecoder, Checkpoint, CompileOptions, Decoder, load_checkpoint
from quant_peft.language.graphs import export_pass
from quant_peft.runtime.engine import Engine

full = pytest.mark.full
TOKENS = np.random.default_rng(0).integers(1, 99, 43).tolist()
FLOAT = CompileOptions("none")


def read_rows(section):
    """For each model type in the table's second column, the text in its first."""
    rows = [row.split("|") for row in section.splitlines() if row.startswith("| ")]
    return {kind: row[1].strip(" `") for row in rows for kind in re.findall(r"`(.*?)`", row[2])}


_, RIGHT, REFUSED = map(read_rows, (ROOT / "docs/classes.md").read_text("utf-8").split("\n## "))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path / "cache"))
    share_traces(monkeypatch, tmp_path_factory)


def compute_logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def load(folder, options=FLOAT):
    return load_checkpoint(Checkpoint(folder), options, 64)


def check_decoding(decoder, expected):
    """Two calls of prefill, and three of one token."""
    for end in 30, 40, 41, 42, 43:
        assert_close(decoder.feed(TOKENS[decoder.position : end]), expected[end - 1], 1e-4)


def test_the_manual_lists_every_class():
    listed = {MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind] for kind in RIGHT | REFUSED}
    assert listed == {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()} and len(RIGHT) >= 105


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[full] * (kind != "gpt_oss")) for kind in RIGHT]
)
def test_it_matches_transformers(tmp_path, kind):
    save_tiny(tmp_path, kind)
    check_decoding(Decoder(load(tmp_path)), compute_logits(tmp_path, TOKENS))


@full
@pytest.mark.parametrize("kind", REFUSED)
def test_it_is_refused_with_the_cause(kind):
    with pytest.raises(quant_peft.Error, match=rf"a '{kind}' model: .*{re.escape(REFUSED[kind])}"):
        Architecture("it", configure_usual(kind).to_dict()).export_step()


@pytest.mark.parametrize(
    "kind",
    ["qwen3_5_moe_text", *(pytest.param(x, marks=full) for x in ("granitemoehybrid", "mamba"))],
)
def test_states_are_kept_apart_and_saved(tmp_path, kind):
    save_tiny(tmp_path, kind)
    model, expected = load(tmp_path), compute_logits(tmp_path, TOKENS)
    batch = BatchDecoder(model, sequences=3)
    first, second, third = batch.sequences
    check_decoding(third, expected)
    first.feed(TOKENS[:7])
    first.save_state()
    first.feed([1, 2, 3])
    second.feed(TOKENS[:20])
    first.position, third.position = 7, 11
    assert_close(batch.feed([TOKENS[7], TOKENS[20], TOKENS[11]]), expected[[7, 20, 11]], 1e-4)

    read_status = batch._runner.engine.read_status
    for position, end, computed in (8, 12, 4), (9, 12, 5), (3, 5, 5):
        first.position, before = position, read_status()["computed_tokens"]
        assert_close(first.feed(TOKENS[position:end]), expected[end - 1], 1e-4)
        assert read_status()["computed_tokens"] - before == computed


@full
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "gpt_oss", "granitemoehybrid", "deepseek_v3"])
def test_on_a_gpu(tmp_path, kind, monkeypatch):
    emulate(monkeypatch, "sm_80")
    save_tiny(tmp_path, kind)
    check_decoding(
        Decoder(load(tmp_path, CompileOptions("none", gpu="sm_80"))),
        compute_logits(tmp_path, TOKENS),
    )


@full
def test_a_head_of_any_width(tmp_path):
    save_tiny(tmp_path, "qwen3", head_dim=320)
    check_decoding(Decoder(load(tmp_path)), compute_logits(tmp_path, TOKENS))


@full
def test_longrope_turns_all_keys_once_the_text_is_long(tmp_path):
    factors = {"short_factor": [1.0, 1.5] * 4, "long_factor": [4.0, 9.0] * 4, "rope_theta": 1e4}
    positions = {"max_position_embeddings": 128, "original_max_position_embeddings": 40}
    save_tiny(tmp_path, "phi3", rope_parameters={"rope_type": "longrope", **factors}, **positions)
    short, long = (compute_logits(tmp_path, TOKENS[:end]) for end in (40, 43))
    assert abs(short - long[:40]).max() > 0.01
    decoder = Decoder(load(tmp_path))
    for _ in range(2):
        check_decoding(decoder, np.concatenate([short, long[40:]]))
        decoder.position = 20


@full
def test_dynamic_scaling_follows_the_length_of_each_call(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    save_tiny(tmp_path, "llama", rope_parameters=scaling, max_position_embeddings=32)
    model, cache = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        transformers.DynamicCache(),
    )
    decoder = Decoder(load(tmp_path))
    decoder._runner.window = 8
    for piece in TOKENS[:20], TOKENS[20:41], TOKENS[41:42]:
        expected = model(torch.tensor([piece]), cache=cache).logits[0, -1]
        assert_close(decoder.feed(piece), expected.detach().numpy(), 1e-4)


@full
def test_each_text_has_the_angles_for_its_own_length(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    save_tiny(tmp_path, "llama", rope_parameters=scaling, max_position_embeddings=16)
    short, long = (compute_logits(tmp_path, TOKENS[:end]) for end in (9, 43))
    engine, logits = Engine(load(tmp_path), window=8), np.empty_like(long[-1])
    engine.feed({engine.open_text(0): TOKENS}, logits)
    assert_close(logits, long[-1], 1e-4)

    forward = Forward(Checkpoint(tmp_path), FLOAT, 48)
    for expected in long, short:
        assert_close(forward(np.int32(TOKENS[: len(expected)]))[: len(expected)], expected, 1e-4)

    packed = compile_pass(tmp_path)["main"](
        tokens=np.int32(TOKENS[:9] + TOKENS), positions=np.int32([*range(9), *range(43)])
    )
    assert_close(packed["logits"], np.concatenate([short, long]), 1e-4)


def compile_pass(folder, **options):
    graph = export_pass(Checkpoint(folder), None)
    weights, output = folder / "model.safetensors", folder / "pass.qpf"
    report = quant_peft.compile_files(graph.path, output, weights=weights, **options)
    return report if options else quant_peft.load(output)


@full
def test_phimoe_scales_its_angles_once_the_text_is_long(tmp_path):
    scaling = {"rope_type": "longrope", "short_mscale": 1.1, "long_mscale": 1.4, "rope_theta": 1e4}
    scaling |= {"short_factor": [1.0, 1.5] * 4, "long_factor": [4.0, 9.0] * 4}
    scaling |= {"original_max_position_embeddings": 40}
    save_tiny(tmp_path, "phimoe", rope_parameters=scaling, max_position_embeddings=128)
    short, long = (compute_logits(tmp_path, TOKENS[:end]) for end in (40, 43))
    check_decoding(Decoder(load(tmp_path)), np.concatenate([short, long[40:]]))


@full
def test_llama4_picks_its_experts_at_any_length(tmp_path):
    save_tiny(tmp_path, "llama4_text")
    got = compile_pass(tmp_path)["main"](tokens=np.int32(TOKENS))["logits"]
    assert_close(got, compute_logits(tmp_path, TOKENS), 1e-4)
    rows = compile_pass(tmp_path, quantize="int8")["layers"]
    assert {row["kind"] for row in rows if "experts" in row["layer"]} == {"experts"}
    assert {row["scheme"] for row in rows if "router" in row["layer"]} == {"f32"}
