"""A host compiler made of stock mlir-opt, our plugin and mlir-runner."""

import re
import subprocess

import numpy as np

from helpers.environment import BUILD, EMULATOR, LLVM
from helpers.handwritten import tensor

PLUGIN = BUILD / "lib/QuantPeftPlugin.so"
BUFFERIZE = (
    "convert-elementwise-to-linalg,one-shot-bufferize{bufferize-function-boundaries},"
    "buffer-deallocation-pipeline,convert-bufferization-to-memref,convert-linalg-to-loops"
)
TO_LLVM = (
    "expand-strided-metadata,lower-affine,convert-scf-to-cf,convert-math-to-llvm,"
    "convert-math-to-libm,convert-to-llvm,"
    "reconcile-unrealized-casts"
)
LOWERINGS = {
    "cpu": f"{BUFFERIZE},{TO_LLVM}",
    "threads": f"{BUFFERIZE},async-parallel-for{{min-task-size=1 num-workers=3}},"
    "async-to-async-runtime,async-runtime-ref-counting,arith-expand,convert-async-to-llvm,"
    f"{TO_LLVM}",
    "gpu": f"{BUFFERIZE},func.func(gpu-async-region),expand-strided-metadata,lower-affine,"
    f"convert-scf-to-cf,gpu-to-llvm,{TO_LLVM},gpu-module-to-binary{{format=isa}}",
}


def transform(text, passes):
    plugins = [f"--load-{kind}-plugin={PLUGIN}" for kind in ("dialect", "pass")]
    command = [LLVM / "bin/mlir-opt", *plugins, f"--pass-pipeline=builtin.module({passes})"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def write_caller(inputs, results):
    """`@run` calls `@main`, and writes the bytes of its results. Values are (type, array)."""
    lines = []
    for number, (declared, array) in enumerate(inputs):
        exact = tensor(array.shape, array.dtype)
        lines += [
            f'%c{number} = arith.constant dense<"0x{array.tobytes().hex()}"> : {exact}',
            f"%a{number} = tensor.cast %c{number} : {exact} to {declared}",
        ]
    arguments = ", ".join(f"%a{number}" for number in range(len(inputs)))
    given, taken = (", ".join(declared for declared, _ in side) for side in (inputs, results))
    lines.append(f"%r:{len(results)} = call @main({arguments}) : ({given}) -> ({taken})")
    for n, (declared, array) in enumerate(results):
        buffer = declared.replace("tensor", "memref")
        lines += [
            f"%b{n} = bufferization.to_buffer %r#{n} read_only : {declared} to {buffer}",
            f"%p{n} = memref.extract_aligned_pointer_as_index %b{n} : {buffer} -> index",
            f"%s{n} = arith.constant {array.nbytes} : index",
            f"%w{n} = call @write(%stdout, %p{n}, %s{n}) : (i32, index, index) -> index",
        ]
    body = "\n".join(["%stdout = arith.constant 1 : i32", *lines, "return"])
    return f"func.func private @write(i32, index, index) -> index\nfunc.func @run() {{\n{body}\n}}"


def run(text, passes, inputs, results, lowering="cpu"):
    """What `@main` in `text` gives after `passes`, in arrays like those of `results`."""
    caller = write_caller(inputs, results)
    whole = re.sub(r"(?=func\.func @main\b)", lambda _: f"{caller}\n", text)
    lowered = transform(whole, f"{passes},{LOWERINGS[lowering]}")
    libraries = [LLVM / f"lib/libmlir_{name}.so" for name in ("c_runner_utils", "async_runtime")]
    flags = ["-e=run", "--entry-point-result=void", "-O2"]
    flags += [f"--shared-libs={path}" for path in [*libraries, EMULATOR]]
    command = [LLVM / "bin/mlir-runner", *flags]
    done = subprocess.run(command, input=lowered.encode(), capture_output=True, timeout=300)
    assert done.returncode == 0, (done.stdout[:300] + done.stderr[:3000]).decode(errors="replace")
    ends = np.cumsum([array.nbytes for _, array in results])
    return [
        np.frombuffer(done.stdout[end - array.nbytes : end], array.dtype).reshape(array.shape)
        for end, (_, array) in zip(ends, results, strict=True)
    ]
