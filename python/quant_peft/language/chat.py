"""Chat templates, rendered as transformers does, in Jinja's sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from quant_peft.errors import Error
from quant_peft.language.checkpoint import Checkpoint


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def find_template(checkpoint: Checkpoint) -> str | None:
    if template := checkpoint.read_text("chat_template.jinja"):
        return template
    found = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    if isinstance(found, list):
        named = (each for each in found if isinstance(each, dict))
        found = next((each.get("template") for each in named if each.get("name") == "default"), "")
    return found if found and isinstance(found, str) else None


def find_special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    tokens = {
        key: token.get("content") if isinstance(token, dict) else token
        for key, token in checkpoint.read_json("tokenizer_config.json").items()
        if key.endswith("_token")
    }
    return {key: token for key, token in tokens.items() if isinstance(token, str)}


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, now: datetime | None = None) -> None:
        """Some templates write the date, which is that of `now`."""
        source = find_template(checkpoint)
        if source is None:
            raise Error(f"{checkpoint.name} has no chat template")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        self._name = checkpoint.name
        self._parse = functools.cache(lambda: environment.from_string(source))
        self._variables = {
            "tools": None,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: (now or datetime.now()).strftime(pattern),
            **find_special_tokens(checkpoint),
        }

    def render(self, messages: Sequence[Mapping[str, Any]], *, opens_answer: bool) -> str:
        turns = [dict(message) for message in messages]
        try:
            return self._parse().render(
                self._variables, messages=turns, add_generation_prompt=opens_answer
            )
        except Exception as error:  # An expression in a template can raise anything.
            raise Error(f"the chat template of {self._name} failed: {error}") from error


def render_chat(checkpoint: Checkpoint, messages: Sequence[Mapping[str, Any]]) -> str:
    """The conversation as text, up to where the assistant's next turn begins."""
    return ChatTemplate(checkpoint).render(messages, opens_answer=True)
