"""`quant-peft chat`, with piped input and in a terminal."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest
import torch
import transformers

from helpers import command_line
from helpers.command_line import make_tokenizer
from helpers.peft_adapters import add_adapter
from quant_peft.cli import main
from quant_peft.language import Generation

tiny, copy, run, refuse = (
    command_line.tiny,
    command_line.copy,
    command_line.run,
    command_line.refuse,
)

GREEDY = ["--quantize=none", "--temperature=0", "--threads=1"]
CTRL_C, CTRL_D, LEFT, UP = b"\x03", b"\x04", b"\x1b[D", b"\x1b[A"


@pytest.fixture
def pipe(tmp_path):
    """Makes some bytes the standard input of this process."""
    original = os.dup(0)

    def feed(content):
        (tmp_path / "input").write_bytes(content)
        with (tmp_path / "input").open("rb") as file:
            os.dup2(file.fileno(), 0)

    yield feed
    os.dup2(original, 0)
    os.close(original)


@pytest.fixture(scope="module")
def reference(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny)


def encode_chat(messages):
    return make_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def answer_in_transformers(model, messages, count):
    prompt = encode_chat(messages)
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return make_tokenizer().decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def list_contents(result):
    return [message["content"] for message in result["messages"]]


def test_each_piped_line_is_answered_as_in_transformers(tiny, reference, run, pipe):
    arguments = "chat", tiny, "--system=Be brief.", "--tokens=6", *GREEDY
    lines = "\ufeffGrüß dich\r\n\r\nWhy?".encode()
    pipe(lines)
    result = run(*arguments, "--json")
    messages = [{"role": "system", "content": "Be brief."}]
    for question in "Grüß dich", "Why?":
        messages.append({"role": "user", "content": question})
        answer = answer_in_transformers(reference, messages, 6)
        messages.append({"role": "assistant", "content": answer})
    assert result["messages"] == messages
    first, second = result["answers"]
    assert first["cached_tokens"] == 0 and second["cached_tokens"] >= 32
    pipe(lines)
    assert run(*arguments, "--no-drafts") == f"{first['text']}\n{second['text']}\n"


def test_reset_starts_anew_and_exit_ends(tiny, run, pipe):
    pipe(b"One\n/reset\n/rest\n/usr/bin?\n/exit\nThree\n")
    result = run("chat", tiny, "--system=Hi", "--tokens=2", *GREEDY, "--json")
    (answer,) = result["answers"]
    assert list_contents(result) == ["Hi", "/usr/bin?", answer["text"]]
    assert answer["prompt_tokens"] == encode_chat(result["messages"][:2])


def test_a_conversation_outgrows_the_context_and_goes_on(tiny, pipe, capfd):
    pipe(b"One\nTwo\n" + b"x" * 200 + b"\nThree\nFour\nFive\n")
    assert main(["chat", str(tiny), "--system=Hi", "--tokens=4", *GREEDY, "--json"]) == 0
    out, err = capfd.readouterr()
    result = json.loads(out)
    assert list_contents(result)[1::2] == ["One", "Two", "Three", "Four", "Five"]
    assert {answer["stop_reason"] for answer in result["answers"]} == {"tokens"}
    system, *turns = result["messages"]
    assert result["answers"][-1]["prompt_tokens"] == encode_chat([system, *turns[6:-1]])
    needed = len(encode_chat([system, {"role": "user", "content": "x" * 200}]))
    assert f"is skipped, because it needs {needed} tokens, and the context has 128" in err
    assert (
        "outgrown the context of 128 tokens, so the model no longer sees its first 3 turns" in err
    )


@pytest.fixture
def interrupt(monkeypatch):
    """Sends this process a signal when the first answer is asked for its third piece."""

    def arrange(number):
        take_piece, calls = Generation.__next__, []

        def take_piece_or_signal(generation):
            calls.append(generation)
            if len(calls) == 3:
                signal.raise_signal(number)
            return take_piece(generation)

        monkeypatch.setattr(Generation, "__next__", take_piece_or_signal)

    return arrange


def test_ctrl_c_ends_the_answer_and_its_start_stays(tiny, reference, run, pipe, interrupt):
    pipe(b"One\nTwo\n")
    interrupt(signal.SIGINT)
    messages = run("chat", tiny, "--tokens=9", *GREEDY, "--json")["messages"]
    whole, start = answer_in_transformers(reference, messages[:1], 9), messages[1]["content"]
    assert whole.startswith(start) and 0 < len(start) < len(whole)
    assert messages[3]["content"] == answer_in_transformers(reference, messages[:3], 9)


def test_sigterm_ends_the_chat(tiny, refuse, pipe, interrupt):
    pipe(b"One\nTwo\n")
    interrupt(signal.SIGTERM)
    refuse("interrupted", "chat", tiny, "--tokens=9", *GREEDY, "--json")


def test_bad_input_is_refused(tiny, copy, refuse, pipe):
    pipe(b"\xff\n")
    refuse("the piped input, line 1: it is not UTF-8", "chat", tiny, *GREEDY)
    refuse("tokens must be positive", "chat", tiny, "--tokens=0")
    (copy / "chat_template.jinja").unlink()
    refuse("has no chat template; `quant-peft generate`", "chat", copy, "--quantize=unknown")


def test_a_compiled_file_chats_alike(tiny, run, pipe, tmp_path):
    run("compile", tiny, "--quantize=none", "-o", tmp_path / "tiny.qpf")
    pipe(b"One\nTwo\n")
    expected = run("chat", tiny, "--tokens=5", *GREEDY)
    pipe(b"One\nTwo\n")
    assert run("chat", tmp_path / "tiny.qpf", "--tokens=5", "--temperature=0") == expected


def test_generate_takes_a_presence_penalty(tiny, run):
    arguments = "generate", tiny, "--raw", "--tokens=40", "--no-drafts", *GREEDY, "--json"
    assert len(set(run(*arguments)["tokens"])) < 40
    assert len(set(run(*arguments, "--presence-penalty=100")["tokens"])) == 40


@pytest.mark.full
def test_an_adapter_applies(tiny, run, pipe, tmp_path):
    adapted = add_adapter(transformers.AutoModelForCausalLM.from_pretrained(tiny), tmp_path / "a")
    pipe(b"One\n")
    result = run("chat", tiny, "--adapter", tmp_path / "a", "--tokens=9", *GREEDY, "--json")
    assert list_contents(result)[1] == answer_in_transformers(adapted, result["messages"][:1], 9)


# The tiny model is too quick to be interrupted by hand, so its first answer waits for that.
WAITING_CHAT = """
import fcntl, sys, termios, time
from quant_peft.cli import main
from quant_peft.language import Generation

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
take_piece, calls = Generation.__next__, []

def take_piece_or_wait(generation):
    calls.append(generation)
    if len(calls) == 3:
        print("<waiting>", file=sys.stderr, flush=True)
        while True:
            time.sleep(0.01)
    return take_piece(generation)

Generation.__next__ = take_piece_or_wait
sys.exit(main(sys.argv[1:]))
"""


class Terminal:
    def __init__(self):
        self.screen, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (24, 200))
        self._unread = b""

    def wait_for(self, text):
        while text not in self._unread:
            assert select.select([self.screen], [], [], 300)[0], self._unread
            self._unread += os.read(self.screen, 4096)
        before, _, self._unread = self._unread.partition(text)
        return before

    def type_at_prompt(self, keys):
        self.wait_for(b"\x1b[?2004h")  # The editor asks for pastes to be marked as it starts.
        os.write(self.screen, keys)


def test_a_chat_in_a_terminal(tiny, reference):
    terminal = Terminal()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, terminal.screen)
        chat = subprocess.Popen(
            [sys.executable, "-c", WAITING_CHAT, "chat", tiny, "--tokens=5", *GREEDY, "--json"],
            stdin=terminal.device,
            stdout=subprocess.PIPE,
            stderr=terminal.device,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
        )
        stack.enter_context(chat)
        stack.callback(chat.kill)
        os.close(terminal.device)
        terminal.type_at_prompt(b"Never sent" + CTRL_C)
        terminal.type_at_prompt(b"Oe" + LEFT + b"n\r")
        streamed = terminal.wait_for(b"<waiting>")
        os.write(terminal.screen, CTRL_C)
        terminal.type_at_prompt(b"Two\r")
        terminal.type_at_prompt(UP + b"\r")
        terminal.type_at_prompt(CTRL_D)
        messages = json.loads(chat.communicate()[0])["messages"]
    assert chat.returncode == 0
    assert [message["content"] for message in messages[::2]] == ["One", "Two", "Two"]
    whole, start = answer_in_transformers(reference, messages[:1], 5), messages[1]["content"]
    assert whole.startswith(start) and 0 < len(start) < len(whole)
    assert streamed.endswith(start.encode())
    assert messages[3]["content"] == answer_in_transformers(reference, messages[:3], 5)
