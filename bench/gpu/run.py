"""Checks results on this machine's GPU, and then times quant-peft against its peers."""

import argparse
import importlib
import json
import os
import re
import sys
import tarfile
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu.bundle import REHEARSAL_SIDE, Bundle
from timing import Row, print_rows, write_json

HOME = Path(__file__).resolve().parents[2]
SECONDS = 420
"""No case starts after this, which leaves a minute for the last."""

Job = tuple[str, Callable[[], list[Row]]]


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), metavar="FILE")
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the cases to run"
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="start no case after this")
    args = parser.parse_args()
    deadline, settings = (
        time.monotonic() + args.seconds,
        json.loads((HOME / "bundle.json").read_text()),
    )
    if settings["is_rehearsal"]:
        os.environ["QUANT_PEFT_BENCH_SIDE"] = REHEARSAL_SIDE
        print("This is a rehearsal: its times mean nothing.")
    outcomes: dict[str, list[str]] = {"passed": [], "failed": [], "not run": []}

    def run_jobs(bundle: Bundle) -> Iterator[Row]:
        rows: list[Row] = []
        for part in settings["parts"]:
            jobs: Iterator[Job] = importlib.import_module(f"gpu.{part}").list_jobs(bundle)
            for name, job in jobs:
                if not args.only.search(name):
                    continue
                outcome, new = "not run", []
                try:
                    if time.monotonic() < deadline:
                        new, outcome = job(), "passed"
                except NotImplementedError as reason:
                    print(f"{name}: {reason}")
                except Exception:
                    # The other cases are still worth their time.
                    outcome = "failed"
                    print(f"FAIL {name}\n{traceback.format_exc(-3)}")
                outcomes[outcome].append(name)
                rows += new
                write_json(rows, args.json)
                yield from new

    with tempfile.TemporaryDirectory() as programs:
        with tarfile.open(HOME / "programs.tar.xz") as archive:
            archive.extractall(programs, filter="data")
        print_rows(run_jobs(Bundle(Path(programs), settings["chip"], settings["is_rehearsal"])))
    for outcome in "failed", "not run":
        if outcomes[outcome]:
            print(f"{outcome.capitalize()}: {', '.join(outcomes[outcome])}")
    print(", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items()))
    return 1 if outcomes["failed"] or not outcomes["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
