"""Finds the fastest tiles for a model's layers on this machine's GPU, for all later compiling."""

import argparse
import dataclasses
from typing import Any

from quant_peft.cli.arguments import (
    add_compile_options,
    add_model,
    read_compile_options,
    read_model,
)
from quant_peft.cli.output import print_json
from quant_peft.language.compilation import describe_compilation
from quant_peft.language.hub import open_checkpoint
from quant_peft.support.tiles import locate_tiles
from quant_peft.tuning import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a name on the hub, a folder, or an .mlir file")
    parser.add_argument(
        "--weights", action="append", default=[], metavar="FILE", help="for an .mlir file"
    )
    add_compile_options(parser, "has no effect on tiles")


def _read_job(args: argparse.Namespace) -> dict[str, Any]:
    model, options = read_model(args), read_compile_options(args)
    if model.endswith(".mlir"):
        if options.budget is not None:
            raise ValueError("an .mlir file takes no --budget here; name its schemes with --rules")
        return {"models": model, "weights": args.weights, **options.to_arguments()}
    return describe_compilation(open_checkpoint(model, args.revision), options)


def run(args: argparse.Namespace) -> None:
    if not args.gpu:
        raise ValueError("tuning needs --gpu with this machine's chip, such as sm_89")
    results = []
    for tuned in tune(**_read_job(args)):
        results.append(dataclasses.asdict(tuned))
        if not args.json:
            rows, depth, columns = tuned.matmul.shape
            print(
                f"{rows:>5} rows times {depth} x {columns}: {tuned.seconds * 1e6:.1f} us with "
                f"{tuned.tile}, {tuned.seconds_before / tuned.seconds:.2f} times as fast",
                flush=True,
            )
    if args.json:
        print_json({"path": str(locate_tiles(args.gpu)), "matmuls": results})
    else:
        print(f"Models for {args.gpu} now use {locate_tiles(args.gpu)}")
