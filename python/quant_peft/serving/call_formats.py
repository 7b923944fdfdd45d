"""The ways in which models write calls of tools."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]
"""The parameters of each function that may be called."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    opener: str
    """Without one, an answer that starts with a brace may be a call."""
    closer: str = ""
    is_list: bool = False
    """Whether one opener precedes a JSON list of all calls."""
    arguments_key: str = "arguments"
    other_openers: tuple[str, ...] = ()
    """What models write in place of their template's."""

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers) if self.opener else ()

    def write(self, calls: Sequence[Call]) -> str:
        objects = [{"name": call.name, self.arguments_key: call.arguments} for call in calls]
        if self.is_list:
            return self.opener + json.dumps(objects, ensure_ascii=False)
        texts = (json.dumps(each, ensure_ascii=False) for each in objects)
        return "\n".join(f"{self.opener}\n{text}\n{self.closer}".strip() for text in texts)


TAGGED = CallFormat("<tool_call>", "</tool_call>")
"""Of Hermes and Qwen. Qwen3.5 writes XML between the tags."""
MISTRAL = CallFormat("[TOOL_CALLS]", is_list=True)
GRANITE = CallFormat("<|tool_call|>", is_list=True, other_openers=("<tool_call>",))
LLAMA = CallFormat("", arguments_key="parameters")
MISTRAL_MARKERS = "[CALL_ID]", "[ARGS]"

_MISTRAL_NAME = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_XML_FUNCTION = re.compile(r"<function=([\w.-]+)>(.*?)</function>", re.S)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.S)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def find_format(template: str) -> CallFormat | None:
    """The one that a chat template teaches its model, if it is one of ours."""
    if "<arg_key>" in template:  # GLM has the same tags around another syntax.
        return None
    for each in TAGGED, MISTRAL, GRANITE:
        if each.opener in template:
            return each
    return LLAMA if "ipython" in template and '"parameters"' in template else None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


# Models write raw line breaks in strings.
_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def _may_be_string(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kind, members = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    kinds = kind if isinstance(kind, list) else [kind]
    return "string" in kinds or (isinstance(members, list) and any(map(_may_be_string, members)))


def _read_xml_value(text: str, schema: Any) -> Any:
    """Strings have no quotes there, so only the schema tells 1 from "1"."""
    if _may_be_string(schema):
        return text
    try:
        return _JSON.decode(text)
    except ValueError:
        return _PYTHON_CONSTANTS.get(text.strip(), text)


def _read_xml_call(name: str, body: str, schemas: Schemas) -> Call:
    properties = schemas.get(name, {}).get("properties")
    known = properties if isinstance(properties, dict) else {}
    arguments, position, body = {}, 0, body.strip()
    while position < len(body):
        if not (match := _XML_PARAMETER.match(body, position)):
            raise ValueError("a function holds something other than parameters")
        arguments[match[1]], position = _read_xml_value(match[2], known.get(match[1])), match.end()
    return Call(name, arguments)


def _read_json_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise ValueError("a call has no name")
    arguments: Any = value.get("arguments", value.get("parameters", {}))
    return Call(name, _JSON.decode(arguments) if isinstance(arguments, str) else arguments)


def _read_group(text: str, schemas: Schemas) -> tuple[list[Call], int]:
    """The calls after one opener, and where they end."""
    if match := _XML_FUNCTION.match(text):
        return [_read_xml_call(match[1], match[2], schemas)], match.end()
    if match := _MISTRAL_NAME.match(text):
        arguments, end = _JSON.raw_decode(text, match.end())
        return [Call(match[1], arguments)], end
    value, end = _JSON.raw_decode(text)
    return list(map(_read_json_call, value if isinstance(value, list) else [value])), end


def parse_calls(text: str, format: CallFormat, schemas: Schemas) -> tuple[list[Call], str]:
    """The calls in `text`, and the rest of it. What is not a whole call of a known function stays
    in the rest."""
    calls: list[Call] = []
    rest = ""
    while text and (opener := re.search("|".join(map(re.escape, format.openers)), text)):
        body = text[opener.end() :].lstrip()
        try:
            group, end = _read_group(body, schemas)
        except (ValueError, RecursionError):
            break
        if not group or not all(c.name in schemas and isinstance(c.arguments, dict) for c in group):
            break
        calls += group
        rest += text[: opener.start()]
        # Llama puts a semicolon between calls. A limit may have cut the closer short.
        text, closer = body[end:].lstrip(), format.closer or ";"
        text = "" if closer.startswith(text) else text.removeprefix(closer).lstrip()
    return calls, rest + text
