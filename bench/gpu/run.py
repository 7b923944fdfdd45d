"""Checks results on this machine's GPU, and then times quant-peft against its peers."""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import sys
import tarfile
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from gpu.bundle import REHEARSAL_SIDE, Bundle
from timing import Row, print_heading, print_row, write_json

HOME = Path(__file__).resolve().parents[2]
SECONDS = 420
"""No case starts after this."""
GRACE_SECONDS = 50
"""For a case that is under way by then."""
CASE_SECONDS = 120


def work(
    bundle: Bundle,
    parts: list[str],
    only: re.Pattern[str],
    seen: set[str],
    deadline: float,
    pipe: Connection,
) -> None:
    """Sends each case's name before it starts, and then its outcome and rows.

    A kernel that faults spoils the GPU for its process, so this one ends at the first failure.
    """
    for part in parts:
        for name, job in importlib.import_module(f"gpu.{part}").list_jobs(bundle):
            if name in seen or not only.search(name):
                continue
            pipe.send((name, "failed", []))
            try:
                pipe.send(
                    (name, "passed", job()) if time.time() < deadline else (name, "not run", [])
                )
            except NotImplementedError as reason:
                print(f"{name}: {reason}")
                pipe.send((name, "not run", []))
            except Exception:
                print(traceback.format_exc(-3))
                return
    pipe.send(None)


def supervise(bundle: Bundle, parts: list[str], args: argparse.Namespace) -> dict[str, str]:
    """Starts workers until one gets to the end. Returns the outcome of each case."""
    deadline, context = time.time() + args.seconds, multiprocessing.get_context("spawn")
    outcomes: dict[str, str] = {}
    rows: list[Row] = []
    os.environ["PYTHONUNBUFFERED"] = "1"  # A worker is killed with no chance to flush.
    while True:
        pipe, other_end = context.Pipe(duplex=False)
        seen, name = set(outcomes), "the start of a part"
        worker = context.Process(
            target=work, args=(bundle, parts, args.only, seen, deadline, other_end)
        )
        worker.start()
        other_end.close()
        try:
            while pipe.poll(max(1, min(CASE_SECONDS, deadline + GRACE_SECONDS - time.time()))):
                if (message := pipe.recv()) is None:
                    return outcomes
                name, outcomes[name], new = message
                for row in new:
                    print_row(row)
                    rows.append(row)
                write_json(rows, args.json)
            print(f"FAIL {name}: it took too long")
        except EOFError:
            print(f"FAIL {name}")
        finally:
            worker.kill()
            worker.join()
        if outcomes.get(name) != "failed" or time.time() > deadline:
            return outcomes | {"all later cases": "failed"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), metavar="FILE")
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the cases to run"
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="start no case after this")
    args = parser.parse_args()
    settings = json.loads((HOME / "bundle.json").read_text())
    if settings["is_rehearsal"]:
        os.environ["QUANT_PEFT_BENCH_SIDE"] = REHEARSAL_SIDE
        print("This is a rehearsal: its times mean nothing.")

    print_heading()
    with tempfile.TemporaryDirectory() as programs:
        with tarfile.open(HOME / "programs.tar.xz") as archive:
            archive.extractall(programs, filter="data")
        outcomes = supervise(
            Bundle(Path(programs), settings["chip"], settings["is_rehearsal"]),
            settings["parts"],
            args,
        )
    cases = {
        kind: [name for name in outcomes if outcomes[name] == kind]
        for kind in ("passed", "failed", "not run")
    }
    for kind in "failed", "not run":
        if cases[kind]:
            print(f"{kind.capitalize()}: {', '.join(cases[kind])}")
    print(", ".join(f"{len(names)} {kind}" for kind, names in cases.items()))
    return 1 if cases["failed"] or not cases["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
