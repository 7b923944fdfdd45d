"""Quantizes a language model, and writes it for llama.cpp or for transformers."""

import argparse
import dataclasses
import warnings
from pathlib import Path

from quant_peft.cli.arguments import (
    add_model,
    add_quantization_options,
    add_threads,
    read_model,
    read_quantization_options,
)
from quant_peft.cli.output import format_size, print_json, print_table
from quant_peft.formats.exporting import TABLES, describe_fallbacks, export_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a name on the hub, a folder, or a GGUF file")
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="OUT", help="a file, or a new folder"
    )
    parser.add_argument("--format", choices=TABLES, help="(default: gguf, if OUT ends in .gguf)")
    parser.add_argument(
        "--allow-inexact",
        action="store_true",
        help="write it even if the format cannot hold the quantized model exactly",
    )
    group = parser.add_argument_group("adapters")
    group.add_argument("--adapter", metavar="PATH", help="merge this adapter first")
    group.add_argument(
        "--adapter-only", action="store_true", help="write just the adapter, for llama.cpp's --lora"
    )
    group.add_argument(
        "--held-out",
        metavar="FILE",
        help="data to judge the merge on (default: the run's own, or what the model writes)",
    )
    group.add_argument(
        "--force", action="store_true", help="write it even if most of what was learned is lost"
    )
    add_threads(parser)
    add_quantization_options(parser, ", ".join(f"{x} for {name}" for name, x in TABLES.items()))


def run(args: argparse.Namespace) -> None:
    if args.format is None and args.output.suffix != ".gguf":
        raise ValueError(f"give a --format for {args.output}: {' or '.join(TABLES)}")
    options = dataclasses.asdict(read_quantization_options(args))
    names = "allow_inexact", "revision", "adapter", "adapter_only", "held_out", "force", "threads"
    options |= {name: getattr(args, name) for name in names}
    done = export_model(read_model(args), args.output, args.format or "gguf", **options)
    for reason in done.inexact:
        warnings.warn(f"the export is not exact: {reason}", stacklevel=1)
    for note in describe_fallbacks(done.fallbacks):
        warnings.warn(note, stacklevel=1)
    if done.losses and done.losses.adapter >= done.losses.base:
        warnings.warn(
            "the adapter does not lower the loss, so the merge is unchecked", stacklevel=1
        )
    if args.json:
        print_json({**dataclasses.asdict(done), "path": str(done.path)})
        return
    print_table([("Type", "Weights"), *((kind, f"{n:,}") for kind, n in done.elements.items())])
    if losses := done.losses:
        print(f"Loss on {losses.sample}:")
        rows = ("base", losses.base), ("with the adapter", losses.adapter), ("written", losses.file)
        print_table([("Model", "Loss"), *((name, f"{loss:.4f}") for name, loss in rows)])
    print(f"Wrote {done.path}, {format_size(done.bytes)}")
