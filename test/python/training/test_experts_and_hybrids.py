"""Fine-tuning models with experts or recurrent layers, against the real PEFT."""

import dataclasses
import json

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import quant_peft
from helpers import tiny_llama
from helpers.command_line import make_tokenizer
from helpers.reference import assert_close
from helpers.tiny_configs import save_tiny
from helpers.tiny_llama import compute_logits, load_float
from quant_peft.checkpoints.layers import Layer
from quant_peft.language import Checkpoint, CompileOptions, LanguageModel, Sampling, open_checkpoint
from quant_peft.query.rules import write_patterns
from quant_peft.training import Adapter
from quant_peft.training.compilation import compile_training
from quant_peft.training.memory import should_recompute
from quant_peft.training.windows import choose_batch, hold_out, read_windows

tiny = tiny_llama.tiny
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = [0, 40, 7, 93, 12, 12, 55]
FLOAT = CompileOptions("none", activations="float")
RECIPE = quant_peft.Recipe(
    rank=2, batch=3, context=16, steps=3, schedule="constant", learning_rate=0.01
)


@pytest.fixture(scope="module")
def make(tiny, tmp_path_factory):
    """Gives the folder of a model of some kind. `tiny` sets up the cache."""
    root, tokenizer = tmp_path_factory.mktemp("models"), make_tokenizer()

    def make(kind):
        if not (root / kind).exists():
            save_tiny(root / kind, kind, vocab_size=len(tokenizer))
            tokenizer.save_pretrained(root / kind)
        return root / kind

    return make


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Records of several lengths, which a step packs together."""
    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    path.write_text("".join(json.dumps({"text": f"{n} hello"[: 2 + n]}) + "\n" for n in range(12)))
    return path


def compute_loss(model, windows):
    logits = [model(input_ids=torch.tensor(each.tokens)[None]).logits[0] for each in windows]
    targets = torch.tensor(np.concatenate([each.targets for each in windows])).long()
    return torch.nn.functional.cross_entropy(torch.cat(logits), targets)


def load_adapted(base, adapter, **options):
    return peft.PeftModel.from_pretrained(load_float(base), adapter, **options)


def shake(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model.eval()


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "stacks"),
    [("granitemoe", 4), ("gpt_oss", 4), ("granitemoehybrid", 4), ("lfm2", 0), ("qwen3_5_text", 0)],
)
def test_training_on_packed_records_follows_peft(make, data, tmp_path, kind, stacks):
    base = make(kind)
    quant_peft.finetune(base, data, tmp_path / "first", dataclasses.replace(RECIPE, steps=1), FLOAT)
    first = Adapter.load(tmp_path / "first")
    assert sum(each.a.ndim == 3 for each in first.layers.values()) == stacks
    # While b is zero, a has no gradient, so the first step has left it as it was drawn.
    layers = {name: dataclasses.replace(x, b=0 * x.b) for name, x in first.layers.items()}
    Adapter(layers).save(tmp_path / "start")
    history = quant_peft.finetune(base, data, tmp_path / "first", RECIPE, FLOAT).history
    program = quant_peft.load(compile_training(Checkpoint(base), FLOAT, RECIPE).path)
    assert "positions" in [each.name for each in program["accumulate"].inputs]

    model = load_adapted(base, tmp_path / "start", is_trainable=True).eval()
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, RECIPE.learning_rate, weight_decay=0)
    windows, held_out = hold_out(read_windows(Checkpoint(base), data, 16), 16)
    for step, record in enumerate(history[1:]):
        (loss := compute_loss(model, choose_batch(windows, step, RECIPE.batch, 0))).backward()
        expected = loss.item(), torch.nn.utils.clip_grad_norm_(parameters, 1).item()
        assert (record.loss, record.gradient_norm) == pytest.approx(expected, 1e-3)
        optimizer.step()
        optimizer.zero_grad()
    loaded = load_adapted(base, tmp_path / "first")
    assert history[-1].held_out_loss == pytest.approx(compute_loss(loaded, held_out).item(), 1e-5)


def test_routers_get_no_adapter_by_default_nor_experts_with_dora():
    layers = [Layer(f"mlp.{name}", "", 1, 8, 8, False, []) for name in ("router.proj", "gate_proj")]
    layers.append(Layer("mlp.experts.down_proj", "", 2, 8, 8, False, [], experts=4))
    for dora, count in (False, 3), (True, 2):
        chosen = quant_peft.Recipe(dora=dora).to_arguments(layers)["lora"]["layers"]
        assert chosen == write_patterns(layer.name for layer in layers[1:count])


def test_the_estimate_of_memory_counts_each_chosen_expert():
    stack = Layer("experts.down_proj", "", 2, 1024, 1024, False, [], experts=32, rows_per_token=8)
    assert should_recompute([stack], 20_000)
    assert not should_recompute([dataclasses.replace(stack, rows_per_token=1)], 20_000)


def check_everywhere(base, folder, expected, scratch):
    """The adapter in `folder` runs, is saved again in both layouts, and is merged."""
    adapter = Adapter.load(folder)
    assert_close(LanguageModel(base, FLOAT).make_decoder(128, adapter).feed(TOKENS), expected[-1])
    adapter.save(scratch / "gemma", "gemma")
    for each in adapter, Adapter.load(scratch / "gemma"):
        each.save(scratch / "again")
        assert_close(compute_logits(load_adapted(base, scratch / "again"), TOKENS), expected)
    quant_peft.merge(base, folder, scratch / "merged", quantize="none")
    assert_close(compute_logits(load_float(scratch / "merged"), TOKENS), expected)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        # PEFT takes this to include the experts and the routers.
        ("qwen3_moe", {"target_modules": "all-linear"}),
        pytest.param(
            "gpt_oss",
            {"target_parameters": ["0.mlp.experts.gate_up_proj", "experts.down_proj"]},
            marks=pytest.mark.full,
        ),
        pytest.param(
            "granitemoe",
            {"target_parameters": ["down_proj", "gate_up_proj"], "rank_pattern": {"down_proj": 3}},
            marks=pytest.mark.full,
        ),
    ],
)
def test_what_peft_writes_runs_and_is_merged(make, tmp_path, kind, targets):
    config = peft.LoraConfig(r=2, **{"target_modules": [], **targets})
    model = shake(peft.get_peft_model(load_float(make(kind)), config))
    model.save_pretrained(tmp_path / "adapter")
    check_everywhere(make(kind), tmp_path / "adapter", compute_logits(model, TOKENS), tmp_path)


@pytest.mark.full
def test_an_adapter_from_when_each_expert_was_a_module(make, tmp_path):
    base, rng, tensors = make("mixtral"), np.random.default_rng(0), {}
    for key, weight in safetensors.numpy.load_file(base / "model.safetensors").items():
        if "block_sparse_moe" in key:
            name = f"base_model.model.{key.removesuffix('.weight')}"
            tensors[f"{name}.lora_A.weight"] = rng.random((2, weight.shape[1]), "f4") / 5 - 0.1
            tensors[f"{name}.lora_B.weight"] = rng.random((weight.shape[0], 2), "f4") / 5 - 0.1
    folder = tmp_path / "adapter"
    peft.LoraConfig(r=2, target_modules=["gate", "w1", "w2", "w3"]).save_pretrained(folder)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    check_everywhere(base, folder, compute_logits(load_adapted(base, folder), TOKENS), tmp_path)

    for lacking, cause in (".experts.1.", "in all experts"), (".w3.", "both halves"):
        rest = {name: x for name, x in tensors.items() if lacking not in name}
        safetensors.numpy.save_file(rest, folder / "adapter_model.safetensors")
        with pytest.raises(quant_peft.Error, match=cause):
            Adapter.load(folder)


@pytest.mark.full
@pytest.mark.parametrize("changes", [{"method": "qat"}, {"restart": 2}], ids=str)
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_methods_that_write_a_model_train_the_experts(make, data, tmp_path, kind, changes):
    base, recipe = make(kind), dataclasses.replace(RECIPE, **changes)
    history = quant_peft.finetune(
        base, data, tmp_path, recipe, CompileOptions("q8_0", "none", activations="float")
    ).history
    before, after = load_float(base), load_float(tmp_path)
    changed = [x for x, own in after.named_parameters() if not own.equal(before.get_parameter(x))]
    assert {x.rpartition(".")[2] for x in changed if ".mlp." in x} == {"gate_up_proj", "down_proj"}
    held_out = hold_out(read_windows(Checkpoint(base), data, 16), 16)[1]
    assert history[-1].held_out_loss == pytest.approx(compute_loss(after, held_out).item(), 0.01)


@pytest.mark.full
def test_a_compiled_module_saves_what_peft_loads(make, tmp_path):
    base, tokens = make("qwen3_moe"), torch.tensor([TOKENS] * 2)
    model = shake(quant_peft.compile(load_float(base), {"input_ids": tokens}, lora={"rank": 2}))
    model.save_pretrained(tmp_path)
    assert sum(each.a.ndim == 3 for each in Adapter.load(tmp_path).layers.values()) == 4
    loaded = load_adapted(base, tmp_path, is_trainable=True)
    found = []
    for each in model, loaded:
        (loss := each(input_ids=tokens, labels=tokens).loss).backward()
        found.append((loss.item(), torch.nn.utils.clip_grad_norm_(each.parameters(), 1).item()))
    assert found[0] == pytest.approx(found[1], 1e-4)


GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.full
def test_granite_matches_transformers_in_float():
    checkpoint = open_checkpoint(GRANITE)
    tokens = transformers.AutoTokenizer.from_pretrained(GRANITE).encode(
        "A mixture of experts reads few of its weights."
    )
    expected = compute_logits(load_float(checkpoint.folder), tokens)
    decoder = LanguageModel(GRANITE, FLOAT).make_decoder(64)
    for end in len(tokens) - 1, len(tokens):
        assert_close(decoder.feed(tokens[decoder.position : end]), expected[end - 1], 1e-4)


@pytest.mark.full
def test_granite_answers_at_four_bits_and_learns(tmp_path):
    model = LanguageModel(GRANITE, CompileOptions("q4_0"))

    def ask(question, adapter=None):
        chat = [{"role": "user", "content": question}]
        return model.generate(chat, Sampling(temperature=0), tokens=24, adapter=adapter).finish()

    assert "Paris" in ask("What is the capital of France?")
    numbers = range(100, 980, 11)
    records = [{"prompt": f"Ticket {n}", "completion": f"Filed as T-{n}."} for n in numbers]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    recipe = quant_peft.Recipe(steps=20, warmup=2, learning_rate=1e-3)
    quant_peft.finetune(GRANITE, tmp_path / "data.jsonl", tmp_path / "tuned", recipe)
    assert ask("Ticket 742", Adapter.load(tmp_path / "tuned")) == "Filed as T-742."
