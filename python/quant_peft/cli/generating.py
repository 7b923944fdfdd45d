"""What the subcommands that generate text share."""

import argparse
import dataclasses
import sys
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.cli.arguments import (
    add_compile_options,
    add_threads,
    read_compile_options,
    read_model,
)
from quant_peft.language.generation import Generation
from quant_peft.language.model import MOST_TOKENS, LanguageModel
from quant_peft.language.sampling import NEUTRAL, OUR_DEFAULTS, Sampling

MODEL_HELP = "a name on the hub, a folder, a GGUF file, or a .qpf that `compile -o` wrote"
_SAMPLING_HELP = {
    "temperature": "0 takes the likeliest token",
    "top_k": "keep so many of the likeliest tokens; 0 keeps all",
    "top_p": "keep the fewest tokens whose probabilities add up to this",
    "min_p": "keep the tokens with at least this share of the largest probability",
    "repetition_penalty": "divides the logit of each token in the text, as in transformers",
    "repeat_penalty": "taken from a token's logit for each time that it was generated",
    "presence_penalty": "taken once from the logit of each token that was generated",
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


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokens",
        type=int,
        metavar="N",
        help=f"the most tokens to generate (default: to the text's end, or {MOST_TOKENS})",
    )
    parser.add_argument("--adapter", metavar="PATH", help="a LoRA adapter, of PEFT or gemma.peft")
    parser.add_argument(
        "--no-drafts",
        dest="drafts",
        action="store_false",
        help="do not guess the next tokens from repetitions in the text",
    )
    add_threads(parser)
    _add_sampling(parser)
    add_compile_options(parser, "the most positions that a text may have (default: the model's)")


def read_sampling(args: argparse.Namespace) -> Sampling:
    return Sampling(**{name: getattr(args, name) for name in (*_SAMPLING_HELP, "seed")})


def read_adapter(args: argparse.Namespace) -> Adapter | None:
    return None if args.adapter is None else Adapter.load(args.adapter)


def open_model(args: argparse.Namespace) -> LanguageModel:
    """It is not compiled yet."""
    return LanguageModel(
        read_model(args),
        read_compile_options(args),
        revision=args.revision,
        context=args.context,
        threads=args.threads,
        drafts=args.drafts,
    )


def warn_if_cut(generation: Generation, args: argparse.Namespace) -> None:
    if cut := generation.explain_cut():
        is_models_limit = generation.stop_reason == "context" and args.context is None
        remedy = "the model has no more" if is_models_limit else f"see --{generation.stop_reason}"
        print(f"warning: {cut}; {remedy}", file=sys.stderr)


def format_statistics(generation: Generation) -> list[str]:
    """A phrase for the prompt, and one for the generated text."""
    cached = f" ({generation.cached_tokens} cached)" if generation.cached_tokens else ""
    phases = (
        (f"Prompt: {len(generation.prompt_tokens)} tokens{cached}", generation.prompt_rate),
        (f"Generated: {len(generation.tokens)} tokens", generation.decode_rate),
    )
    return [f"{count}, {rate:.1f} tokens per second" if rate else count for count, rate in phases]


def describe(generation: Generation) -> dict[str, Any]:
    """For JSON."""
    fields = "text", "stop_reason", "prompt_rate", "decode_rate", "prompt_tokens", "tokens"
    results = {field: getattr(generation, field) for field in (*fields, "cached_tokens")}
    return results | {"sampling": dataclasses.asdict(generation.sampling)}
