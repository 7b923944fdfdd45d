"""Turns a conversation and its tools into tokens, whatever the chat template knows of tools."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from quant_peft.errors import Error
from quant_peft.language.model import LanguageModel
from quant_peft.serving.answer_parser import THINK_CLOSER, THINK_OPENER
from quant_peft.serving.api_error import ApiError
from quant_peft.serving.bodies import ChatBody, Message
from quant_peft.serving.call_formats import TAGGED, Call, find_format
from quant_peft.serving.vocabulary import Vocabulary

Turn = dict[str, Any]
Thinking = Literal["no", "possible", "opened"]
"""Whether an answer starts with reasoning. If it is `opened`, the prompt holds the opener."""

_OUR_VARIABLES = {"add_generation_prompt", "chat_template", "messages", "prompt", "self", "tools"}
_TOOLS_TEXT = """\
You can call these functions:
<tools>
{tools}
</tools>

To call a function, answer with its name and arguments as JSON, in this form:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""

_PROBE = "zqprobe"
_QUESTION = {"role": "user", "content": "a"}
_PROBE_ID = "a" * 9  # Mistral's templates insist on this length.


def _make_probe_turns(name: str, result: str) -> list[Turn]:
    call = {"id": _PROBE_ID, "type": "function", "function": {"name": name, "arguments": {}}}
    return [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": _PROBE_ID},
    ]


class ChatPrompter:
    """A template silently drops what it does not know. So this class tries the template once, and
    then writes whatever it would drop into the text of the messages."""

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._source = model.chat_template or ""
        self._words = set(re.findall(r"\w+", self._source))
        parameters = {"type": "object", "properties": {}}
        function = {"name": _PROBE, "description": "a", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        native = find_format(self._source)
        self._knows_tools = native is not None and self._shows([_QUESTION], tools=tools)
        self._shows_calls = self._knows_tools and self._shows(_make_probe_turns(_PROBE, "a"))
        self._shows_results = self._knows_tools and self._shows(_make_probe_turns("a", _PROBE))
        self._shows_system = self._shows([{"role": "system", "content": _PROBE}, _QUESTION])
        self.call_format = native if native and self._knows_tools else TAGGED

    def _shows(self, turns: Sequence[Turn], **variables: Any) -> bool:
        try:
            return _PROBE in self._vocabulary.decode(self._model.encode(turns, **variables))
        except Error:
            return False

    def _convert(self, message: Message) -> Turn:
        turn = message.model_dump(exclude_none=True)
        if message.role == "developer":
            turn["role"] = "system"
        if not (message.tool_calls and self._shows_calls):
            del turn["tool_calls"]
        if message.tool_calls and not self._shows_calls:
            calls = [Call(c.function.name, c.function.arguments) for c in message.tool_calls]
            turn["content"] = f"{message.content}\n{self.call_format.write(calls)}".lstrip()
        return turn

    def _convert_all(self, messages: Sequence[Message]) -> list[Turn]:
        turns: list[Turn] = []
        for index, message in enumerate(messages):
            if message.role != "tool" or self._shows_results:
                turns.append(self._convert(message))
                continue
            result = f"<tool_response>\n{message.content}\n</tool_response>"
            # Some templates insist that the user and the assistant take turns.
            if index and messages[index - 1].role == "tool":
                turns[-1]["content"] += f"\n{result}"
            else:
                turns.append({"role": "user", "content": result})
        return turns

    def _describe_tools(self, turns: list[Turn], tools: Sequence[dict[str, Any]]) -> None:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        text = _TOOLS_TEXT.format(tools=listed)
        if turns[0]["role"] == "system":
            turns[0]["content"] += f"\n\n{text}"
        elif self._shows_system:
            turns.insert(0, {"role": "system", "content": text})
        else:
            turns[0]["content"] = f"{text}\n\n{turns[0]['content']}"

    def _collect_variables(self, body: ChatBody) -> dict[str, Any]:
        variables = dict(body.chat_template_kwargs)
        for name in sorted(_OUR_VARIABLES.intersection(variables)):
            raise ApiError(f"the variable '{name}' cannot be set", param="chat_template_kwargs")
        if (effort := body.reasoning_effort) is not None:
            if "reasoning_effort" in self._words:
                variables["reasoning_effort"] = effort
            elif effort == "none" and "enable_thinking" in self._words:
                variables["enable_thinking"] = False
            elif effort != "none" or THINK_OPENER in self._source:
                message = f"this model's chat template has no reasoning_effort '{effort}'"
                raise ApiError(message, code="unsupported_parameter", param="reasoning_effort")
        return {name: value for name, value in variables.items() if name in self._words}

    def encode(self, body: ChatBody) -> list[int]:
        if not self._model.has_chat_template:
            raise ApiError(f"{self._model.name} has no chat template; use /v1/completions")
        self._vocabulary.check_tokens(len(body.messages), "messages")
        turns, variables = self._convert_all(body.messages), self._collect_variables(body)
        tools = [
            {"type": "function", "function": function.model_dump(exclude={"strict"})}
            for function in body.list_functions()
        ]
        texts = [message.content for message in body.messages] + list(map(str, tools))
        self._vocabulary.check_characters(sum(map(len, texts)))
        if tools and self._knows_tools:
            variables["tools"] = tools
        elif tools:
            self._describe_tools(turns, tools)
        return self._model.encode(turns, **variables)

    def find_thinking(self, prompt: list[int]) -> Thinking:
        if THINK_OPENER not in self._source:
            return "no"
        ending = self._vocabulary.decode(prompt[-16:]).rstrip()
        if ending.endswith(THINK_OPENER):
            return "opened"
        return "no" if ending.endswith(THINK_CLOSER) else "possible"
