"""Embeddings from a compiled sentence-transformers model."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from helpers.environment import ROOT
from quant_peft.errors import Error, MissingExtraError
from quant_peft.in_transformers.engine import Engine
from quant_peft.serving.embedding import Encoder, is_encoder

pytestmark = pytest.mark.full

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A cat sleeps.",
    "word " * 254,
    "No",
    "Grüße aus Köln, where dogs run in the park for most of the day.",
    "pictures/cat.png",
]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "python"), os.environ.get("PYTHONPATH", "")])
}


def load_reference(model, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu", **options)


@pytest.fixture(scope="module")
def reference():
    return load_reference(MINILM)


@pytest.fixture(scope="module")
def encoder():
    return Encoder(MINILM, None, None, 1)


@pytest.fixture
def saved(reference, tmp_path):
    """With a default prompt, which pooling leaves out, and a layer after the pooling."""
    from sentence_transformers.base.modules import Dense

    model = load_reference(MINILM, prompts={"query": "query: "}, default_prompt_name="query")
    model[1].include_prompt = False
    model.append(Dense(384, 16))
    model.save(str(tmp_path / "model"), create_model_card=False)
    return tmp_path / "model"


def test_embeddings_are_those_of_sentence_transformers(encoder, reference):
    texts = TEXTS * 3  # More than one batch.
    embeddings, count = encoder.encode(texts)
    assert (encoder.name, encoder.dimensions, embeddings.dtype) == (MINILM, 384, np.float32)
    np.testing.assert_allclose(embeddings, reference.encode(texts), atol=1e-5)
    assert count == sum(map(len, reference.tokenizer(texts)["input_ids"]))


def test_token_ids_are_taken_as_they_are(encoder, reference):
    ids = reference.tokenizer(TEXTS)["input_ids"]
    embeddings, count = encoder.encode(ids)
    np.testing.assert_allclose(embeddings, reference.encode(TEXTS), atol=1e-5)
    assert count == sum(map(len, ids))


def test_no_request_waits_for_the_compiler(encoder, monkeypatch):
    monkeypatch.delattr(Engine, "_compile")
    for inputs in ["No"], TEXTS, [[7]], [[7], [8]], [[7] * 256]:
        assert encoder.encode(inputs)[0].shape == (len(inputs), 384)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([], "there is no input"),
        (["Hi", ""], "input 1 is empty"),
        ([[]], "input 0 is empty"),
        ([[7, 30522]], "30522 is none of the model's token ids, which are 0 to 30521"),
        ([[-1]], "-1 is none of"),
        (["Hi", "word " * 255], "input 1 has 257 tokens, and the model takes from 1 to 256"),
        ([[7] * 257], "input 0 has 257 tokens"),
        (["\ud800"], "not valid UTF-8"),
    ],
)
def test_bad_input_is_refused(encoder, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        encoder.encode(inputs)


def test_a_named_scheme_applies(reference):
    embeddings, _ = Encoder(MINILM, None, "int8", 1).encode(TEXTS)
    assert 0.99 < (embeddings * reference.encode(TEXTS)).sum(1).min() < 1 - 1e-6


def test_a_folders_prompt_and_further_layers_apply(saved):
    assert is_encoder(str(saved), None)
    encoder, texts = Encoder(str(saved), None, None, 1), TEXTS[2:]
    assert encoder.dimensions == 16
    expected = load_reference(saved).encode(texts)
    np.testing.assert_allclose(encoder.encode(texts)[0], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["mpnet", "xlm-roberta"])
def test_a_model_that_counts_its_positions_is_compiled_once(kind, reference, tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=30522, num_hidden_layers=1, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    reference.tokenizer.save_pretrained(tmp_path)
    (model := load_reference(tmp_path)).save(str(tmp_path / "model"), create_model_card=False)
    encoder = Encoder(str(tmp_path / "model"), None, None, 1)
    monkeypatch.delattr(Engine, "_compile")
    for texts in TEXTS, ["No"]:
        np.testing.assert_allclose(encoder.encode(texts)[0], model.encode(texts), atol=1e-5)
    assert encoder.encode([[7]])[1] == 1


def test_neither_pickles_nor_a_models_own_code_are_loaded(saved, tmp_path):
    pickled = shutil.copytree(saved, tmp_path / "pickled")
    (weights,) = pickled.glob("*_Dense/model.safetensors")
    torch.save({}, weights.with_name("pytorch_model.bin"))
    weights.unlink()
    with pytest.raises(Error, match="is a pickle, which is never read"):
        Encoder(str(pickled), None, None, 1)

    modules = json.loads((saved / "modules.json").read_text())
    modules[-1]["type"] = "own_code.Layer"
    (saved / "modules.json").write_text(json.dumps(modules))
    (saved / "own_code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(Error, match="third-party code"):
        Encoder(str(saved), None, None, 1)
    assert not (tmp_path / "ran").exists()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(MissingExtraError, match=r"pip install .* sentence-transformers"):
        Encoder(MINILM, None, None, 1)


def test_cached_models_are_told_apart_without_pytorch_or_the_hub(encoder, tmp_path):
    from quant_peft.language import open_checkpoint

    ordinary = "HuggingFaceTB/SmolLM2-135M-Instruct"
    open_checkpoint(ordinary)
    script = """
import sys
from quant_peft.serving.embedding import is_encoder

def refuse_network(event, _):
    if event in ("socket.getaddrinfo", "socket.connect"):
        sys.exit(event)

sys.addaudithook(refuse_network)
print([is_encoder(model, None) for model in sys.argv[1:]], "torch" in sys.modules)
"""
    models = MINILM, ordinary, tmp_path, "model.qpf", "owner/name/model.gguf"
    command = [sys.executable, "-c", script, *models]
    shown = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    assert shown == "[True, False, False, False, False] False\n"


def read_json_object(stream):
    text = ""
    for line in stream:
        text += line
        if line.rstrip().endswith("}") and not line.startswith(" "):
            return json.loads(text)
    raise AssertionError(f"the server ended after printing {text!r}")


def test_the_openai_client_gets_embeddings(reference):
    import openai

    command = [sys.executable, "-m", "quant_peft", "serve", MINILM, "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT, text=True) as server:
        try:
            url = read_json_object(server.stdout)["url"]
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
            (model,) = (each.id for each in client.models.list())
            ids, expected = reference.tokenizer(TEXTS)["input_ids"], reference.encode(TEXTS)
            for options in {"input": TEXTS}, {"input": ids, "encoding_format": "float"}:
                answer = client.embeddings.create(model=model, **options)
                np.testing.assert_allclose([x.embedding for x in answer.data], expected, atol=1e-5)
                assert answer.usage.prompt_tokens == sum(map(len, ids))
            with pytest.raises(openai.BadRequestError, match="has 302 tokens"):
                client.embeddings.create(model=model, input="word " * 300)
        finally:
            server.terminate()
    assert server.returncode == 0
