"""Times quant-peft and its peers in one run, and prints a table."""

import argparse
import importlib
import re
from pathlib import Path

from chart import write_chart
from timing import print_heading, print_row, write_json

# Each is a module with a function `run`, imported on demand since their peers differ.
SUITES = ["calls", "footprint", "llm", "matmul", "ops", "startup", "train"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows as JSON")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the rows with the first one's peer as SVG"
    )
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the cases to run"
    )
    args = parser.parse_args()

    print_heading()
    rows = []
    for row in importlib.import_module(args.suite).run(args.only):
        print_row(row)
        rows.append(row)
    if not rows:
        parser.error("--only matches no case")
    if args.json:
        write_json(rows, args.json)
    if args.chart:
        write_chart([row for row in rows if row.peer_name == rows[0].peer_name], args.chart)


if __name__ == "__main__":
    main()
