"""The files that earlier versions wrote still open, and mean the same. See compat/README.md."""

import platform
import shutil

import gguf
import jax
import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file

import quant_peft
from helpers.engine_models import GREEDY, check_scores
from helpers.environment import MODELS, ROOT
from helpers.reference import assert_close, fake_quantize
from helpers.scheme_reference import Scheme
from helpers.tiny_llama import compute_logits, load_dequantized, load_float
from quant_peft.language import Adapter, BatchDecoder, Checkpoint, Decoder, LanguageModel
from quant_peft.language.graphs import export_pass
from quant_peft.tensors.codes import read_weights

COMPAT = ROOT / "test/compat"
SCHEMES, TRAINING, SMALL = COMPAT / "schemes", COMPAT / "training", MODELS / "small_module"
WEIGHTS = SCHEMES / "weights.safetensors"
X = np.random.default_rng(0).standard_normal((2, 64), np.float32)
GEMMAS_SCHEMES = ["int4", "int8", "int4:channel", "int4:group=16", "int8:group=32"]
OTHER_SCHEMES = ["int4:group=32:asym:scale=f16", "int4:group=32:step=bf16", "nf4"]
OTHER_SCHEMES += ["q4_0", "q4_1", "q8_0"]

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86-64 code")


def each_file(pattern):
    paths = sorted(COMPAT.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def compile_and_load(tmp_path, model, **options):
    quant_peft.compile_files(model, tmp_path / "model.qpf", **options)
    return quant_peft.load(tmp_path / "model.qpf")


def check_small_module(model):
    """Against what gemma.peft recorded."""
    results = model(load_file(SMALL / "inputs.safetensors"))
    recorded = load_file(SMALL / "expected.safetensors")
    assert {f"int4/{name}" for name in results} == {k for k in recorded if k.startswith("int4/")}
    for name, values in results.items():
        assert_close(values, recorded[f"int4/{name}"])


def name_layer(scheme):
    return scheme.replace(":", "_").replace("=", "")


def check_schemes(model):
    results, weights = model(x=X), load_file(WEIGHTS)
    assert len(results) == len(GEMMAS_SCHEMES + OTHER_SCHEMES)
    for scheme in GEMMAS_SCHEMES + OTHER_SCHEMES:
        name = name_layer(scheme)
        if scheme in GEMMAS_SCHEMES:
            values = fake_quantize(weights[name], scheme, [0], 1)
        else:
            values = Scheme(scheme).round(weights[name], [0])
        assert_close(results[name], X @ values)


def test_packed_codes():
    stored = read_weights([SCHEMES / "packed-codes.safetensors"])
    names = [name for name in stored if not name.endswith("/blocks")]
    assert len(names) == 11
    for name in names:
        expected = gguf.dequantize(
            stored[f"{name}/blocks"], gguf.GGMLQuantizationType[name.upper()]
        )
        np.testing.assert_array_equal(stored[name].dequantize(), expected)


# Compiled models


@needs_x86
@each_file("version-*.qpf")
def test_each_format_version(path):
    check_small_module(quant_peft.load(path))


@needs_x86
@each_file("tiled/version-*.qpf")
def test_a_tiled_program(path):
    got = quant_peft.load(path)(key=np.uint32([0, 42]))
    np.testing.assert_array_equal(got, jax.random.uniform(jax.random.key(42), (20, 300)))


@needs_x86
@each_file("while/version-*.qpf")
def test_a_loop_whose_length_depends_on_data(path):
    """The steps that Collatz's rule takes to reach 1, as in OEIS A006577."""
    model = quant_peft.load(path)
    assert [model(n=np.int32(n)) for n in (1, 6, 27)] == [0, 8, 111]


@needs_x86
@each_file("schemes/version-*.qpf")
def test_compiled_schemes(path):
    check_schemes(quant_peft.load(path))


@needs_x86
@each_file("schemes/saved-*.qpf")
def test_a_model_that_python_saved(path):
    model, w = quant_peft.Compiled.load(path), load_file(WEIGHTS)["int4"]
    results = model({"a": X, "b": [X * 3]}, scale=2)
    assert_close(results["y"], 8 * X @ fake_quantize(w, "int4", [0], 1))
    first, [second] = results["rest"]
    np.testing.assert_array_equal([first, second], [X, X * 3])
    assert [layer["scheme"] for layer in model.report["layers"]] == ["int4"]
    with pytest.raises(quant_peft.Error, match="'mode' was 'sum'"):
        model({"a": X, "b": [X]}, mode="mean")


# IR and weights


@pytest.mark.parametrize("file", ["quantized.mlir", "quantized.mlirbc", "simulated.mlir"])
def test_ir_of_the_rewrite_stage(tmp_path, file):
    check_schemes(compile_and_load(tmp_path, SCHEMES / file, weights=WEIGHTS))


@each_file("schemes/codes*.safetensors")
def test_stored_codes(tmp_path, path):
    """Without the floats, from which the compiler could find the codes again; and with them."""
    check_schemes(compile_and_load(tmp_path, SCHEMES / "float.mlir", weights=path))
    rules = [f"{name_layer(each)}={each}" for each in GEMMAS_SCHEMES + OTHER_SCHEMES]
    both = WEIGHTS, path
    check_schemes(compile_and_load(tmp_path, SCHEMES / "float.mlir", weights=both, rules=rules))


def test_a_quantized_checkpoint(tmp_path):
    again = quant_peft.import_weights(COMPAT / "checkpoint/tree.safetensors", tmp_path / "codes")
    for codes in again.path, COMPAT / "checkpoint/imported.safetensors":
        check_small_module(compile_and_load(tmp_path, SMALL / "model.mlir", weights=codes))


# Language models

TOKENS = [0, 40, 7, 93, 12, 12, 55, 3, 8, 21]


@needs_x86
@each_file("language/version-*.qpf")
def test_a_language_model(path):
    model = quant_peft.load(path)
    expected = compute_logits(load_dequantized(TRAINING / "base"), TOKENS)[-1]
    assert_close(Decoder(model).feed(TOKENS), expected, 1e-4)
    batch = BatchDecoder(model)
    batch.sequences[1].feed(TOKENS[:-1])
    assert_close(batch.feed([None, TOKENS[-1]])[1], expected, 1e-4)


@needs_x86
@each_file("language/standalone-*.qpf")
def test_a_language_model_that_stands_alone(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINING / "base")
    prompt = tokenizer.encode(text := "Once upon a time")
    base, folder = load_dequantized(TRAINING / "base"), TRAINING / "run"
    model, reference = LanguageModel(path), peft.PeftModel.from_pretrained(base, folder)
    generation = model.generate(text, GREEDY, tokens=4, adapter=Adapter.load(folder), logprobs=2)
    generation.finish()
    assert generation.prompt_tokens == prompt
    check_scores(reference, generation)


def test_a_language_models_codes_and_rules(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path / "cache"))
    base, codes = Checkpoint(TRAINING / "base"), COMPAT / "language/codes.safetensors"
    source, stored = export_pass(base, len(TOKENS)).path, load_file(codes)
    reference = load_float(base.folder)
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 2:
            scale = stored[f"{name}:scale"].astype(np.float32)
            step = 1 / scale if "embed" in name else scale
            parameter.detach().numpy()[...] = stored[f"{name}:codes"] * step
    weights = [*base.weight_files, codes]
    model = compile_and_load(tmp_path, source, weights=weights, quantize="q4_0")
    assert_close(model(tokens=np.int32(TOKENS))["logits"], compute_logits(reference, TOKENS), 1e-4)

    options = {"weights": base.weight_files, "rules_file": COMPAT / "language/budget.rules"}
    layers = quant_peft.compile_files(source, tmp_path / "m.qpf", **options)["layers"]
    schemes = {layer["layer"].rpartition("/")[2]: layer["scheme"] for layer in layers}
    assert {"lm_head": "int8", "q_proj": "q8_0", "down_proj": "q4_0"}.items() <= schemes.items()


# Training


@pytest.mark.parametrize("folder", ["run", "gemma"])
def test_an_adapter_has_the_updates_of_peft(folder):
    layers = quant_peft.Adapter.load(TRAINING / folder).layers
    expected = load_file(TRAINING / "expected.safetensors")
    assert layers.keys() == expected.keys() - {"steps"}
    for name, factors in layers.items():
        assert_close(factors.a @ factors.b * factors.scale, expected[name], 1e-3)


def test_a_run_goes_on_as_it_does_in_peft(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PEFT_CACHE", str(tmp_path / "cache"))
    recipe = quant_peft.Recipe(
        rank=2,
        alpha=3,
        steps=5,
        batch=2,
        context=16,
        learning_rate=0.01,
        warmup=1,
        weight_decay=0.1,
    )
    folder = shutil.copytree(TRAINING / "run", tmp_path / "run")
    run = quant_peft.finetune(TRAINING / "base", TRAINING / "data.txt", folder, recipe)
    assert run.resumed_at == 3
    steps = [(each.loss, each.gradient_norm, each.learning_rate) for each in run.history[1:]]
    np.testing.assert_allclose(steps, load_file(TRAINING / "expected.safetensors")["steps"], 1e-4)
