"""A program of many equal int4 layers, whose weights are made where it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import quant_peft
from gpu.bundle import Bundle, require_close

GROUP = 128
LARGE_SHAPES = [(4096, 28672), (14336, 4096), (8192, 28672)]
SHAPES = [(4096, 4096), *LARGE_SHAPES, (576, 1536)]


def list_shapes(bundle: Bundle) -> list[tuple[int, int]]:
    return [(256, 64)] if bundle.is_rehearsal else SHAPES


def count_layers(bundle: Bundle, rows: int) -> int:
    """So many that starting a graph and waiting for it hardly count."""
    return 2 if bundle.is_rehearsal else 32 if rows <= 64 else 8


def compile_layers(
    bundle: Bundle, name: str, rows: int, depth: int, columns: int, flags: Sequence[str] = ()
) -> None:
    """Layers that shared an input would be merged, which the peers' are not."""
    x, w, y = (
        f"tensor<{a}x{b}xf16>" for a, b in ((rows, depth), (columns, depth), (rows, columns))
    )
    layers = range(count_layers(bundle, rows))
    body = "\n".join(
        f'%w{i} = quant_peft.weight "w{i}" : {w}\n'
        f'%y{i} = quant_peft.einsum "mk,nk->mn" %x{i}, %w{i} : ({x}, {w}) -> {y}'
        for i in layers
    )
    results, types = ", ".join(f"%y{i}" for i in layers), ", ".join(y for _ in layers)
    inputs = ", ".join(f"%x{i}: {x}" for i in layers)
    text = f"func.func @main({inputs}) -> ({types}) {{\n{body}\nreturn {results} : {types}\n}}"
    bundle.compile(name, text, [*flags, f"--quantize=int4:group={GROUP}", "--external-weights"])


@dataclass
class Layers:
    """Random data for one shape. Programs with as many layers share the packed weights."""

    depth: int
    columns: int

    def __post_init__(self) -> None:
        import torch

        from gpu import peers

        self.weight = (
            torch.randn(self.columns, self.depth, device=peers.DEVICE) / self.depth**0.5
        ).half()
        self._rounded = peers.round_to_int4(self.weight, GROUP)
        self._packed: dict[int, list[quant_peft.DeviceArray]] = {}

    def _pack(self, model: quant_peft.Model, is_rehearsal: bool) -> list[quant_peft.DeviceArray]:
        """Enough copies that they are cold."""
        from gpu import peers

        packer = model["pack_weights"]
        copies = self._packed.setdefault(len(packer.inputs), [])
        if not copies:
            weight = model.upload(self.weight.cpu().numpy())
            while sum(copy.nbytes for copy in copies) < (1 if is_rehearsal else peers.COLD_BYTES):
                copies.append(packer.bind_on_device({p.name: weight for p in packer.inputs})())
        return copies

    def bind(self, bundle: Bundle, name: str, x: Any) -> tuple[list[Any], float]:
        """Calls of a program, whose result is checked, and the bytes of one layer's weights."""
        model = bundle.load(name)
        copies = self._pack(model, bundle.is_rehearsal)
        function, rows = model["main"], model.upload(x.cpu().numpy())
        call = function.bind_on_device({each.name: rows for each in function.inputs})

        def call_with(packed: quant_peft.DeviceArray) -> None:
            model.bind_weights(packed)
            call()

        calls = [partial(call_with, packed) for packed in copies]
        calls[-1]()
        got = list(call.results.values())[-1].read().astype(np.float32)
        require_close(name, got, (x.float() @ self._rounded.T).cpu().numpy(), 1e-3)
        return calls, copies[0].nbytes / len(call.results)
