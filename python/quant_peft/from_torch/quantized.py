"""Modules that torchao has quantized."""

import copy

import torch


def is_torchao(tensor: object) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def expose_codes(module: torch.nn.Module) -> torch.nn.Module:
    """`module`, or a copy whose state is the codes and scales that torchao's tensors wrap.

    Its trace then spells out the dequantization, which the compiler raises to integer layers.
    """
    tensors = [*module.parameters(), *module.buffers()]
    if not any(map(is_torchao, tensors)):
        return module
    from torchao.utils import unwrap_tensor_subclass

    twin = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
    # It looks only at the children of what it is given.
    unwrap_tensor_subclass(torch.nn.Sequential(twin))
    return twin
