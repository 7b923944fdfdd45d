"""Times quant-peft and its peers in one run, and prints a table."""

import argparse
import dataclasses
import importlib
import json
import re
from pathlib import Path

# Each is a module with a function `run`, imported on demand since their peers differ.
SUITES = ["footprint", "matmul", "ops"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows as JSON")
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the cases to run"
    )
    args = parser.parse_args()

    print(f"{'Case':<30}{'Unit':<6}{'Ours':>10}{'Peer':>10}{'Ratio':>8}{'Target':>8}  Peer")
    rows = []
    for row in importlib.import_module(args.suite).run(args.only):
        rows.append(dataclasses.asdict(row))
        note = rows[-1].pop("note")
        target = "-" if row.target is None else f"{row.target:g}"
        verdict = "  MISSED" if row.target is not None and row.ratio < row.target else ""
        figures = f"{row.ours:>10.4g}{row.peer:>10.4g}{row.ratio:>8.2f}{target:>8}"
        peer = f"{row.peer_name}; {note}" if note else row.peer_name
        print(f"{row.case:<30}{row.unit:<6}{figures}  {peer}{verdict}", flush=True)
    if not rows:
        parser.error("--only matches no case")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
