"""Runs a method or a budget once for a checkpoint. Each export of it then takes the result."""

import dataclasses
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.calibration import (
    SENSITIVITY_TOKENS,
    choose_window,
    open_calibration,
    read_calibration,
)
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.compiler import compile_files
from quant_peft.language.default_scheme import FOUR_BITS, choose_scheme, choose_types
from quant_peft.language.fingerprint import digest_file, fingerprint_weights
from quant_peft.language.ggml_types import expand_mix
from quant_peft.language.graphs import export_pass, export_step, list_layers
from quant_peft.language.options import CompileOptions
from quant_peft.language.sample_text import write_sample
from quant_peft.support import cache
from quant_peft.support.files import write_text
from quant_peft.support.progress import LOG, following


def _run_once(
    checkpoint: Checkpoint,
    options: CompileOptions,
    title: str,
    tokens: int | None,
    flags: Sequence[str] = (),
) -> cache.CacheEntry:
    """Saves the rules if `options` has a budget, and else the codes. `tokens` are to calibrate on.

    This is slow, so the key leaves out the context, the target and the sources of this package.
    """
    options.check()
    text = Path(options.calibration) if tokens and options.calibration else None
    seen: object = tokens
    if text:
        open_calibration(checkpoint, text)  # Before the slow export.
        seen = digest_file(text), checkpoint.text.tokenizer, tokens
    exported = export_pass(checkpoint, choose_window(checkpoint))
    given = options.to_arguments(exported.details["table_layers"], checkpoint.is_quantized)
    arguments: dict[str, Any] = {"rules": given["rules"]}
    if options.budget is None:
        arguments |= {"quantize": given["quantize"], "method": options.method}
        if options.method == "best":
            arguments |= {"logits": True, "time_limit": options.time_limit}
        result, suffix = "save_codes", ".safetensors"
    else:
        arguments |= {"budget": options.budget, "logits": True}
        arguments |= {"candidates": options.candidates, "flags": flags}
        result, suffix = "save_rules", ".rules"

    key = fingerprint_weights(checkpoint, digest_file(exported.path), arguments, seen)

    def write(output: Path) -> dict[str, Any]:
        started, more = time.perf_counter(), dict[str, Any]({result: output})
        if arguments.get("method") == "best":
            more["flags"] = [f"--resume-folder={cache.entry_path(key, cache.RESUMABLE)}"]
        if text and tokens:
            more["calibration"] = {"tokens": read_calibration(checkpoint, text, tokens)}
        elif tokens:
            more["calibration"] = {"tokens": write_sample(checkpoint, tokens)}
        with following(title) as follow:
            more |= {"weights": checkpoint.weight_files, "on_progress": follow}
            report = compile_files(exported.path, None, **arguments, **more)
        seconds = time.perf_counter() - started
        return {"model": checkpoint.name, "report": report, "seconds": seconds}

    return cache.find_or_fill(key, write, suffix)


def choose_rules(
    checkpoint: Checkpoint, options: CompileOptions, whole_blocks: bool = False
) -> Path:
    """The file of rules that meets the budget of `options`, in the cache.

    With `whole_blocks`, a layer gets only schemes whose blocks its rows fill, as GGUF needs.
    """
    if options.budget is None:
        raise ValueError("the options have no budget")
    checkpoint.require_float("a budget")
    tokens = min(options.calibration_tokens, SENSITIVITY_TOKENS)
    flags = ["--whole-blocks"] if whole_blocks else []
    return _run_once(checkpoint, options.resolve(), "Measuring the layers", tokens, flags).path


def _spend_budget(
    checkpoint: Checkpoint, options: CompileOptions, whole_blocks: bool
) -> CompileOptions:
    chosen, budget = choose_rules(checkpoint, options, whole_blocks), options.resolve().budget
    name = budget if options.budget_bytes else f"{budget:g}-bits"
    # The cache would take an edit of its own file for damage, and undo it.
    editable = chosen.parent.parent / "rules" / f"{name}-{chosen.stem[:8]}.rules"
    if not editable.exists():
        editable.parent.mkdir(exist_ok=True)
        write_text(editable, chosen.read_text(encoding="utf-8"))
    LOG.info("The budget's choice is in %s; edit it, and give it to --rules instead", editable)
    # The file starts with the rules that were given.
    return dataclasses.replace(
        options, quantize=FOUR_BITS, budget=None, candidates=(), rules=(), rules_file=chosen
    )


def _keep_stored_schemes(checkpoint: Checkpoint, options: CompileOptions) -> CompileOptions:
    if options.method != "rtn":
        checkpoint.require_float(f"the method {options.method}")
    defaults = CompileOptions()
    for name in "quantize", "table":
        if (scheme := getattr(options, name)) not in (
            None,
            getattr(defaults.resolve(), name),
            "none",
        ):
            cause = f"'{scheme}' is not applied; only a rule quantizes what is left in float"
            warnings.warn(f"{checkpoint.name} is quantized already, so {cause}", stacklevel=2)
    return dataclasses.replace(options, quantize=defaults.quantize, table=defaults.table)


def spell_out_mix(
    checkpoint: Checkpoint, options: CompileOptions, falls_back: bool = True
) -> CompileOptions:
    """With `falls_back`, rows that a GGUF file cannot hold get the types that they would there."""
    if not options.is_mix:
        return options
    graph = export_step(checkpoint, options)
    return expand_mix(options, list_layers(graph), graph.details["table_layers"], falls_back)


def settle_options(
    checkpoint: Checkpoint, options: CompileOptions, whole_blocks: bool = False
) -> CompileOptions:
    """With a scheme, with rules for a budget or a mix, and with nothing that has no effect."""
    if options.calibration is not None and not options.needs_calibration:
        cause = "only a method and a budget use it"
        warnings.warn(f"the calibration text is not read: {cause}", stacklevel=2)
    options = choose_types(checkpoint, choose_scheme(checkpoint, options))
    if options.budget is not None:
        options = _spend_budget(checkpoint, options, whole_blocks)
    if checkpoint.is_quantized:
        options = _keep_stored_schemes(checkpoint, options)
    options = spell_out_mix(checkpoint, options)
    if options.method == "rtn":
        default = CompileOptions.calibration_tokens
        options = dataclasses.replace(options, calibration=None, calibration_tokens=default)
    return options.resolve()


def find_codes(checkpoint: Checkpoint, options: CompileOptions) -> cache.CacheEntry:
    """For settled options. The details are the compiler's `report`, and the `seconds` it took."""
    tokens = options.calibration_tokens if options.needs_calibration else None
    return _run_once(checkpoint, options, f"Quantizing with {options.method}", tokens)


def quantize_checkpoint(checkpoint: Checkpoint, options: CompileOptions) -> Path:
    """The file of codes and scales for `options`, which is made unless it is in the cache."""
    return find_codes(checkpoint, settle_options(checkpoint, options)).path


def find_weights(checkpoint: Checkpoint, options: CompileOptions) -> list[Path]:
    """The compiler's `weights` for settled options. To round to the nearest it needs no codes."""
    if options.method == "rtn":
        return checkpoint.weight_files
    return [*checkpoint.weight_files, find_codes(checkpoint, options).path]
