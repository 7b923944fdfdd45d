"""Fine-tunes a language model on a file of text or chats."""

import dataclasses
import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_peft.adapters.adapter import Layout
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.language.default_scheme import choose_scheme
from quant_peft.language.fingerprint import describe_by_content
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.options import CompileOptions
from quant_peft.runtime.compiled import load
from quant_peft.runtime.model import Model
from quant_peft.support.progress import LOG, progress_bar
from quant_peft.training.compilation import (
    DEFAULT_CONTEXT,
    TrainingProgram,
    check_options,
    compile_training,
    resolve_options,
)
from quant_peft.training.data.reading import DataFile
from quant_peft.training.history import Record, write_history
from quant_peft.training.memory import check_memory, fits
from quant_peft.training.methods import Method, choose_method
from quant_peft.training.preparation import (
    HELD_OUT_WINDOWS,
    TrainingData,
    migrate_data,
    prepare_data,
)
from quant_peft.training.recipe import Recipe
from quant_peft.training.run_folder import (
    VERSION,
    RunFolder,
    StoredRun,
    check_inputs,
    read_stored_run,
)
from quant_peft.training.trainer import DivergenceError
from quant_peft.training.windows import Window, choose_batch, limit_call, pack_windows

SAVE_EVERY = 50


@dataclass(frozen=True)
class Run:
    folder: Path
    history: list[Record]
    """From step 0, also for a run that was resumed."""
    resumed_at: int | None


@dataclass
class _Loop:
    method: Method
    data: TrainingData
    history: list[Record]

    def _pack(self, windows: Sequence[Window]) -> Iterator[dict[str, Any]]:
        function = self.method.trainer.model["accumulate"]
        return pack_windows(windows, limit_call(self.data.context), function)

    def _evaluate(self) -> float | None:
        if not self.data.held_out:
            return None
        sums = [self.method.trainer.evaluate(inputs) for inputs in self._pack(self.data.held_out)]
        loss = sum(loss for loss, _ in sums) / sum(count for _, count in sums)
        if not math.isfinite(loss):
            raise DivergenceError(f"the held-out loss is {loss} at step {self.history[-1].step}")
        return loss

    def save(self) -> None:
        self.history[-1] = dataclasses.replace(self.history[-1], held_out_loss=self._evaluate())
        self.method.folder.save(self.method.trainer.get_state(), self.history)
        self.publish()

    def publish(self) -> None:
        self.method.follow_save()
        write_history(self.method.folder.path, self.history)

    def take_step(self, save_every: int) -> Record:
        trainer, recipe = self.method.trainer, self.method.recipe
        windows = choose_batch(self.data.windows, trainer.step, recipe.batch or 1, recipe.seed)
        for inputs in self._pack(windows):
            trainer.accumulate(inputs)
        update = trainer.update()
        self.history.append(Record(trainer.step, *dataclasses.astuple(update)))
        if self.method.follow_update() or self.method.is_finished or trainer.step % save_every == 0:
            self.save()
        return self.history[-1]


def _digest_model(base: Checkpoint) -> str:
    """By content, so that a run can move to another folder or machine."""
    digest = hashlib.sha256(repr(sorted(base.config.items())).encode())
    for path in base.weight_files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


_FIRST_CANDIDATES = (
    "int4:channel",
    "int4:group=128:asym:scale=f16",
    "q4_0",
    "int4:group=32:asym:scale=f16",
    "q8_0",
)
"""Those of a budget in a run folder that names none."""


def _describe_options(base: Checkpoint, options: CompileOptions) -> dict[str, Any]:
    """With None for what a run without a method leaves out, as checkpoints of version 1 do."""
    fields = dataclasses.asdict(describe_by_content(options))
    method = fields.pop("method")  # The recipe has one too.
    fields["rounding"] = None if method == "rtn" else method
    if not options.needs_calibration:
        fields["calibration"] = fields["calibration_tokens"] = None
    if options.time_limit is None:
        del fields["time_limit"]
    if (candidates := fields.pop("candidates")) != _FIRST_CANDIDATES and options.budget is not None:
        fields["candidates"] = [*candidates]
    if base.is_quantized or options.budget is not None:
        del fields["quantize"]  # It has no effect, yet the first version stored its default.
    return fields


def _describe_recipe(recipe: Recipe) -> dict[str, Any]:
    """With None for what is off, if a stored run may lack it."""
    optional = {"dora": recipe.dora or None, "modules_to_save": recipe.modules_to_save or None}
    return dataclasses.asdict(recipe) | optional


def _count_most_tokens(data: TrainingData, batch: int) -> int:
    """Of any call."""
    longest = max(len(each.tokens) for each in (*data.windows, *data.held_out))
    return min(longest * max(batch, len(data.held_out)), limit_call(data.context))


def _compile_to_fit(
    base: Checkpoint, options: CompileOptions, recipe: Recipe, tokens: int, threads: int
) -> tuple[TrainingProgram, Model]:
    """If memory is short, even a short window is recomputed, unless the recipe says not to."""
    program = compile_training(base, options, recipe)
    loaded = load(program.path, threads)
    if recipe.recompute is not None or program.recompute or fits(loaded, tokens):
        return program, loaded
    del loaded
    program = compile_training(base, options, dataclasses.replace(recipe, recompute=True))
    return program, load(program.path, threads)


def _fill_in(
    base: Checkpoint, recipe: Recipe, options: CompileOptions, stored: StoredRun
) -> tuple[Recipe, CompileOptions]:
    """What the user leaves open stays as the run began, whatever would be chosen today."""

    def take(given: Any, *names: str) -> Any:
        unnamed = (name for name in names if getattr(given, name) is None)
        return dataclasses.replace(given, **{name: stored.settings.get(name) for name in unnamed})

    if options.budget is None and not base.is_quantized:
        options = take(options, "quantize")
    if options.budget is not None and not options.candidates:
        candidates = stored.settings.get("candidates", _FIRST_CANDIDATES)
        options = dataclasses.replace(options, candidates=candidates)
    if options.method == "mse" and stored.settings.get("calibration_tokens") is None:
        options = dataclasses.replace(options, calibration_tokens=0)
    return take(recipe, "steps", "context", "batch", "recompute"), take(options, "activations")


def _prepare(
    base: Checkpoint,
    paths: Sequence[str | os.PathLike[str]],
    recipe: Recipe,
    held_out_windows: int,
    stored: StoredRun | None,
) -> TrainingData:
    files = [DataFile.read(path) for path in paths]
    if stored and stored.version == 1 and recipe.context:
        return migrate_data(base, files, recipe.context, held_out_windows, stored.settings)
    return prepare_data(base, files, recipe.context, held_out_windows)


def _introduce(
    data: TrainingData, resumed_at: int | None, recipe: Recipe, options: CompileOptions
) -> None:
    if resumed_at is not None:
        scheme = f", in {options.quantize}" if options.quantize not in (None, "none") else ""
        LOG.info("Resuming after step %d of %d%s", resumed_at, recipe.steps, scheme)
    for note in data.notes:
        LOG.info("%s", note)
    again = ", and computes activations twice to save memory" if recipe.recompute else ""
    LOG.info("Each of %d steps takes %d of the windows%s", recipe.steps, recipe.batch, again)
    for warning in data.warnings:
        warnings.warn(warning, stacklevel=2)


def _train(loop: _Loop, steps: int, save_every: int, on_step: Callable[[Record], object]) -> None:
    trainer = loop.method.trainer
    if loop.history:
        trainer.set_state(loop.method.folder.read_state())
        loop.publish()  # The run may have been killed just after it saved.
    else:
        loop.history.append(Record(0))
        loop.save()
        on_step(loop.history[0])
    known = (record.held_out_loss for record in reversed(loop.history))
    held_out = next(filter(None, known), None)
    with progress_bar("Training", steps, "step", done=trainer.step) as advance:
        while trainer.step < steps:
            record = loop.take_step(save_every)
            held_out = record.held_out_loss or held_out
            advance(
                1, f"loss {record.loss:.3f}" + (f", held out {held_out:.3f}" if held_out else "")
            )
            on_step(record)


def finetune(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    recipe: Recipe | None = None,
    options: CompileOptions | None = None,
    *,
    held_out: str | os.PathLike[str] | None = None,
    held_out_windows: int = HELD_OUT_WINDOWS,
    save_every: int = SAVE_EVERY,
    layout: Layout = "peft",
    revision: str | None = None,
    threads: int = 0,
    on_step: Callable[[Record], object] = lambda record: None,
) -> Run:
    """Writes an adapter, or for QAT and ReLoRA a model, to the folder `output`.

    If that holds a checkpoint of the same run, it goes on from there, with the scheme, context
    and steps of that run unless they are named. A finished run may be given more steps.
    The held-out loss is taken at each checkpoint, on the first windows of `held_out`, or else on
    the last ones of `data`.
    """
    if save_every < 1 or held_out_windows < 0 or threads < 0:
        raise ValueError("save_every must be positive, and held_out_windows and threads 0 or more")
    if layout not in ("peft", "gemma"):
        raise ValueError(f"the layout must be peft or gemma, not {layout!r}")
    base, recipe = open_checkpoint(model, revision), recipe or Recipe()
    options, paths = options or CompileOptions(), [data] if held_out is None else [data, held_out]
    base.require_no_adapter("fine-tuning")
    inputs = [*paths, *options.list_files(), model, *base.list_files()]
    check_inputs(Path(output), choose_method(recipe).list_results(base), inputs)
    if stored := read_stored_run(Path(output)):
        recipe, options = _fill_in(base, recipe, options, stored)
    check_options(base, resolve_options(options, recipe), recipe)
    if layout == "gemma" and (recipe.dora or recipe.modules_to_save):
        raise ValueError("gemma.peft's layout holds neither DoRA nor modules to save")
    prepared = _prepare(base, paths, recipe, held_out_windows, stored)
    batch = recipe.batch or prepared.choose_batch(recipe.context or DEFAULT_CONTEXT)
    steps = recipe.steps or -(-len(prepared.windows) // batch)
    recipe = dataclasses.replace(recipe, steps=steps, batch=batch, context=prepared.context)
    if stored is None:
        RunFolder(Path(output), {}).read_history()  # A folder that is in use is refused first.
        options = choose_scheme(base, options)
    options = resolve_options(options, recipe)
    settings = {"model": _digest_model(base), "context": recipe.context, **prepared.digests}
    settings |= {"layout": layout, **_describe_recipe(recipe), **_describe_options(base, options)}
    origin = {"files": [*map(os.path.abspath, paths)], "held_out_windows": held_out_windows}
    folder = RunFolder(Path(output), settings, stored.version if stored else VERSION, origin)
    with folder.locked():
        history = folder.read_history()
        resumed_at = history[-1].step if history else None
        tokens = _count_most_tokens(prepared, batch)
        program, loaded = _compile_to_fit(base, options, recipe, tokens, threads)
        recipe = dataclasses.replace(recipe, recompute=program.recompute)
        check_memory(loaded, recipe, tokens)
        folder.settle("recompute", program.recompute)
        method = choose_method(recipe)(base, recipe, program, folder, layout)
        method.start(loaded, resumed_at or 0)
        _introduce(prepared, resumed_at, recipe, options)
        try:
            _train(_Loop(method, prepared, history), steps, save_every, on_step)
        except DivergenceError as error:
            advice = "the last checkpoint is untouched; try a lower learning rate"
            raise DivergenceError(f"{error}; {advice}") from error
    return Run(folder.path, history, resumed_at)
