"""Streams text from a language model, which it compiles unless it is cached."""

import argparse
import sys

from quant_peft.cli.arguments import (
    add_compile_options,
    add_model,
    add_numbers,
    add_threads,
    read_compile_options,
    read_model,
)
from quant_peft.cli.output import print_json
from quant_peft.language import Adapter, Generation, LanguageModel, Sampling
from quant_peft.language.generation import DEFAULT_TOKENS, Prompt

_SAMPLING_HELP = {
    "temperature": "0 takes the likeliest token",
    "top_k": "keep so many of the likeliest tokens; 0 keeps all",
    "top_p": "keep the fewest tokens whose probabilities add up to this",
    "min_p": "keep the tokens with at least this share of the largest probability",
    "repeat_penalty": "taken from a token's logit for each time that it was generated",
    "seed": "the same seed gives the same text",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--prompt",
        default="Once upon a time",
        metavar="TEXT",
        help="the text to continue or answer (default: %(default)s)",
    )
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--system", metavar="TEXT", help="the system message of a chat")
    style.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--tokens",
        type=int,
        default=DEFAULT_TOKENS,
        metavar="N",
        help="the most tokens to generate (default: %(default)s)",
    )
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable"
    )
    parser.add_argument("--adapter", metavar="PATH", help="a LoRA adapter, of PEFT or gemma.peft")
    add_threads(parser)
    add_numbers(parser.add_argument_group("sampling"), Sampling(), _SAMPLING_HELP)
    add_compile_options(
        parser, "the positions in the cache (default: enough for the prompt and --tokens)"
    )


def _make_prompt(args: argparse.Namespace, model: LanguageModel) -> Prompt:
    if args.system is None and (args.raw or not model.has_chat_template):
        return args.prompt
    turns = ("system", args.system), ("user", args.prompt)
    return [{"role": role, "content": text} for role, text in turns if text is not None]


def _print_statistics(generation: Generation) -> None:
    for phase, tokens, rate in (
        ("Prompt", generation.prompt_tokens, generation.prompt_rate),
        ("Generated", generation.tokens, generation.decode_rate),
    ):
        speed = f", {rate:.1f} tokens per second" if rate else ""
        print(f"{phase}: {len(tokens)} tokens{speed}", file=sys.stderr)
    if generation.stop_reason == "context":
        print("warning: the text ends because the context is full", file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    sampling = Sampling(**{name: getattr(args, name) for name in _SAMPLING_HELP})
    adapter = None if args.adapter is None else Adapter.load(args.adapter)
    model = LanguageModel(
        read_model(args),
        read_compile_options(args),
        revision=args.revision,
        context=args.context,
        threads=args.threads,
    )
    prompt = _make_prompt(args, model)
    generation = model.generate(
        prompt, sampling, tokens=args.tokens, stop=args.stop, adapter=adapter
    )
    if args.json:
        generation.finish()
        fields = "text", "stop_reason", "prompt_rate", "decode_rate", "prompt_tokens", "tokens"
        print_json({field: getattr(generation, field) for field in fields})
        return
    # The prompt waits for the first piece, so that a progress bar does not overwrite it.
    opening = prompt if isinstance(prompt, str) else ""
    try:
        for piece in generation:
            print(opening + piece, end="", flush=True)
            opening = ""
    finally:
        print(opening if generation.stop_reason else "", flush=True)
    _print_statistics(generation)
