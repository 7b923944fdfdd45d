"""`export --adapter`, against PEFT and transformers' own reader of GGUF."""

import shutil

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers

import quant_peft
from helpers import command_line
from helpers.format_checks import own_cache  # noqa: F401
from helpers.format_models import save_model
from helpers.reference import assert_close
from helpers.tiny_llama import compute_logits, load_float
from quant_peft.formats import LossyExportError
from quant_peft.language import Checkpoint, CompileOptions
from quant_peft.training import Adapter, Factors
from quant_peft.training.windows import hold_out, read_windows

run, refuse = command_line.run, command_line.refuse
TOKENS = [5, 40, 7, 93, 12, 12, 55]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    # transformers ignores a GGUF file's rotary scaling.
    save_model(
        folder / "base", "llama", rope_parameters={"rope_type": "default", "rope_theta": 500}
    )
    (folder / "data.txt").write_text("the cat sat on the mat. " * 30)
    recipe = quant_peft.Recipe(rank=2, steps=20, context=32, learning_rate=0.01)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_PEFT_CACHE", str(folder / "cache"))
        quant_peft.finetune(
            folder / "base", folder / "data.txt", folder / "run", recipe, CompileOptions("none")
        )
    return folder


def load_gguf(path):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )


def compute_loss(model, tuned):
    _, windows = hold_out(read_windows(Checkpoint(tuned / "base"), tuned / "data.txt", 32), 16)
    logits = np.concatenate([compute_logits(model, each.tokens.tolist()) for each in windows])
    targets = np.concatenate([each.targets for each in windows])
    return torch.nn.functional.cross_entropy(
        torch.tensor(logits), torch.tensor(targets).long()
    ).item()


def test_the_three_losses_are_those_of_the_three_models(tuned, tmp_path, run):
    path = tmp_path / "tuned.gguf"
    losses = run("export", tuned / "base", "--adapter", tuned / "run", "-o", path, "--json")[
        "losses"
    ]
    assert "data.txt" in losses["sample"] and list(tmp_path.glob("*.gguf*")) == [path]
    adapted = peft.PeftModel.from_pretrained(load_float(tuned / "base"), tuned / "run")
    for name, model in {
        "base": load_float(tuned / "base"),
        "adapter": adapted,
        "file": load_gguf(path),
    }.items():
        assert losses[name] == pytest.approx(compute_loss(model, tuned), 1e-4)
    assert losses["file"] < losses["base"] - 0.9 * (losses["base"] - losses["adapter"])


@pytest.mark.full
def test_a_gguf_base_keeps_its_other_codes(tuned, tmp_path):
    base = quant_peft.export_model(
        tuned / "base", tmp_path / "base.gguf", "gguf", quantize="q4_0"
    ).path
    some = {name: x for name, x in Adapter.load(tuned / "run").layers.items() if "mlp" in name}
    done = quant_peft.export_model(base, tmp_path / "tuned.gguf", "gguf", adapter=Adapter(some))
    assert "adapted model" in done.losses.sample and done.losses.kept > 0.9
    before, after = (
        {x.name: x for x in gguf.GGUFReader(path).tensors} for path in (base, done.path)
    )
    assert after["blk.0.ffn_up.weight"].tensor_type.name == "Q8_0"
    np.testing.assert_array_equal(*(each["blk.0.attn_q.weight"].data for each in (before, after)))
    Adapter(some).save(tmp_path / "some")
    expected = compute_logits(
        peft.PeftModel.from_pretrained(load_gguf(base), tmp_path / "some"), TOKENS
    )
    assert_close(compute_logits(load_gguf(done.path), TOKENS), expected, 0.02)


@pytest.mark.full
def test_an_export_that_loses_the_adapter_is_refused(tuned, tmp_path):
    base = quant_peft.export_model(
        tuned / "base", tmp_path / "base.gguf", "gguf", quantize="q4_0"
    ).path
    faint = {
        name: Factors(x.a, x.b, x.scale / 300)
        for name, x in Adapter.load(tuned / "run").layers.items()
    }
    options = {"adapter": Adapter(faint), "held_out": tuned / "data.txt", "quantize": "q4_0"}
    (output := tmp_path / "tuned.gguf").write_text("older")
    with pytest.raises(
        LossyExportError, match=r"\d for the base, .* with the adapter, and .* for the exported"
    ):
        quant_peft.export_model(base, output, "gguf", **options)
    assert output.read_text() == "older" and not list(tmp_path.glob(".merged*"))
    assert quant_peft.export_model(base, output, "gguf", force=True, **options).losses.kept < 0.5


@pytest.mark.full
def test_dora_is_merged(tuned, tmp_path):
    layers = Adapter.load(tuned / "run").layers
    Adapter({name: Factors(x.a, x.b, x.scale, 1 + 0 * x.b[0]) for name, x in layers.items()}).save(
        tmp_path / "dora"
    )
    options = {"adapter": tmp_path / "dora", "held_out": tuned / "data.txt", "quantize": "none"}
    done = quant_peft.export_model(tuned / "base", tmp_path / "tuned.gguf", "gguf", **options)
    assert done.losses.file == pytest.approx(done.losses.adapter, 1e-4)
    adapted = peft.PeftModel.from_pretrained(load_float(tuned / "base"), tmp_path / "dora")
    assert_close(*(compute_logits(each, TOKENS) for each in (load_gguf(done.path), adapted)), 1e-4)


def test_an_adapter_alone(tuned, tmp_path, run):
    run("export", tuned / "run", "--adapter-only", "-o", tmp_path / "lora.gguf")
    for name in "base", "merged":
        if name == "merged":
            quant_peft.merge(tuned / "run", None, tmp_path / name, quantize="none")
        source = tuned / name if name == "base" else tmp_path / name
        quant_peft.export_model(source, tmp_path / f"{name}.gguf", "gguf", quantize="none")
    factors, base, merged = (
        {
            x.name: gguf.dequantize(x.data, x.tensor_type)
            for x in gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors
        }
        for name in ("lora", "base", "merged")
    )
    assert len(factors) == 2 * len(Adapter.load(tuned / "run").layers)
    for name in {key.rpartition(".")[0] for key in factors}:
        assert_close(
            base[name] + factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"], merged[name]
        )


@pytest.mark.full
def test_llama_cpp_applies_the_adapter(tuned, tmp_path):
    import llama_cpp

    quant_peft.export_model(tuned / "run", tmp_path / "lora.gguf", "gguf", adapter_only=True)
    load_float(tuned / "base").save_pretrained(shutil.copytree(tuned / "base", tmp_path / "wide"))
    quant_peft.export_model(tmp_path / "wide", tmp_path / "base.gguf", "gguf", quantize="none")
    peer = llama_cpp.Llama(
        str(tmp_path / "base.gguf"),
        lora_path=str(tmp_path / "lora.gguf"),
        logits_all=True,
        verbose=False,
    )
    peer.eval(TOKENS)
    expected = compute_logits(
        peft.PeftModel.from_pretrained(load_float(tuned / "base"), tuned / "run"), TOKENS
    )
    assert_close(peer.scores[: len(TOKENS)], expected, 3e-3)


def test_what_cannot_be_exported(tuned, tmp_path, refuse):
    output = "-o", tmp_path / "out.gguf"
    refuse("holds no adapter", "export", tuned / "base", "--adapter-only", *output)
    refuse("only a model with an adapter", "export", tuned / "base", "--held-out=data", *output)
    refuse(
        "is neither quantized nor judged",
        "export",
        tuned / "run",
        "--adapter-only",
        "--quantize=q4_0",
        *output,
    )
    layers = Adapter.load(tuned / "run").layers
    Adapter({name: Factors(x.a, x.b, 1, x.b[0]) for name, x in layers.items()}).save(
        tmp_path / "dora"
    )
    refuse(
        "cannot hold DoRA",
        "export",
        tuned / "base",
        "--adapter",
        tmp_path / "dora",
        "--adapter-only",
        *output,
    )
    assert not (tmp_path / "out.gguf").exists()
