"""Models on the hub, which a server on this machine stands in for."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from helpers import command_line
from helpers.command_line import MESSAGES, make_tokenizer
from quant_peft.language import LanguageModel

tiny, run, refuse = command_line.tiny, command_line.run, command_line.refuse
NAME, COMMIT = "someone/tiny", "0" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        """The status, the body and the code of an error."""
        path, files = self.path.partition("?")[0], self.server.files
        if "/tree/" in path:
            entries = ({"type": "file", "path": k, "size": len(v)} for k, v in files.items())
            return 200, json.dumps([each | {"oid": COMMIT} for each in entries]).encode(), ""
        if path.startswith("/api/"):
            return 200, json.dumps({"id": NAME, "sha": COMMIT}).encode(), ""
        if "gated" in path:
            return 403, b"", "GatedRepo"
        content = files.get(path.split("/", 5)[-1])
        return (404, b"", "EntryNotFound") if content is None else (200, content, "")

    def do_HEAD(self):
        status, body, error = self.answer()
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny.iterdir()}
        server.files |= {"pytorch_model.bin": b"pickle", "onnx/config.json": b"{}"}
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download_the_weights(hub):
    for file in hub.files:
        if file.startswith(("config", "model")):
            hf_hub_download(NAME, file)


def test_missing_files_are_fetched(hub, tiny):
    download_the_weights(hub)
    expected = make_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True)
    model = LanguageModel(NAME)
    assert model.encode(MESSAGES) == expected["input_ids"]
    assert model.checkpoint.source == (NAME, COMMIT)
    folder = model.checkpoint.folder
    for lost in folder / "chat_template.jinja", model.checkpoint.weight_files[0]:
        lost.resolve().unlink()
        lost.unlink()
        assert LanguageModel(NAME).encode(MESSAGES) == expected["input_ids"]
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tiny))


def test_without_a_connection_a_missing_template_is_not_silent(hub, monkeypatch):
    download_the_weights(hub)
    for file in "tokenizer.json", "tokenizer_config.json":
        hf_hub_download(NAME, file)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        for _ in range(2):
            with pytest.warns(UserWarning, match="no chat template, and the hub cannot be reached"):
                assert not LanguageModel(NAME).has_chat_template
    assert LanguageModel(NAME).has_chat_template


def test_what_cannot_be_compiled_is_refused_before_its_weights_come(hub, refuse, tmp_path):
    config = json.loads(hub.files["config.json"]) | {"layer_types": ["indexed_attention"]}
    hub.files["config.json"] = json.dumps(config).encode()
    hub.files["gptq_model-4bit.safetensors"] = b"weights"
    refuse("a 'llama' model: it has layers of the type indexed_attention", "generate", NAME)
    assert [*tmp_path.rglob("config.json")] and not [*tmp_path.rglob("*.safetensors")]


def test_a_gated_repository(hub, refuse):
    refuse("gated repository; ask for access .*hf auth login", "generate", "a/gated")


def test_a_cached_model_needs_neither_torch_nor_a_connection(hub, run):
    expected = run("generate", NAME, "--seed=0")
    code = f"""if True:
        import os, sys
        network = "socket.getaddrinfo", "socket.connect"
        sys.addaudithook(lambda event, _: event in network and os._exit(7))
        from quant_peft.cli import main
        assert main(["generate", "{NAME}", "--seed=0"]) == 0
        assert not {{"torch", "transformers", "jax"}} & sys.modules.keys()"""
    done = subprocess.run([sys.executable, "-c", code], input=b"", capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, expected), done.stderr
    assert re.search(rb"\nPrompt: .* per second\nGenerated: .* per second\n", done.stderr)
