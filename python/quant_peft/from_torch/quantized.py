"""Modules that torchao has quantized."""

import copy

import torch


def expose_codes(module: torch.nn.Module) -> torch.nn.Module:
    """`module`, or a copy whose state is the codes and scales that torchao's tensors wrap.

    Its trace then spells out the dequantization, which the compiler raises to integer layers.
    """
    tensors = [*module.parameters(), *module.buffers()]
    if not any(type(tensor).__module__.startswith("torchao.") for tensor in tensors):
        return module
    from torchao.utils import unwrap_tensor_subclass

    twin = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
    unwrap_tensor_subclass(twin)
    return twin
