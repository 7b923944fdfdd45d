"""The ways in which users get StableHLO text from JAX."""

import jax
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context


def export(jitted, *types):
    return jax.export.export(jitted, platforms=["cpu"])(*types)


def respell(text, is_generic):
    if not is_generic:
        return text
    module = ir.Module.parse(text, make_ir_context())
    return module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
