import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import quant_peft
from helpers.environment import EMULATOR, emulate
from helpers.handwritten import as_list, assert_same_bits
from helpers.tracing import load_ops_once

os.environ.setdefault("QUANT_PEFT_CUDA_DRIVER", str(EMULATOR))


def pytest_addoption(parser):
    parser.addoption("--gpu", help="compile the tests of the CPU for this chip instead")


def pytest_configure():
    # Imports and traces make many objects and little garbage.
    gc.set_threshold(100_000)


def pytest_collection_finish():
    if "torch" in sys.modules:
        load_ops_once()
    # The frameworks' millions of objects would slow each collection of garbage.
    gc.collect()
    gc.freeze()


@pytest.fixture
def build(tmp_path, request):
    """Compiles MLIR text, for a GPU if `chip` is given, and loads it.

    An empty `chip` insists on the CPU. The model gets the compiler's `report` and its `path`.
    """
    count = 0

    def compile_text(text, weights=None, threads=0, chip=None, **options):
        nonlocal count
        count += 1
        model, stored, output = (tmp_path / f"{count}.{end}" for end in ("mlir", "st", "qpf"))
        model.write_text(text, encoding="utf-8")
        if isinstance(weights, Path):
            stored = weights
        else:
            quant_peft.save_weights(weights or {}, stored)
        if chip := request.config.getoption("gpu") if chip is None else chip:
            flags = [flag for flag in options.get("flags", []) if not flag.startswith("--cpu")]
            options["flags"] = [*flags, "--target=cuda", f"--gpu={chip}"]
        report = quant_peft.compile_files(model, output, weights=stored, **options)
        with pytest.MonkeyPatch.context() as patch:
            if chip:
                emulate(patch, chip)
            loaded = quant_peft.load(output, threads)
        loaded.report, loaded.path = report, output
        return loaded

    return compile_text


@pytest.fixture
def both(build):
    """Compiles MLIR text with the plain and the tuned lowering.

    A call returns the list of results, which must be the same from both and on any threads.
    """

    def compile_text(text):
        tuned = build(text, threads=3)
        models = tuned, quant_peft.load(tuned.path, 1), build(text, flags=["--plain"])

        def run(**inputs):
            outcomes = []
            for model in models:
                copies = {
                    k: v.copy() if isinstance(v, np.ndarray) else v for k, v in inputs.items()
                }
                try:
                    outcomes.append(as_list(model(copies)))
                except quant_peft.Error as error:
                    outcomes.append(error)
            assert len({type(outcome) for outcome in outcomes}) == 1, outcomes
            if isinstance(outcomes[0], Exception):
                raise outcomes[0]
            for first, *others in zip(*outcomes, strict=True):
                for other in others:
                    assert_same_bits(other, first)
            return outcomes[0]

        run.tuned = tuned
        return run

    return compile_text
