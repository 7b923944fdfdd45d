"""Compares the plain and the tuned lowering with XLA and NumPy, on random programs and layers.

Each seed gives one case. A failure is shrunk, and printed with a name that --replay takes.
"""

import argparse
import itertools
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

from differential.case import Case, read_case

BATCH = 12
_own = threading.local()


def choose_case(seed, family=None):
    return Case(family or ("layer" if seed % 6 == 5 else "program"), seed)


def _judge(cases, **options):
    # Only the workers need JAX.
    from differential.judging import Judge

    return Judge(**options).report(cases)


def _judge_apart(cases, **options):
    """In this thread's own process, which XLA may end, and in which JAX's caches grow."""
    if not getattr(_own, "worker", None):
        context = multiprocessing.get_context("spawn")
        _own.worker = ProcessPoolExecutor(1, context, max_tasks_per_child=40)
    try:
        return _own.worker.submit(_judge, cases, **options).result()
    except BrokenProcessPool:
        _own.worker = None
    if len(cases) == 1:
        return [f"{cases[0]}: the reference crashes"]
    return [report for case in cases for report in _judge_apart([case], **options)]


def _parse_arguments():
    parser = argparse.ArgumentParser("test/differential/run", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--count", type=int, default=100, help="how many (default: 100)")
    parser.add_argument(
        "--family", choices=["program", "layer"], help="only these (default: 5 to 1)"
    )
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--gpu", metavar="CHIP", help="compile for this chip, such as sm_80")
    parser.add_argument("--cpu", metavar="NAME", help="compile for this CPU, such as x86-64")
    parser.add_argument(
        "--replay", type=read_case, nargs="+", metavar="CASE", help="run only these"
    )
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the files of failures here")
    parser.add_argument("--no-shrink", action="store_true", help="report failures as they are")
    return parser.parse_args()


def main():
    args = _parse_arguments()
    seeds = range(args.seed, args.seed + args.count)
    cases = args.replay or [choose_case(seed, args.family) for seed in seeds]
    target = ["--target=cuda", f"--gpu={args.gpu}"] if args.gpu else [f"--cpu={args.cpu or 'host'}"]
    run = partial(_judge_apart, target=target, shrinks=not args.no_shrink, saved=args.save)
    batches = [cases[start : start + BATCH] for start in range(0, len(cases), BATCH)]
    failed = 0
    with ThreadPoolExecutor(args.jobs) as threads:
        for report in itertools.chain.from_iterable(threads.map(run, batches)):
            failed += 1
            print(f"FAIL {report}\n", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return int(failed > 0)
