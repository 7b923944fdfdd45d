"""A server in this process, whose engine the tests can hold still or tell what to write."""

import concurrent.futures
import contextlib
import json
import os
import signal
import socket
import threading

import numpy as np
import openai
import pytest
from servers import HELLO, PAINT, WAIT, Remote, checkpoint, read_response, wait_until  # noqa: F401

from helpers.command_line import make_tokenizer, refuse, tiny  # noqa: F401
from quant_peft.adapters.adapter import Adapter
from quant_peft.adapters.factors import Factors
from quant_peft.errors import Error
from quant_peft.language import CompileOptions, LanguageModel
from quant_peft.serving import transport
from quant_peft.serving.access import Access
from quant_peft.serving.encoder_service import EncoderService
from quant_peft.serving.language_service import LanguageService
from quant_peft.serving.listener import KEY_VARIABLE, listen
from quant_peft.serving.server import serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.

TOKENIZER = make_tokenizer()
ENDLESS = {"prompt": "a", "max_tokens": 500, "logit_bias": {TOKENIZER.eos_token_id: -100}}
COMPLETIONS = "/v1/completions"


def save_adapter(folder, seed, rank=2):
    a, b = np.random.default_rng(seed).normal(size=(2, 32, rank)).astype(np.float32)
    Adapter({"model.layers.0.self_attn.o_proj": Factors(a, b.T)}).save(folder, "gemma")


@pytest.fixture(scope="module")
def model(checkpoint):  # noqa: F811
    return LanguageModel(checkpoint, CompileOptions(quantize="none", sequences=2), threads=1)


@pytest.fixture
def run_server(model, tmp_path, monkeypatch):
    """Serves on the main thread, which gets the signals, while `act` is the client on another."""
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    save_adapter(tmp_path, 0)

    def run(act, places=8, key=None, service=None):
        listener = listen("127.0.0.1", 0, key)
        remote, acts = Remote(listener.url, key or "none"), []

        def act_and_stop():
            has_signalled = False
            try:
                has_signalled = act(remote)
            finally:
                if not has_signalled:
                    os.kill(os.getpid(), signal.SIGTERM)

        service = service or LanguageService(model, {"tuned": str(tmp_path)}, places)
        with listener.socket, concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                serve(service, listener, lambda: acts.append(pool.submit(act_and_stop)))
            finally:
                acts[0].result()

    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    yield run
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture
def holding(model, monkeypatch):
    """Within it, the engine's steps do nothing."""
    step, may_step = model.step, threading.Event()
    may_step.set()
    monkeypatch.setattr(model, "step", lambda: step() if may_step.wait(0.002) else [])

    @contextlib.contextmanager
    def hold():
        may_step.clear()
        try:
            yield
        finally:
            may_step.set()

    return hold


@pytest.fixture
def dictate(model, monkeypatch):
    """Has the model write a text, and returns the list that will hold its prompts."""
    generate = model.generate

    def set_answer(text):
        prompts = []

        def generate_text(prompt, sampling, **options):
            tokens = iter([*TOKENIZER.encode(text)[1:], TOKENIZER.eos_token_id])

            def allow_next(_, bits):
                word, bit = divmod(next(tokens), 32)
                bits[:], bits[word] = 0, 1 << bit

            prompts.append(TOKENIZER.decode(prompt))
            return generate(prompt, sampling, **options | {"mask": allow_next})

        monkeypatch.setattr(model, "generate", generate_text)
        return prompts

    return set_answer


def wait_for_generations(remote, count):
    names = "quant_peft_running", "quant_peft_waiting"
    wait_until(lambda: sum(map(remote.read_metric, names)) == count)


def count_tokens(connection):
    status, text = read_response(connection)
    assert status == 200, text
    return json.loads(text)["usage"]["completion_tokens"]


def test_a_full_queue_refuses_at_once(run_server, holding):
    def act(remote):
        with holding():
            admitted = [remote.send(COMPLETIONS, ENDLESS) for _ in range(3)]
            wait_for_generations(remote, 3)
            with pytest.raises(openai.RateLimitError, match="the queue is full"):
                remote.client.completions.create(model="tuned", prompt="a")
        assert list(map(count_tokens, admitted)) == [500] * 3
        assert count_tokens(remote.send(COMPLETIONS, ENDLESS)) == 500

    run_server(act, places=3)


def test_a_client_that_leaves_cancels_its_generations(run_server, holding):
    def act(remote):
        with holding():
            staying = remote.send(COMPLETIONS, ENDLESS)
            leaving = [
                remote.send(COMPLETIONS, ENDLESS | {"n": 2, "stream": s}) for s in (False, True)
            ]
            wait_for_generations(remote, 5)
            for connection in leaving:
                connection.close()
            wait_for_generations(remote, 1)
        assert count_tokens(staying) == 500
        assert remote.read_metric("quant_peft_requests_total", status="499") == 2

    run_server(act)


def test_a_client_that_does_not_read_holds_nobody_up(run_server, monkeypatch):
    def act(remote):
        # Megabytes of events, which are more than the sockets' buffers hold.
        body = {"messages": HELLO, "n": 8, "stream": True, "logprobs": True, "top_logprobs": 20}
        body |= {"max_tokens": 800, "logit_bias": ENDLESS["logit_bias"]}
        with contextlib.closing(remote.send("/v1/chat/completions", body)):
            wait_until(lambda: remote.read_metric("quant_peft_generated_tokens_total") == 6400)
            assert count_tokens(remote.send(COMPLETIONS, ENDLESS | {"n": 8, "max_tokens": 1})) == 8
            wait_until(lambda: remote.read_metric("quant_peft_requests_total", status="499"))

    monkeypatch.setattr(transport, "PATIENCE_SECONDS", 1)
    run_server(act)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_answers_finish(run_server, holding, number):
    def act(remote):
        body = json.dumps(ENDLESS).encode()
        with holding():
            uploading = remote.send(COMPLETIONS, body[:5], {"Content-Length": str(len(body))})
            whole, stream = (
                remote.send(COMPLETIONS, ENDLESS | {"stream": s}) for s in (False, True)
            )
            wait_for_generations(remote, 2)
            os.kill(os.getpid(), number)
            wait_until(lambda: not is_listening(remote.port))
        uploading.send(body[5:])
        assert count_tokens(whole) == count_tokens(uploading) == 500
        assert read_response(stream)[1].endswith('"length"}]}\n\ndata: [DONE]\n\n')
        return True

    run_server(act)


def test_sighup_replaces_adapters_but_not_within_an_answer(run_server, holding, tmp_path, caplog):
    body = ENDLESS | {"model": "tuned", "temperature": 0, "max_tokens": 20}

    def read_text(connection):
        return json.loads(read_response(connection)[1])["choices"][0]["text"]

    def reload(note):
        os.kill(os.getpid(), signal.SIGHUP)
        wait_until(lambda: note in caplog.text)

    def act(remote):
        old = read_text(remote.send(COMPLETIONS, body))
        with holding():
            under_way = remote.send(COMPLETIONS, body)
            wait_for_generations(remote, 1)
            save_adapter(tmp_path, 1)
            reload("Reloaded the adapter tuned")
        assert read_text(under_way) == old != (new := read_text(remote.send(COMPLETIONS, body)))
        save_adapter(tmp_path, 2, rank=8)
        reload("the adapter tuned stays as it was")
        assert read_text(remote.send(COMPLETIONS, body)) == new

    caplog.set_level("INFO", "quant_peft")
    run_server(act)


def test_failures_quote_no_prompt(run_server, model, monkeypatch, caplog):
    secret = "swordfish"

    def fail(*_, **__):
        raise KeyError(secret)

    def act(remote):
        with monkeypatch.context() as patch:
            patch.setattr(model, "generate", fail)
            status, text = remote.fetch(COMPLETIONS, {"prompt": secret})
        assert (status, json.loads(text)["error"]["type"]) == (500, "server_error")
        monkeypatch.setattr(model, "step", fail)
        with pytest.raises(openai.APIError, match="the engine has failed"):
            list(remote.client.completions.create(model="tuned", prompt=secret, stream=True))
        return True

    with pytest.raises(Error, match=r"the engine failed: see above$"):
        run_server(act)
    assert caplog.text.count("Unexpected KeyError") == 2 and secret not in caplog.text


def test_a_key_guards_all_but_the_health_check(run_server):
    def act(remote):
        assert remote.client.models.retrieve("tuned") and remote.fetch("/health")[0] == 200
        assert remote.fetch("/metrics")[0] == remote.fetch(COMPLETIONS, ENDLESS)[0] == 401
        for wrong in "Bearer ke", "Basic key", "Bearer këy":
            assert remote.fetch("/v1/models", headers={"Authorization": wrong})[0] == 401

    run_server(act, key="key")
    Access("0.0.0.0", is_local=False, key="key").check_origin({"Host": "models.example"})


def test_calls_can_be_required_of_any_model(run_server):
    def act(remote):
        def list_calls(**options):
            answer = remote.client.chat.completions.create(
                model="tuned", messages=HELLO, tools=[PAINT, WAIT], temperature=9, seed=0, **options
            )
            assert {(c.finish_reason, c.message.content) for c in answer.choices} == {
                ("tool_calls", None)
            }
            calls = (call for choice in answer.choices for call in choice.message.tool_calls)
            return {(call.function.name, call.function.arguments) for call in calls}

        paints = {("paint", '{"hue": "red"}'), ("paint", '{"hue": "blue"}')}
        required = list_calls(tool_choice="required", parallel_tool_calls=False, n=8)
        assert {("wait", "{}")} < required <= {("wait", "{}"), *paints}
        assert list_calls(tool_choice=WAIT, n=2) == {("wait", "{}")}

    run_server(act)


def test_a_streamed_answer_has_reasoning_and_calls(run_server, dictate):
    calls = [{"name": "paint", "arguments": {"hue": "red"}}, {"name": "wait", "arguments": {}}]
    tagged = "\n".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    prompts = dictate(f"<think>\nHm.\n</think>\n\nSure.\n{tagged}")

    def act(remote):
        chats, request = remote.client.chat.completions, {"model": "tuned", "tools": [PAINT, WAIT]}
        stream = chats.create(messages=HELLO, stream=True, **request)
        *deltas, last = (chunk.choices[0] for chunk in stream)
        deltas = [each.delta for each in deltas]
        assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == "Hm."
        assert "".join(each.content or "" for each in deltas) == "Sure."
        found = [call for each in deltas for call in each.tool_calls or ()]
        assert [(c.index, c.function.name) for c in found] == [(0, "paint"), (1, "wait")]
        assert last.finish_reason == "tool_calls" and '"name": "paint"' in prompts[0]

        message = (
            chats.create(messages=HELLO, parallel_tool_calls=False, **request).choices[0].message
        )
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "Painted."}
        answer = chats.create(messages=[*HELLO, message, result], tool_choice="none", **request)
        assert answer.choices[0].message.content == f"Sure.\n{tagged}"
        assert json.dumps(calls[0]) in prompts[2] and "Painted." in prompts[2]
        assert "<tools>" not in prompts[2]

    run_server(act)


class CountingEncoder:
    name, dimensions = "counter", 3

    def encode(self, inputs):
        if "" in inputs:
            raise ValueError("an input is empty")
        return np.float32([[3, 4, len(each)] for each in inputs]), sum(map(len, inputs))


def test_embeddings_come_in_each_format(run_server):
    def act(remote):
        def embed(given, **options):
            answer = remote.client.embeddings.create(model="counter", input=given, **options)
            return [each.embedding for each in answer.data], answer.usage.total_tokens

        assert embed(["a", "bc"]) == ([[3, 4, 1], [3, 4, 2]], 3)  # The client asks for base64.
        assert embed([7, 8], encoding_format="float") == ([[3, 4, 2]], 2)
        np.testing.assert_allclose(embed("abc", dimensions=2)[0], [[0.6, 0.8]], rtol=1e-6)
        for bad in {"input": ""}, {"input": []}, {"input": "a", "dimensions": 4}:
            assert remote.fetch("/v1/embeddings", bad)[0] == 400
        assert remote.fetch(COMPLETIONS, ENDLESS)[0] == 400

    run_server(act, service=EncoderService(CountingEncoder(), 1))


def test_bad_flags_fail_before_the_model_is_opened(refuse, checkpoint, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    command = "serve", tmp_path, "--port=0"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refuse("already in use", *command, "--port", taken.getsockname()[1])
    refuse("needs an API key", *command, "--host=0.0.0.0")
    refuse("needs an API key", *command, "--host=0.0.0.0", "--api-key=")
    refuse("from 0 to 65535", *command, "--port=70000")
    refuse("--sequences must be 1 or more", *command, "--sequences=0")
    refuse("must be NAME=DIR", *command, "--adapter=a")
    refuse("two adapters", *command, "--adapter=a=b", "--adapter=a=c")
    refuse(
        "has the name of the model",
        "serve",
        checkpoint,
        "--port=0",
        f"--adapter={checkpoint.name}=b",
    )
    (tmp_path / "modules.json").touch()
    refuse("is an encoder, which takes no option 'adapter'", *command, "--adapter=a=b")
