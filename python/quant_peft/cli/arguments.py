"""The arguments that the subcommands share."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import NoReturn

from quant_peft.language.default_scheme import RULE
from quant_peft.language.options import CACHE_TYPES, METHODS, TABLE, CompileOptions

DEFAULT_ACTIVATIONS = "int8 on a CPU, and on a GPU the checkpoint's type"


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
    parser.add_argument(
        "--threads", type=int, default=0, metavar="N", help="(default: each usable CPU)"
    )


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


def add_schemes(group: argparse._ActionsContainer, table: str = TABLE) -> None:
    group.add_argument(
        "--quantize",
        metavar="SCHEME",
        help=f"the scheme of the layers, a mix such as q4_k_m, or none (default: {RULE})",
    )
    group.add_argument(
        "--table",
        metavar="SCHEME",
        help=f"the scheme of the vocabulary table (default: {table}, or a mix's own)",
    )


def add_quantization_options(parser: argparse.ArgumentParser, table: str = TABLE) -> None:
    """All that decides the codes."""
    defaults, group = CompileOptions(), parser.add_argument_group("quantizing")
    add_schemes(group, table)
    group.add_argument(
        "--rule",
        action="append",
        default=[],
        metavar="PATTERN=SCHEME",
        help="the scheme of some layers; repeatable",
    )
    group.add_argument("--rules", dest="rules_file", metavar="FILE", help="a rule on each line")
    # Fine-tuning has a --method of its own.
    is_taken = parser.get_default("method") is not None
    group.add_argument(
        *["--rounding"] if is_taken else ["--method", "--rounding"],
        dest="rounding",
        choices=METHODS,
        default=defaults.method,
        help="to the nearest code, with a search for the best scale, with error feedback, or with "
        "gradients too; each is slower and more accurate (default: %(default)s)",
    )
    group.add_argument(
        "--budget",
        metavar="BITS|SIZE",
        help="choose each layer's scheme for these mean bits, or for a size such as 90MB, and "
        "write the choice as a file of rules",
    )
    group.add_argument(
        "--candidate",
        dest="candidates",
        action="append",
        default=[],
        metavar="SCHEME",
        help="a scheme for the budget to choose from; repeatable",
    )
    group.add_argument(
        "--calibration",
        metavar="FILE",
        help="text like that which the model is going to see (default: what the model writes)",
    )
    add_numbers(group, defaults, {"calibration_tokens": "how much of that text to use"})
    group.add_argument(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="for the method best, which then uses only as much of that text as fits",
    )


def read_quantization_options(args: argparse.Namespace) -> CompileOptions:
    names = "calibration", "calibration_tokens", "budget", "rules_file", "candidates", "time_limit"
    others = {name: getattr(args, name) for name in names}
    return CompileOptions(args.quantize, args.table, args.rule, method=args.rounding, **others)


def add_target(group: argparse._ActionsContainer, default_activations: str) -> None:
    group.add_argument(
        "--activations",
        choices=["float", "int8", "f16", "bf16"],
        help=f"the arithmetic of quantized layers (default: {default_activations})",
    )
    target = group.add_mutually_exclusive_group()
    target.add_argument("--gpu", metavar="CHIP", help="compile for a GPU, such as sm_90a")
    target.add_argument("--cpu", metavar="NAME", help="such as x86-64-v3 (default: host)")


def add_compile_options(
    parser: argparse.ArgumentParser,
    context: str,
    default_activations: str = DEFAULT_ACTIVATIONS,
) -> None:
    """`context` is the help of that flag."""
    add_quantization_options(parser)
    group = parser.add_argument_group("compiling")
    add_target(group, default_activations)
    group.add_argument(
        "--cache-type",
        choices=CACHE_TYPES,
        help="of the keys and values that generating stores "
        "(default: f32 on a CPU, and on a GPU the checkpoint's type)",
    )
    group.add_argument("--context", type=int, metavar="N", help=context)


def read_compile_options(args: argparse.Namespace) -> CompileOptions:
    names = "activations", "gpu", "cpu", "cache_type"
    given = {name: getattr(args, name) for name in names if name in args}
    return dataclasses.replace(read_quantization_options(args), **given)
