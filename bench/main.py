"""Times quant-peft and its peers in one run, and prints a table."""

import argparse
import importlib
import re
from pathlib import Path

from quant_peft.support.charts import BLUE, RED, Bar, draw_bars
from timing import Row, print_heading, print_row, write_json

# Each is a module with a function `run`, imported on demand since their peers differ.
SUITES = [
    *("accuracy", "calls", "encoders", "footprint", "large", "library", "llm"),
    *("matmul", "ops", "scaling", "serve", "sorting", "startup", "train"),
]


def write_chart(rows: list[Row], path: Path) -> None:
    """The rows must have one peer."""
    bars = [
        Bar(row.case, row.ratio, row.target, RED if row.ratio < (row.target or 1) else BLUE)
        for row in rows
    ]
    title = f"Our ratio to {rows[0].peer_name}; grey is the target"
    path.write_text(draw_bars(bars, title, "{:.2f}\N{MULTIPLICATION SIGN}".format), "utf-8")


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
    group = parser.add_argument_group("accuracy")
    group.add_argument("--model", help="(default: SmolLM2-135M, or else GPT-2)")
    group.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).resolve().parents[2] / "shared/data",
        metavar="DIR",
        help="holds wikitext2-test.txt and wikitext2-valid-unk.txt (default: %(default)s)",
    )
    for flag, default, meaning in (
        ("--tokens", 20000, "the fewest to score"),
        ("--calibration-tokens", 32768, "for gptq and for the importance matrix"),
    ):
        group.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    args = parser.parse_args()

    print_heading()
    rows = []
    suite = importlib.import_module(args.suite)
    for row in suite.run(args.only, args) if args.suite == "accuracy" else suite.run(args.only):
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
