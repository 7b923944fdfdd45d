"""Merges an adapter into a model, unless quantizing the result would erase too much of it."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from quant_peft.cli.arguments import add_model, add_schemes, read_model
from quant_peft.cli.output import print_json, print_table
from quant_peft.training import LossyMergeError, MergedLayer, merge
from quant_peft.training.merging import THRESHOLD


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--adapter", required=True, metavar="PATH", help="of PEFT or gemma.peft")
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new folder for the model"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        default=THRESHOLD,
        metavar="X",
        help="the share of its update that each layer must keep (default: %(default)s)",
    )
    parser.add_argument("--force", action="store_true", help="merge however little is kept")
    parser.add_argument(
        "--keep-type", action="store_true", help="store merged layers as they were, and not in f32"
    )
    add_schemes(parser.add_argument_group("how the merged model is going to run"))


def _report(args: argparse.Namespace, layers: Sequence[MergedLayer], is_written: bool) -> None:
    if args.json:
        rows = [dataclasses.asdict(layer) for layer in layers]
        print_json({"path": str(args.output) if is_written else None, "layers": rows})
        return
    print_table(
        [("Layer", "Scheme", "Kept"), *((x.name, x.scheme, f"{x.kept:.1%}") for x in layers)]
    )
    if is_written:
        print(f"The merged model is in {args.output}")


def run(args: argparse.Namespace) -> None:
    names = "quantize", "table", "threshold", "force", "keep_type", "revision"
    options = {name: getattr(args, name) for name in names}
    try:
        layers = merge(read_model(args), args.adapter, args.output, **options)
    except LossyMergeError as error:
        _report(args, error.layers, is_written=False)
        raise
    _report(args, layers, is_written=True)
