"""The arguments that the subcommands share."""

import argparse
from collections.abc import Mapping
from typing import NoReturn

from quant_peft.language import CompileOptions


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see {self.prog} --help")


def add_model(
    parser: argparse.ArgumentParser, meaning: str = "a name on the hub, or a folder"
) -> None:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("model", nargs="?", metavar="MODEL", help=meaning)
    either.add_argument("--model", dest="named_model", metavar="MODEL", help="the same")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def read_model(args: argparse.Namespace) -> str:
    return args.named_model if args.model is None else args.model


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=0, metavar="N", help="(default: every CPU)")


def add_numbers(
    group: argparse._ActionsContainer, defaults: object, meanings: Mapping[str, str]
) -> None:
    """A flag for each of these attributes of `defaults`."""
    for name, meaning in meanings.items():
        default = getattr(defaults, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=default,
            metavar="N" if isinstance(default, int) else "X",
            help=f"{meaning} (default: %(default)s)",
        )


def add_schemes(group: argparse._ActionsContainer) -> None:
    defaults = CompileOptions()
    group.add_argument(
        "--quantize",
        default=defaults.quantize,
        metavar="SCHEME",
        help="the scheme of the layers, or none (default: %(default)s)",
    )
    group.add_argument(
        "--table",
        default=defaults.table,
        metavar="SCHEME",
        help="the scheme of the vocabulary table (default: %(default)s)",
    )


def add_compile_options(
    parser: argparse.ArgumentParser,
    context: str,
    default_activations: str = "int8 on a CPU, float on a GPU",
) -> None:
    """`context` is the help of that flag."""
    group = parser.add_argument_group("compiling")
    add_schemes(group)
    group.add_argument(
        "--rule",
        action="append",
        default=[],
        metavar="PATTERN=SCHEME",
        help="the scheme of some layers; repeatable",
    )
    group.add_argument(
        "--activations",
        choices=["float", "int8", "f16", "bf16"],
        help=f"the arithmetic of quantized layers (default: {default_activations})",
    )
    group.add_argument(
        "--cache-type",
        choices=["f32", "f16"],
        default=CompileOptions().cache_type,
        help="of the keys and values that generating stores (default: %(default)s)",
    )
    group.add_argument("--context", type=int, metavar="N", help=context)
    target = group.add_mutually_exclusive_group()
    target.add_argument("--gpu", choices=["sm_80", "sm_90a"], help="compile for such a GPU")
    target.add_argument("--cpu", metavar="NAME", help="such as x86-64-v3 (default: host)")


def read_compile_options(args: argparse.Namespace) -> CompileOptions:
    return CompileOptions(
        args.quantize, args.table, args.rule, args.activations, args.gpu, args.cpu, args.cache_type
    )
