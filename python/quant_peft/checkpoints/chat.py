"""Chat templates, rendered as transformers does, in Jinja's sandbox."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from quant_peft.checkpoints import resolving
from quant_peft.checkpoints.text import TextSource, encode
from quant_peft.errors import Error
from quant_peft.support.apart import call_apart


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


def _to_plain(value: Any) -> Any:
    """Messages may be dataclasses, or the pydantic models of an API's client."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: _to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(each) for each in value]
    return value


def _prepare(message: Any) -> dict[str, Any]:
    """Templates expect a field to be absent and not null, and reasoning under their own name."""
    if not isinstance(message := _to_plain(message), dict):
        raise TypeError(f"a message must have a role and a content, but is {message!r}")
    fields = {key: value for key, value in message.items() if value is not None}
    for name in "reasoning_content", "thinking", "reasoning":
        if name in fields:
            return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields


def find_template(checkpoint: TextSource, has_tools: bool = False) -> str | None:
    templates = checkpoint.text.templates
    return templates.get("tool_use" if has_tools else "default") or templates.get("default") or None


def find_special_tokens(checkpoint: TextSource) -> dict[str, str]:
    return checkpoint.text.special_tokens


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source)


class ChatTemplate:
    def __init__(
        self, checkpoint: TextSource, now: datetime | None = None, /, **variables: Any
    ) -> None:
        """Some templates write the date, which is that of `now`."""
        source = find_template(checkpoint, has_tools=bool(variables.get("tools")))
        if source is None:
            raise Error(f"{checkpoint.name} has no chat template")
        self._name, self._source = checkpoint.name, source
        self._variables = {
            "tools": None,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: (now or datetime.now()).strftime(pattern),
            **find_special_tokens(checkpoint),
            **variables,
        }

    def render(self, messages: Sequence[Mapping[str, Any]], *, opens_answer: bool) -> str:
        turns = [_prepare(message) for message in messages]
        try:
            return _parse(self._source).render(
                self._variables, messages=turns, add_generation_prompt=opens_answer
            )
        except Exception as error:  # An expression in a template can raise anything.
            raise Error(f"the chat template of {self._name} failed: {error}") from error


def render_chat(
    checkpoint: TextSource, messages: Sequence[Mapping[str, Any]], /, **variables: Any
) -> str:
    """The conversation as text, up to where the assistant's next turn begins."""
    return ChatTemplate(checkpoint, **variables).render(messages, opens_answer=True)


def encode_chat(
    checkpoint: TextSource,
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    /,
    **variables: Any,
) -> list[int]:
    text = render_chat(checkpoint, messages, **variables)
    if checkpoint.text.sanitizes_control_tokens:
        turns = [_prepare(message) for message in messages]
        typed = json.dumps([turns, variables], ensure_ascii=False)
        added = (token.content for token in tokenizer.get_added_tokens_decoder().values())
        # The rare message that spells such a token is worth the wait for transformers.
        if spelt := next((content for content in added if content in typed), None):
            if checkpoint.text_folder is None:
                raise Error(f"a message spells the control token {spelt}; leave that out")
            request = str(checkpoint.text_folder), checkpoint.name, turns, variables
            return call_apart("encoding the chat", resolving.encode_chat, *request)
    # A template writes the special tokens itself.
    return encode(tokenizer, text, add_special_tokens=False)
