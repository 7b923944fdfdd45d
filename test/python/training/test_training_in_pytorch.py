"""Compiled modules under PyTorch's optimizers and transformers' Trainer, against PEFT."""

import copy
import os
import subprocess
import sys
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn

import quant_peft
from helpers.environment import ROOT
from helpers.reference import assert_close
from helpers.tiny_llama import round_to_q4_0

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def dequantize(model, report):
    """A copy with the values that the compiled layers have."""
    twin = copy.deepcopy(model).eval()
    for name in {row["weight"] for row in report["layers"] if row["scheme"] == "q4_0"}:
        weight = twin.get_parameter(name).detach()
        weight.copy_(torch.from_numpy(round_to_q4_0(weight.flatten(1).numpy())).view_as(weight))
    return twin


def load_in_peft(base, compiled, folder):
    compiled.save_pretrained(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(
            dequantize(base, compiled.report), folder, is_trainable=True
        )


def train(model, compute_loss, steps=3):
    optimizer, losses = (
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02),
        [],
    )
    for _ in range(steps):
        (loss := compute_loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.window = nn.Embedding(20, 32), nn.Conv1d(32, 32, 3, padding=1)
        self.mix, self.norm, self.head = nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 3)
        self.drop = nn.Dropout(0.5)

    def forward(self, ids):
        x = self.window(self.table(ids).mT).mT.tanh()
        return self.head(self.norm(x + self.drop(self.mix(x).relu())))


IDS = torch.arange(35).reshape(5, 7) * 7 % 20


def tag(model, ids=IDS):
    return nn.functional.cross_entropy(model(ids).mT, ids % 3)


@pytest.mark.parametrize("dora", [False, True])
def test_any_module_trains_as_under_peft(tmp_path, dora):
    torch.manual_seed(0)
    base = Tagger()
    lora = {"rank": 2, "alpha": 4, "dora": dora, "layers": ["table", "window", "mix"]}
    options = {"quantize": "q4_0", "table": "none", "lora": lora, "trainable": ["head", "norm"]}
    model = quant_peft.compile(base, IDS[:1], **options)
    assert base.training and {"head.weight", "mix.lora.a"} < dict(model.named_parameters()).keys()
    theirs = load_in_peft(base, model, tmp_path / "first").eval()
    assert_close(*(torch.tensor(train(each, tag)).numpy() for each in (model, theirs)), 1e-4)

    expected = theirs(IDS[:2, :4]).detach().numpy()
    model.save(tmp_path / "model.qpf")
    again = load_in_peft(base, model, tmp_path / "last"), quant_peft.load(tmp_path / "model.qpf")
    for each in model, copy.deepcopy(model), *again:
        assert_close(each.eval()(IDS[:2, :4]).detach().numpy(), expected, 1e-3)


def test_a_compiled_block_trains_inside_a_module():
    torch.manual_seed(0)
    block, first, x = (
        nn.Sequential(nn.Linear(32, 32), nn.Tanh()),
        nn.Linear(8, 32),
        torch.randn(6, 8),
    )
    compiled = quant_peft.compile(block, first(x), quantize="q4_0", lora={"dropout": 0.5})
    got, expected = (
        torch.autograd.grad(each(first(x)).square().sum(), first.weight)[0].numpy()
        for each in (compiled.eval(), dequantize(block, compiled.report))
    )
    assert_close(got, expected)
    train(compiled, lambda model: model(first(x)).sum(), 1)
    assert not torch.equal(compiled.train()(first(x)), compiled(first(x)))
    assert torch.equal(compiled.eval()(first(x)), compiled(first(x)))


@pytest.mark.full
def test_peft_finds_modules_whose_names_end_alike(tmp_path):
    base = nn.Sequential(
        nn.Linear(32, 32),
        nn.Sequential(nn.Linear(32, 32), nn.ReLU()),
        nn.Sequential(nn.ReLU(), nn.Linear(32, 3)),
    )
    x, layers = torch.randn(4, 32), ["1.0.weight=4", "2.1.weight=4", "0.weight=2"]
    model = quant_peft.compile(base, x, lora={"layers": layers})
    train(model, lambda each: each(x.bfloat16()).square().sum())
    assert_close(
        *(each(x).detach().numpy() for each in (model, load_in_peft(base, model, tmp_path)))
    )


def make_classifier():
    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2, "initializer_range": 0.2}
    config = transformers.DistilBertConfig(vocab_size=20, num_labels=3, **sizes)
    return transformers.DistilBertForSequenceClassification(config), lambda ids: int(ids[0] % 3)


def make_language_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config), lambda ids: ids


def collate(records):
    def pad(name, value):
        rows = [torch.as_tensor(each[name]) for each in records]
        return nn.utils.rnn.pad_sequence(rows, True, value) if rows[0].dim() else torch.stack(rows)

    return {
        "input_ids": pad("input_ids", 0),
        "attention_mask": pad("attention_mask", 0),
        "labels": pad("labels", -100),
    }


@pytest.mark.parametrize(
    "make", [make_classifier, pytest.param(make_language_model, marks=pytest.mark.full)]
)
def test_transformers_trainer_trains_it_as_it_does_peft(tmp_path, make):
    transformers.set_seed(0)
    base, label = make()
    texts = [torch.randint(1, 20, (length,)) for length in (3, 20, 9, 17, 4, 30, 1, 8, 12)]
    records = [
        {"input_ids": x, "attention_mask": torch.ones_like(x), "labels": label(x), "note": "unused"}
        for x in texts
    ]
    options = {"quantize": "q4_0", "table": "none", "lora": {"rank": 2}}
    model = quant_peft.compile(base, collate(records[:2]), **options)
    theirs = load_in_peft(base, model, tmp_path / "first")
    for module in theirs.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0

    def run(each):
        # transformers sums a classifier's accumulated losses, where it should average them.
        accumulated = 1 if make is make_classifier else 2
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulated}
        settings |= {"num_train_epochs": 2, "learning_rate": 0.01, "logging_steps": 1}
        settings["gradient_checkpointing"] = each is model
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
            label_names=["labels"] if each is theirs else None,
            **settings,
        )
        trainer = transformers.Trainer(each, arguments, collate, records)
        trainer.train()
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        return torch.tensor([*losses, trainer.evaluate(records)["eval_loss"]]).numpy()

    assert_close(run(model), run(theirs), 1e-3)
    inputs = {"input_ids": texts[1][None], "attention_mask": torch.ones(1, 20, dtype=torch.long)}
    loaded = load_in_peft(base, model, tmp_path / "last").eval()
    assert_close(*(each(**inputs).logits.detach().numpy() for each in (model.eval(), loaded)), 1e-4)


WORKER = """
import sys, torch, quant_peft
folder, rank = sys.argv[1], int(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model, x = quant_peft.load(f"{folder}/model.qpf", 1), torch.load(f"{folder}/x.pt")[rank::2]
shared = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(shared.parameters(), 0.5)
for _ in range(3):
    shared(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(model.state_dict(), f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


def test_two_processes_match_one_with_twice_the_batch(tmp_path):
    torch.manual_seed(0)
    base, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)), torch.randn(8, 32)
    model = quant_peft.compile(base, x, quantize="int4", lora={"rank": 2}, trainable=["2"])
    model.save(tmp_path / "model.qpf")
    torch.save(x, tmp_path / "x.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT / "python")}
    command = sys.executable, "-c", WORKER, tmp_path
    workers = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        for name, values in torch.load(tmp_path / f"{rank}.pt").items():
            assert values.any()
            assert_close(values.numpy(), model.state_dict()[name].numpy())
