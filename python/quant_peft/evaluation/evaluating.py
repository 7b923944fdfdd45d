"""Scores a text window by window, with a model and its float reference."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from quant_peft.adapters.adapter import Adapter
from quant_peft.checkpoints.calibration import choose_window
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.corpus import Corpus
from quant_peft.errors import Error
from quant_peft.evaluation.forward import Forward
from quant_peft.evaluation.layer_costs import LayerCost, list_costs, measure_damage
from quant_peft.evaluation.scores import Scores, Tally
from quant_peft.evaluation.timing import time_kernels
from quant_peft.language.hub import open_checkpoint
from quant_peft.language.options import CompileOptions
from quant_peft.language.quantization import settle_options
from quant_peft.support.progress import LOG, following


@dataclass(frozen=True)
class Evaluation:
    model: str
    reference: str | None
    text: str
    window: int
    stride: int
    options: CompileOptions
    weight_bytes: int
    scores: Scores
    layers: list[LayerCost] | None
    """If they were asked for. Kernels that serve no weight have rows too."""


class Span(NamedTuple):
    """Of a text's tokens, those from `start` to `end` are read, and from `first` on scored."""

    start: int
    first: int
    end: int


def plan_spans(length: int, window: int, stride: int) -> Iterator[Span]:
    """Hugging Face's recipe: each window scores what is new, but nothing predicts its first."""
    scored = 0
    for start in range(0, length, stride):
        span = Span(start, max(scored, start + 1), min(start + window, length))
        if span.first < span.end:
            yield span
        if (scored := span.end) == length:
            return


def _check_numbers(window: int, stride: int, tokens: int | None, threads: int) -> None:
    if window < 2:
        raise ValueError(f"the window must have at least 2 tokens, not {window}")
    if not 1 <= stride <= window:
        raise ValueError(f"the stride must be from 1 to the window's {window}, not {stride}")
    if tokens is not None and tokens < 2:
        raise ValueError(f"tokens must be at least 2, not {tokens}")
    if threads < 0:
        raise ValueError(f"threads must be 0 or more, not {threads}")


def _measure_text(corpus: Corpus, tokens: int | None) -> int:
    length = corpus.count(tokens)
    if length < 2:
        raise Error(f"{corpus.path} has too little text: scoring needs at least 2 tokens")
    if tokens is not None and length < tokens:
        warnings.warn(f"{corpus.path} has only {length} tokens, not {tokens}", stacklevel=3)
    return length


def _check_same_tokens(corpus: Corpus, reference: Checkpoint, count: int) -> None:
    """Predictions can be compared only if a number means the same token to both models."""
    other = Corpus(reference, corpus.path)
    if other.count(count) < count or (other.read(0, count) != corpus.read(0, count)).any():
        raise Error(f"the reference {reference.name} has another tokenizer than the model")


def _open_reference(name: str | os.PathLike[str]) -> Checkpoint:
    reference = open_checkpoint(name)
    if reference.is_quantized:
        warnings.warn(f"the reference {reference.name} is itself quantized", stacklevel=3)
    return reference


def _score(
    corpus: Corpus, length: int, stride: int, model: Forward, truth: Forward | None, tally: Tally
) -> Scores:
    spans, again = (plan_spans(length, model.window, stride) for _ in range(2))
    windows = corpus.cut((span.start, span.end) for span in again)
    with following("Scoring", "token") as follow:
        follow(0, length, "")
        for span, tokens in zip(spans, windows, strict=True):
            first = span.first - span.start
            rows = slice(first - 1, len(tokens) - 1)
            tally.add(tokens[first:], model(tokens)[rows], truth(tokens)[rows] if truth else None)
            follow(span.end, length, f"perplexity {tally.summarize().perplexity:.2f}")
    return tally.summarize()


def evaluate(
    model: str | os.PathLike[str],
    text: str | os.PathLike[str],
    options: CompileOptions | None = None,
    *,
    reference: str | os.PathLike[str] | bool = True,
    window: int | None = None,
    stride: int | None = None,
    tokens: int | None = None,
    layers: bool = False,
    revision: str | None = None,
    threads: int = 0,
) -> Evaluation:
    """Scores the first `tokens` of the file `text`, or all, in windows `stride` tokens apart.

    `reference` is the model to compare with. True means the same one in float, where that is
    another, and False none. `layers` also measures the size, error, damage and time of each layer.
    """
    checkpoint = open_checkpoint(model, revision)
    window = choose_window(checkpoint) if window is None else window
    stride = window if stride is None else stride
    _check_numbers(window, stride, tokens, threads)
    options = dataclasses.replace(options or CompileOptions(), cache_type="f32", sequences=1)
    options.check()
    corpus = Corpus(checkpoint, Path(text))
    length = _measure_text(corpus, tokens)
    baseline = None if isinstance(reference, bool) else _open_reference(reference)
    if baseline:
        _check_same_tokens(corpus, baseline, min(length, window))
    for each in filter(None, (checkpoint, baseline)):
        if window > (each.max_context or window):
            cause = f"{each.name} has only {each.max_context} positions"
            raise ValueError(f"the window is {window}, and {cause}")

    options = settle_options(checkpoint, options)
    is_rounded = not checkpoint.is_quantized and not options.is_float
    if reference is True and is_rounded:
        baseline = checkpoint
    elif reference is True and checkpoint.is_quantized:
        LOG.info("For the KL divergence, name the float model with --reference")
    forward, truth = Forward(checkpoint, options, window, threads, Adapter.find(checkpoint)), None
    if baseline:
        in_float = CompileOptions("none", gpu=options.gpu, cpu=options.cpu)
        truth = Forward(baseline, in_float, window, threads, Adapter.find(baseline))
        if truth.vocabulary != forward.vocabulary:
            counts = f"{truth.vocabulary} tokens, and the model {forward.vocabulary}"
            raise Error(f"the reference {baseline.name} has {counts}")
    scores = _score(corpus, length, stride, forward, truth, Tally(threads))

    costs = None
    if layers:
        del truth  # Measuring damage needs the memory.
        launches = [] if options.gpu else time_kernels(forward.call)
        damage = measure_damage(checkpoint, options, corpus, length, window) if is_rounded else {}
        costs = list_costs(forward.report, launches, damage)
    names = checkpoint.name, baseline.name if baseline else None, os.fspath(text)
    return Evaluation(
        *names, window, stride, options, forward.report["packed_bytes"], scores, costs
    )
