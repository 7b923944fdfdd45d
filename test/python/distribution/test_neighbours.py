"""Other compilers before and after our passes, from their own wheels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import host
from helpers.handwritten import tensor
from helpers.reference import assert_close, fake_quantize

pytestmark = pytest.mark.full
PROGRAMS = Path(sys.executable).parent
QUANTIZE = "quant-peft-raise,quant-peft-quantize{scheme=q4_0}"

# Its LLVM is not the one that other tests load, so it gets a process of its own.
EXPORT = """
import sys, torch
from torch_mlir import fx
block, x = torch.load(sys.argv[1], weights_only=False)
torch.backends.mha.set_fastpath_enabled(False)
module = fx.export_and_import(block, x, output_type="linalg-on-tensors")
print(module.operation.get_asm())
"""


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    """torch-mlir's linalg for a transformer block, an input, and PyTorch's result in q4_0."""
    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True).eval()
    x, saved = torch.randn(2, 9, 64), tmp_path_factory.mktemp("block") / "block.pt"
    torch.save((module, x), saved)
    done = subprocess.run([sys.executable, "-c", EXPORT, saved], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    with torch.no_grad():
        for weight in module.parameters():
            if weight.ndim == 2:
                weight.copy_(torch.from_numpy(fake_quantize(weight.numpy(), "q4_0", [1], 0)))
        return done.stdout, x.numpy(), module(x).numpy()


@pytest.mark.parametrize(
    ("lowering", "conversion"), [("cpu", "llvm"), ("gpu", "nvvm"), ("cpu", "linalg")]
)
def test_torch_mlir_s_block_runs_through_the_plugin(block, lowering, conversion):
    text, x, expected = block
    quantized = host.transform(text, QUANTIZE)
    assert quantized.count("= quant_peft.int_") == 4
    kind, passes = tensor(x.shape, x.dtype), f"convert-quant-peft-to-{conversion}"
    (got,) = host.run(quantized, passes, [(kind, x)], [(kind, expected)], lowering)
    assert_close(got, expected)


@pytest.mark.parametrize("folding", ["", "quant-peft-fold-weights,"])
def test_iree_runs_the_plain_lowering(block, tmp_path, folding):
    text, x, expected = block
    source, compiled, given, got = (tmp_path / x for x in ("m.mlir", "m.vmfb", "x.npy", "y.npy"))
    source.write_text(host.transform(text, f"{QUANTIZE},{folding}convert-quant-peft-to-linalg"))
    np.save(given, x)
    device = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    device.append("--iree-llvmcpu-target-cpu=host")
    call = [f"--module={compiled}", "--function=main", f"--input=@{given}", f"--output=@{got}"]
    for command in (
        [PROGRAMS / "iree-compile", source, *device, "-o", compiled],
        [PROGRAMS / "iree-run-module", "--device=local-sync", *call],
    ):
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[:3000]
    assert_close(np.load(got), expected)
