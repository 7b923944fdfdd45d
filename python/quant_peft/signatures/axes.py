"""The axes of a model's inputs whose extents may vary, from `dynamic_shapes`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from quant_peft.errors import Error

_UNBOUNDED = (1 << 31) - 1


class DynamicAxis(NamedTuple):
    """Its extent is `scale * n + offset`, with one whole `n` for all axes of the same name."""

    input: int
    axis: int
    name: str
    low: int = 1
    high: int = _UNBOUNDED
    scale: int = 1
    offset: int = 0

    @property
    def is_optional(self) -> bool:
        """Whether the model may fix it, as with `Dim.AUTO`."""
        return self.name.startswith("?")

    @property
    def is_bounded(self) -> bool:
        return self.high < _UNBOUNDED


class Batches(NamedTuple):
    """As `dynamic_shapes`: the batch size may vary, and `with_lengths` any axis of token ids."""

    with_lengths: bool

    def list_axes(self, examples: Sequence[Any]) -> tuple[DynamicAxis, ...]:
        shapes = [tuple(getattr(example, "shape", ())) for example in examples]
        size, axes = next((shape[0] for shape in shapes if shape), None), []
        for number, (example, shape) in enumerate(zip(examples, shapes, strict=True)):
            if shape[:1] == (size,):
                axes.append(DynamicAxis(number, 0, "batch"))
            if self.with_lengths and "float" not in str(getattr(example, "dtype", "")):
                axes += [DynamicAxis(number, x, f"?{number}.{x}") for x in range(1, len(shape))]
        return tuple(axes)


def _list_parts(paths: Sequence[str], prefix: str) -> list[str]:
    """The children of `prefix` that lead to one of `paths`, in order."""
    below = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return list(dict.fromkeys(rest.partition("/")[0] for rest in below))


def _list_entries(entries: Any, parts: Sequence[str], place: str) -> list[tuple[Any, Any]]:
    """A sequence goes by position, also through the fields of a class."""
    if isinstance(entries, Mapping):
        return list(entries.items())
    if not isinstance(entries, tuple | list):
        kind = type(entries).__name__
        raise TypeError(f"{place} must be a dictionary, a tuple, a list or None, not a {kind}")
    is_named = not all(part.isdecimal() for part in parts) and len(entries) <= len(parts)
    return list(zip(parts if is_named else range(len(entries)), entries, strict=False))


def _find_inputs(entry: Any, path: str, inputs: Sequence[str]) -> Iterator[tuple[int, Any]]:
    if entry is None:
        return
    if path in inputs:
        yield inputs.index(path), entry
        return
    if not (parts := _list_parts(inputs, f"{path}/")):
        known = ", ".join(inputs)
        raise ValueError(f"dynamic_shapes names '{path}', but the model's arrays are {known}")
    for key, child in _list_entries(entry, parts, f"the dynamic shape of '{path}'"):
        yield from _find_inputs(child, f"{path}/{key}", inputs)


def _read_axis(dim: Any, number: int, axis: int) -> DynamicAxis | None:
    """`dim` is a name or one of PyTorch's `Dim`s, which are read without importing it."""
    if isinstance(dim, str):
        return DynamicAxis(number, axis, dim)
    kind = getattr(getattr(dim, "type", None), "name", "NAMED")
    if dim is None or isinstance(dim, int) or kind == "STATIC":
        return None
    if not hasattr(dim, "min") or (kind == "NAMED" and not hasattr(dim, "__name__")):
        raise TypeError(f"an axis needs a name, a Dim, a number or None, not {dim!r}")
    low = max(dim.min or 0, 1)
    high = _UNBOUNDED if dim.max is None else int(min(dim.max, _UNBOUNDED))
    if kind != "NAMED":
        name = f"{'?' if kind == 'AUTO' else '#'}{number}.{axis}"
        return DynamicAxis(number, axis, name, low, high)
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", int)
    return DynamicAxis(number, axis, root.__name__, low, high, derive(1) - derive(0), derive(0))


def read_axes(
    dynamic_shapes: Any, arguments: Sequence[str], examples: Sequence[tuple[str, Any]]
) -> tuple[DynamicAxis, ...]:
    """`arguments` are the paths of a call's arguments, and `examples` those of its arrays."""
    if dynamic_shapes is None:
        return ()
    if isinstance(dynamic_shapes, Batches):
        return dynamic_shapes.list_axes([example for _, example in examples])
    inputs = [path for path, _ in examples]
    shapes = [tuple(getattr(example, "shape", ())) for _, example in examples]
    axes = {}
    for key, entry in _list_entries(dynamic_shapes, _list_parts(arguments, ""), "dynamic_shapes"):
        for number, dims in _find_inputs(entry, str(key), inputs):
            place, shape = f"the dynamic shape of '{inputs[number]}'", shapes[number]
            for axis, dim in _list_entries(dims, (), place):
                if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
                    raise ValueError(f"{place} has the axis {axis!r}, but its rank is {len(shape)}")
                if isinstance(dim, int) and dim != shape[axis]:
                    raise ValueError(f"{place} has {dim} on axis {axis}, its example {shape[axis]}")
                if found := _read_axis(dim, number, axis % len(shape)):
                    axes[found[:2]] = found
    ordered = tuple(sorted(axes.values()))
    check_extents(ordered, inputs, shapes)
    return ordered


def check_extents(
    axes: Sequence[DynamicAxis], names: Sequence[str], shapes: Sequence[Sequence[int]]
) -> None:
    seen: dict[str, tuple[int, str]] = {}
    for each in axes:
        extent = shapes[each.input][each.axis]
        found = f"'{names[each.input]}' has {extent} on axis {each.axis}"
        if not each.low <= extent <= each.high:
            allowed = f"{each.low} to {each.high}" if each.is_bounded else f"at least {each.low}"
            raise Error(f"argument {found}, but the model takes {allowed} there")
        count, rest = divmod(extent - each.offset, each.scale)
        if rest:
            form = f"{each.scale} * n{f' {each.offset:+}' if each.offset else ''}"
            raise Error(f"argument {found}, but the model takes only {form} there")
        first, other = seen.setdefault(each.name, (count, found))
        if count != first:
            raise Error(f"the arguments disagree: {other}, and {found}")
