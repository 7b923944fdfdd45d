"""Builds the text of one MLIR function."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_ELEMENT_TYPES = {
    torch.bool: "i1",
    torch.bfloat16: "bf16",
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
}


_SPECIAL = re.compile(rb'[^ -~]|["\\]')
_VALUE_OR_STRING = re.compile(r'%\w+|"[^"]*"')


class Unsupported(Exception):
    """Why something has no translation. The catcher knows which op or argument it is."""


def quote(text: str) -> str:
    """An MLIR string literal."""
    escaped = _SPECIAL.sub(lambda x: b"\\%02X" % x[0][0], text.encode(errors="backslashreplace"))
    return f'"{escaped.decode()}"'


def tensor_type(shape: Sequence[int], dtype: torch.dtype) -> str:
    if dtype not in _ELEMENT_TYPES:
        raise Unsupported(f"the compiler has no type {dtype}")
    return f"tensor<{''.join(f'{extent}x' for extent in shape)}{_ELEMENT_TYPES[dtype]}>"


def array(numbers: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, numbers))}>" if numbers else "array<i64>"


def dense(data: torch.Tensor) -> str:
    """The exact bits of `data`. Only a single boolean can be written."""
    if data.dtype == torch.bool:
        return f"dense<{str(bool(data)).lower()}>"
    raw = data.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return f'dense<"0x{raw.view(torch.uint8).numpy().tobytes().hex()}">'


@dataclass(frozen=True)
class _Statement:
    result: str | None
    text: str
    operands: Sequence[str]
    location: str


@dataclass(frozen=True)
class _Argument:
    name: str
    type: str
    is_optional: bool


class Function:
    """Values are known by their SSA names. What no result or check needs is left out."""

    def __init__(self) -> None:
        self.location = ""
        """The name that the next statements get as their location."""
        self.checked_ranges: set[tuple[str, int, int]] = set()
        """Each is a value, and the start and end of the range that an assertion keeps it in."""
        self.tables: set[str] = set()
        """The arguments that are the weights of embeddings."""
        self.compute: Callable[[Any], Any] = lambda _: None
        """Gives the scalar for a formula over the inputs' extents."""
        self.index_vectors: dict[tuple[Any, ...], Any] = {}
        self._arguments: dict[str, _Argument] = {}
        self._statements: list[_Statement] = []

    def __len__(self) -> int:
        """The statements so far."""
        return len(self._statements)

    def add_argument(self, name: str, type: str, *, is_optional: bool = False) -> str:
        value = f"%arg{len(self._arguments)}"
        self._arguments[value] = _Argument(name, type, is_optional)
        return value

    def add_op(self, text: str, operands: Sequence[str], results: int = 1) -> str:
        """Gives the first result."""
        value = f"%{len(self._statements)}"
        names = ", ".join([value, *(f"%unused{value[1:]}_{n}" for n in range(1, results))])
        self._statements.append(_Statement(value, f"{names} = {text}", operands, self.location))
        return value

    def add_results(self, text: str, operands: Sequence[str], types: Sequence[str]) -> list[str]:
        """For an op all of whose results may be used. A statement of its own names each."""
        group = f"%{len(self._statements)}"
        self._statements.append(
            _Statement(group, f"{group}:{len(types)} = {text}", operands, self.location)
        )
        return [
            self.add_op(f"tensor.cast {group}#{number} : {type} to {type}", [group])
            for number, type in enumerate(types)
        ]

    def add_assertion(self, condition: str, message: str) -> None:
        flag = self.add_op(f"tensor.extract {condition}[] : tensor<i1>", [condition])
        text = f"cf.assert {flag}, {quote(message)}"
        self._statements.append(_Statement(None, text, [flag], self.location))

    def copy(
        self, start: int, end: int, names: Mapping[str, str], moves: Sequence[tuple[str, str]]
    ) -> dict[str, str]:
        """Repeats the statements of a range that depend on `names`, with other values for those.

        `moves` replace text in locations and messages. Returns the new name of each value.
        """
        names = dict(names)
        quoted_moves = [(quote(old)[1:-1], quote(new)[1:-1]) for old, new in moves]

        def rename(found: re.Match[str]) -> str:
            word = found[0]
            if word.startswith("%unused"):
                return f"{word}_{len(self)}"
            for old, new in quoted_moves if word.startswith('"') else ():
                word = word.replace(old, new, 1)
            return names.get(word, word)

        for each in self._statements[start:end]:
            if names.keys().isdisjoint(each.operands):
                continue
            location = each.location
            for old, new in moves:
                location = new + location[len(old) :] if location.startswith(old) else location
            if result := each.result and f"%{len(self)}":
                names[each.result] = result
            operands = [names.get(name, name) for name in each.operands]
            text = _VALUE_OR_STRING.sub(rename, each.text)
            self._statements.append(_Statement(result, text, operands, location))
        return names

    def print(self, results: Mapping[str, tuple[str, str]], donors: Mapping[str, int]) -> str:
        """`results` has the value and type for each name; `donors` the result for arguments."""
        values = [value for value, _ in results.values()]
        needed = set(values)
        body = []
        for statement in reversed(self._statements):
            if statement.result is None or statement.result in needed:
                needed.update(statement.operands)
                body.append(f"  {statement.text} loc({quote(statement.location)})\n")

        # The compiler refuses a weights file of which it takes nothing.
        unused = {value for value, argument in self._arguments.items() if argument.is_optional}
        unused = unused - needed if unused & needed else set()
        arguments = []
        for value, argument in self._arguments.items():
            if value not in unused:
                name = quote(argument.name)
                donation = f", tf.aliasing_output = {donors[value]}" if value in donors else ""
                role = ", quant_peft.table" if value in self.tables else ""
                attributes = f"{{quant_peft.name = {name}{role}{donation}}}"
                arguments.append(f"\n    {value}: {argument.type} {attributes} loc({name})")
        declared = ", ".join(
            f"{type} {{quant_peft.name = {quote(name)}}}" for name, (_, type) in results.items()
        )
        types = ", ".join(type for _, type in results.values())
        return (
            f"func.func public @main({','.join(arguments)})\n    -> ({declared}) {{\n"
            f"{''.join(reversed(body))}  return {', '.join(values)} : {types}\n}}\n"
        )
