"""Each row of a batch has its own adapter, against PEFT with one at a time."""

import dataclasses
import sys

import numpy as np
import pytest

import quant_peft
from helpers import command_line, engine_models
from helpers.engine_models import GREEDY, check_scores, draw, load_reference, run_together, start
from helpers.environment import emulate
from helpers.peft_adapters import add_adapter
from helpers.tiny_configs import save_tiny
from quant_peft.language import Adapter, LanguageModel

folder, run, refuse = engine_models.folder, command_line.run, command_line.refuse
full = pytest.mark.full
KINDS = {
    "wide": {"target_modules": ["q_proj", "down_proj"]},
    "other": {"target_modules": ["v_proj", "down_proj"], "r": 3, "rank_pattern": {}},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "head": {},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.fixture(scope="module")
def make(folder, tmp_path_factory):
    def make_adapter(kind):
        path = tmp_path_factory.mktemp(kind)
        reference = add_adapter(load_reference(folder), path, **KINDS[kind])
        return Adapter.load(path), reference, path

    return make_adapter


def ask(model, adapter, tokens=5):
    return model.generate(draw(0, 20), GREEDY, tokens=tokens, adapter=adapter, logprobs=2)


@pytest.mark.parametrize(
    ("kinds", "gpu", "calls"),
    [
        (("wide", "other"), None, 3 + 6),
        pytest.param(("wide", "other"), "sm_80", 3 + 6, marks=full),
        pytest.param(("dora", "head", "other"), None, 4 * 5, marks=full),
    ],
)
def test_a_batch_mixes_adapters(folder, make, monkeypatch, kinds, gpu, calls):
    emulate(monkeypatch, "sm_80")
    adapters, references, _ = zip(*map(make, kinds), strict=True)
    model = start(folder, 4, {"gpu": gpu}, drafts=False)
    model.load(adapters)
    done = run_together(model, [ask(model, adapter) for adapter in (None, *adapters)])
    for generation, reference in zip(done, (load_reference(folder), *references), strict=True):
        check_scores(reference, generation)
        assert generation.cached_tokens == 0
    assert model.read_statistics()["calls"] <= calls


@full
@pytest.mark.parametrize(("kind", "layers"), [("lfm2", "in_proj"), ("mamba", "in_proj|x_proj")])
def test_layers_between_transposes_have_slots(folder, tmp_path, kind, layers):
    save_tiny(tmp_path, kind)
    engine_models.make_tokenizer().save_pretrained(tmp_path)
    options = {"target_modules": layers.split("|"), "rank_pattern": {}, "alpha_pattern": {}}
    reference = add_adapter(load_reference(tmp_path), tmp_path / "adapter", **options)
    model, adapter = start(tmp_path, 2), Adapter.load(tmp_path / "adapter")
    model.load([adapter])
    plain, adapted = run_together(model, [ask(model, None), ask(model, adapter)])
    check_scores(load_reference(tmp_path), plain)
    check_scores(reference, adapted)
    assert "adapters/slots" in [each.name for each in plain._session.model["main"].inputs]


@full
def test_generations_of_differently_compiled_models_all_run(folder, make):
    model, (adapter, reference, _) = start(folder), make("saved")
    plain, adapted = run_together(model, [ask(model, None), ask(model, adapter)])
    check_scores(load_reference(folder), plain)
    check_scores(reference, adapted)


def test_adapters_come_and_go_while_others_run(folder, make):
    (wide, wide_reference, _), (other, other_reference, _) = make("wide"), make("other")
    model = start(folder, 4)
    model.load([wide, other])
    running = ask(model, wide, 30)
    running.submit()
    model.step()
    model.detach(wide)
    # It leaves NaN in the pages and the slot that others then get.
    layers = {name: dataclasses.replace(x, b=x.b * np.inf) for name, x in other.layers.items()}
    model.attach(broken := Adapter(layers))
    with pytest.raises(quant_peft.Error, match="not finite"):
        model.generate(draw(1, 90), adapter=broken).finish()
    model.detach(broken)
    model.attach(again := Adapter(other.layers))
    later = run_together(model, [ask(model, again), ask(model, None)])
    check_scores(wide_reference, running)
    check_scores(other_reference, later[0])
    check_scores(load_reference(folder), later[1])

    with pytest.raises(quant_peft.Error, match="'lm_head', where the model has no room"):
        model.attach(make("head")[0])
    with pytest.raises(quant_peft.Error, match="fully trained weights cannot share"):
        model.attach(make("saved")[0])


@full
def test_a_compiled_file_has_room_if_asked(folder, make, run, refuse, tmp_path):
    (adapter, reference, path), file = make("other"), tmp_path / "model.qpf"
    run("compile", folder, "--quantize=none", "-o", file)
    refuse("no room; compile .* with --adapter-rank 3", "generate", file, "--adapter", path)
    run("compile", folder, "--quantize=none", "--adapter-rank=4", "-o", file)
    model = LanguageModel(file)
    for own, expected in (adapter, reference), (None, load_reference(folder)):
        check_scores(expected, *run_together(model, [ask(model, own)]))


def test_a_plain_adapter_is_read_without_peft(folder, tmp_path, monkeypatch):
    options = KINDS["other"] | {"alpha_pattern": {}, "use_rslora": True}
    layer = add_adapter(load_reference(folder), tmp_path / "plain", **options).model.model.layers[1]
    add_adapter(load_reference(folder), tmp_path / "patterns")
    monkeypatch.setitem(sys.modules, "peft", None)
    factors = Adapter.load(tmp_path / "plain").layers
    assert len(factors) == 4
    assert {each.scale for each in factors.values()} == {layer.mlp.down_proj.scaling["default"]}
    with pytest.raises(quant_peft.MissingExtraError, match="has patterns needs peft"):
        Adapter.load(tmp_path / "patterns")
