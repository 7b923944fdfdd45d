"""Gives a model of transformers, and each of its parts, a `forward` that runs compiled code."""

from typing import Any, NoReturn, TypeVar

import torch
from transformers import PreTrainedModel

from quant_peft.compiler import check_options
from quant_peft.errors import Error
from quant_peft.from_torch.quantized import is_torchao
from quant_peft.in_transformers.engine import Engine
from quant_peft.in_transformers.structure import Structure

Module = TypeVar("Module", bound=torch.nn.Module)


class _CompiledForward:
    def __init__(
        self, engine: Engine, path: str, module: torch.nn.Module, structure: Structure
    ) -> None:
        self._engine, self._path, self._module = engine, path, module
        # transformers reads the signature to see which arguments a model takes.
        self.__wrapped__ = module.forward
        self._structure = structure

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._module.training:
            raise Error("an optimized model is for inference; call eval() on it")
        self._structure.check(self._path)
        return self._engine.call(self._path, args, kwargs)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an optimized model cannot be copied or pickled; use save_pretrained")


def _list_models(module: torch.nn.Module) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [*dict.fromkeys(each for child in module.children() for each in _list_models(child))]


def optimize(
    model: Module,
    *,
    quantize: str | None = None,
    table: str | None = None,
    activations: str = "float",
    threads: int = 0,
) -> Module:
    """Changes a model of transformers in place, and returns it. It is then for inference only.

    Each kind of call is compiled when it first comes, for any batch size and length. `model` may
    also hold such models, as a `SentenceTransformer` does. The options are those of `compile`.
    """
    models = _list_models(model) if isinstance(model, torch.nn.Module) else []
    if not models:
        kind = type(model).__name__
        raise TypeError(f"a {kind} is no model of transformers; use quant_peft.compile")
    if any(isinstance(each.forward, _CompiledForward) for each in models):
        raise Error("the model is optimized already")
    if any(map(is_torchao, model.parameters())):
        raise Error("torchao has quantized the model; use quant_peft.compile, or its float weights")
    if threads < 0:
        raise ValueError(f"threads must be 0 or more, not {threads}")
    for scheme in {quantize, table}:
        check_options(scheme or "none", activations)
    options = {"quantize": quantize, "table": table, "activations": activations}
    for each in models:
        engine = Engine(each, options, threads)
        parts = [
            x for x in each.eval().named_modules() if next(x[1].parameters(), None) is not None
        ]
        engine.weights.release(each)
        structure = Structure(each)
        for path, module in parts:
            vars(module)["forward"] = _CompiledForward(engine, path, module, structure)
    return model
