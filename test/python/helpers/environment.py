"""Where the checkout and its built tools are, and what this machine can run."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("QUANT_PEFT_BUILD") or ROOT / "build")
LLVM = Path(os.environ.get("QUANT_PEFT_LLVM", "/usr/lib/llvm-22"))
MODELS = ROOT / "test/models"
WIKITEXT = ROOT.parent / "shared/data"

CHIPS = ["sm_80", "sm_90a"]
"""One for each way of feeding a matmul."""
ALL_CHIPS = [*CHIPS, "sm_86", "sm_89", "sm_120"]
CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
OTHER_CPUS = [
    name
    for name, flag in {"x86-64": "sse2", "x86-64-v3": "avx2", "alderlake": "avx_vnni"}.items()
    if flag in CPU_FLAGS
] or ["generic"]
"""One for each further kind of kernel that this machine can run."""
EMULATOR = BUILD / "test/libQuantPeftEmulator.so"


def emulate(patch, chip):
    """`patch` is a MonkeyPatch."""
    patch.setenv("QUANT_PEFT_EMULATED_CHIP", chip.strip("sm_a"))


def run_tool(name, *arguments):
    command = [BUILD / "bin" / f"quant-peft-{name}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)


def list_kernels(path):
    """The kinds of GPU kernel in a file."""
    return {name.decode() for name in re.findall(rb"\.entry (\w+?)_\d+_\d+\(", path.read_bytes())}
