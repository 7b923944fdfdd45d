"""Serves a language model, or an encoder's embeddings, over HTTP with the OpenAI API."""

import argparse
import dataclasses
import json
import sys
from typing import TYPE_CHECKING

from quant_peft.cli.arguments import (
    add_compile_options,
    add_model,
    add_threads,
    read_compile_options,
    read_model,
)
from quant_peft.cli.generating import MODEL_HELP
from quant_peft.language.model import LanguageModel
from quant_peft.language.options import CompileOptions
from quant_peft.serving.listener import KEY_VARIABLE, listen
from quant_peft.support.extras import require

if TYPE_CHECKING:
    from quant_peft.serving.application import Service

_SEQUENCES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, f"{MODEL_HELP}; or a sentence-transformers model")
    group = parser.add_argument_group("serving")
    group.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; all but loopback need an API key (default: %(default)s)",
    )
    group.add_argument(
        "--port", type=int, default=8000, metavar="N", help="0 picks one (default: %(default)s)"
    )
    group.add_argument(
        "--api-key",
        metavar="KEY",
        help=f"what requests must carry (default: ${KEY_VARIABLE}, which other users cannot see)",
    )
    group.add_argument(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="a LoRA adapter that requests pick by giving NAME as their model; repeatable",
    )
    group.add_argument(
        "--sequences",
        type=int,
        metavar="N",
        help=f"the most answers that are generated at once (default: {_SEQUENCES})",
    )
    group.add_argument(
        "--queue",
        type=int,
        default=256,
        metavar="N",
        help="how many more may wait; further requests are refused (default: %(default)s)",
    )
    group.add_argument(
        "--cache-tokens",
        type=int,
        metavar="N",
        help="the most positions in the key-value cache (default: by the machine's memory)",
    )
    group.add_argument(
        "--no-drafts",
        action="store_true",
        help="do not guess the next tokens from repetitions in the text",
    )
    add_threads(parser)
    add_compile_options(parser, "the most positions that a text may have (default: the model's)")


def _read_adapters(args: argparse.Namespace) -> dict[str, str]:
    paths: dict[str, str] = {}
    for given in args.adapter:
        name, _, path = given.partition("=")
        if not name or not path:
            raise ValueError(f"--adapter must be NAME=DIR, not '{given}'")
        if name in paths:
            raise ValueError(f"two adapters have the name '{name}'")
        paths[name] = path
    return paths


def _check_numbers(args: argparse.Namespace) -> None:
    for name, least in ("sequences", 1), ("queue", 0), ("cache_tokens", 1), ("threads", 0):
        if (value := getattr(args, name)) is not None and value < least:
            raise ValueError(f"--{name.replace('_', '-')} must be {least} or more, not {value}")


def _open_encoder(args: argparse.Namespace) -> "Service":
    from quant_peft.serving.embedding import Encoder
    from quant_peft.serving.encoder_service import EncoderService

    options, usual = vars(read_compile_options(args)), vars(CompileOptions(args.quantize))
    given = [name for name, value in options.items() if value and value != usual[name]]
    flags = "adapter", "sequences", "cache_tokens", "no_drafts", "context"
    if given := given + [name for name in flags if getattr(args, name)]:
        raise ValueError(f"{read_model(args)} is an encoder, which takes no option '{given[0]}'")
    encoder = Encoder(read_model(args), args.revision, args.quantize, args.threads)
    return EncoderService(encoder, args.queue)


def _open_service(args: argparse.Namespace) -> "Service":
    from quant_peft.serving.embedding import is_encoder
    from quant_peft.serving.language_service import LanguageService

    adapters, sequences = _read_adapters(args), args.sequences or _SEQUENCES
    if is_encoder(read_model(args), args.revision):
        return _open_encoder(args)
    model = LanguageModel(
        read_model(args),
        dataclasses.replace(read_compile_options(args), sequences=sequences),
        revision=args.revision,
        context=args.context,
        threads=args.threads,
        cache_tokens=args.cache_tokens or "auto",
        drafts=not args.no_drafts,
    )
    return LanguageService(model, adapters, sequences + args.queue)


def _announce(args: argparse.Namespace, service: "Service", url: str) -> None:
    names = [model["id"] for model in service.catalog.describe_all()["data"]]
    print(f"Serving {', '.join(names)} at {url}", file=sys.stderr, flush=True)
    if args.json:
        # On one line, since whoever started the server cannot wait for the output's end.
        print(json.dumps({"url": url, "models": names}), flush=True)


def run(args: argparse.Namespace) -> None:
    require("serve", "serving a model")
    _check_numbers(args)
    # The port comes first, because compiling takes long.
    listener = listen(args.host, args.port, args.api_key)
    with listener.socket:
        from quant_peft.serving.server import serve

        service = _open_service(args)
        serve(service, listener, lambda: _announce(args, service, listener.url))
