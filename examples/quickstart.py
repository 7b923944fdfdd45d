"""Compiles a small bundled model in float and in int4, and compares the two."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import quant_peft

MODEL = Path(__file__).resolve().parent.parent / "test/models/mlp"


def main() -> None:
    inputs = load_file(MODEL / "inputs.safetensors")
    lines = [f"{'Scheme':<16}{'Weights':>10}{'Error':>10}{'Time':>12}"]
    reference = None
    with tempfile.TemporaryDirectory() as scratch:
        for scheme in "none", "int4", "q4_0":
            file = Path(scratch) / "model.qpf"
            if scheme == "int4":
                print("quant-peft-compile test/models/mlp/model.mlir --quantize int4 ...\n")
            report = quant_peft.compile_files(
                MODEL / "model.mlir",
                file,
                weights=MODEL / "weights.safetensors",
                quantize=scheme,
                verbose=scheme == "int4",
            )
            call = quant_peft.load(file)["main"].bind(inputs)
            output = call()
            reference = output if reference is None else reference
            error = np.linalg.norm(output - reference) / np.linalg.norm(reference)
            seconds = min(timeit.repeat(call, number=200, repeat=5)) / 200
            name = "float" if scheme == "none" else scheme
            size = report["packed_bytes"] / 1e3
            lines.append(f"{name:<16}{size:>7.1f} kB{error:>10.2%}{seconds * 1e6:>9.1f} us")
    print("", *lines, "", "Error is the output's distance from float, over its norm.", sep="\n")


if __name__ == "__main__":
    main()
