"""DoRA, saved modules, and adapters on tables: run, merged and trained, against the real PEFT."""

import dataclasses

import numpy as np
import peft
import pytest
import torch

import quant_peft
from helpers import tiny_llama
from helpers.reference import assert_close
from helpers.tiny_llama import compute_logits, load_dequantized, load_float
from quant_peft.language import Checkpoint, CompileOptions, LanguageModel
from quant_peft.training import Adapter
from quant_peft.training.windows import choose_batch, hold_out, read_windows

tiny = tiny_llama.tiny
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = [0, 40, 7, 93, 12, 12, 55]
KINDS = {
    "dora and tables": {"target_modules": ["embed_tokens", "v_proj", "lm_head"], "use_dora": True},
    "saved": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["lm_head", "up_proj", "model.norm"],
    },
    "saved table": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    "changed table": {"target_modules": ["embed_tokens", "o_proj"]},
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(x, marks=[pytest.mark.full] * x.endswith("table")) for x in KINDS],
)
def saved(request, tiny, tmp_path_factory):
    """With PEFT's defaults, by which it saves an adapted table too."""
    torch.manual_seed(0)
    base, folder = load_float(tiny), tmp_path_factory.mktemp("adapter")
    if request.param == "changed table":
        base.lm_head.weight.data += 0.1 * torch.randn_like(base.lm_head.weight)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **KINDS[request.param]))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return folder, compute_logits(model.eval(), TOKENS)


def test_it_runs_is_saved_again_and_is_merged(tiny, saved, tmp_path):
    folder, expected = saved
    adapter = Adapter.load(folder)
    decoder = LanguageModel(tiny, CompileOptions("none")).make_decoder(128, adapter)
    assert_close(decoder.feed(TOKENS), expected[-1])
    adapter.save(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(load_float(tiny), tmp_path / "again")
    assert_close(compute_logits(again, TOKENS), expected)
    quant_peft.merge(tiny, folder, tmp_path / "merged", quantize="none")
    assert_close(compute_logits(load_float(tmp_path / "merged"), TOKENS), expected)
    with pytest.raises(quant_peft.Error, match="layout cannot hold"):
        adapter.save(tmp_path / "gemma", "gemma")


@pytest.mark.full
def test_a_merge_for_a_scheme_is_judged(tiny, saved, tmp_path):
    assert quant_peft.merge(tiny, saved[0], tmp_path / "merged", quantize="q8_0").kept > 0.9


@pytest.mark.parametrize(
    "changes",
    [
        {
            "dora": True,
            "layers": ["embed_tokens", "v_proj", "down_proj"],
            "modules_to_save": ["model.norm"],
        },
        pytest.param({"modules_to_save": ["lm_head", "embed_tokens"]}, marks=pytest.mark.full),
        pytest.param(
            {"layers": ["lm_head"], "modules_to_save": ["embed_tokens"]}, marks=pytest.mark.full
        ),
    ],
    ids=str,
)
@pytest.mark.full
def test_training_follows_peft(tiny, tmp_path, changes):
    (data := tmp_path / "data.txt").write_text("".join(f"Line {n} says hello.\n" for n in range(9)))
    recipe = quant_peft.Recipe(rank=2, batch=2, context=16, steps=1, schedule="constant", **changes)
    options = CompileOptions("q4_0", activations="float")
    # A rate this small leaves the first values, from which PEFT then starts.
    first = dataclasses.replace(recipe, learning_rate=1e-30)
    quant_peft.finetune(tiny, data, tmp_path / "first", first, options)
    recipe = dataclasses.replace(recipe, learning_rate=0.01, steps=4)
    history = quant_peft.finetune(tiny, data, tmp_path / "run", recipe, options).history

    def compute_loss(model, windows):
        logits = [model(input_ids=torch.tensor(each.tokens)[None]).logits[0] for each in windows]
        targets = torch.tensor(np.concatenate([each.targets for each in windows])).long()
        return torch.nn.functional.cross_entropy(torch.cat(logits), targets)

    model = peft.PeftModel.from_pretrained(
        load_dequantized(tiny), tmp_path / "first", is_trainable=True
    )
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 0.01, weight_decay=0)
    windows, held_out = hold_out(read_windows(Checkpoint(tiny), data, 16), 16)
    for step, record in enumerate(history[1:]):
        (loss := compute_loss(model, choose_batch(windows, step, 2, 0))).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1)
        assert (record.loss, record.gradient_norm) == pytest.approx(
            (loss.item(), norm.item()), 1e-3
        )
        optimizer.step()
        optimizer.zero_grad()
    loaded = peft.PeftModel.from_pretrained(load_dequantized(tiny), tmp_path / "run")
    assert history[-1].held_out_loss == pytest.approx(compute_loss(loaded, held_out).item(), 1e-5)
    decoder = LanguageModel(tiny, options).make_decoder(128, Adapter.load(tmp_path / "run"))
    assert_close(decoder.feed(TOKENS), compute_logits(loaded, TOKENS)[-1])
