"""Real models behind the server: their scores, under load, and without PyTorch."""

import concurrent.futures
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from servers import COMMAND, read_response, serving, wait_until

from helpers.environment import ROOT
from helpers.short_chats import QUESTIONS, THINGS

pytestmark = pytest.mark.full

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WITHOUT_PYTORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "peft", "huggingface_hub"]))
from quant_peft.cli import main
sys.exit(main())
"""
CAPITALS = {
    **{"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi"},
    **{"Canada": "Ottawa", "Turkey": "Ankara", "Brazil": "Brasília", "Togo": "Lomé"},
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "smol.qpf"
    subprocess.run([*COMMAND, "compile", SMOL, "-o", path], cwd=ROOT / "python", check=True)
    return path


def describe_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "capitals.jsonl")}, "cache_dir": str(folder)}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    shared |= {"doc_to_text": "The capital of {{country}} is", "doc_to_target": "{{city}}"}
    generating = {"generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False}}
    return [
        shared | {"task": kind, "output_type": kind, "metric_list": [{"metric": metric}]} | more
        for kind, metric, more in [
            ("multiple_choice", "acc", {"doc_to_choice": cities}),
            ("loglikelihood", "perplexity", {"doc_to_target": " {{city}}"}),
            ("generate_until", "exact_match", generating),
        ]
    ]


def test_lm_eval_scores_as_through_transformers(tmp_path):
    import lm_eval

    def evaluate(model, **arguments):
        tasks = describe_tasks(tmp_path)
        return lm_eval.simple_evaluate(model, arguments, tasks, bootstrap_iters=0)

    def list_answers(results, task):
        return [sample["filtered_resps"] for sample in results["samples"][task]]

    expected = evaluate("hf", pretrained=SMOL, dtype="float32", device="cpu")
    with serving(SMOL, "--quantize=none") as remote:
        url = f"{remote.url}/completions"
        found = evaluate("local-completions", pretrained=SMOL, base_url=url, batch_size=8)
    for task, metric in ("multiple_choice", "acc,none"), ("loglikelihood", "perplexity,none"):
        ours, theirs = (results["results"][task][metric] for results in (found, expected))
        print(task, ours, theirs)
        assert ours == pytest.approx(theirs, rel=0.01)
        np.testing.assert_allclose(
            list_answers(found, task), list_answers(expected, task), atol=0.01
        )
    assert list_answers(found, "generate_until") == list_answers(expected, "generate_until")


def test_a_compiled_file_is_served_without_pytorch(compiled):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    city["additionalProperties"] = False
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": city}}

    with serving(compiled, command=[sys.executable, "-c", WITHOUT_PYTORCH]) as remote:
        (model,) = remote.client.models.list()

        def ask(question, **options):
            messages = [{"role": "user", "content": question}]
            answer = remote.client.chat.completions.create(
                model=model.id, messages=messages, temperature=0, max_tokens=100, **options
            )
            return answer.choices[0].message

        assert "Paris" in ask("What is the capital of France?").content
        as_city = {"type": "json_schema", "json_schema": {"name": "city", "schema": city}}
        answer = ask("What is the capital of France?", response_format=as_city)
        assert json.loads(answer.content) == {"city": "Paris"}
        call = ask("How is the weather in Rome?", tools=[tool], tool_choice="required").tool_calls[
            0
        ]
        assert json.loads(call.function.arguments) == {"city": "Rome"}


def test_many_clients_leave_the_memory_flat(compiled):
    def ask(number):
        choose = random.Random(number).choice
        messages = [
            {"role": "user", "content": f"{number}. {choose(QUESTIONS).format(choose(THINGS))}"}
        ]
        leaves, streams = number % 10 == 0, choose([False, True])
        body = {"messages": messages, "max_tokens": 500 if leaves else 8, "stream": streams}
        connection = remote.send("/v1/chat/completions", body)
        if leaves:
            if streams:
                with connection.getresponse() as response:
                    response.readline()
            connection.close()
            return
        status, text = read_response(connection)
        assert status == 200 and '"error"' not in text
        assert text.endswith("[DONE]\n\n") if streams else json.loads(text)["usage"]

    memory = []
    with (
        serving(compiled, "--cache-tokens=2048") as remote,
        concurrent.futures.ThreadPoolExecutor(32) as clients,
    ):
        for start in range(0, 1000, 200):
            list(clients.map(ask, range(start, start + 200)))
            memory.append(remote.read_metric("process_resident_memory_bytes"))
        for name in "running", "waiting", "cache_tokens_used":
            wait_until(lambda name=name: remote.read_metric(f"quant_peft_{name}") == 0)
        statuses = [
            remote.read_metric("quant_peft_requests_total", route="/v1/chat/completions", status=s)
            for s in ("200", "499")
        ]
    print(memory, statuses)
    assert statuses[0] >= 900 and sum(statuses) <= 1000
    assert memory[-1] < memory[0] + 10e6


def test_an_encoder_is_served():
    from sentence_transformers import SentenceTransformer

    texts = ["A cat sleeps.", "Grüße aus Köln"]
    with serving(MINILM) as remote:
        answer = remote.client.embeddings.create(model="all-MiniLM-L6-v2", input=texts)
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
