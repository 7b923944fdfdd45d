"""Makes a trace hold where a dynamic extent is 1, or else record that it does not."""

import contextlib
import operator
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.sym_node import SymNode
from torch.overrides import TorchFunctionMode

from quant_peft.errors import CompileError
from quant_peft.from_torch.extents import is_fixed, read_number

_ASKING = re.compile(r"torch(\.fx\.experimental\.(sym_node|symbolic_shapes))?")
_OPS = re.compile(r"torch\._(decomp|meta_registrations|prims|refs|subclasses).*")
_STRIDES = re.compile(r".*(contigu|dense|overlap|stride).*")


@contextlib.contextmanager
def _not_assuming(is_moot: Callable[[Any, bool], bool]) -> Iterator[None]:
    """`is_moot` says if other shapes need not keep to a fact about the example's.

    It also learns whether C++ has asked.
    """
    decide = SymNode.guard_bool

    def answer(node: SymNode, file: str, line: int) -> bool:
        if node.hint is not None and is_moot(node.expr if node.hint else ~node.expr, bool(file)):
            return bool(node.hint)
        return bool(decide(node, file, line))

    SymNode.guard_bool = answer  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        SymNode.guard_bool = decide  # type: ignore[method-assign]


def _excludes_only_one(fact: Any) -> bool:
    if isinstance(fact, sympy.And):
        return all(map(_excludes_only_one, fact.args))
    if isinstance(fact, sympy.Gt | sympy.Ge | sympy.Lt | sympy.Le) and len(fact.free_symbols) == 1:
        # Such as `8 < 8 * n`, from a test for overlap when a slice is written.
        (extent,) = fact.free_symbols
        is_linear = (fact.gts.as_coeff_Mul()[1], fact.lts.is_Number) == (extent, True)
        return is_linear and not fact.subs(extent, 1) and bool(fact.subs(extent, 2))
    if not isinstance(fact, sympy.Ne):
        return False
    factors = sympy.Mul.make_args(sympy.factor(fact.lhs - fact.rhs))
    return all(x.is_Atom or x + 1 == sympy.Mul(*x.free_symbols) for x in factors)


def _concerns_layout(fact: Any, is_from_cpp: bool) -> bool:
    """PyTorch's ops ask such things to choose strides, which have no effect here."""
    # Names only: a kept frame keeps its tensors, and the trace then loses track of them.
    callers = [
        (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe(2))
    ]
    if any(name == "_scatter_meta_output" for _, name in callers):
        return True
    module, name = next(
        each for each in callers if each[1] != "answer" and not _ASKING.fullmatch(each[0])
    )
    is_from_op = bool(_OPS.fullmatch(module))
    if is_from_op and _STRIDES.fullmatch(name):
        return True
    return (is_from_cpp or is_from_op) and _excludes_only_one(fact)


class _Squeezing(TorchFunctionMode):
    """PyTorch's `squeeze` keeps a dynamic axis without asking whether its extent is 1."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").partition(".")[0] in ("squeeze", "squeeze_"):
            x = args[0] if args else kwargs["input"]
            dims = kwargs.get("dim", args[1] if len(args) == 2 else args[1:] or None)
            dims = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
            for dim in dims if x.dim() else ():
                if not is_fixed(read_number(x.shape[dim])) and x.shape[dim] == 1:
                    raise CompileError("the module squeezes a dynamic axis; make that axis fixed")
        return func(*args, **kwargs)


@contextlib.contextmanager
def _attending_to_any_length() -> Iterator[None]:
    """transformers asks whether there are several queries even where the answer has no effect."""
    table = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    original = table["sdpa"]

    def attend(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        mask = args[0] if args else kwargs.get("attention_mask")
        is_causal = kwargs.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        is_square = read_number(query.shape[2]) == read_number(key.shape[2])
        is_moot = mask is not None or not is_causal or is_square
        if is_fixed(read_number(query.shape[2])) or not is_moot:
            return original(module, query, key, value, *args, **kwargs)
        has_several = (query.shape[2] > 1).node.expr
        with _not_assuming(lambda fact, _: fact == has_several):
            return original(module, query, key, value, *args, **kwargs)

    table["sdpa"] = attend
    try:
        yield
    finally:
        table["sdpa"] = original


@contextlib.contextmanager
def allowing_one() -> Iterator[None]:
    """By default PyTorch assumes, and does not check, that no dynamic extent is 0 or 1."""
    config: Any = shapes_config
    with contextlib.ExitStack() as settings:
        settings.enter_context(config.patch(backed_size_oblivious=True))
        settings.enter_context(_not_assuming(_concerns_layout))
        if "transformers.modeling_utils" in sys.modules:
            settings.enter_context(_attending_to_any_length())
        yield


def watching_squeezes(is_dynamic: bool) -> contextlib.AbstractContextManager[Any]:
    return _Squeezing() if is_dynamic else contextlib.nullcontext()


def guard_aliases(graph: torch.fx.Graph) -> None:
    """At an extent of 1, a `reshape` that copies may give a view, and a later write then shows."""
    families: dict[torch.fx.Node, list[torch.fx.Node]] = {}
    for node in graph.nodes:
        returns = getattr(getattr(node.target, "_schema", None), "returns", None)
        is_alias = node.target is operator.getitem or (returns and returns[0].alias_info)
        sources = node.all_input_nodes
        families[node] = families[sources[0]] if is_alias and sources else []
        families[node].append(node)
    for family in {id(family): family for family in families.values()}.values():
        ops = [node for node in family if hasattr(node.target, "_schema")]
        while ops and not ops[-1].target._schema.is_mutable:  # type: ignore[union-attr]
            ops.pop()
        for node in (each for each in ops if each is not family[0]):
            source, result = node.all_input_nodes[0].meta["val"], node.meta.get("val")
            if torch.is_tensor(result) and source.untyped_storage() is not result.untyped_storage():
                for extent in source.shape:
                    bool(extent != 1)  # PyTorch records the answer.
