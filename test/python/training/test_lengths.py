"""Records of any length, packed or alone, and the memory that they take."""

import dataclasses
import re

import numpy as np
import pytest
import torch
import transformers

import quant_peft
from helpers import command_line, tiny_llama
from helpers.environment import emulate
from helpers.format_models import MODELS, save_model
from helpers.reference import assert_close
from helpers.training_data import as_lines, assistant, user
from quant_peft import Recipe, Trainer, finetune, pytorch
from quant_peft.language import Checkpoint, CompileOptions
from quant_peft.support import cache
from quant_peft.training import compile_training
from quant_peft.training.run_folder import read_stored_run
from quant_peft.training.windows import Window, pack_windows

tiny, refuse = tiny_llama.tiny, command_line.refuse
FLOAT = CompileOptions("none")
RECIPE = Recipe(rank=2, learning_rate=0.01, schedule="constant")


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    records = (
        {"messages": [user("?" * (n % 7) + "a"), assistant("b" * (n % 11 + 1))]} for n in range(40)
    )
    path.write_text(as_lines(*records))
    return path


def check_packing(folder, lengths, options=FLOAT):
    texts = [np.random.default_rng(n).integers(0, 99, n + 1, np.int32) for n in lengths]
    windows = [Window(text[:-1], text[1:]) for text in texts]
    model, sums = quant_peft.load(compile_training(Checkpoint(folder), options, RECIPE).path), []
    for limit in 0, sum(lengths):
        trainer = Trainer(model)
        for name, array in trainer.parameters.items():
            array.write(
                np.random.default_rng(0).normal(0, 0.1, array.shape).astype(array.dtype)
                * name.endswith("a")
            )
        calls = list(pack_windows(windows, limit, model["accumulate"]))
        for inputs in calls:
            trainer.accumulate(inputs)
        sums.append(dataclasses.astuple(trainer.update())[:2])
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    logits = torch.cat([reference(torch.tensor(each.tokens)[None]).logits[0] for each in windows])
    targets = torch.tensor(np.concatenate([each.targets for each in windows])).long()
    assert sums[1][0] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, targets).item(), 1e-5
    )
    assert sums[1] == pytest.approx(sums[0], 1e-5)
    return len(calls)


def test_packed_records_cannot_see_each_other(tiny):
    # Together they are longer than the model's context.
    assert check_packing(tiny, [5, 1, 100, 33, 17]) == 1


@pytest.mark.full
def test_the_same_on_a_gpu(tiny, monkeypatch):
    emulate(monkeypatch, "sm_80")
    assert check_packing(tiny, [5, 1, 33], CompileOptions("none", gpu="sm_80")) == 1


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_keeps_records_apart(tiny, tmp_path, name):
    save_model(tmp_path, name)
    assert check_packing(tmp_path, [5, 1, 70, 33]) == 1


def test_short_records_share_a_step_and_lengths_share_a_compiled_model(tiny, chats, tmp_path):
    finetune(tiny, chats, tmp_path / "usual", RECIPE, FLOAT)
    compiled = {*cache.cache_folder().glob("*.qpf")}
    assert compiled
    settings = read_stored_run(tmp_path / "usual").settings
    assert settings["batch"] > 4 and settings["steps"] == -(-36 // settings["batch"])
    histories = [
        finetune(
            tiny,
            chats,
            tmp_path / str(context),
            dataclasses.replace(RECIPE, batch=4, context=context),
            FLOAT,
        ).history
        for context in (45, 128)
    ]
    assert {*cache.cache_folder().glob("*.qpf")} == compiled
    assert_close(*([record.loss for record in each[1:]] for each in histories))


@pytest.mark.parametrize("restart", [0, pytest.param(4, marks=pytest.mark.full)])
def test_a_finished_run_goes_on_as_if_it_had_been_longer(tiny, chats, tmp_path, restart):
    recipes = [dataclasses.replace(RECIPE, steps=steps, restart=restart) for steps in (4, 7)]
    whole = finetune(tiny, chats, tmp_path / "whole", recipes[1], FLOAT, save_every=4)
    finetune(tiny, chats, tmp_path / "parts", recipes[0], FLOAT)
    continued = finetune(tiny, chats, tmp_path / "parts", recipes[1], FLOAT)
    assert (continued.resumed_at, continued.history) == (4, whole.history)
    with pytest.raises(quant_peft.Error, match="its steps was 7, and is now 4"):
        finetune(tiny, chats, tmp_path / "parts", recipes[0], FLOAT)


def test_memory_is_linear_in_the_length(tiny):
    model = quant_peft.load(compile_training(Checkpoint(tiny), FLOAT, RECIPE).path)
    for name in "accumulate", "evaluate":
        short, long = (
            model[name].count_arena_bytes(dict.fromkeys(("tokens", "positions", "targets"), (n,)))
            for n in (800, 8000)
        )
        assert long <= 10 * short and long < 60e6


@pytest.mark.full
def test_a_run_that_cannot_fit_says_what_would(tiny, tmp_path, refuse, monkeypatch):
    (data := tmp_path / "text.txt").write_text("Some words. " * 50)
    command = "finetune", tiny, "--data", data, "--quantize=none", "--rank=2", "--no-recompute"
    monkeypatch.setattr("quant_peft.training.memory.count_available_bytes", lambda: 300_000)
    with pytest.raises(
        quant_peft.Error, match=r"needs .* kB is available; --context \d+ would fit"
    ) as refusal:
        finetune(tiny, data, tmp_path / "run", RECIPE, FLOAT)
    assert not list(tmp_path.glob("run/*"))
    context = int(re.search(r"--context (\d+)", str(refusal.value))[1])
    assert finetune(
        tiny, data, tmp_path / "run", dataclasses.replace(RECIPE, context=context, steps=1), FLOAT
    ).history
    monkeypatch.setattr("quant_peft.training.memory.count_available_bytes", lambda: 1000)
    refuse("even one token needs .* a lower --rank", *command, "-o", tmp_path / "other")


def test_int8_arithmetic_follows_the_loss_in_float(tiny, chats, tmp_path):
    histories = (
        finetune(
            tiny, chats, tmp_path / str(kind), RECIPE, CompileOptions("q4_0", activations=kind)
        ).history
        for kind in (None, "float")
    )
    usual, exact = ([record.loss for record in each[1:]] for each in histories)
    assert usual != exact and usual == pytest.approx(exact, 0.01)


def test_a_classifier_takes_any_batch_and_wide_labels(build):
    module = torch.nn.Linear(8, 3)
    exported = pytorch.export(module, (torch.zeros(4, 8),), dynamic_shapes=[["batch"]])
    weights = {name: each.numpy() for name, each in exported.weights.items()}
    trainer, x = Trainer(build(exported.text, weights, lora={}, train={})), torch.randn(5, 8)
    labels = torch.tensor([0, 2, -100, 1, 1])
    for count in 5, 2:
        expected = torch.nn.functional.cross_entropy(
            module(x[:count]), labels[:count], reduction="sum"
        )
        loss, _ = trainer.evaluate(input=x[:count], labels=labels[:count])
        assert loss == pytest.approx(expected.item(), 1e-5)
    with pytest.raises(quant_peft.Error, match="one target for each row"):
        trainer.accumulate(input=x, labels=labels[:4])
    with pytest.raises(quant_peft.Error, match="values that int32 cannot hold"):
        trainer.accumulate(input=x, labels=labels + 2**32)
