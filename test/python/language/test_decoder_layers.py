"""A decoder layer takes a few launches, and a GPU takes the checkpoint's type and tuned tiles."""

import itertools
import re

import numpy as np
import pytest
import torch
import transformers

import quant_peft
from helpers.command_line import make_tokenizer, refuse, run  # noqa: F401
from helpers.environment import emulate
from helpers.reference import assert_close
from helpers.tiny_llama import compute_logits, load_dequantized
from helpers.tracing import share_traces
from quant_peft import tuning
from quant_peft.language import Checkpoint, CompileOptions, Decoder, compile_checkpoint
from quant_peft.runtime import capi

TOKENS = list(range(3, 16))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llama"), make_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=3,
        initializer_range=0.1,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_PEFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        share_traces(patch, tmp_path_factory)
        yield folder


def start(llama, **options):
    entry = compile_checkpoint(Checkpoint(llama), CompileOptions("q4_0", **options))
    decoder = Decoder(model := quant_peft.load(entry.path, 2))
    return entry, model, decoder, decoder.feed(TOKENS[:-1]).copy()


def find_middle_layer(launches, is_attention):
    *_, first, last = (number for number, each in enumerate(launches) if is_attention(each))
    return launches[first:last]


def test_a_cpu_has_at_most_eight_parallel_kernels(llama):
    _, model, decoder, _ = start(llama, activations="float")
    launches = []
    report = capi.LaunchReport(lambda _, x: launches.append((x[0].kind, x[0].is_parallel)))
    capi.library().qpf_context_profile(model._context, report, None)
    logits = decoder.feed(TOKENS[-1:])
    assert_close(logits, compute_logits(load_dequantized(llama), TOKENS)[-1], 1e-4)
    layer = find_middle_layer(launches, lambda launch: launch[0] == b"attention")
    assert len(layer) <= 9 and 0 < sum(is_parallel for _, is_parallel in layer) <= 8


@pytest.mark.parametrize(
    ("chip", "types", "tolerance"),
    [
        ("sm_90a", {}, 3e-2),
        pytest.param(
            "sm_120", {"activations": "float", "cache_type": "f32"}, 1e-4, marks=pytest.mark.full
        ),
    ],
)
def test_a_gpu_has_at_most_eight_launches(llama, monkeypatch, capfd, chip, types, tolerance):
    emulate(monkeypatch, chip)
    entry, _, decoder, first = start(llama, gpu=chip, **types)
    chosen = {name: entry.details["options"][name] for name in ("activations", "cache_type")}
    assert chosen == (types or {"activations": "bf16", "cache_type": "bf16"})
    monkeypatch.setenv("QUANT_PEFT_EMULATED_TRACE", "1")
    capfd.readouterr()
    logits, trace = decoder.feed(TOKENS[-1:]), capfd.readouterr().err
    expected = compute_logits(load_dequantized(llama), TOKENS)[-2:]
    assert_close(np.array([first, logits]), expected, tolerance)
    assert len(find_middle_layer(re.findall(r"runs (\w+)", trace), re.compile("att").match)) <= 8
    assert trace.count("cuStreamSynchronize") == 1


def test_tuned_tiles_are_used_from_then_on(llama, tmp_path, monkeypatch, run, refuse):  # noqa: F811
    """The emulator's times mean nothing, so each tile is made to seem faster than the last."""
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path))
    matmul = tuning.Matmul((1, 1024, 32), "q4_0", "f16", ())
    monkeypatch.setattr(tuning.Matmul, "count_layers", lambda _: 1)
    (source := tmp_path / "m.mlir").write_text(matmul.write())
    quant_peft.save_weights({"w0": np.ones((32, 1024), np.float16)}, tmp_path / "w")
    clock, time_programs = itertools.count(1), tuning.time_programs
    monkeypatch.setattr(
        tuning, "time_programs", lambda paths: [1 / next(clock) for _ in time_programs(paths)]
    )
    flags = source, "--weights", tmp_path / "w", "--quantize=q4_0"
    refuse("needs --gpu", "tune", *flags)
    (tuned,) = run("tune", *flags, "--gpu=sm_89", "--json")["matmuls"]
    refuse("compile with --gpu sm_90a", "tune", *flags, "--gpu=sm_120")
    first, *_, last = tuned["matmul"]["tiles"]
    assert tuned["tile"] == last != first

    with pytest.warns(UserWarning, match=f"blocks of {int(last.split()[2]) * 32} threads"):
        options = {"weights": tmp_path / "w", "quantize": "q4_0"}
        gpu = ["--target", "cuda", "--gpu=sm_89", "--explain=generate"]
        quant_peft.compile_files(source, tmp_path / "m.qpf", **options, flags=gpu)
    assert first.split()[2] != last.split()[2]
    (tmp_path / "tiles/sm_89.txt").write_text("exact\nsm_89 direct 1")
    refuse("sm_89.txt are damaged; delete", "tune", *flags, "--gpu=sm_89")
