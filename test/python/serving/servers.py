"""Starts servers on loopback, and talks to them."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
import urllib.parse

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from helpers.command_line import edit_json
from helpers.environment import ROOT

COMMAND = sys.executable, "-m", "quant_peft"
HELLO = [{"role": "user", "content": "Hello"}]
PAINT = {
    "type": "function",
    "function": {
        "name": "paint",
        "parameters": {
            "type": "object",
            "properties": {"hue": {"enum": ["red", "blue"]}},
            "required": ["hue"],
        },
    },
}
WAIT = {"type": "function", "function": {"name": "wait"}}


@pytest.fixture(scope="module")
def checkpoint(tiny):
    """With an end token, and with room for a prompt that describes tools."""
    edit_json(tiny / "config.json", max_position_embeddings=1024)
    edit_json(tiny / "generation_config.json", eos_token_id=1)
    return tiny


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Remote:
    def __init__(self, url, key="none"):
        self.url, self.port = url, urllib.parse.urlsplit(url).port
        direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
        self.client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def send(self, path, body=None, headers=()):
        """Returns the connection, without waiting for the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, dict(headers))
        return connection

    def fetch(self, *request, **options):
        """The status and the text."""
        return read_response(self.send(*request, **options))

    def read_metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def read_response(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextlib.contextmanager
def serving(*arguments, log=None, command=COMMAND):
    """Runs `quant-peft serve` in a process, which must then end well on SIGTERM."""
    line = [*command, "serve", *map(str, arguments), "--port=0", "--json"]
    paths = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "QUANT_PEFT_API_KEY": ""}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
        try:
            yield Remote(json.loads(process.stdout.readline())["url"])
            process.terminate()
            assert process.wait(120) == 0
        finally:
            process.kill()
