"""Streams text from a language model, which it compiles unless it is cached."""

import argparse
import dataclasses
import os
import sys

from quant_peft.adapters.adapter import Adapter
from quant_peft.cli.arguments import (
    add_compile_options,
    add_model,
    add_threads,
    read_compile_options,
    read_model,
)
from quant_peft.cli.output import print_json
from quant_peft.language.generation import Generation
from quant_peft.language.model import MOST_TOKENS, LanguageModel, Prompt
from quant_peft.language.sampling import NEUTRAL, OUR_DEFAULTS, Sampling
from quant_peft.support.decoding import NotTextError, decode

_DEFAULT_PROMPT = "Once upon a time"
_SAMPLING_HELP = {
    "temperature": "0 takes the likeliest token",
    "top_k": "keep so many of the likeliest tokens; 0 keeps all",
    "top_p": "keep the fewest tokens whose probabilities add up to this",
    "min_p": "keep the tokens with at least this share of the largest probability",
    "repetition_penalty": "divides the logit of each token in the text, as in transformers",
    "repeat_penalty": "taken from a token's logit for each time that it was generated",
}


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sampling", "The model's generation_config.json comes before these defaults."
    )
    for name, meaning in _SAMPLING_HELP.items():
        default = (NEUTRAL | OUR_DEFAULTS)[name]
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            metavar="N" if isinstance(default, int) else "X",
            help=f"{meaning} (default: {default:g})",
        )
    group.add_argument(
        "--seed", type=int, metavar="N", help="the same one gives the same text (default: fresh)"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--prompt",
        metavar="TEXT",
        help=f"the text to continue or answer (default: piped input, or else {_DEFAULT_PROMPT})",
    )
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--system", metavar="TEXT", help="the system message of a chat")
    style.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--tokens",
        type=int,
        metavar="N",
        help=f"the most tokens to generate (default: to the text's end, or {MOST_TOKENS})",
    )
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable"
    )
    parser.add_argument("--adapter", metavar="PATH", help="a LoRA adapter, of PEFT or gemma.peft")
    add_threads(parser)
    _add_sampling(parser)
    add_compile_options(parser, "the most positions that a text may have (default: the model's)")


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


def _warn_if_cut(generation: Generation, args: argparse.Namespace) -> None:
    if cut := generation.explain_cut():
        is_models_limit = generation.stop_reason == "context" and args.context is None
        remedy = "the model has no more" if is_models_limit else f"see --{generation.stop_reason}"
        print(f"warning: {cut}; {remedy}", file=sys.stderr)


def _print_statistics(generation: Generation) -> None:
    for phase, tokens, rate in (
        ("Prompt", generation.prompt_tokens, generation.prompt_rate),
        ("Generated", generation.tokens, generation.decode_rate),
    ):
        speed = f", {rate:.1f} tokens per second" if rate else ""
        print(f"{phase}: {len(tokens)} tokens{speed}", file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    sampling = Sampling(**{name: getattr(args, name) for name in (*_SAMPLING_HELP, "seed")})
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
        results = {field: getattr(generation, field) for field in fields}
        print_json(results | {"sampling": dataclasses.asdict(generation.sampling)})
        _warn_if_cut(generation, args)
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
    _warn_if_cut(generation, args)
