"""One compiled file for any context and any number of sequences, against transformers."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import quant_peft
from helpers import command_line
from helpers.reference import assert_close
from quant_peft.language import (
    BatchDecoder,
    Checkpoint,
    CompileOptions,
    Decoder,
    compile_checkpoint,
)
from quant_peft.support import progress

tiny, run = command_line.tiny, command_line.run
FLOAT = CompileOptions(quantize="none")
SETTINGS = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
SETTINGS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
SETTINGS |= {"num_hidden_layers": 6, "sliding_window": 40, "max_position_embeddings": 1200}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """The folder and the model of a Gemma 2, whose layers have a window in turn."""
    folder = tmp_path_factory.mktemp("windowed")
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model("gemma2", **SETTINGS)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_PEFT_CACHE", str(folder / "cache"))
        return quant_peft.load(compile_checkpoint(Checkpoint(folder), FLOAT).path, 1), model.eval()


def predict(model, text):
    with torch.no_grad():
        return model(torch.tensor([text])).logits[0, -1].numpy()


def test_a_window_keeps_only_its_pages_and_can_be_rewound(windowed):
    compiled, model = windowed
    decoder, text = Decoder(compiled), np.random.default_rng(0).integers(0, 99, 1200).tolist()
    for first in range(0, 1200, 60):
        logits = decoder.feed(text[first : first + 60])
    assert_close(logits, predict(model, text), 1e-4)
    computed = decoder._runner.engine.read_status
    # Only the first of these is still within the pages that the window has kept.
    for position, count in (1190, 1), (700, 701), (33, 34):
        decoder.position, before = position, computed()["computed_tokens"]
        assert_close(decoder.feed([5]), predict(model, [*text[:position], 5]), 1e-4)
        assert computed()["computed_tokens"] - before == count
    with pytest.raises(ValueError, match="from 0 to 34"):
        decoder.position = 35


def test_sequences_grow_and_start_anew_in_one_pool(windowed):
    compiled, model = windowed
    batch, random = BatchDecoder(compiled, sequences=4), np.random.default_rng(0)
    texts = [[] for _ in batch.sequences]
    for _ in range(8):
        place = random.integers(4)
        del texts[place][random.choice([0, len(texts[place]) // 2, 1000]) :]
        batch.sequences[place].position = len(texts[place])
        texts[place] += (prompt := random.integers(0, 99, random.integers(1, 130)).tolist())
        batch.sequences[place].feed(prompt)
        tokens = [int(token) if token % 4 else None for token in random.integers(0, 99, 4)]
        for text, token, logits in zip(texts, tokens, batch.feed(tokens), strict=True):
            if token is not None:
                text.append(token)
                assert_close(logits, predict(model, text), 1e-4)


def test_other_limits_need_no_compiling(tiny, run, monkeypatch):
    compile_checkpoint(Checkpoint(tiny), FLOAT)
    monkeypatch.setattr("quant_peft.language.compilation.compile_files", None)
    entry = compile_checkpoint(Checkpoint(tiny), CompileOptions("none", sequences=3), 20)
    batch = BatchDecoder(quant_peft.load(entry.path))
    assert (entry.was_cached, len(batch.sequences), batch.sequences[0].context) == (True, 3, 20)
    result = run("generate", tiny, "--quantize=none", "--raw", "--context=24", "--seed=0", "--json")
    assert len(result["prompt_tokens"]) + len(result["tokens"]) <= 25


def test_another_scheme_needs_no_pytorch(tiny, run):
    compile_checkpoint(Checkpoint(tiny), FLOAT)
    code = f"""if True:
        import subprocess, sys
        from quant_peft.language import Checkpoint, CompileOptions, compile_checkpoint
        subprocess.run = None
        assert not compile_checkpoint(Checkpoint({str(tiny)!r}), CompileOptions("q4_1")).was_cached
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_log_shows_slow_work(caplog, monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_LOG_SECONDS", 0.001)
    with caplog.at_level(logging.INFO, "quant_peft"), progress.announcing("Waiting"):
        while not caplog.messages:
            pass
    assert caplog.messages[0].startswith("Waiting: ")
