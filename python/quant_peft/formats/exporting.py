"""Quantizes a language model, and writes it in another tool's format."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.errors import Error
from quant_peft.foreign.losses import InexactExportError, Losses
from quant_peft.foreign.source import Source, describe_source
from quant_peft.formats.tuned import HeldOutLosses, Judge, export_tuned
from quant_peft.language.default_scheme import EIGHT_BITS, choose_scheme
from quant_peft.language.ggml_types import SUPER_BLOCK, fit_to_rows, may_fall_back, write_rules
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.options import CompileOptions
from quant_peft.language.quantization import find_codes, settle_options, spell_out_mix
from quant_peft.query.files import list_codes
from quant_peft.query.rules import write_patterns
from quant_peft.query.schemes import parse_scheme
from quant_peft.support.extras import require
from quant_peft.support.files import check_apart, check_output, drafting
from quant_peft.tensors.codes import Weight, read_weights
from quant_peft.training.merge_layout import MergedLayout
from quant_peft.training.merging import choose_adapter

if TYPE_CHECKING:
    from quant_peft.foreign.gguf.writer import GgufExport

TABLES = {"gguf": "q8_0", "compressed-tensors": "none"}
"""The formats, each with the default scheme of the vocabulary table."""


Fallbacks = dict[str, tuple[str, str]]
_GGUF_CANDIDATES = "q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "q5_0", "q5_k", "q6_k", "q8_0"
_PACKED_CANDIDATES = "int4:channel:step=f16", "int4:group=128:step=f16", "q4_0", "q8_0"


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    elements: dict[str, int]
    """By the format's type."""
    inexact: list[str]
    """How it differs from the quantized model, its tokenizer included."""
    fallbacks: Fallbacks
    """For each weight whose rows GGUF cannot hold in its scheme, that and the one that it got."""
    losses: HeldOutLosses | None = None
    """For a model with an adapter merged."""


def describe_fallbacks(fallbacks: Mapping[str, tuple[str, str]]) -> list[str]:
    return [
        f"rows that are no multiple of {SUPER_BLOCK} get {used} for {wanted}, as in llama.cpp: "
        + ", ".join(write_patterns(name for name in fallbacks if fallbacks[name] == (wanted, used)))
        for wanted, used in sorted({*fallbacks.values()})
    ]


class _Export(Protocol):
    def plan(self, weights: Mapping[str, Weight]) -> dict[str, int]: ...

    def count_extra_bytes(self) -> int: ...

    def write(self, path: Path) -> None: ...


def _start_export(format: str, source: Source, losses: Losses) -> _Export:
    if format == "gguf":
        from quant_peft.foreign.gguf.writer import GgufExport

        return GgufExport(source, losses)
    from quant_peft.foreign.compressed_writer import CompressedExport

    return CompressedExport(source, losses)


def _list_gguf_schemes() -> list[str]:
    from quant_peft.foreign.gguf.blocks import TYPES

    return [*TYPES]


def _fit_budget(options: CompileOptions, format: str, extra_bytes: int) -> CompileOptions:
    """To the schemes that the format holds, and to the part of a size that is left for weights."""
    usual = _GGUF_CANDIDATES if format == "gguf" else _PACKED_CANDIDATES
    budget = f"{max(size - extra_bytes, 1)}B" if (size := options.budget_bytes) else options.budget
    # Otherwise a table of positions would get a scheme that no file holds.
    rules = options.list_rules() + ([f"<tables>={options.table}"] if options.table else [])
    candidates = options.candidates or usual
    return dataclasses.replace(
        options, budget=budget, candidates=candidates, rules=rules, rules_file=None
    )


def _fall_back(
    checkpoint: Checkpoint, options: CompileOptions, runs: Mapping[str, int]
) -> tuple[CompileOptions, Fallbacks]:
    """Adds rules for the rows that GGUF cannot hold in their schemes.

    Only the compiler knows which rule selects a layer, so it rounds the model once. `runs` are the
    lengths of the pieces in which llama.cpp reorders the rows of some weights.
    """
    if not any(map(may_fall_back, options.list_schemes())):
        return options, {}
    scheme = EIGHT_BITS if options.budget is not None else options.quantize
    trial = CompileOptions(scheme, options.table, options.list_rules()).resolve()
    found = {
        x.weight: (x.scheme, fit_to_rows(x.scheme, runs.get(x.weight, x.shape[x.axes[-1]])))
        for x in list_codes(find_codes(checkpoint, trial).path)
        if not x.order
    }
    fallbacks = {name: (wanted, used) for name, (wanted, used) in found.items() if wanted != used}
    rules = write_rules({name: used for name, (_, used) in fallbacks.items()})
    return dataclasses.replace(options, rules=[*rules, *options.resolve().rules]), fallbacks


def _settle_for_gguf(
    checkpoint: Checkpoint, options: CompileOptions, runs: Mapping[str, int]
) -> tuple[CompileOptions, Fallbacks]:
    if checkpoint.is_quantized:
        return _fall_back(checkpoint, settle_options(checkpoint, options), runs)
    # A budget has to count the layers that it does not choose for at their final size.
    options, fallbacks = _fall_back(
        checkpoint,
        spell_out_mix(checkpoint, choose_scheme(checkpoint, options), falls_back=False),
        runs,
    )
    return settle_options(checkpoint, options, whole_blocks=True), fallbacks


def _quantize(checkpoint: Checkpoint, options: CompileOptions) -> dict[str, Weight]:
    if (checkpoint.is_quantized or options.quantize == "none") and not options.list_rules():
        return read_weights(checkpoint.weight_files)
    codes = find_codes(checkpoint, options)
    schemes: dict[str, str] = {}
    for layer in codes.details["report"]["layers"]:
        name, scheme = layer["weight"], layer["scheme"]
        if layer["kind"] != "other" and schemes.setdefault(name, scheme) != scheme:
            both = f"{schemes[name]} and {scheme}"
            raise Error(f"the layers that share '{name}' need one scheme, not {both}")
    return read_weights([*checkpoint.weight_files, codes.path])


def _foresee_losses(options: CompileOptions, format: str) -> list[str]:
    """Those that follow from the schemes alone."""
    reasons = []
    for name in options.list_schemes():
        if not (scheme := parse_scheme(name)).has_codes:
            raise Error(f"the scheme '{name}' has no integer codes")
        if format == "gguf" and scheme.name in _list_gguf_schemes():
            continue
        if scheme.scaling == "divisor" or scheme.levels or scheme.has_block_scales:
            reasons.append(f"the values of {name} are not multiples of a stored step")
    return reasons


def _measure(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def _export(
    path: Path,
    format: str,
    allow_inexact: bool,
    checkpoint: Checkpoint,
    chosen: CompileOptions,
    check_draft: Callable[[Path], None] = lambda draft: None,
) -> Exported:
    losses = Losses()
    chooses_table = chosen.is_mix or (chosen.budget_bytes and format == "gguf")
    if chosen.table is None and not (checkpoint.is_quantized or chooses_table):
        chosen = dataclasses.replace(chosen, table=TABLES[format])
    chosen.check()

    def refuse_any(reasons: list[str]) -> None:
        if reasons and not allow_inexact:
            raise InexactExportError(reasons)

    # Calibration takes minutes, which a refusal should not waste.
    if chosen.needs_calibration and not checkpoint.is_quantized:
        refuse_any(_foresee_losses(chosen, format))
    export = _start_export(format, describe_source(checkpoint), losses)
    refuse_any(losses.describe())
    if chosen.budget is not None:
        chosen = _fit_budget(chosen, format, export.count_extra_bytes())
    if format == "gguf":
        chosen, fallbacks = _settle_for_gguf(
            checkpoint, chosen, cast("GgufExport", export).list_runs()
        )
    else:
        chosen = settle_options(checkpoint, choose_scheme(checkpoint, chosen, fine=EIGHT_BITS))
        fallbacks = {}
    elements = export.plan(_quantize(checkpoint, chosen))
    refuse_any(losses.describe())
    with drafting(path.resolve()) as draft:
        export.write(draft)
        check_draft(draft)
    return Exported(
        path, _measure(path), elements, losses.describe() + losses.unavoidable, fallbacks
    )


def _export_adapter(path: Path, checkpoint: Checkpoint, adapter: Adapter) -> Exported:
    from quant_peft.foreign.gguf.adapter_writer import write_adapter

    copies = MergedLayout(checkpoint, adapter, keep_type=False).copies
    dataclasses.replace(adapter, saved=copies, replaced={}).require_plain(
        "llama.cpp's adapter file"
    )
    with drafting(path.resolve()) as draft:
        elements = write_adapter(draft, describe_source(checkpoint), adapter)
    return Exported(path, _measure(path), elements, [], {})


def export_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str,
    *,
    allow_inexact: bool = False,
    revision: str | None = None,
    adapter: Adapter | str | os.PathLike[str] | None = None,
    adapter_only: bool = False,
    held_out: str | os.PathLike[str] | None = None,
    force: bool = False,
    threads: int = 0,
    **options: Any,
) -> Exported:
    """Writes a `gguf` file, or a new `compressed-tensors` folder.

    `options` are fields of `CompileOptions`, such as `quantize`, `table` and `method`. A model
    that is quantized already keeps its codes. Unless `allow_inexact` is set, one that the format
    cannot hold exactly raises `InexactExportError`. The ways in which llama.cpp differs for any
    file of such a model are only listed in the result's `inexact`.

    An `adapter`, or one that the model comes with, is merged. If most of its gain on the data
    `held_out` is then lost, `LossyExportError` is raised, unless `force` is set. With
    `adapter_only`, the GGUF file holds just the adapter.
    """
    if format not in TABLES:
        raise ValueError(f"the format must be {' or '.join(TABLES)}, not {format!r}")
    if adapter_only and format != "gguf":
        raise ValueError("an adapter alone is written as gguf")
    require(format, f"writing {format}")
    path, chosen = Path(output), CompileOptions(**options)
    check_output(path, is_folder=format != "gguf")
    if adapter_only and (held_out is not None or chosen.quantize or chosen.budget):
        raise ValueError("an adapter alone is neither quantized nor judged")
    checkpoint = open_checkpoint(model, revision)
    chosen.check()
    named = checkpoint.adapter_folder if adapter is None else adapter
    source = None if isinstance(named, Adapter | None) else Path(named)
    own_files = [source, *source.glob("adapter*.*")] if source else []
    check_apart(path, [*checkpoint.list_files(), *chosen.list_files(), *own_files, held_out])
    export = functools.partial(_export, path, format, allow_inexact)
    if named is None and not adapter_only:
        if held_out is not None:
            raise ValueError("only a model with an adapter is judged on held-out data")
        return export(checkpoint, chosen)

    adapter, checkpoint.adapter_folder = choose_adapter(checkpoint, adapter), None
    if adapter_only:
        return _export_adapter(path, checkpoint, adapter)
    given = None if held_out is None else Path(held_out)
    run = source.parent if source and source.is_file() else source
    judge = functools.partial(Judge, checkpoint, adapter, run, given, threads, chosen.is_float)
    done, losses = export_tuned(
        checkpoint, adapter, chosen, path.resolve().parent, judge, force, export
    )
    return dataclasses.replace(done, losses=losses)
