"""Nested containers of arrays, and the flat names that compiled functions use."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from quant_peft.tensors.files import Deferred


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed key of JAX, which is not imported to find out."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(leaf, jax.Array):
        return False
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `cache/0/k`. None is an empty tree, as in JAX."""
    children: Any
    if isinstance(tree, Mapping):
        children = ((key, tree[key]) for key in tree)
    elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
        children = zip(tree._fields, tree, strict=True)
    elif isinstance(tree, list | tuple):
        children = enumerate(tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, Deferred):
        children = ((field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree))
    else:
        if tree is not None:
            yield prefix, tree
        return
    for key, child in children:
        yield from flatten(child, f"{prefix}/{key}" if prefix else str(key))


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dictionaries for flat names; flatten() gives the names back."""
    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        if any("/".join(parents[: end + 1]) in leaves for end in range(len(parents))):
            parents, last = [], name
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return tree
