"""Fine-tunes a quantized language model. Run it again to resume from the last checkpoint."""

import argparse
import dataclasses
import math
import sys
from pathlib import Path

from quant_peft.cli.arguments import (
    add_compile_options,
    add_model,
    add_numbers,
    add_threads,
    read_compile_options,
    read_model,
)
from quant_peft.cli.output import print_json
from quant_peft.support.progress import shows_progress
from quant_peft.training.compilation import DEFAULT_CONTEXT
from quant_peft.training.finetuning import SAVE_EVERY, finetune
from quant_peft.training.history import Record
from quant_peft.training.preparation import HELD_OUT_WINDOWS
from quant_peft.training.recipe import Recipe

_RUN_HELP = {"seed": "for the first adapters, the order of the data, and dropout"}
_ADAPTER_HELP = {
    "rank": "of each adapter",
    "alpha": "an adapter is scaled by alpha / rank",
    "dropout": "of each adapter's input",
}
_OPTIMIZER_HELP = {
    "learning_rate": "at its peak",
    "warmup": "the steps in which the rate rises",
    "beta1": "the decay of the first moment",
    "beta2": "the decay of the second moment",
    "epsilon": "added to the root of the second moment",
    "weight_decay": "times the learning rate",
    "clip": "the largest norm of all gradients, or 0 for any",
}
_RESTART_HELP = {
    "restart": "merge and redraw the adapters after so many steps; 0 never does",
    "restart_warmup": "the steps in which the rate rises after a restart",
    "restart_anneal": "the steps in which it falls before one",
    "restart_floor": "its share at a restart",
    "prune_ratio": "the share of the moments that a restart zeroes",
}


def _add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        required=True,
        metavar="FILE",
        help="plain text, or chats, prompts or texts as JSON, JSON Lines, CSV, TSV or Parquet",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("finetuned"),
        metavar="DIR",
        help="for the result, the checkpoint and the loss curve (default: %(default)s)",
    )
    parser.add_argument("--held-out", metavar="FILE", help="(default: the end of the data)")
    for flag, default, meaning in (
        ("--held-out-windows", HELD_OUT_WINDOWS, "the most windows to measure on"),
        ("--save-every", SAVE_EVERY, "the steps from one checkpoint and held-out loss to the next"),
    ):
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Recipe()
    add_model(parser)
    _add_files(parser)
    parser.add_argument(
        "--method",
        choices=["lora", "qat"],
        default=defaults.method,
        help="train adapters, or the weights under simulated quantization (default: %(default)s)",
    )
    parser.add_argument(
        "--layers",
        action="append",
        default=[],
        metavar="PATTERN[=RANK]",
        help="the layers to train; repeatable (default: all linear layers but the head)",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="(default: one pass over the data)")
    parser.add_argument(
        "--batch",
        type=int,
        metavar="N",
        help="the windows of one step (default: as many as fill the context)",
    )
    add_numbers(parser, defaults, _RUN_HELP)
    parser.add_argument(
        "--recompute",
        action=argparse.BooleanOptionalAction,
        help="save memory by computing activations twice (default: for long windows)",
    )
    add_threads(parser)

    group = parser.add_argument_group("adapters")
    add_numbers(group, defaults, _ADAPTER_HELP)
    group.add_argument("--rslora", action="store_true", help="divide by the root of the rank")
    group.add_argument("--dora", action="store_true", help="train a magnitude for each output too")
    group.add_argument(
        "--modules-to-save",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module to train whole, such as lm_head; repeatable",
    )
    group.add_argument(
        "--layout", choices=["peft", "gemma"], default="peft", help="(default: %(default)s)"
    )
    group = parser.add_argument_group("AdamW")
    add_numbers(group, defaults, _OPTIMIZER_HELP)
    group.add_argument(
        "--schedule",
        choices=["cosine", "constant"],
        default=defaults.schedule,
        help="of the rate after the warm-up (default: %(default)s)",
    )
    add_numbers(parser.add_argument_group("ReLoRA"), defaults, _RESTART_HELP)
    context = f"the most tokens of a window (default: {DEFAULT_CONTEXT}, or what the records need)"
    add_compile_options(parser, context, "int8 on a CPU, and float on a GPU or for qat")


def _log(record: Record) -> None:
    """Stands in for the progress bar where there is no terminal."""
    if record.held_out_loss is not None and not shows_progress():
        print(f"Step {record.step}: held-out loss {record.held_out_loss:.4f}", file=sys.stderr)


def _describe_loss(loss: float) -> str:
    return f"{loss:.4f} (perplexity {math.exp(min(loss, 700)):.4g})"


def run(args: argparse.Namespace) -> None:
    recipe = Recipe(**{f.name: getattr(args, f.name) for f in dataclasses.fields(Recipe)})
    done = finetune(
        read_model(args),
        args.data,
        args.output,
        recipe,
        read_compile_options(args),
        held_out=args.held_out,
        held_out_windows=args.held_out_windows,
        save_every=args.save_every,
        layout=args.layout,
        revision=args.revision,
        threads=args.threads,
        on_step=_log,
    )
    if args.json:
        print_json({**dataclasses.asdict(done), "folder": str(done.folder)})
        return
    first, last = done.history[0], done.history[-1]
    resumed = "" if done.resumed_at is None else f", resumed at {done.resumed_at}"
    print(f"Steps: {last.step}{resumed}; the last loss is {last.loss:.4f}")
    if first.held_out_loss is not None and last.held_out_loss is not None:
        before, after = map(_describe_loss, (first.held_out_loss, last.held_out_loss))
        print(f"Held-out loss: from {before} to {after}")
    result = "model" if recipe.method == "qat" or recipe.restart else "adapter"
    print(f"The {result} and the loss curve are in {done.folder}")
