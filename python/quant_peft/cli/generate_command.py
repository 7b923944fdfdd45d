"""Streams text from a language model, which it compiles unless it is cached."""

import argparse
import os
import sys

from quant_peft.cli import generating
from quant_peft.cli.arguments import add_model
from quant_peft.cli.output import print_json
from quant_peft.language.model import LanguageModel, Prompt
from quant_peft.support.decoding import NotTextError, decode

_DEFAULT_PROMPT = "Once upon a time"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, generating.MODEL_HELP)
    parser.add_argument(
        "--prompt",
        metavar="TEXT",
        help=f"the text to continue or answer (default: piped input, or else {_DEFAULT_PROMPT})",
    )
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--system", metavar="TEXT", help="the system message of a chat")
    style.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable"
    )
    generating.add_generation_options(parser)


def _read_piped_input() -> str:
    if sys.stdin is None or os.isatty(0):
        return ""
    try:
        with open(0, "rb", closefd=False) as piped:
            text = decode(piped.read())
    except NotTextError as error:
        raise ValueError(f"the piped prompt, {error}") from error
    if text.isspace():
        raise ValueError("the piped prompt is blank")
    return text.rstrip("\n")


def _make_prompt(args: argparse.Namespace, model: LanguageModel) -> Prompt:
    text = (_read_piped_input() or _DEFAULT_PROMPT) if args.prompt is None else args.prompt
    if args.system is None and (args.raw or not model.has_chat_template):
        return text
    turns = ("system", args.system), ("user", text)
    return [{"role": role, "content": content} for role, content in turns if content is not None]


def run(args: argparse.Namespace) -> None:
    sampling, adapter = generating.read_sampling(args), generating.read_adapter(args)
    model = generating.open_model(args)
    prompt = _make_prompt(args, model)
    generation = model.generate(
        prompt, sampling, tokens=args.tokens, stop=args.stop, adapter=adapter
    )
    if args.json:
        generation.finish()
        print_json(generating.describe(generation))
        generating.warn_if_cut(generation, args)
        return
    # The prompt waits for the first piece, so that a progress bar does not overwrite it.
    opening = prompt if isinstance(prompt, str) else ""
    try:
        for piece in generation:
            print(opening + piece, end="", flush=True)
            opening = ""
    finally:
        print(opening if generation.stop_reason else "", flush=True)
    print(*generating.format_statistics(generation), sep="\n", file=sys.stderr)
    generating.warn_if_cut(generation, args)
