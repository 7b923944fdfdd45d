"""Merges an adapter into a model's weights, unless rounding the result would lose its effect."""

import dataclasses
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.layers import Layer, drop_routers
from quant_peft.errors import Error
from quant_peft.language.default_scheme import EIGHT_BITS, choose_scheme
from quant_peft.language.ggml_types import choose_mix_types, fit_to_rows
from quant_peft.language.graphs import export_step, list_layers
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.options import MIXES, CompileOptions
from quant_peft.language.quantization import spell_out_mix
from quant_peft.query.schemes import parse_scheme
from quant_peft.support.files import check_apart, check_output, drafting
from quant_peft.training.merge_effect import Verdict
from quant_peft.training.merge_layout import MergedLayout, merge_layer
from quant_peft.training.merge_sample import GivenText, WrittenText
from quant_peft.training.merge_trial import Trial

THRESHOLD = 0.5
_NARROW_TYPES = {"bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class MergedLayer:
    name: str
    scheme: str
    kept: float
    """As in `MergedWeight`. It is often 0 in a merge that works, so it decides nothing."""


class MergeReport(list[MergedLayer]):
    """The merged layers, with the verdict on the whole model."""

    def __init__(
        self, layers: Iterable[MergedLayer], rounding: list[str], verdict: Verdict | None
    ) -> None:
        super().__init__(layers)
        self.rounding = rounding
        """The 16-bit types and the schemes that merged layers go through."""
        self.verdict = verdict
        """None if they go through none, so that the merge is exact."""

    @property
    def kept(self) -> float:
        """The share of the adapter's effect on the predictions that the merged model shows."""
        return self.verdict.kept if self.verdict else 1.0


class LossyMergeError(Error):
    """Too little of the adapter's effect would be left. `layers` is the report."""

    def __init__(self, message: str, layers: MergeReport) -> None:
        super().__init__(message)
        self.layers = layers


def _explain_loss(verdict: Verdict, rounding: list[str], threshold: float) -> str:
    if verdict.is_drowned:
        ratio = verdict.deviation / verdict.effect
        loss = f"drowns the adapter's effect in noise that is {ratio:,.0f} times as large"
    else:
        loss = f"keeps {verdict.kept:.1%} of the adapter's effect, and {threshold:.1%} is needed"
    remedies = ["keep the adapter apart with generate --adapter"]
    if set(rounding) & set(_NARROW_TYPES.values()):
        remedies.append("leave out --keep-type")
    if schemes := set(rounding) - set(_NARROW_TYPES.values()):
        is_fine = all(parse_scheme(scheme).bits >= 8 for scheme in schemes)
        finer = "none" if is_fine else f"{EIGHT_BITS} or none"
        remedies.append(f"merge and run with --quantize {finer}")
    return (
        f"rounding to {' and '.join(rounding)} {loss}, judged on {verdict.sample}; "
        f"{', or '.join(remedies)}; --text judges on your own text, and --force writes it anyway"
    )


def choose_adapter(base: Checkpoint, given: Adapter | str | os.PathLike[str] | None) -> Adapter:
    if given is None:
        if (held := Adapter.find(base)) is None:
            raise Error(f"{base.name} holds no adapter; name one with --adapter")
        return held
    if base.adapter_folder:
        raise Error(
            f"the model already comes with the adapter in {base.adapter_folder}; "
            "leave out --adapter to merge that one, and then merge any other into the result"
        )
    return given if isinstance(given, Adapter) else Adapter.load(given)


def _write_merged(
    folder: Path,
    layout: MergedLayout,
    adapter: Adapter,
    options: CompileOptions,
    mix: Mapping[str, str],
) -> tuple[Checkpoint, list[MergedLayer]]:
    done: dict[str, MergedLayer] = {}

    def change(layer: Layer, weight: NDArray[Any]) -> NDArray[Any]:
        is_table = layer.is_head or layer.is_lookup
        scheme = (options.table if is_table else options.quantize) or "none"
        if layer.name in mix and not (is_table and options.table):
            scheme = fit_to_rows(mix[layer.name], layer.inputs)
        if not drop_routers([layer.name], layout.stacks):
            scheme = "none"
        merged = merge_layer(adapter, layer, weight, scheme)
        done[layer.name] = MergedLayer(layer.name, scheme, merged.kept)
        return merged.weight

    return layout.write(folder, change), [done[layer.name] for layer in layout.layers]


def _merge_and_judge(
    folder: Path,
    base: Checkpoint,
    adapter: Adapter,
    options: CompileOptions,
    keep_type: bool,
    text: GivenText | None,
    threads: int,
) -> MergeReport:
    layout = MergedLayout(base, adapter, keep_type)
    types = layout.list_types()
    narrow = [short for name, short in _NARROW_TYPES.items() if name in types]
    if options.is_float and not narrow:
        return MergeReport(_write_merged(folder, layout, adapter, options, {})[1], [], None)

    sample = text or WrittenText(base)
    unmerged = layout.write(folder, None)
    # An untied head counts towards the size, as it will when the merged model runs.
    options = choose_scheme(unmerged, options)
    mix = {}
    if options.quantize in MIXES:
        mix = choose_mix_types(options.quantize, list_layers(export_step(unmerged)))
    untied = dataclasses.replace(adapter, saved=layout.copies, replaced={})
    trial = Trial(unmerged, untied, spell_out_mix(unmerged, options), sample, threads)
    shutil.rmtree(folder)
    merged, layers = _write_merged(folder, layout, adapter, options, mix)
    schemes = dict.fromkeys(layer.scheme for layer in layers if layer.scheme != "none")
    return MergeReport(layers, [*narrow, *schemes], trial.judge(merged))


def merge(
    model: str | os.PathLike[str],
    adapter: Adapter | str | os.PathLike[str] | None,
    output: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    table: str | None = None,
    text: str | os.PathLike[str] | None = None,
    threshold: float = THRESHOLD,
    force: bool = False,
    keep_type: bool = False,
    revision: str | None = None,
    threads: int = 0,
) -> MergeReport:
    """Writes the merged model, in floats, to the new folder `output`.

    `adapter` is None for a model that comes with one, such as an adapter's folder.
    `quantize` and `table` are the schemes that it is going to run with. If it would then show less
    than `threshold` of the adapter's effect, `LossyMergeError` is raised, unless `force` is set.
    That is judged on the file `text`, or else on what the adapted model writes. Even 16 bits
    round much of an update away, so without `keep_type` merged layers are stored in f32.
    """
    if not 0 <= threshold <= 1:
        raise ValueError(f"the threshold must be from 0 to 1, not {threshold}")
    if threads < 0:
        raise ValueError(f"threads must be 0 or more, not {threads}")
    base, options = open_checkpoint(model, revision), CompileOptions(quantize, table).resolve()
    options.check()
    base.require_float("merging")
    folder, named = Path(output).resolve(), None if isinstance(adapter, Adapter) else adapter
    check_apart(folder, [base.folder, base.adapter_folder, named, text])
    adapter = choose_adapter(base, adapter)
    given = None if text is None else GivenText(base, Path(text))
    folder.parent.mkdir(parents=True, exist_ok=True)
    check_output(folder, is_folder=True)
    with drafting(folder) as draft:
        report = _merge_and_judge(draft, base, adapter, options, keep_type, given, threads)
        if report.verdict and report.kept < threshold and not force:
            raise LossyMergeError(_explain_loss(report.verdict, report.rounding, threshold), report)
    return report
