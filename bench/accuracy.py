"""What four bits cost: against llama.cpp's own quantization, and by scheme and method.

Every figure is over the same tokens, the second halves of windows from the start of the test text,
and every KL divergence is from the same float logits, which llama.cpp computes once.
"""

import argparse
import dataclasses
import itertools
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import numpy as np

from accuracy_peer import LEAST_LOG_PROBABILITY, SCORED, WINDOW, Peer, Verdict, list_types, remember
from quant_peft import Error
from quant_peft.checkpoints.calibration import read_calibration
from quant_peft.checkpoints.corpus import Corpus
from quant_peft.checkpoints.text import load_tokenizer
from quant_peft.evaluation.forward import Forward
from quant_peft.evaluation.scores import Tally
from quant_peft.formats import export_model
from quant_peft.language import Checkpoint, CompileOptions, open_checkpoint
from quant_peft.language.fingerprint import describe_by_content, fingerprint_weights
from quant_peft.language.options import METHODS
from quant_peft.language.quantization import find_codes, settle_options
from quant_peft.support.progress import LOG, following
from timing import THREADS, Row

MODELS = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
)
TEST_TEXT, CALIBRATION_TEXT = "wikitext2-test.txt", "wikitext2-valid-unk.txt"
SECONDS = {"gptq": 900, "best": 1800}
SCHEMES = "q4_0", "iq4_nl", "q4_k_m", "q6_k", "q8_0"
EXPORTED = (
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q4_k_m", "q5_k_m", "iq4_nl", "iq4_xs"),
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "nvfp4"),
)
PEER_TYPES = {
    "Q4_0": ("IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_0", "Q3_K_L", "Q3_K_M"),
    "Q3_K_S": ("IQ3_M", "IQ3_S", "IQ3_XS", "Q3_K_S", "IQ3_XXS", "Q2_K"),
}
"""By the type that sets the size, those of llama.cpp that may be best within it."""


def _open_model(name: str | None) -> Checkpoint:
    for candidate in () if name else MODELS[:-1]:
        try:
            return open_checkpoint(candidate)
        except Error as error:
            LOG.info("%s", error)
    return open_checkpoint(name or MODELS[-1])


def _describe(verdict: Verdict) -> str:
    figures = verdict.perplexity, verdict.top1_agreement, verdict.bytes / 1e6
    return "perplexity {:.3f}, top-1 {:.1%}, {:.2f} MB".format(*figures)


def _agree(case: str, ours: float, peer: float, peer_name: str, tolerance: float) -> Row:
    """For figures that should be equal, the ratio is the smaller over the larger."""
    ratio, note = min(ours, peer) / max(ours, peer), f"ours differs by {ours / peer - 1:+.3%}"
    return Row(case, "ppl", ours, peer, peer_name, ratio, round(1 / (1 + tolerance), 4), note)


class Suite:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._text, self._calibration = args.data / TEST_TEXT, args.data / CALIBRATION_TEXT
        for path in self._text, self._calibration:
            if not path.is_file():
                raise Error(f"{path} is missing; name the folder of WikiText-2 with --data")
        self._calibration_tokens, self._scratch = args.calibration_tokens, scratch
        self._checkpoint = _open_model(args.model)
        per_window = SCORED.stop - SCORED.start
        self._windows = max(2, -(-args.tokens // per_window))
        self._verdicts: dict[tuple[str, str], Verdict] = {}
        LOG.info("%s, scored on %d tokens", self._checkpoint.name, self._windows * per_window)

    def _choose_fields(self, scheme: str | None, method: str) -> dict[str, Any]:
        """Of `CompileOptions`. Like llama.cpp, we leave GPT-2's table of positions in float."""
        rules = ["wpe=none"] if self._checkpoint.config["model_type"] == "gpt2" else []
        fields: dict[str, Any] = {"method": method}
        fields |= {"quantize": scheme, "table": "q8_0", "rules": rules} if scheme else {}
        if CompileOptions(**fields).needs_calibration:
            fields |= {
                "calibration": self._calibration,
                "calibration_tokens": self._calibration_tokens,
            }
        return fields

    def _export(self, name: str, **fields: Any) -> Path:
        return export_model(self._checkpoint.folder, self._scratch / name, "gguf", **fields).path

    @cached_property
    def _peer(self) -> Peer:
        return Peer(self._export("float.gguf", quantize="none"), self._text, self._windows)

    @cached_property
    def _our_file(self) -> Path:
        return self._export("gptq.gguf", **self._choose_fields("q4_0", "gptq"))

    @cached_property
    def _plain_verdict(self) -> Verdict:
        return self._peer.judge(self._peer.quantize(), "its Q4_0")

    @cached_property
    def _other_peer(self) -> Peer:
        """For Python's language reference, which is no encyclopedia, and has code in it."""
        text = self._scratch / "other.txt"
        text.write_text("\n".join(topics.values()), encoding="utf-8")
        return Peer(self._scratch / "float.gguf", text, self._windows)

    def _quantize_with_importance(self, kind: str | None = None) -> Path:
        """On the windows that gptq sees. One more makes up for tokens that merge at the seams."""
        windows = read_calibration(self._checkpoint, self._calibration, self._calibration_tokens)
        tokens = np.concatenate([*windows, windows[0]]).tolist()
        text = load_tokenizer(self._checkpoint).decode(tokens, skip_special_tokens=False)
        return self._peer.quantize(text, len(windows), kind)

    def compare_best(self, case: str, size_of: str, target: float | None) -> list[Row]:
        """Our file may be as large as llama.cpp's best among those of about the size of a type."""
        limit = 1.01 * self._peer.quantize(kind=size_of).stat().st_size
        files = {kind: self._quantize_with_importance(kind) for kind in PEER_TYPES[size_of]}
        verdicts = {
            kind: self._peer.judge(path, f"its {kind}")
            for kind, path in files.items()
            if path.stat().st_size <= limit
        }
        kind = min(verdicts, key=lambda each: verdicts[each].kl_divergence)
        fields = self._choose_fields(None, "best") | {"budget": f"{verdicts[kind].bytes}B"}
        ours, rows = self._export("best.gguf", **fields), []
        if ours.stat().st_size > verdicts[kind].bytes:
            raise RuntimeError(f"our file is larger than llama.cpp's {kind}")
        for name, judge, goal in (case, self._peer, target), (f"{case}-other", self._other_peer, 1):
            own, peer = judge.judge(ours, "our best"), judge.judge(files[kind], f"its {kind}")
            figures = own.kl_divergence, peer.kl_divergence, f"{judge.name}, {kind}"
            note = f"{_describe(peer)}; ours {_describe(own)}"
            rows.append(Row(name, "nats", *figures, figures[1] / figures[0], goal, note))
        return rows

    def compare(self, case: str, has_importance: bool, target: float) -> list[Row]:
        theirs = self._quantize_with_importance() if has_importance else self._peer.quantize()
        name = f"Q4_0{' with an importance matrix' * has_importance}"
        peer = self._peer.judge(theirs, f"its {name}")
        our_types, their_types = list_types(self._our_file), list_types(theirs)
        changed = {
            (our_types.get(key), kind) for key, kind in their_types.items() - our_types.items()
        }
        # With an importance matrix it widens some layers. It keeps that advantage.
        widened = {(gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q4_1)}
        if our_types.keys() != their_types.keys() or changed - (
            widened if has_importance else set()
        ):
            raise RuntimeError(f"our tensors' types differ from llama.cpp's: {changed}")
        ours = self._peer.judge(self._our_file, "our Q4_0")
        figures = ours.kl_divergence, peer.kl_divergence, f"{self._peer.name}, {name}"
        note = f"{_describe(peer)}; ours {_describe(ours)}"
        return [Row(case, "nats", *figures, peer.kl_divergence / ours.kl_divergence, target, note)]

    def _score(self, checkpoint: Checkpoint, options: CompileOptions, title: str) -> Verdict:
        """With our own runtime, and the KL divergence as llama.cpp defines it."""
        forward = Forward(checkpoint, settle_options(checkpoint, options), WINDOW, THREADS)
        starts = range(0, self._windows * WINDOW, WINDOW)
        windows = Corpus(self._checkpoint, self._text).cut((at, at + WINDOW) for at in starts)
        tally, divergences, agreements = Tally(), [], []
        with following(f"Scoring {title}") as follow:
            for tokens, (theirs, truth) in zip(windows, self._peer.read_reference(), strict=True):
                if (tokens[1:] != theirs[1:]).any():
                    raise RuntimeError("llama.cpp cuts the text into other tokens than we do")
                logits = forward(tokens)[SCORED]
                tally.add(tokens[1:][SCORED], logits)
                for row, true in zip(logits, truth, strict=True):
                    kept, shifted = true > LEAST_LOG_PROBABILITY, row - row.max()
                    gaps = true[kept] - shifted[kept] + np.log(np.exp(shifted).sum())
                    divergences.append(float((np.exp(true[kept]) * gaps).sum()))
                    agreements.append(row.argmax() == true.argmax())
                follow(len(agreements) // len(logits), self._windows, "windows")
        means = float(np.mean(divergences)), float(np.mean(agreements))
        return Verdict(tally.summarize().perplexity, *means, forward.report["packed_bytes"])

    def _judge(self, options: CompileOptions, title: str) -> Verdict:
        def write(output: Path) -> dict[str, Any]:
            output.touch()
            return dataclasses.asdict(self._score(self._checkpoint, options, title))

        key = fingerprint_weights(self._checkpoint, describe_by_content(options), self._peer.key)
        return Verdict(**remember(key, write).details)

    def _judge_scheme(self, scheme: str, method: str) -> Verdict:
        options = CompileOptions(**self._choose_fields(scheme, method))
        self._verdicts[scheme, method] = self._judge(options, f"{scheme} with {method}")
        return self._verdicts[scheme, method]

    def check_export(self, case: str, scheme: str) -> list[Row]:
        """Both sides run the same file, in which some rows may have fallen back to other types."""
        path = self._export(
            f"{scheme}.gguf", allow_inexact=True, **self._choose_fields(scheme, "rtn")
        )
        peer = self._peer.judge(path, f"our {scheme}").perplexity
        ours = self._score(open_checkpoint(path), CompileOptions(), path.name).perplexity
        path.unlink()
        return [_agree(case, ours, peer, f"{self._peer.name} on our file", 0.01)]

    def check_float(self, case: str) -> list[Row]:
        ours = self._judge(CompileOptions("none"), "the float model").perplexity
        return [_agree(case, ours, self._peer.float_perplexity, self._peer.name, 0.001)]

    def time_method(self, case: str, method: str) -> list[Row]:
        options = CompileOptions(**self._choose_fields("iq4_nl", method))
        entry = find_codes(self._checkpoint, settle_options(self._checkpoint, options))
        seconds, limit = entry.details["seconds"], SECONDS[method]
        note = f"when it made {entry.path}"
        return [Row(case, "s", seconds, limit, "the limit", limit / seconds, 1.0, note)]

    def fill_table(self, case: str, scheme: str, method: str) -> list[Row]:
        ours, peer = self._judge_scheme(scheme, method), self._plain_verdict
        name, note = f"{self._peer.name}, Q4_0", f"ours {_describe(ours)}"
        pairs = {
            (f"{case}-kl", "nats"): (ours.kl_divergence, peer.kl_divergence),
            (f"{case}-ppl", "ppl"): (ours.perplexity, peer.perplexity),
        }
        return [Row(*key, a, b, name, b / a, None, note) for key, (a, b) in pairs.items()]

    def list_cases(self) -> dict[str, Callable[[str], list[Row]]]:
        """The headlines first, and the table's slow methods last."""
        cases: dict[str, Callable[[str], list[Row]]] = {
            "kl-q4_0": partial(self.compare, has_importance=False, target=1.4),
            "kl-q4_0-imatrix": partial(self.compare, has_importance=True, target=1.0),
            "kl-best": partial(self.compare_best, size_of="Q4_0", target=1.6),
            "kl-best-3.5": partial(self.compare_best, size_of="Q3_K_S", target=None),
            **{f"{name}-time": partial(self.time_method, method=name) for name in SECONDS},
            **{f"ppl-exported-{x}": partial(self.check_export, scheme=x) for x in EXPORTED},
            "ppl-float": self.check_float,
        }
        for method, scheme in itertools.product(METHODS, SCHEMES):
            cases[f"table-{scheme}-{method}"] = partial(
                self.fill_table, scheme=scheme, method=method
            )
        return cases

    def print_table(self) -> None:
        if not self._verdicts:
            return
        print(f"\nPerplexity (KL divergence); in float, {self._peer.float_perplexity:.2f}\n")
        print(f"| Scheme | MB | {' | '.join(METHODS)} |\n|---|---|{'---|' * len(METHODS)}")
        for scheme in SCHEMES:
            row = [self._verdicts.get((scheme, method)) for method in METHODS]
            if known := next(filter(None, row), None):
                cells = (f"{x.perplexity:.2f} ({x.kl_divergence:.4f})" if x else "-" for x in row)
                print(f"| `{scheme}` | {known.bytes / 1e6:.1f} | {' | '.join(cells)} |")


def run(only: re.Pattern[str], args: argparse.Namespace) -> Iterator[Row]:
    LOG.addHandler(logging.StreamHandler())
    LOG.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            suite = Suite(args, Path(scratch))
            for case, measure in suite.list_cases().items():
                if only.search(case):
                    yield from measure(case)
            suite.print_table()
        except Error as error:
            raise SystemExit(f"error: {error}") from error
