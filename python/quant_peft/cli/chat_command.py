"""Holds a conversation with a language model in the terminal."""

import argparse
import contextlib
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from quant_peft.cli import generating
from quant_peft.cli.arguments import add_model
from quant_peft.cli.chat_input import (
    CtrlC,
    is_typed,
    read_piped_lines,
    read_typed_lines,
    require_line_editor,
)
from quant_peft.cli.conversation import Conversation
from quant_peft.cli.output import print_json
from quant_peft.errors import Error
from quant_peft.language.generation import Generation

_HELP = "Ctrl-C ends an answer, /reset starts anew, and Ctrl-D or /exit ends the chat."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{_HELP} With piped input, each line is a message."
    add_model(parser, generating.MODEL_HELP)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    generating.add_generation_options(parser)


@contextlib.contextmanager
def _handling_ctrl_c(handler: Any) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _end_answer(*_: object) -> None:
    # The key is often pressed twice, and the second must not interrupt the cleaning up.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise CtrlC


def _stream_answer(generation: Generation, screen: TextIO | None) -> None:
    try:
        with _handling_ctrl_c(_end_answer):
            for piece in generation:
                if screen:
                    print(piece, end="", file=screen, flush=True)
    except CtrlC:
        generation.cancel()
    finally:
        if screen:
            print(file=screen, flush=True)


def _choose_screen(args: argparse.Namespace) -> TextIO | None:
    """Someone who types has to see the answers, even if standard output is for the JSON."""
    if not args.json:
        return sys.stdout
    return sys.stderr if is_typed() else None


@contextlib.contextmanager
def _reading_lines() -> Iterator[Iterator[str]]:
    if not is_typed():
        yield read_piped_lines()
        return
    print(_HELP, file=sys.stderr)
    # A Ctrl-C that comes just after an answer has ended must not end the chat.
    with _handling_ctrl_c(signal.SIG_IGN):
        yield read_typed_lines()


def run(args: argparse.Namespace) -> None:
    if is_typed():
        require_line_editor()
    if args.tokens is not None and args.tokens < 1:
        raise ValueError(f"tokens must be positive, not {args.tokens}")
    sampling, adapter = generating.read_sampling(args), generating.read_adapter(args)
    model = generating.open_model(args)
    if not model.has_chat_template:
        raise Error(f"{model.name} has no chat template; `quant-peft generate` continues a text")
    model.prepare(adapter)
    conversation = Conversation(model, args.system, args.tokens)
    answers: list[dict[str, Any]] = []
    with _reading_lines() as lines:
        for line in filter(str.strip, lines):
            if (command := line.strip()) == "/exit":
                break
            if command == "/reset":
                conversation.reset()
                answers.clear()
            elif re.fullmatch(r"/[a-z?]+", command):
                print(_HELP, file=sys.stderr)
            elif prompt := conversation.make_prompt(line):
                generation = model.generate(prompt, sampling, tokens=args.tokens, adapter=adapter)
                _stream_answer(generation, _choose_screen(args))
                conversation.add_turn(line, generation.text)
                if args.json:
                    answers.append(generating.describe(generation))
                else:
                    print(*generating.format_statistics(generation), sep=". ", file=sys.stderr)
                generating.warn_if_cut(generation, args)
    if args.json:
        print_json({"messages": conversation.messages, "answers": answers})
