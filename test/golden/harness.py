"""Runs each recorded case through the compiled product, and computes no result itself.

A case runs twice. With its tensors as run-time inputs it takes the plain lowering; with all but `x`
as weights it takes the host quantizer and the tuned kernels.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from programs import Unsupported, write_program
from safetensors.numpy import load_file

import quant_peft


def difference(got, expected, rule):
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {got.dtype}{got.shape}, expected {expected.dtype}{expected.shape}"
    wide, wanted = got.astype(np.float64), expected.astype(np.float64)
    if rule["mode"] == "exact":
        same = (wide == wanted) & (np.signbit(wide) == np.signbit(wanted))
    else:
        same = np.abs(wide - wanted) <= rule["atol"] + rule["rtol"] * np.abs(wanted)
    wrong = ~(same | (np.isnan(wide) & np.isnan(wanted)))
    if wrong.any():
        return f"differs in {wrong.sum()} values, first {got[wrong][0]} for {expected[wrong][0]}"
    return None


def execute(text, inputs, weights, target):
    with tempfile.TemporaryDirectory() as scratch:
        model, stored, output = (Path(scratch) / name for name in ("m.mlir", "w.st", "m.qpf"))
        model.write_text(text)
        quant_peft.save_weights(weights, stored)
        quant_peft.compile_files(model, output, weights=stored, flags=[f"--target={target}"])
        call = quant_peft.load(output)["main"].bind(
            {k: v for k, v in inputs.items() if k not in weights}
        )
        call()
        return call.results


def run_case(case, tensors, target):
    """Why the case fails, or None."""
    inputs = {role: tensors[name] for role, name in case["inputs"].items()}
    expected = {role: tensors[name] for role, name in case["expected"].items()}
    text = write_program(case, inputs, expected)
    constant = {role: value for role, value in inputs.items() if role != "x"}
    for path, weights in ("at run time", {}), ("as weights", constant):
        try:
            results = execute(text, inputs, weights, target)
        except quant_peft.Error as error:
            if "error" in case and "error: " in str(error):
                continue
            return f"{path}: {error}"
        if "error" in case:
            return f"{path}: no diagnostic"
        for role, value in expected.items():
            if why := difference(results[role], value, case["compare"][role]):
                return f"{path}: {role} {why}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--family")
    args = parser.parse_args()

    passed = failed = skipped = 0
    for index in sorted(args.folder.glob(f"{args.family or '*'}.json")):
        tensors = load_file(index.with_suffix(".safetensors"))
        for case in json.loads(index.read_text()):
            name = f"{index.stem}/{case['name']}"
            try:
                why = run_case(case, tensors, args.target)
            except Unsupported as reason:
                print(f"skip {name}: {reason}")
                skipped += 1
                continue
            if why:
                print(f"FAIL {name} {why}")
            passed, failed = passed + (not why), failed + bool(why)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed + skipped else 0


if __name__ == "__main__":
    sys.exit(main())
