"""Compiles a language model, and lists its layers."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

from quant_peft.adapters.adapter import Adapter
from quant_peft.cli.arguments import (
    add_compile_options,
    add_model,
    read_compile_options,
    read_model,
)
from quant_peft.cli.output import (
    fold_indices,
    format_shape,
    format_size,
    print_json,
    print_table,
)
from quant_peft.language.compilation import compile_checkpoint
from quant_peft.language.default_scheme import choose_types
from quant_peft.language.graphs import export_step, list_layers
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.room import cover_layers
from quant_peft.language.standalone import write_standalone
from quant_peft.support.files import check_apart, check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT.qpf", help="write it, with its tokenizer, here"
    )
    parser.add_argument(
        "--adapter-rank",
        type=int,
        metavar="N",
        help="leave room for adapters up to this rank, on all linear layers but the head",
    )
    add_compile_options(parser, "the most positions that a text may have (default: the model's)")


def _print_layers(report: dict[str, Any]) -> None:
    alike: defaultdict[tuple[str, ...], list[float | None]] = defaultdict(list)
    for layer in report["layers"]:
        if layer["kind"] != "other" or len(layer["shape"]) > 1:
            note = f"float: {layer['float_reason']}" if layer["float_reason"] else layer["note"]
            name, bits = fold_indices(layer["layer"]), f"{layer['bits_per_weight']:.2f}"
            row = name, format_shape(layer["shape"]), layer["scheme"], bits, note or ""
            alike[row].append(layer["error"])
    rows = [["Layer", "Count", "Shape", "Scheme", "Bits", "Worst error", "Note"]]
    for (name, *format_cells, note), errors in alike.items():
        known = [error for error in errors if error is not None]
        worst = f"{max(known):.2%}" if known else "-"
        rows.append([name, str(len(errors)), *format_cells, worst, note])
    print_table(rows)
    given, packed = format_size(report["source_bytes"]), format_size(report["packed_bytes"])
    print(f"Weights: {given} given, {packed} packed")


def run(args: argparse.Namespace) -> None:
    if args.output:
        check_output(args.output)
    checkpoint = open_checkpoint(read_model(args), args.revision)
    options = read_compile_options(args)
    if args.output:
        check_apart(args.output, [*checkpoint.list_files(), *options.list_files()])
        checkpoint.require_no_adapter("a compiled file")
    adapter, has_slots = Adapter.find(checkpoint), args.adapter_rank is not None
    if has_slots:
        layers = list_layers(export_step(checkpoint, choose_types(checkpoint, options)))
        adapter = cover_layers(layers, args.adapter_rank)
    entry = compile_checkpoint(checkpoint, options, args.context, adapter, has_slots=has_slots)
    if args.output:
        write_standalone(checkpoint, entry, args.output)
    path = args.output or entry.path
    if args.json:
        print_json({"path": str(path), "cached": entry.was_cached, **entry.details})
    else:
        _print_layers(entry.details["report"])
        context = entry.details["context"] or "any number of"
        print(f"{'Cached' if entry.was_cached else 'Compiled'} for {context} positions: {path}")
