"""Runs each recorded case through the compiled product, and computes no result itself.

A case runs with the plain lowering and with the tuned one. One that may have weights runs a third
time with all but `x` as such, which takes the host quantizer and the packed kernels.

expectations.py has the messages of error cases.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
import quantization_cases
import random_cases
import training_cases
import update_cases
from expectations import list_refusals
from program import Program
from safetensors.numpy import load_file

import quant_peft
from quant_peft.support.paths import find_built
from quant_peft.training import lora_scale, merge_weight

WRITERS = (
    quantization_cases.WRITERS
    | random_cases.WRITERS
    | update_cases.WRITERS
    | training_cases.WRITERS
)
RUN_TIME_ERROR = "'main' failed: 'quant_peft."
CASE_SECONDS = 120
OWN_CASES = Path(__file__).parent / "cases"
BATCH = 32
"""Programs in one run of the compiler, which takes longer to start than to compile one."""


class Source(NamedTuple):
    text: str
    weights: dict
    flags: list

    @property
    def name(self):
        """Of its function in a batch. The text tells cases with weights apart."""
        return "f" + hashlib.sha256(f"{self.text}{self.flags}".encode()).hexdigest()[:16]


def difference(got, expected, rule):
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {got.dtype}{got.shape}, expected {expected.dtype}{expected.shape}"
    wide, wanted = got.astype(np.float64), expected.astype(np.float64)
    if rule["mode"] == "exact":
        same = (got == expected) & (np.signbit(wide) == np.signbit(wanted))
    else:
        same = np.abs(wide - wanted) <= rule["atol"] + rule["rtol"] * np.abs(wanted)
    wrong = ~(same | (np.isnan(wide) & np.isnan(wanted)))
    if wrong.any():
        return f"differs in {wrong.sum()} values, first {got[wrong][0]} for {expected[wrong][0]}"
    return None


def compile_program(text, weights, flags, scratch):
    model, stored, output = (scratch / name for name in ("m.mlir", "w.st", "m.qpf"))
    model.write_text(text)
    quant_peft.save_weights(weights, stored)
    quant_peft.compile_files(model, output, weights=stored, flags=flags)
    return output


def compile_batch(sources, folder):
    """Leaves a file NAME.qpf for each source, unless the compiler refuses one of them."""
    models = [folder / f"{source.name}.mlir" for source in sources]
    for model, source in zip(models, sources, strict=True):
        model.write_text(source.text)
    stored, output = (models[0].with_suffix(suffix) for suffix in (".st", ".batch"))
    quant_peft.save_weights({k: v for each in sources for k, v in each.weights.items()}, stored)
    try:
        quant_peft.compile_files(models, output, weights=stored, flags=sources[0].flags)
    except quant_peft.Error:
        return "FAIL", "it does not compile"
    for model in models:
        model.with_suffix(".qpf").symlink_to(output)
    return "pass", None


def find_or_compile(folder, text, weights, flags, scratch):
    path = folder / f"{Source(text, weights, flags).name}.qpf"
    return path.resolve() if path.exists() else compile_program(text, weights, flags, scratch)


load = lru_cache(4)(quant_peft.load)


def execute(compiler, program, source, inputs, scratch):
    model = load(compiler(*source, scratch))
    function = source.name if source.name in model.function_names else program.function
    call = model[function].bind({program.names.get(k, k): v for k, v in inputs.items()})
    call()
    roles = {name: role for role, name in program.names.items()}
    return {roles.get(name, name): value for name, value in call.results.items()}


def lora_rewrite(params, _, scratch):
    program = Program({"params": params}, {}, {})
    model = scratch / "m.mlir"
    model.write_text(program.finish(training_cases.bare_layer(program)))
    (adapter,) = quant_peft.compile_files(model, scratch / "m.qpf", flags=program.flags)["adapters"]
    shapes = {role: np.int64(adapter[role]) for role in ("a_shape", "b_shape")}
    return shapes | {"einsum_ascii": np.frombuffer(adapter["equation"].encode(), np.uint8)}


def relora_merge(params, inputs, _):
    scale = lora_scale(params["rank"], params["alpha"], params["rslora"])
    factors = inputs["lora_A"].T, inputs["lora_B"].T
    return {"w": merge_weight(inputs["w"], *factors, scale, contracted_axis=1).weight}


def quantize_tree(params, inputs, scratch):
    source, output = scratch / "in.st", scratch / "out.st"
    quant_peft.save_weights(inputs, source)
    einsums = params.get("einsums", {})
    command = [find_built("bin/quant-peft-checkpoint"), "quantize", source, "-o", output]
    command += [f"--scheme=int{params['bits']}{':channel' if einsums else ''}"]
    command += [f"--kernel-key={params['kernel_key']}"]
    command += [f"--einsum={name}={equation}" for name, equation in einsums.items()]
    command += ["--in-place-keys"] * params.get("in_place_keys", False)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise quant_peft.Error(done.stderr)
    return load_file(output)


TOOLS = {tool.__name__: tool for tool in (lora_rewrite, quantize_tree, relora_merge)}


def write_sources(case, inputs, expected, flags):
    """The program, and for each route its source and the inputs that arrive at run time."""
    program = Program(case, inputs, expected)
    results = WRITERS[case["op"]](program)
    text, flags = program.finish(results), [*flags, *program.flags]
    routes = {
        "plain": (Source(text, {}, [*flags, "--plain"]), inputs),
        "tuned": (Source(text, {}, flags), inputs),
    }
    stored = [role for role in inputs if role not in {"x", *program.names}]
    if stored and (case["op"] in quantization_cases.WRITERS or "base" in case["params"]):
        # The cases of a batch share a file of weights. Flags refer to weights by their roles.
        owner = hashlib.sha256(json.dumps(case).encode()).hexdigest()[:16]
        names = {role: role if program.flags else f"{owner}/{role}" for role in stored}
        weights = {names[role]: inputs[role] for role in stored}
        others = {role: value for role, value in inputs.items() if role not in stored}
        routes["as weights"] = Source(program.finish(results, names), weights, flags), others
    return program, routes


def list_routes(case, inputs, expected, flags, compiler):
    """Each way to run the case, as a function from a scratch folder to the results."""
    if case["op"] in TOOLS:
        return {"tool": partial(TOOLS[case["op"]], case["params"], inputs)}
    program, routes = write_sources(case, inputs, expected, flags)
    return {name: partial(execute, compiler, program, *route) for name, route in routes.items()}


def pick_tensors(case, tensors):
    """The inputs and the expected results, by role."""
    return [
        {role: tensors[name] for role, name in case[key].items()} for key in ("inputs", "expected")
    ]


def list_batches(cases, tensors, flags):
    """Without the cases that must not compile, and those with flags, which apply to a whole run."""
    groups = defaultdict(dict)
    for case in cases:
        inputs, expected = pick_tensors(case, tensors)
        if case["op"] in WRITERS and "error" not in case:
            program, routes = write_sources(case, inputs, expected, flags)
            for route, (source, _) in routes.items():
                if not program.flags:
                    groups[route][source.name] = source
    groups = [list(group.values()) for group in groups.values()]
    batches = (group[at : at + BATCH] for group in groups for at in range(0, len(group), BATCH))
    return [batch for batch in batches if len(batch) > 1]


def is_expected(message, refusals):
    """Any diagnostic will do for a case from elsewhere that breaks no rule that we list."""
    is_diagnostic = "error: " in message or RUN_TIME_ERROR in message
    return is_diagnostic and (not refusals or any(re.search(x.message, message) for x in refusals))


def run_case(case, tensors, flags, compiler=compile_program):
    """The verdict, and why if it is not "pass"."""
    if case["op"] not in WRITERS | TOOLS:
        return "skip", f"the dialect has no op for {case['op']}"
    inputs, expected = pick_tensors(case, tensors)
    refusals = list_refusals(case, inputs)
    for route, run in list_routes(case, inputs, expected, flags, compiler).items():
        try:
            with tempfile.TemporaryDirectory() as scratch:
                results = run(Path(scratch))
        except quant_peft.Error as error:
            if "error" in case and is_expected(str(error), refusals):
                continue
            wanted = "".join(f"\nexpected the message: {each.message}" for each in refusals)
            return "FAIL", f"{route}: {error}{wanted}"
        if "error" in case:
            return "FAIL", f"{route}: no diagnostic"
        for role, value in expected.items():
            if role not in results:
                return "FAIL", f"{route}: {role} is missing"
            if why := difference(results[role], value, case["compare"][role]):
                return "FAIL", f"{route}: {role} {why}"
    return "pass", None


def judge_own_case(case, tensors, verdict, why):
    """For our own cases the harness must also be complete."""
    if case["op"] not in WRITERS | TOOLS:
        return "FAIL", why
    if "error" in case and not list_refusals(case, pick_tensors(case, tensors)[0]):
        return "FAIL", "expectations.py has no message for it"
    return verdict, why


def run_in_time(function, *arguments):
    signal.alarm(CASE_SECONDS)
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


class Worker(threading.local):
    """A process for each thread, replaced after a failure: a fault spoils a GPU for its process."""

    process = None

    def call(self, function, *arguments):
        self.process = self.process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            verdict, why = self.process.submit(run_in_time, function, *arguments).result()
        except BrokenProcessPool:
            verdict, why = "FAIL", f"it crashed, or took more than {CASE_SECONDS} s"
        if verdict == "FAIL":
            self.process.shutdown()
            self.process = None
        return verdict, why


def run_family(index, flags, pool, worker):
    """Yields the name of each case, its verdict, and why."""
    cases, tensors = json.loads(index.read_text()), load_file(index.with_suffix(".safetensors"))
    is_own = index.parent.resolve() == OWN_CASES.resolve()

    def compile_together(batch):
        verdict, why = worker.call(compile_batch, batch, Path(folder))
        if verdict == "FAIL":
            print(f"note: programs of {index.stem} are compiled one by one; as a batch {why}")

    def run(case):
        used = {x: tensors[x] for key in ("inputs", "expected") for x in case[key].values()}
        compiler = partial(find_or_compile, Path(folder))
        outcome = worker.call(run_case, case, used, flags, compiler)
        return case["name"], *(judge_own_case(case, used, *outcome) if is_own else outcome)

    with tempfile.TemporaryDirectory() as folder:
        list(pool.map(compile_together, list_batches(cases, tensors, flags)))
        yield from pool.map(run, cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--family")
    parser.add_argument("--gpu", help="the chip, for cuda")
    args = parser.parse_args()
    flags = [f"--target={args.target}", *[f"--gpu={args.gpu}"] * bool(args.gpu)]

    counts, worker = Counter(), Worker()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for index in sorted(args.folder.glob(f"{args.family or '*'}.json")):
            for name, verdict, why in run_family(index, flags, pool, worker):
                counts[verdict] += 1
                if why:
                    print(f"{verdict} {index.stem}/{name}: {why}")
    print(f"{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped")
    return 1 if counts["FAIL"] or not counts.total() else 0


if __name__ == "__main__":
    sys.exit(main())
