"""Describes a language model or a .qpf file, and runs nothing from either."""

import argparse
import math
from collections import Counter
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.checkpoint import ORIGIN_FILE, Checkpoint
from quant_peft.cli.arguments import add_model, read_model
from quant_peft.cli.output import fold_indices, format_shape, format_size, print_json, print_table
from quant_peft.language.hub import is_gguf, open_checkpoint
from quant_peft.query.files import describe_qpf
from quant_peft.support.cache import list_entries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a name on the hub, a folder, a GGUF file or a .qpf file")


def _describe_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    from quant_peft.checkpoints.chat import find_template

    elements: Counter[str] = Counter()
    for tensor in checkpoint.list_tensors().values():
        elements[tensor.scheme or tensor.dtype] += math.prod(tensor.shape)
    compiled = [
        {
            "path": str(entry.path),
            "bytes": entry.path.stat().st_size,
            "context": entry.details["context"],
            "options": entry.details["options"],
        }
        for entry in list_entries(checkpoint.folder)
    ]
    origin = checkpoint.read_json(ORIGIN_FILE)
    return {
        "checkpoint": str(checkpoint.folder),
        "imported_from": {key: origin.get(key) for key in ("format", "path")} if origin else None,
        "model_type": checkpoint.config.get("model_type"),
        "elements": elements,
        "weight_files": [path.name for path in checkpoint.stored_files],
        "weight_bytes": sum(path.stat().st_size for path in checkpoint.stored_files),
        "max_context": checkpoint.max_context,
        "end_tokens": checkpoint.end_tokens,
        "has_chat_template": find_template(checkpoint) is not None,
        "adapter": checkpoint.adapter_folder and str(checkpoint.adapter_folder),
        "compiled": compiled,
    }


def _print_checkpoint(facts: dict[str, Any]) -> None:
    elements = ", ".join(f"{count:,} {dtype}" for dtype, count in facts["elements"].items())
    files = len(facts["weight_files"])
    origin = facts["imported_from"]
    print_table(
        [
            *([("Imported from", f"{origin['path']} ({origin['format']})")] if origin else []),
            ("Folder", facts["checkpoint"]),
            *([("Adapter", facts["adapter"])] if facts["adapter"] else []),
            ("Type", facts["model_type"]),
            ("Weights", f"{elements}; {format_size(facts['weight_bytes'])}"),
            ("Shards", files),
            ("Positions", facts["max_context"] or "not stated"),
            ("End tokens", ", ".join(map(str, facts["end_tokens"])) or "none"),
            ("Chat template", "yes" if facts["has_chat_template"] else "no"),
        ]
    )
    rows = [["Compiled", "Size", "Context", "Scheme", "Table", "Activations", "Target", "Rules"]]
    for each in facts["compiled"]:
        options = each["options"]
        schemes = options["quantize"] or "as stored", options["table"], options["activations"]
        target, rules = options["gpu"] or options["cpu"], " ".join(options["rules"])
        size = format_size(each["bytes"])
        rows.append([each["path"], size, each["context"] or "any", *schemes, target, rules])
    if facts["compiled"]:
        print()
        print_table(rows)


def _print_qpf(facts: dict[str, Any]) -> None:
    external = facts["external_weight_bytes"]
    weights = format_size(external or facts["weight_bytes"]) + (", external" if external else "")
    print_table(
        [
            ("Format", f"version {facts['format_version']}"),
            ("Target", f"{facts['target']}, {facts['gpu'] or facts['architecture']}"),
            ("CPU features", " ".join(facts["features"]) or "none"),
            ("Code", format_size(facts["code_bytes"])),
            ("Weights", weights),
        ]
    )
    for name, function in facts["functions"].items():
        alike = Counter(
            (
                f"  {side.removesuffix('s')}",
                fold_indices(each["name"]),
                each["dtype"],
                format_shape(each["shape"]),
                "in place" if each["donor"] else "",
            )
            for side, parameters in function.items()
            for each in parameters
        )
        print(f"\n{name}")
        print_table([(*row, f"{count} of them" * (count > 1)) for row, count in alike.items()])


def run(args: argparse.Namespace) -> None:
    model = read_model(args)
    path = Path(model)
    if (path.is_file() and not is_gguf(path)) or (path.suffix == ".qpf" and not path.is_dir()):
        facts, show = describe_qpf(path), _print_qpf
    else:
        checkpoint = open_checkpoint(model, args.revision, is_to_compile=False)
        facts, show = _describe_checkpoint(checkpoint), _print_checkpoint
    if args.json:
        print_json(facts)
    else:
        show(facts)
