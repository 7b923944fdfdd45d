"""Other projects' kernels for `int4:group=128`, where they are installed.

Their time does not depend on the codes, so those are random.
"""

import copy
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from gpu.layers import GROUP

Layer = Callable[[], Any]
"""Multiplies, with weights of its own."""


def _prepare_tinygemm(x: torch.Tensor, columns: int) -> Callable[[], Layer]:
    """It takes only bf16."""
    codes = torch.randint(256, (columns, x.shape[1] // 2), dtype=torch.uint8, device=x.device)
    scales = torch.rand(x.shape[1] // GROUP, columns, 2, dtype=torch.bfloat16, device=x.device)
    packed, x = torch._convert_weight_to_int4pack(codes, 8), x.bfloat16()
    return lambda: partial(torch._weight_int4pack_mm, x, packed.clone(), GROUP, scales.clone())


def _prepare_humming(x: torch.Tensor, columns: int) -> Callable[[], Layer]:
    layer = importlib.import_module("humming.layer").HummingLayer(
        columns, x.shape[1], {"dtype": "int4", "group_size": GROUP}, torch_dtype=x.dtype
    )
    layer.cuda().load_from_unquantized(x.new_empty(columns, x.shape[1]).normal_())
    layer.transform()

    def clone() -> Layer:
        twin = copy.copy(layer)
        twin._parameters = copy.deepcopy(layer._parameters)
        return partial(twin, x, use_pdl=True)

    return clone


def _prepare_marlin(x: torch.Tensor, columns: int) -> Callable[[], Layer]:
    """As vLLM 0.36 has it."""
    marlin = importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils")
    kind, depth = importlib.import_module("vllm.scalar_type").scalar_types.uint4b8, x.shape[1]
    codes = torch.randint(1 << 31, (depth // 16, columns * 2), dtype=torch.int32, device=x.device)
    scales = x.new_empty(depth // GROUP, columns).uniform_()
    rest = codes.new_empty(0), marlin.get_marlin_workspace(x.device), kind, columns, depth
    return lambda: partial(marlin.apply_gptq_marlin_linear, x, codes.clone(), scales.clone(), *rest)


def list_peers(x: torch.Tensor, columns: int) -> Iterator[tuple[str, Callable[[], Layer]]]:
    """Each with what makes one more layer."""
    if not x.is_cuda or x.shape[1] % GROUP:
        return
    if len(x) <= 16:
        yield "tinygemm", _prepare_tinygemm(x, columns)
    if importlib.util.find_spec("humming"):
        yield "Humming", _prepare_humming(x, columns)
    if importlib.util.find_spec("vllm"):
        yield "Marlin", _prepare_marlin(x, columns)
