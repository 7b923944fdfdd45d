"""Reads training data, as plain text or JSON Lines, and turns it into tokens."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quant_peft.errors import Error
from quant_peft.language import Checkpoint
from quant_peft.language.chat import ChatTemplate
from quant_peft.language.text import load_tokenizer

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_PIECE = re.compile(r".{1,65536}[^\n]*\n*", re.DOTALL)
"""The tokenizer takes a hundred times the memory of its text, so that goes in pieces."""
_DATE = datetime(2025, 1, 1)
"""For templates that write one: a run must resume with the same tokens on another day."""


@dataclass(frozen=True)
class Document:
    tokens: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    """Whether the model learns to predict each."""


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if re.search("[\0\ud800-\udfff]", line):
                raise Error(f"{path}, line {number}: it is not UTF-8 text")
            yield number, line


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list):
        raise Error("'messages' must be a list")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise Error(f"message {number} must have a 'role' and a 'content' that are strings")
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise Error("no message of the assistant answers another, so there is nothing to learn")


class Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tokenizer = checkpoint, load_tokenizer(checkpoint)
        self._end = checkpoint.end_tokens[:1]

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint, _DATE)

    def _encode_text(self, text: str, end: list[int]) -> Document:
        pieces = [
            np.array(self._tokenizer.encode(piece, add_special_tokens=not index).ids, np.int32)
            for index, piece in enumerate(_PIECE.findall(text))
        ]
        tokens = np.concatenate([*pieces, np.array(end, np.int32)])
        return Document(tokens, np.ones(len(tokens), bool))

    def _find_answer(self, messages: list[Any], index: int, text: str) -> tuple[int, int]:
        """Where a message of the assistant lies in `text`, with what ends its turn."""
        before = self._template.render(messages[:index], opens_answer=True)
        through = self._template.render(messages[: index + 1], opens_answer=False)
        if through.startswith(before) and text.startswith(through):
            return len(before), len(through)
        # Some templates write a turn differently once another follows it.
        content = messages[index]["content"].strip()
        differences = (at for at, (x, y) in enumerate(zip(before, text, strict=False)) if x != y)
        start = text.find(content, next(differences, len(before)))
        if start < 0:
            raise Error(f"the chat template leaves out or rewrites message {index + 1}")
        return start, start + len(content) + 1

    def _encode_chat(self, messages: Any) -> Document:
        _check_messages(messages)
        text = self._template.render(messages, opens_answer=False)
        # A template writes the special tokens itself.
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoded.offsets).reshape(-1, 2).T
        is_target = np.zeros(len(starts), bool)
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant":
                start, end = self._find_answer(messages, index, text)
                is_target |= (ends > start) & (starts < end)
        return Document(np.array(encoded.ids, np.int32), is_target)

    def _encode_record(self, line: str) -> Document:
        try:
            record = json.loads(line)
            json.dumps(record, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise Error(f"it is not JSON: {error.msg} at column {error.pos + 1}") from error
        except (ValueError, RecursionError) as error:
            raise Error(f"it cannot be read: {error}") from error
        if isinstance(record, dict) and record.get("messages") is not None:
            return self._encode_chat(record["messages"])
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise Error("it must be an object with a string 'text' or a list 'messages'")
        return self._encode_text(record["text"], self._end)

    def read(self, path: Path) -> Iterator[Document]:
        """One for each record, or for the whole of a plain text."""
        if path.suffix.lower() not in _JSON_SUFFIXES:
            text = "".join(line for _, line in _read_lines(path))
            yield self._encode_text(re.sub(r"\A\s*\n", "", text).rstrip(), [])
            return
        for number, line in _read_lines(path):
            try:
                if line.strip():
                    yield self._encode_record(line)
            except Error as error:
                raise Error(f"{path}, line {number}: {error}") from error
