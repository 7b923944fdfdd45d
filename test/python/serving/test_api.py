"""The `openai` client against `quant-peft serve`, with a tiny model and two adapters."""

import concurrent.futures
import json
import select
import socket
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers
from servers import HELLO, PAINT, WAIT, checkpoint, serving  # noqa: F401

from helpers.command_line import MESSAGES, make_tokenizer, tiny  # noqa: F401
from helpers.peft_adapters import add_adapter
from quant_peft.adapters.adapter import Adapter
from quant_peft.language import CompileOptions, LanguageModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.

TOKENIZER = make_tokenizer()
END = TOKENIZER.eos_token_id
ADAPTERS = {
    "wide": {},
    "narrow": {"r": 2, "rank_pattern": {}, "alpha_pattern": {}, "target_modules": ["v_proj"]},
}
SECRET = "swordfish"


@pytest.fixture(scope="module")
def references(checkpoint):  # noqa: F811
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoint)

    return {str(checkpoint): load()} | {
        name: add_adapter(load(), checkpoint.parent / f"adapter-{name}", **options)
        for name, options in ADAPTERS.items()
    }


@pytest.fixture(scope="module")
def base(checkpoint):  # noqa: F811
    return str(checkpoint)


@pytest.fixture(scope="module")
def server(checkpoint, references):  # noqa: F811
    folders = {name: checkpoint.parent / f"adapter-{name}" for name in ADAPTERS}
    # This fills the cache, so that the server need not import PyTorch.
    model = LanguageModel(checkpoint, CompileOptions(quantize="none"))
    model.load(list(map(Adapter.load, folders.values())))
    flags = [f"--adapter={name}={folder}" for name, folder in folders.items()]
    with (checkpoint.parent / "server.log").open("w+") as log:
        with serving(
            checkpoint,
            "--quantize=none",
            "--threads=1",
            "--queue=16",
            "--context=128",
            *flags,
            log=log,
        ) as remote:
            yield remote
        log.seek(0)
        assert SECRET not in (text := log.read()) and "Unexpected" not in text, text


@pytest.fixture
def chat(server, base):
    def create(messages=HELLO, **options):
        usual = {"model": base, "temperature": 0}
        return server.client.chat.completions.create(messages=messages, **usual | options)

    return create


@pytest.fixture
def complete(server, base):
    def create(prompt, **options):
        usual = {"model": base, "temperature": 0, "max_tokens": 8}
        return server.client.completions.create(prompt=prompt, **usual | options)

    return create


def encode_chat(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def continue_greedily(model, prompt, count):
    ids = model.generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=END
    )
    return [token for token in ids[0, len(prompt) :].tolist() if token != END]


def compute_logprobs(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def decode(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_models_are_listed(server, base):
    assert [model.id for model in server.client.models.list()] == [base, *ADAPTERS]
    assert server.client.models.retrieve("wide").parent == base
    for name in base, base.rpartition("/")[2]:
        assert server.client.models.retrieve(name).id == base
    assert server.fetch("/health") == (200, '{"status": "ok"}')


def test_each_request_gets_its_own_adapter(chat, references):
    prompt, names = encode_chat(MESSAGES), [*references] * 3
    expected = {name: continue_greedily(model, prompt, 12) for name, model in references.items()}
    assert len({tuple(tokens) for tokens in expected.values()}) == 3
    with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: chat(MESSAGES, model=name, max_tokens=12), names))
    for name, answer in zip(names, answers, strict=True):
        (choice,), usage, count = answer.choices, answer.usage, len(expected[name])
        assert (answer.model, choice.message.content) == (name, decode(expected[name]))
        assert choice.finish_reason == ("length" if count == 12 else "stop")
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), count)


def test_a_stream_spells_the_same_answer(server, chat):
    whole = chat(max_completion_tokens=10)
    *chunks, last = chat(max_tokens=10, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert [c.finish_reason for c in choices if c.finish_reason] == ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    _, text = server.fetch("/v1/completions", {"prompt": "a", "stream": True})
    assert text.endswith("}\n\ndata: [DONE]\n\n")


def test_parts_and_the_developer_are_plain_messages(chat):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    given = [{"role": "developer", "content": "Hm"}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "One\ntwo"}]
    first, second = (chat(each, max_tokens=6, user="me", store=False) for each in (given, plain))
    assert first.choices == second.choices
    assert first.usage.prompt_tokens == len(encode_chat(plain))


def test_a_second_turn_does_not_read_the_first_again(chat):
    turns = [{"role": "user", "content": "abc " * 12}]
    first = chat(turns, max_tokens=2)
    second = chat([*turns, first.choices[0].message, *HELLO], max_tokens=2)
    assert second.usage.prompt_tokens_details.cached_tokens >= 64


def test_chat_logprobs_are_the_models(chat, references):
    tokens = (prompt := encode_chat(HELLO)) + continue_greedily(references["wide"], prompt, 4)
    expected = -np.sort(-compute_logprobs(references["wide"], tokens))[len(prompt) - 1 : -1, :3]
    options = {"model": "wide", "max_tokens": 4, "logprobs": True, "top_logprobs": 3}
    whole = chat(**options).choices[0].logprobs.content
    pieces = [chunk.choices[0].logprobs for chunk in chat(**options, stream=True)]
    for scores in whole, [score for piece in pieces if piece for score in piece.content]:
        found = [[each.logprob for each in score.top_logprobs] for score in scores]
        np.testing.assert_allclose(found, expected, atol=1e-4)
        np.testing.assert_allclose([score.logprob for score in scores], expected[:, 0], atol=1e-4)


def test_every_form_of_prompt_is_continued(complete, references, base):
    texts = ["Once upon", "a time"]
    ids = TOKENIZER(texts)["input_ids"]
    expected = [decode(each + continue_greedily(references[base], each, 8)) for each in ids]
    expected = [whole.removeprefix(text) for whole, text in zip(expected, texts, strict=True)]
    for prompts in texts, ids:
        assert complete(prompts[1]).choices[0].text == expected[1]
        answer = complete(prompts, n=2)
        assert [(c.index, c.text) for c in answer.choices] == [
            (i, expected[i // 2]) for i in range(4)
        ]
        assert answer.usage.prompt_tokens == sum(map(len, ids))
    chunks = complete(texts[0], stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0] + expected[0]


@pytest.mark.parametrize(("count", "bias"), [(0, {}), (1, {}), (1, {END: 100})])
def test_echo_scores_the_prompt(complete, references, base, count, bias):
    """lm-eval drops the last entry, so even an end token must have one."""
    ids = TOKENIZER("Grüße, " * 5)["input_ids"]
    expected = compute_logprobs(references[base], ids)[:-1]
    (choice,) = complete(ids, echo=True, logprobs=1, max_tokens=count, logit_bias=bias).choices
    scores = choice.logprobs
    assert len(scores.tokens) == len(scores.token_logprobs) == len(ids) + count
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    own, top = scores.token_logprobs[1 : len(ids)], scores.top_logprobs[1 : len(ids)]
    np.testing.assert_allclose(own, expected[range(len(own)), ids[1:]], atol=1e-4)
    np.testing.assert_allclose([max(each.values()) for each in top], expected.max(1), atol=1e-4)
    assert scores.tokens[:7] == ["<s>", " ", "G", "r", "bytes:\\xc3", "bytes:\\xbc", "bytes:\\xc3"]
    assert scores.text_offset[:7] == [0, 3, 4, 5, 6, 6, 7]


def test_settings_reach_the_sampler(complete):
    def sample(**options):
        return [choice.text for choice in complete("Once", **options).choices]

    (greedy,) = sample()
    seeded = sample(temperature=2, seed=-5, n=3)
    assert len(set(seeded)) == 3 and seeded == sample(temperature=2, seed=-5, n=3)
    assert sample(temperature=2, top_p=0) == [greedy]
    assert sample(temperature=2, extra_body={"top_k": 1}) == [greedy]
    a, b = TOKENIZER.convert_tokens_to_ids(["a", "b"])
    assert sample(logit_bias={a: 100}) == ["a" * 8]
    both = {"logit_bias": {a: 100, b: 100}, "max_tokens": 60}
    assert sample(**both, frequency_penalty=2) != sample(**both)
    (stopped,) = complete("Once", stop=[greedy[3:5], "never"]).choices
    assert (stopped.text, stopped.finish_reason) == (greedy.partition(greedy[3:5])[0], "stop")


def test_the_context_cuts_an_answer_off(complete):
    (choice,) = complete([5] * 126, max_tokens=10**30, logit_bias={END: -100}).choices
    assert choice.finish_reason == "length"


class Inner(pydantic.BaseModel):
    hue: Literal["red", "grün"]


class Outer(pydantic.BaseModel):
    inner: Inner
    is_wet: bool


def test_answers_follow_a_schema(server, chat, base):
    answer = server.client.chat.completions.parse(
        model=base, messages=HELLO, response_format=Outer, n=4, temperature=3, seed=0
    )
    assert all(isinstance(choice.message.parsed, Outer) for choice in answer.choices)
    closers = dict.fromkeys(TOKENIZER.convert_tokens_to_ids(['"', "}"]), 50)
    answer = chat(response_format={"type": "json_object"}, logit_bias=closers | {4: 20})
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_a_remote_reference_is_not_fetched(chat):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        schema = {"$ref": f"http://127.0.0.1:{bait.getsockname()[1]}/schema.json"}
        with pytest.raises(openai.BadRequestError, match="the schema is not usable"):
            chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
        assert not select.select([bait], [], [], 0)[0]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_call(arguments):
    call = {"id": "1", "function": {"name": "wait", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}
BAD_CHATS = [
    ({"messages": []}, "messages: List should have at least 1"),
    ({"messages": [{"role": "wizard", "content": SECRET}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "one is 'image_url'"),
    ({"messages": [{"role": "user", "content": SECRET * 20}]}, "maximum context length is 128"),
    ({"messages": [{"role": "user", "content": SECRET * 10**5}]}, "has 900000 characters"),
    ({"messages": HELLO * 129}, "has 129 messages"),
    (with_schema({"$ref": "#"}), "no token can come next"),
    (with_call("{"), "messages.0.tool_calls.0.function.arguments"),
    (with_call("[1]"), "messages.0.tool_calls.0.function.arguments"),
    (with_schema({"type": "strin"}), "Invalid type: strin"),
    (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    (with_schema({"$ref": "#/nowhere"}), "the schema is not usable"),
    ({"response_format": {"type": "json_schema"}}, "go together"),
    ({"tool_choice": "required"}, "there are no tools"),
    ({"tools": [PAINT], "tool_choice": WAIT}, "'wait', which is not a tool"),
    ({"tools": [PAINT, PAINT]}, "the same name"),
    ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
    ({"functions": [PAINT["function"]]}, "'functions' is not supported"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"reasoning_effort": "high"}, "has no reasoning_effort"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot be set"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"stop": [""]}, "stop"),
    ({"n": 33}, "holds at most 32"),
    ({"logit_bias": {"99999": 1}}, "99999"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
]
BAD_COMPLETIONS = [
    ({}, "prompt: Field required"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [-1]}, "outside"),
    ({"prompt": [[5], [2**32 + 5]]}, "outside"),
    ({"prompt": [5] * 129}, "has 129 tokens"),
    ({"prompt": "\ud800"}, "Invalid JSON"),
    ({"prompt": "a", "suffix": "b"}, "suffix"),
    ({"prompt": "a", "best_of": 2}, "best_of"),
    ({"prompt": "a", "logprobs": 21}, "logprobs"),
    (f'{{"prompt": "{SECRET}', "Invalid JSON"),
    ("[" * 10**5, "Invalid JSON"),
    ("[]", "should be an object"),
]


def test_bad_requests_get_the_apis_error(server):
    cases = [("chat/completions", {"messages": HELLO} | body, cause) for body, cause in BAD_CHATS]
    cases += [("completions", *each) for each in BAD_COMPLETIONS]
    cases += [("embeddings", {"input": "a"}, "but not /v1/embeddings")]
    for path, body, cause in cases:
        status, text = server.fetch(f"/v1/{path}", body)
        error = json.loads(text)["error"]
        assert (status, error["type"]) == (400, "invalid_request_error"), cause
        assert cause in error["message"]
    assert server.fetch("/v1/completions", {"prompt": "a"})[0] == 200


def test_only_served_names_are_models(server, chat, base):
    for name in "gpt-4", f"{base}/../adapter-wide":
        with pytest.raises(openai.NotFoundError) as caught:
            chat(model=name)
        assert caught.value.code == "model_not_found"
    for path, status in ("/v1/models/x", 404), ("/v2", 404), ("/v1/completions", 405):
        found, text = server.fetch(path)
        assert found == status and json.loads(text)["error"]["message"]


def test_an_oversized_body_is_refused(server):
    announced = server.fetch("/v1/completions", b"", {"Content-Length": str(2**30)})
    chunked = server.fetch("/v1/completions", iter([b" " * 2**20] * 9))
    for status, text in announced, chunked:
        assert status == 413 and "the body has more than" in json.loads(text)["error"]["message"]


def test_a_malformed_request_is_not_logged(server):
    """The server's fixture reads the log."""
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{SECRET} x\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)


def test_only_pages_of_this_machine_get_answers(server):
    for header, value, status in [
        ("Host", "pages.example:8000", 403),
        ("Host", "127.0.0.1.example", 403),
        ("Origin", "https://pages.example", 403),
        ("Origin", "null", 403),
        ("Host", "localhost:8000", 200),
        ("Host", "[::1]:8000", 200),
        ("Origin", "http://localhost:3000", 200),
    ]:
        assert server.fetch("/v1/models", headers={header: value})[0] == status, value


def test_metrics_count_requests_and_tokens(server, complete):
    def read():
        return np.array(
            [
                server.read_metric(
                    "quant_peft_requests_total", route="/v1/completions", status="200"
                ),
                server.read_metric("quant_peft_first_token_seconds_count"),
                server.read_metric("quant_peft_prompt_tokens_total"),
                server.read_metric("quant_peft_generated_tokens_total"),
            ]
        )

    before = read()
    complete([5, 6, 7], logit_bias={END: -100})
    assert list(read() - before) == [1, 1, 3, 8]
