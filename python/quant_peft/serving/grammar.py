"""Holds an answer to JSON schemas, through llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from quant_peft.serving.answer_parser import THINK_CLOSER, THINK_OPENER
from quant_peft.serving.api_error import ApiError
from quant_peft.serving.bodies import ChatBody, Function
from quant_peft.serving.call_formats import CallFormat
from quant_peft.serving.chat_prompt import Thinking
from quant_peft.serving.vocabulary import Vocabulary

# Given a free choice of white space, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}
_TERMINALS = [r"TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/", r"PROSE: /\s*[^{\s](?s:.*)/"]


def _explain(matcher: llguidance.LLMatcher) -> str:
    """Without the place in our grammar, which the client has never seen."""
    cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
    return "no token can come next" if cause.startswith("NoExtension") else cause


class TokenMask:
    """Tells one generation which tokens its grammar allows next."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "TokenMask":
        return TokenMask(self._matcher.deep_copy())

    def __call__(self, last_token: int | None, bits: NDArray[np.uint32]) -> None:
        if last_token is not None:
            self._matcher.consume_token(last_token)
        # A tokenizer may have more tokens than the model has logits.
        bits[:] = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(bits))
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be followed: {_explain(self._matcher)}")


def _write_json(schema: Mapping[str, Any], is_strict: bool = True) -> str:
    options = _LAYOUT if is_strict else _LAYOUT | _BEST_EFFORT
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


class _Grammar:
    """Collects rules in llguidance's dialect of Lark. Its methods return expressions."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._guide = vocabulary, vocabulary.get_guide()
        self._rules: list[str] = []

    def define(self, expression: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name

    def _find_special(self, marker: str) -> int | None:
        tokens = self._vocabulary.find_tokens(marker)
        return tokens[0] if tokens and self._guide.is_special_token(tokens[0]) else None

    def match(self, marker: str) -> str:
        token = self._find_special(marker)
        return json.dumps(marker) if token is None else f"<[{token}]>"

    def match_text_through(self, marker: str) -> str:
        if self._find_special(marker) is not None:
            return f"TEXT {self.match(marker)}"
        return self.define(f"TEXT {self.match(marker)}", "[lazy]")

    def _match_call(self, function: Function, format: CallFormat) -> str:
        head = f'{{"name": "{function.name}", "{format.arguments_key}": '
        schema = function.parameters | {"type": "object"}
        listed, required = schema.get("properties"), schema.get("required", [])
        if (
            isinstance(listed, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in listed for name in required)
        ):
            # JSON Schema allows other properties by default, and small models invent them.
            schema.setdefault("additionalProperties", False)
        arguments = _write_json(schema, function.strict)
        return f'{json.dumps(head, ensure_ascii=False)} {self.define(arguments)} "}}"'

    def match_calls(self, functions: Sequence[Function], format: CallFormat, many: bool) -> str:
        """All that follows the first opener."""
        call = self.define(" | ".join(self._match_call(each, format) for each in functions))
        if format.is_list:
            return f'GAP? "[" {call} (", " {call})* "]"' if many else f'GAP? "[" {call} "]"'
        if not format.opener:
            return call
        closed = f"GAP? {call} GAP? {self.match(format.closer)}"
        return f"{closed} (GAP? {self.match(format.opener)} {closed})*" if many else closed

    def match_reasoning(self, thinking: Thinking) -> str:
        if thinking == "no":
            return ""
        rest = f"{self.match_text_through(THINK_CLOSER)} GAP?"
        return rest if thinking == "opened" else f"({self.match(THINK_OPENER)} {rest})?"

    def compile(self, start: str) -> llguidance.LLMatcher:
        lark = "\n".join([f"start: {start}", *self._rules, *_TERMINALS])
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._guide, grammar, log_level=0, limits=limits)


def _list_answers(grammar: _Grammar, body: ChatBody, format: CallFormat) -> list[str]:
    schema, functions = body.response_format.find_schema(), body.list_functions()
    content = [] if schema is None else [grammar.define(_write_json(schema))]
    if not functions:
        return content
    many = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    calls = grammar.match_calls(functions, format, many)
    opener = grammar.match(format.opener) if format.opener else ""
    if body.tool_choice != "auto":
        return [f"{opener} {calls}"]
    if content or not format.opener:
        return [*(content or ["PROSE"]), f"{opener} {calls}"]
    return ["TEXT", *(f"{grammar.match_text_through(each)} {calls}" for each in format.openers)]


def compile_mask(
    body: ChatBody, vocabulary: Vocabulary, format: CallFormat, thinking: Thinking
) -> TokenMask | None:
    """None if the answer is free. llguidance fetches no remote `$ref`, and reports it instead."""
    has_schema = body.response_format.find_schema() is not None
    must_call = body.tool_choice not in ("auto", "none")
    if not (has_schema or must_call or any(each.strict for each in body.list_functions())):
        return None
    grammar = _Grammar(vocabulary)
    answers = " | ".join(_list_answers(grammar, body, format))
    matcher = grammar.compile(f"{grammar.match_reasoning(thinking)} ({answers})")
    matcher.compute_bitmask()  # This finds a schema that no text can begin.
    if matcher.is_error():
        param = "response_format" if has_schema else "tools"
        raise ApiError(f"the schema is not usable: {_explain(matcher)}", param=param)
    return TokenMask(matcher)
