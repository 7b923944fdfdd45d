"""Adapters in files and at run time, against the real PEFT."""

import json
import shutil

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import quant_peft
from helpers import command_line, tiny_llama
from helpers.command_line import edit_json
from helpers.handwritten import F32
from helpers.peft_adapters import add_adapter
from helpers.reference import assert_close
from helpers.tiny_llama import compute_logits, load_dequantized, load_float
from quant_peft.language import Checkpoint, LanguageModel
from quant_peft.query.rules import write_patterns
from quant_peft.support import cache
from quant_peft.training import Adapter, Factors, lora_scale

tiny, run, refuse = tiny_llama.tiny, command_line.run, command_line.refuse
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")

TOKENS = [0, 40, 7, 93, 12, 12, 55]
Q_PROJ = "model.layers.0.self_attn.q_proj"
FIRST = f"base_model.model.{Q_PROJ}.lora_A.weight"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    add_adapter(load_float(tiny), folder, use_rslora=True)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def compute_ours(model, adapter):
    decoder = model.make_decoder(128, adapter)
    return np.array([decoder.feed(piece).copy() for piece in (TOKENS[:-1], TOKENS[-1:])])


# At run time


@pytest.mark.parametrize("rslora", [False, True])
def test_adapters_go_both_ways_and_share_one_compiled_model(tiny, tmp_path, rslora):
    adapted = add_adapter(load_dequantized(tiny), tmp_path / "theirs", use_rslora=rslora)
    expected = compute_logits(adapted, TOKENS)[-2:]
    model = LanguageModel(tiny, quant_peft.language.CompileOptions("q4_0", activations="float"))
    adapter = Adapter.load(tmp_path / "theirs")
    assert_close(compute_ours(model, adapter), expected)

    adapter.save(tmp_path / "gemma", "gemma")
    again = Adapter.load(tmp_path / "gemma/adapter.safetensors")
    assert_close(compute_ours(model, again), expected)
    assert len(cache.list_entries(Checkpoint(tiny).folder)) == 1

    for written in adapter, again, Adapter(adapter.layers, {"use_rslora": True}):
        written.save(tmp_path / "ours")
        loaded = peft.PeftModel.from_pretrained(load_dequantized(tiny), tmp_path / "ours")
        assert_close(compute_logits(loaded, TOKENS)[-2:], expected)

    wide = Factors(np.ones((48, 4), F32), np.ones((4, 32), F32))
    with pytest.raises(quant_peft.Error, match=rf"{Q_PROJ}.*\[48, 4\].*needs \[32, 4\]"):
        model.generate("Hi", adapter=Adapter({**adapter.layers, Q_PROJ: wide}))


FLAGS = "--raw", "--tokens=8", "--temperature=0", "--quantize=q4_0", "--activations=float", "--json"


def test_generate_with_an_adapter(tiny, saved, run):
    result = run("generate", tiny, "--adapter", saved, *FLAGS)
    adapted = peft.PeftModel.from_pretrained(load_dequantized(tiny), saved)
    logits = compute_logits(adapted, result["prompt_tokens"] + result["tokens"])
    assert result["tokens"] == logits[-9:-1].argmax(-1).tolist()
    assert run("generate", saved, *FLAGS)["tokens"] == result["tokens"]


def test_an_adapter_in_a_models_folder_is_part_of_it(tiny, copy, tmp_path, refuse):
    shutil.copytree(tiny, copy, dirs_exist_ok=True)
    edit_json(copy / "adapter_config.json", base_model_name_or_path="elsewhere")
    model = LanguageModel(copy, quant_peft.language.CompileOptions("none"))
    assert_close(compute_ours(model, None), compute_logits(load_float(copy), TOKENS)[-2:])
    cause = "would leave out the adapter .*quant-peft merge"
    refuse(cause, "compile", copy, "-o", tmp_path / "out.qpf")


def test_an_adapters_folder_brings_its_tokenizer(copy, refuse):
    tokenizer = command_line.make_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}?"
    tokenizer.save_pretrained(copy)
    expected = tokenizer.apply_chat_template(command_line.MESSAGES)["input_ids"]
    assert LanguageModel(copy).encode(command_line.MESSAGES) == expected
    edit_json(copy / "adapter_config.json", base_model_name_or_path=None)
    refuse("does not name its base model; .*--adapter", "generate", copy)


@pytest.mark.filterwarnings("ignore:.*as in PEFT")
@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ".*q_proj"},
        {"exclude_modules": ["lm_head"]},
        {"lora_alpha": 0},
        {"alpha_pattern": {"^lm_head": -2, "proj": 9, "mlp.down_proj": 0.5}},
    ],
    ids=str,
)
def test_the_config_means_what_it_does_in_peft(tiny, copy, changes):
    edit_json(copy / "adapter_config.json", **changes)
    theirs = peft.PeftModel.from_pretrained(load_float(tiny), copy).base_model.model
    updates = {
        name: module.get_delta_weight("default").detach().numpy().T
        for name, module in theirs.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    layers = Adapter.load(copy).layers
    assert layers.keys() == updates.keys()
    for name, factors in layers.items():
        assert_close(factors.a @ factors.b * factors.scale, updates[name])


def test_gemmas_layout_has_the_scale_in_the_second_factor(saved, tmp_path):
    Adapter.load(saved).save(tmp_path, "gemma")
    ours, theirs = (load_file(next(f.glob("*.safetensors"))) for f in (tmp_path, saved))
    path = "model/layers/0/self_attn/q_proj/lora"
    np.testing.assert_array_equal(ours[f"{path}/a"], theirs[FIRST].T)
    np.testing.assert_array_equal(ours[f"{path}/b"], theirs[FIRST.replace("_A", "_B")].T * 3.5)


def test_patterns_hold_names_as_text(build):
    params = {name: np.eye(2, dtype=F32) for name in ("a, {b} rank=1", "h.1.x+", "h.10.x+", "it's")}
    text = quant_peft.export(
        lambda w, x: sum(x @ each for each in w.values()), params, np.ones(2, F32)
    )
    chosen = ["a, {b} rank=1", "h.1.x+"]
    rules = [f"{pattern}=2" for pattern in write_patterns(chosen)]
    adapters = build(text, params, lora={"layers": rules}).report["adapters"]
    assert [(each["weight"], each["rank"]) for each in adapters] == [(name, 2) for name in chosen]


# Bad files


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"some_later_method": {"on": 1}}, "some_later_method"),
        ({"r": 5}, r"the rank 5, but its factors are \[4, 32\]"),
        ({"lora_alpha": "big"}, "PEFT cannot load"),
        ({"rank_pattern": {"(": 1}}, "PEFT cannot load"),
    ],
)
def test_a_config_that_would_be_computed_wrongly(tiny, copy, refuse, changes, cause):
    edit_json(copy / "adapter_config.json", **changes)
    refuse(cause, "generate", tiny, "--adapter", copy)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({FIRST: None}, f"only one of the two factors of '{Q_PROJ}'"),
        ({FIRST: np.full((4, 32), np.nan, F32)}, "is not finite"),
        ({FIRST: np.ones((4, 32), np.int8)}, "not a factor"),
        ({"base_model.model.lm_head.weight": np.ones((2, 2), F32)}, r"is \[2, 2\], and"),
        ({"base_model.model.absent.weight": np.ones(2, F32)}, "which is no parameter"),
        ({FIRST.replace("weight", "bias"): np.ones(4, F32)}, "not a LoRA factor"),
        ({FIRST: np.ones((4, 48), F32)}, rf"fit '{Q_PROJ}'.* \[48, 4\] .*needs \[32, 4\]"),
        (
            {FIRST.replace("0", "1").replace("_A", x): np.ones((4, 4), F32) for x in ("_A", "_B")},
            "'model.layers.1.self_attn.q_proj', which is no linear layer",
        ),
    ],
)
def test_tensors_that_do_not_fit(tiny, copy, refuse, tmp_path, changes, cause):
    path = copy / "adapter_model.safetensors"
    save_file({k: v for k, v in (load_file(path) | changes).items() if v is not None}, path)
    refuse(cause, "generate", tiny, "--adapter", copy)
    refuse(cause, "merge", tiny, "--adapter", copy, "-o", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [copy]


def test_a_folder_may_be_named_like_pefts_file(copy):
    first = dict(list(Adapter.load(copy).layers.items())[:1])
    Adapter(first).save(copy / "adapter_model")
    assert Adapter.load(copy / "adapter_model").layers.keys() == first.keys()


def test_files_that_are_no_adapter(tiny, copy, refuse):
    refuse("is no file, nor a folder with", "generate", tiny, "--adapter", tiny)
    Adapter.load(copy).save(copy, "gemma")
    refuse("both layouts", "generate", tiny, "--adapter", copy)
    (copy / "adapter.safetensors").unlink()
    path = copy / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    refuse("not a valid safetensors file", "generate", tiny, "--adapter", copy)
    path.rename(copy / "adapter_model.bin")
    refuse("never read", "generate", tiny, "--adapter", copy / "adapter_model.bin")


# Other models and scales


def test_scales():
    assert [lora_scale(4, 8, False), lora_scale(4, 8, True), lora_scale(4, None, False)] == [
        2,
        4,
        1,
    ]


@pytest.mark.full
def test_gpt2_whose_kernels_lie_the_other_way(tiny, tmp_path):
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    shutil.copy(tiny / "tokenizer.json", tmp_path / "base")
    options = {"target_modules": "all-linear", "fan_in_fan_out": True}
    options |= {"rank_pattern": {"c_fc": 2}, "alpha_pattern": {}}
    adapted = add_adapter(load_float(tmp_path / "base"), tmp_path / "adapter", **options)
    expected = compute_logits(adapted, TOKENS)
    model = LanguageModel(tmp_path / "base", quant_peft.language.CompileOptions("none"))
    assert_close(compute_ours(model, Adapter.load(tmp_path / "adapter")), expected[-2:])

    (tmp_path / "data.txt").write_text("Some words to learn.")
    recipe = quant_peft.Recipe(context=8)
    quant_peft.finetune(tmp_path / "base", tmp_path / "data.txt", tmp_path / "run", recipe)
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["fan_in_fan_out"]
    peft.PeftModel.from_pretrained(load_float(tmp_path / "base"), tmp_path / "run")
