"""How long `quant-peft generate` takes to show its first text, once the model is cached.

The time runs from starting the process, so it includes Python, its imports, finding the model by
its name on the hub, loading it, and the prompt.
"""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from timing import ROUNDS, Row

CASE = "135m-first-token"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT_SECONDS = 2.0


def time_first_text() -> float:
    command = [sys.executable, "-m", "quant_peft", "generate", MODEL, "--temperature=0"]
    command += ["--prompt=What is the capital of France?", "--tokens=16"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        text = process.stdout.read(1)
        seconds = time.perf_counter() - started
        text += process.stdout.read()
        if b"Paris" not in text:
            raise RuntimeError(f"the answer is wrong: {text!r}; {process.stderr.read()!r}")
    return seconds


def run(only: re.Pattern[str]) -> Iterator[Row]:
    if not only.search(CASE):
        return
    time_first_text()  # Downloads and compiles what is missing.
    times = [time_first_text() for _ in range(ROUNDS)]
    median, note = statistics.median(times), f"{min(times):.2f} to {max(times):.2f} s"
    yield Row(CASE, "s", median, LIMIT_SECONDS, "the limit", LIMIT_SECONDS / median, 1.0, note)
