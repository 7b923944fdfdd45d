"""A layer inside a host's module, run by stock mlir-runner, against the same layer in a `.qpf`.

Both sides have one thread, and weights that come from memory. The runner is a process of its own,
which calls a function for each byte that it reads. It also allocates each result.
"""

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import quant_peft
from matmul import Calls, Workload, bind_ours, check, compare, write_model
from quant_peft.support.paths import find_built
from timing import Row

LLVM = Path(os.environ.get("QUANT_PEFT_LLVM", "/usr/lib/llvm-22"))
DEPTH, COLUMNS = 2048, 8192
TARGET = 0.87
"""At most 15% more time."""
LOWERING = (
    "one-shot-bufferize{bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map},buffer-deallocation-pipeline,"
    "convert-bufferization-to-memref,convert-linalg-to-loops,expand-strided-metadata,lower-affine,"
    "convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts"
)


def write_server(work: Workload, rows: int) -> str:
    """For each byte, it calls that group, and writes the first element of its result."""
    x, y = f"tensor<{rows}x{DEPTH}xf32>", f"tensor<{rows}x{COLUMNS}xf32>"
    cases = []
    for number, group in enumerate(work.groups(rows)):
        arguments, given, taken = (", ".join([each] * len(group)) for each in ("%x", x, y))
        cases.append(
            f"""case {number} {{
              %y:{len(group)} = func.call @rows{rows}_{number}({arguments}) : ({given}) -> ({taken})
              %first = tensor.extract %y#0[%zero, %zero] : {y}
              %bits = arith.bitcast %first : f32 to i32
              func.call @putw(%bits, %out) : (i32, !llvm.ptr) -> i32
              scf.yield
            }}"""
        )
    return f"""
    llvm.mlir.global external @stdout() : !llvm.ptr
    func.func private @getchar() -> i32
    func.func private @putw(i32, !llvm.ptr) -> i32
    func.func private @fflush(!llvm.ptr) -> i32
    func.func @main() {{
      %x = arith.constant dense<"0x{work.input(rows).tobytes().hex()}"> : {x}
      %zero = arith.constant 0 : index
      %place = llvm.mlir.addressof @stdout : !llvm.ptr
      %out = llvm.load %place : !llvm.ptr -> !llvm.ptr
      %group = scf.while : () -> index {{
        %byte = func.call @getchar() : () -> i32
        %group = arith.index_cast %byte : i32 to index
        %is_open = arith.cmpi sge, %group, %zero : index
        scf.condition(%is_open) %group : index
      }} do {{
      ^bb0(%group: index):
        scf.index_switch %group {" ".join(cases)} default {{ scf.yield }}
        func.call @fflush(%out) : (!llvm.ptr) -> i32
        scf.yield
      }}
      return
    }}"""


def measure(case: str, work: Workload, rows: int, folder: Path) -> Row:
    source, weights, lowered, output = (folder / x for x in ("m.mlir", "w.st", "m.bc", "m.qpf"))
    source.write_text(write_model(work, [rows]))
    quant_peft.save_weights({f"w{i}": work.weight for i in range(work.copies)}, weights)
    quant_peft.compile_files(source, output, weights=weights, quantize="int4")
    peer, expected = bind_ours(quant_peft.load(output, 1), work, rows)

    source.write_text(write_model(work, [rows]) + write_server(work, rows))
    plugin = find_built("lib/QuantPeftPlugin.so")
    passes = f"quant-peft-quantize{{scheme=int4}},convert-quant-peft-to-llvm{{files={weights}}}"
    command = [f"{LLVM}/bin/mlir-opt", str(source), "--emit-bytecode", f"-o={lowered}"]
    command += [f"--load-{kind}-plugin={plugin}" for kind in ("dialect", "pass")]
    subprocess.run([*command, f"--pass-pipeline=builtin.module({passes},{LOWERING})"], check=True)

    command = [f"{LLVM}/bin/mlir-runner", str(lowered), "-O3", "--entry-point-result=void"]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as host:

        def call(group: int) -> bytes:
            assert host.stdin and host.stdout
            host.stdin.write(bytes([group]))
            return host.stdout.read(4)

        check(case, np.frombuffer(call(0), np.float32), expected[0, :1], 1e-5)
        ours: Calls = [functools.partial(call, group) for group in range(len(peer))]
        return compare(case, len(work.groups(rows)[0]), ours, peer, "the same in a .qpf", TARGET)


def run(only: re.Pattern[str]) -> Iterator[Row]:
    work = Workload(np.random.default_rng(0).standard_normal((COLUMNS, DEPTH), np.float32))
    for rows in 1, 256:
        if only.search(case := f"int4-{rows}"):
            with tempfile.TemporaryDirectory() as scratch:
                yield measure(case, work, rows, Path(scratch))
