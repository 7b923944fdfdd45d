"""Fine-tuning, against PyTorch with PEFT on the same dequantized weights."""

import csv
import dataclasses
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import quant_peft
from helpers import command_line, tiny_llama
from helpers.command_line import make_tokenizer
from helpers.environment import ROOT, WIKITEXT
from helpers.handwritten import F32
from helpers.reference import assert_close
from helpers.tiny_llama import compute_logits, load_dequantized, round_to_q4_0
from quant_peft import Recipe, Trainer, finetune
from quant_peft.checkpoints.layers import index_adapters, name_factor
from quant_peft.language import Checkpoint, CompileOptions, LanguageModel, open_checkpoint
from quant_peft.training import DivergenceError, compile_training, pack_master, restart
from quant_peft.training.run_folder import RunFolder, read_stored_run
from quant_peft.training.windows import choose_batch, hold_out, read_windows

tiny, run, refuse = tiny_llama.tiny, command_line.run, command_line.refuse

CONTEXT = 16
TEXT = "".join(f"Line {number} says hello.\n" for number in range(12))
RECIPE = Recipe(
    rank=4, steps=6, batch=2, context=CONTEXT, learning_rate=0.01, warmup=2, weight_decay=0.1
)
RELORA = dataclasses.replace(
    RECIPE, layers=["q_proj|o_proj=2"], steps=5, dropout=0.2, restart=3, restart_warmup=1
)
Q4_0 = CompileOptions("q4_0", activations="float")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.txt"
    path.write_text(TEXT)
    return path


def as_flags(recipe):
    changed = ((k, v) for k, v in vars(recipe).items() if v != getattr(Recipe(), k))
    flags = [f"--{k.replace('_', '-')}={v[0] if k == 'layers' else v}" for k, v in changed]
    return [*flags, "--quantize=q4_0", "--activations=float"]


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def compute_loss(model, windows):
    """The mean over all targets."""
    logits = [model(input_ids=torch.tensor(each.tokens)[None]).logits[0] for each in windows]
    targets = torch.tensor(np.concatenate([each.targets for each in windows])).long()
    return torch.nn.functional.cross_entropy(torch.cat(logits), targets, ignore_index=-1)


def train_in_pytorch(model, windows, recipe):
    """The loss, gradient norm and learning rate of each step."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        parameters, recipe.learning_rate, weight_decay=recipe.weight_decay
    )
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, recipe.warmup, recipe.steps)
    rows = []
    for step in range(recipe.steps):
        loss = compute_loss(model, choose_batch(windows, step, recipe.batch, recipe.seed))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, recipe.clip)
        rows.append((loss.item(), norm.item(), *schedule.get_last_lr()))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return np.array(rows)


def add_our_first_adapters(checkpoint, recipe):
    config = peft.LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules="all-linear")
    model = peft.get_peft_model(load_dequantized(checkpoint.folder), config)
    program = compile_training(checkpoint, Q4_0, recipe)
    trainer = Trainer(quant_peft.load(program.path), seed=recipe.seed)
    for name, site in index_adapters(program.report).items():
        first = model.get_parameter(f"base_model.model.{name}.lora_A.default.weight")
        first.data.copy_(torch.from_numpy(trainer.parameters[name_factor(site, "a")].read().T))
    return model


def list_steps(history):
    return np.array([(r.loss, r.gradient_norm, r.learning_rate) for r in history[1:]])


def split_windows(folder, data):
    return hold_out(read_windows(Checkpoint(folder), data, CONTEXT), 16)


# LoRA


def test_training_follows_peft_which_loads_the_result(tiny, data, tmp_path):
    history = finetune(tiny, data, tmp_path, RECIPE, Q4_0).history
    windows, held_out = split_windows(tiny, data)
    model = add_our_first_adapters(Checkpoint(tiny), RECIPE)
    assert history[0].held_out_loss == pytest.approx(compute_loss(model, held_out).item(), 1e-5)
    np.testing.assert_allclose(list_steps(history), train_in_pytorch(model, windows, RECIPE), 1e-4)
    loaded = peft.PeftModel.from_pretrained(load_dequantized(tiny), tmp_path)
    assert history[-1].held_out_loss == pytest.approx(compute_loss(loaded, held_out).item(), 1e-5)
    assert history[-1].held_out_loss < history[0].held_out_loss


def test_the_command_and_its_files(tiny, data, tmp_path, run):
    arguments = "finetune", tiny, "--data", data, *as_flags(RECIPE), "--save-every=4"
    assert re.search(r"Held-out loss: from \d.* to \d", run(*arguments, "-o", tmp_path / "a"))
    result = run(*arguments, "-o", tmp_path / "a", "--json")
    assert result["resumed_at"] == 6
    with (tmp_path / "a/loss.csv").open() as file:
        rows = [{k: float(v) if v else None for k, v in r.items()} for r in csv.DictReader(file)]
    assert rows == result["history"]
    assert [row["step"] for row in rows if row["held_out_loss"]] == [0, 4, 6]
    curves = ElementTree.parse(tmp_path / "a/loss.svg").findall(
        ".//{*}path[@class='line reactive nofill']"
    )
    assert [len(curve.get("d").split()) // 2 for curve in curves] == [6, 3]

    other = run(*arguments, "-o", tmp_path / "b", "--seed=1", "--layout=gemma", "--json")
    assert other["history"][-1] != result["history"][-1]
    assert "model/layers/0/mlp/up_proj/lora/b" in load_file(tmp_path / "b/adapter.safetensors")


@pytest.mark.full
def test_a_step_on_a_gpu(tiny, data):
    window = dataclasses.asdict(split_windows(tiny, data)[0][0])
    updates = []
    for options in Q4_0, CompileOptions("q4_0", gpu="sm_80"):
        trainer = Trainer(quant_peft.load(compile_training(Checkpoint(tiny), options, RECIPE).path))
        trainer.accumulate(window)
        updates.append(dataclasses.astuple(trainer.update()))
    assert updates[1] == pytest.approx(updates[0], 1e-5)


# Resuming


@pytest.mark.parametrize("recipe", [RECIPE, RELORA], ids=["lora", "relora"])
def test_a_run_resumes_to_the_same_bits_from_every_moment(tiny, data, tmp_path, recipe):
    """A kill leaves what the folder holds before or after one of its renames."""
    whole, moments, rename = tmp_path / "whole", [], os.replace

    def keep_moment():
        moments.append(shutil.copytree(whole, tmp_path / str(len(moments))))

    def watch(source, target):
        if target.parent == whole and "loss" not in target.name:
            keep_moment()
        rename(source, target)
        if target.name.startswith("checkpoint"):
            keep_moment()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", watch)
        finetune(tiny, data, whole, recipe, Q4_0, save_every=4, threads=2)
    resumed_at = set()
    for moment in moments:
        resumed_at.add(
            finetune(tiny, data, moment, recipe, Q4_0, save_every=4, threads=1).resumed_at
        )
        assert read_files(moment) == read_files(whole)
    assert resumed_at >= {None, 0, 4, recipe.steps}


def test_a_killed_process_resumes_and_needs_no_torch(tiny, data, tmp_path):
    code = f"""if True:
        import os, sys
        from quant_peft import Recipe, finetune
        from quant_peft.language import CompileOptions
        options = CompileOptions('q4_0', activations='float')
        def die(record):
            assert not {{"torch", "transformers", "datasets"}} & sys.modules.keys()
            if record.step == 3:
                os.kill(os.getpid(), 9)
        finetune(*sys.argv[1:], {RECIPE}, options, save_every=2, on_step=die)"""
    finetune(tiny, data, tmp_path / "whole", RECIPE, Q4_0, save_every=2)
    done = subprocess.run([sys.executable, "-c", code, tiny, data, tmp_path / "killed"])
    assert done.returncode == -signal.SIGKILL
    assert finetune(tiny, data, tmp_path / "killed", RECIPE, Q4_0, save_every=2).resumed_at == 2
    assert read_files(tmp_path / "killed") == read_files(tmp_path / "whole")


def test_only_the_same_run_is_resumed(tiny, data, tmp_path, refuse):
    output, other = tmp_path / "run", tmp_path / "other.txt"
    finetune(tiny, data, output, RECIPE, Q4_0)
    before, flags = read_files(output), ("--data", data, "-o", output, *as_flags(RECIPE))
    other.write_text(TEXT.replace("Line 1 ", "Line 2 "))
    refuse("its data differs", "finetune", tiny, *flags, "--data", other)
    refuse("its rank was 4, and is now 5", "finetune", tiny, *flags, "--rank=5")
    refuse("its quantize was q4_0", "finetune", tiny, *flags, "--quantize=int8")
    moved = shutil.copytree(tiny, tmp_path / "moved")
    weights = moved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\0")
    refuse("its model differs", "finetune", moved, *flags)
    refuse("not empty, and holds no run", "finetune", tiny, *flags, "-o", moved)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/master-copy.safetensors").touch()
    refuse("not empty, and holds no run", "finetune", tiny, *flags, "-o", tmp_path / "mine")
    with RunFolder(output, {}).locked():
        refuse("another run is writing", "finetune", tiny, *flags)
    assert read_files(output) == before
    (output / "checkpoint.safetensors").write_bytes(before["checkpoint.safetensors"][:-1])
    refuse("not a valid safetensors file", "finetune", tiny, *flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--save-every=4"], "the loss is nan at step 2"),
        (["--save-every=1"], "the held-out loss is nan at step 1"),
        (["--save-every=1", "--held-out-windows=0"], "lora/a' is not finite"),
    ],
)
def test_divergence_leaves_the_last_checkpoint(tiny, data, tmp_path, capfd, flags, cause):
    recipe = Recipe(layers="o_proj", steps=4, context=CONTEXT, learning_rate=1e39)
    arguments = "finetune", tiny, "--data", data, "-o", tmp_path, *as_flags(recipe), *flags
    assert command_line.main(list(map(str, arguments))) == 1
    assert re.search(f"error: .*{cause}", capfd.readouterr().err)
    state = load_file(tmp_path / "checkpoint.safetensors")
    assert state["step"] == 0 and all(np.isfinite(each).all() for each in state.values())
    assert not list(tmp_path.glob("*.partial"))


# ReLoRA and quantization-aware training


def test_a_restart_keeps_the_function(build, tmp_path):
    w, x = np.ones((1, 1), F32), np.full((1, 1), 2, F32)
    text = quant_peft.export(lambda w, x: (x @ w).sum(), w, x)
    options = {"lora": {"rank": 1}, "train": {"restart": 1}, "flags": ["--external-weights"]}
    model = build(text, {"w": w}, quantize="q4_0", **options)
    quant_peft.save_weights({"w": w}, tmp_path / "before")
    pack_master(model, tmp_path / "before")
    trainer = Trainer(model)
    a, b = (trainer.parameters[f"adapters/w/lora/{letter}"] for letter in "ab")
    a.write(w / 2)
    b.write(w)
    assert trainer.evaluate(x=x) == (3, 1)
    restart(trainer, model.report, tmp_path / "before", tmp_path / "after")
    assert trainer.evaluate(x=x) == (3, 1)
    assert load_file(tmp_path / "after")["w"] == 1.5 and b.read() == 0 and a.read() != 0.5

    with pytest.raises(quant_peft.Error, match=r"'x' is float64\[1, 1\], but must be float32"):
        trainer.accumulate(x=x.astype(float))
    with pytest.raises(quant_peft.Error, match="call accumulate first"):
        trainer.update()
    trainer.accumulate(x=x * np.inf)
    with pytest.raises(DivergenceError, match="at step 1"):
        trainer.update()


def test_relora_adds_up_updates_in_float(tiny, data, tmp_path):
    history = finetune(tiny, data, tmp_path, RELORA, Q4_0).history
    expected = compute_loss(load_dequantized(tmp_path), split_windows(tiny, data)[1]).item()
    assert history[-1].held_out_loss == pytest.approx(expected, 1e-5)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny, tmp_path))
    for name, weight in after.items():
        rank = np.linalg.matrix_rank(np.atleast_2d(weight - before[name].astype(F32)), 1e-6)
        assert rank == (4 if re.search("[qo]_proj", name) else 0)
    state = load_file(tmp_path / "checkpoint.safetensors")
    assert all(np.mean(x == 0) > 0.85 for name, x in state.items() if name.startswith("exp_avg"))


def test_qat_follows_a_straight_through_gradient_in_pytorch(tiny, data, tmp_path):
    class Rounded(torch.nn.Module):
        def forward(self, w):
            return w - w.detach() + torch.from_numpy(round_to_q4_0(w.detach().numpy()))

    recipe = dataclasses.replace(RECIPE, method="qat", steps=4)
    history = finetune(tiny, data, tmp_path, recipe, Q4_0).history
    windows, held_out = split_windows(tiny, data)
    model, unrounded = load_dequantized(tiny).requires_grad_(False), tiny_llama.load_float(tiny)
    for name, layer in list(model.named_modules()):
        if name.endswith("_proj"):
            layer.weight = unrounded.get_submodule(name).weight
            torch.nn.utils.parametrize.register_parametrization(layer, "weight", Rounded())
    np.testing.assert_allclose(list_steps(history), train_in_pytorch(model, windows, recipe), 1e-4)
    expected = compute_loss(load_dequantized(tmp_path), held_out).item()
    assert history[-1].held_out_loss == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("scheme", "flags"), [("q4_0", []), ("int4", ["--plain"])])
def test_the_deployed_weights_are_the_simulated_ones(build, scheme, flags):
    """The tuned kernel of int4 rounds once more as it scales a sum, so it cannot show a weight."""
    rng = np.random.default_rng(0)
    w, x, probe = (rng.standard_normal(shape, F32) for shape in ((3, 40), (40,), (3,)))
    text = quant_peft.export(lambda w, x, probe: (w @ x * probe).sum(), w, x, probe)
    train = {"weights": ["w"], "learning_rate": 0.1}
    trainer = Trainer(build(text, {"w": w}, simulate=scheme, train=train), weights={"w": w})
    for _ in range(3):
        trainer.accumulate(x=x, probe=probe)
        trainer.update()
    trained = trainer.parameters["weights/w"].read()
    assert abs(trained - w).min() > 0.2
    deployed = build(text, {"w": trained}, quantize=scheme, flags=flags)
    # Unit vectors read one weight at a time.
    units = [{"x": x, "probe": p} for p in np.eye(3, dtype=F32) for x in np.eye(40, dtype=F32)]
    simulated = [trainer.evaluate(unit)[0] for unit in units]
    assert simulated == [float(deployed(unit)) for unit in units]
    assert len(set(simulated)) <= 16 * 6


# Data


def test_text_is_cut_into_windows_that_a_pass_visits_once(tiny, data):
    windows, tokens = (
        read_windows(Checkpoint(tiny), data, CONTEXT),
        make_tokenizer().encode(TEXT[:-1]),
    )
    assert np.concatenate([each.tokens for each in windows]).tolist() == tokens[:-1]
    assert np.concatenate([each.targets for each in windows]).tolist() == tokens[1:]
    first, second = (choose_batch(range(50), step, 50, seed=0) for step in (0, 1))
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def test_the_data_and_the_scheme_are_shown_before_the_first_step(tiny, tmp_path, capfd):
    chats = [
        [("user", question), ("assistant", "Yo")] for question in ("Where to? " * 4, "Hi", "Oh")
    ]
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in chats]
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(json.dumps({"id": 1, "messages": chat}) for chat in chats))
    too_long, short, _ = (len(make_tokenizer().apply_chat_template(x).input_ids) - 1 for x in chats)
    arguments = f"finetune {tiny} --data {path} -o {tmp_path}/run --context 32 --json".split()
    capfd.readouterr()
    assert command_line.main(arguments) == 0
    out, err = capfd.readouterr()
    assert len(json.loads(out)["history"]) == 2
    notes = err.partition("Step 0")[0]
    assert err.count("Scheme:") == notes.count("Scheme: q6_k") == 1
    assert f"3 records, read as chats; {2 * short} tokens and 8 targets" in notes
    assert "[user] Hi</s> [assistant]⟦ Yo</s>⟧\n" in notes and "Not used: the field 'id'" in notes
    assert re.search(f"warning: .*1 of 3 records does not fit.*--context {too_long}", notes)
    stored = read_stored_run(tmp_path / "run")
    assert (stored.version, stored.settings["quantize"]) == (2, "q6_k")


def test_a_bad_record_leaves_no_folder(tiny, tmp_path, refuse):
    path = tmp_path / "data.jsonl"
    path.write_text('{"text": "good"}\n\n{"text": 1}')
    refuse(
        "data.jsonl, line 3: 'text' must", "finetune", tiny, "--data", path, "-o", tmp_path / "o"
    )
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data=absent.txt"], "No such file"),
        (["--data", os.devnull], "no token to learn from"),
        (["--steps=0"], "steps must be"),
        (["--learning-rate=nan"], "learning_rate must be"),
        (["--dropout=1"], "dropout must be"),
        (["--save-every=0"], "save_every must be"),
        (["--method=qat", "--restart=2"], "qat has none"),
        (["--method=qat", "--activations=int8"], "qat needs float activations"),
        (["--context=129"], "only 128 positions"),
        (["--quantize=int5"], "invalid scheme"),
        (["--layers=absent"], "'absent' matches no layer"),
        (["--layers=q_proj, dropout=2"], "matches no layer"),
        pytest.param(["--layers=lm_head", "--restart=2"], "tied to", marks=pytest.mark.full),
    ],
)
def test_bad_flags(tiny, data, tmp_path, refuse, flags, cause):
    usual = "--data", data, "-o", tmp_path, f"--context={CONTEXT}", "--quantize=q4_0"
    refuse(cause, "finetune", tiny, *usual, *flags)
    assert not list(tmp_path.iterdir())


# Real models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.full
@pytest.mark.skipif(not WIKITEXT.is_dir(), reason="WikiText-2 is not beside the checkout")
def test_smollm2_learns_as_with_peft(tmp_path):
    text, unseen = WIKITEXT / "wikitext2-valid-unk.txt", WIKITEXT / "wikitext2-test.txt"
    checkpoint, recipe = open_checkpoint(SMOL), Recipe(steps=50, warmup=5)
    history = finetune(SMOL, text, tmp_path, recipe, Q4_0, held_out=unseen).history
    before, after = (math.exp(history[index].held_out_loss) for index in (0, -1))
    model = add_our_first_adapters(checkpoint, recipe)
    expected = train_in_pytorch(model, read_windows(checkpoint, text, 256), recipe)
    worst = abs(list_steps(history)[:, 0] / expected[:, 0] - 1).max()
    print(f"perplexity from {before:.2f} to {after:.2f}; losses within {worst:.2g} of PEFT's")
    assert after < before and worst < 0.01

    loaded = peft.PeftModel.from_pretrained(load_dequantized(checkpoint.folder), tmp_path)
    model.save_pretrained(tmp_path / "theirs")
    ours = LanguageModel(SMOL, CompileOptions("q4_0", activations="float"))
    tokens = read_windows(checkpoint, unseen, 100)[0].tokens.tolist()
    for folder, reference in (tmp_path, loaded), (tmp_path / "theirs", model):
        logits = ours.make_decoder(128, quant_peft.Adapter.load(folder)).feed(tokens)
        assert_close(logits, compute_logits(reference, tokens)[-1], 1e-4)


@pytest.mark.full
def test_the_examples_in_the_manual(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT * 20)
    examples = re.findall(
        r"```(sh|python)\n(.*?)```", (ROOT / "docs/finetune.md").read_text(), re.S
    )
    preamble = f'set -e; quant-peft() {{ "{sys.executable}" -m quant_peft "$@"; }}\n'
    for language, code in examples:
        command = (
            ["bash", "-c", preamble + code] if language == "sh" else [sys.executable, "-c", code]
        )
        assert subprocess.check_output(command, cwd=tmp_path).strip()
