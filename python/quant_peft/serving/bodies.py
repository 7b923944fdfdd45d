"""The bodies of requests. A parameter that is not listed here is refused."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from quant_peft.serving.api_error import ApiError

MOST_LOGPROBS = 20
_WITHOUT_EFFECT = {
    *("metadata", "prediction", "prompt_cache_key", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "store", "user"),
}
"""Parameters of the API that leave the answer as it is."""

Item = TypeVar("Item")
Some = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Texts = Some[str] | Some[Some[int]]


def _wrap_single(texts: Any) -> Any:
    is_tokens = isinstance(texts, list) and texts and isinstance(texts[0], int)
    return [texts] if isinstance(texts, str) or is_tokens else texts


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"each part must have the type 'text' and a text, but one is {kind!r}")
    return "\n".join(part["text"] for part in content)


def _parse_arguments(arguments: Any) -> Any:
    return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None and k not in _WITHOUT_EFFECT}


class _Echoed(_Object):
    """Clients send the messages of earlier answers back, with fields of their own added."""

    model_config = ConfigDict(extra="ignore")


class CalledFunction(_Echoed):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parse_arguments)] = {}


class EarlierCall(_Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    # These would be part of the prompt, so they may not be ignored.
    audio: None = None
    function_call: None = None


class FunctionName(_Object):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")


class Function(FunctionName):
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class NamedTool(_Object):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' and the field json_schema go together")
        return self

    def find_schema(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(_Object):
    model: str | None = None


class GenerationBody(Body):
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=32),
        BeforeValidator(_wrap_single),
    ] = []
    seed: int | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    # Other servers of open models take these too.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)


class CompletionBody(GenerationBody):
    prompt: Annotated[Texts, BeforeValidator(_wrap_single)]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class ChatBody(GenerationBody):
    messages: Some[Message]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat()
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = []
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is 'required', but there are no tools")
        if isinstance(choice := self.tool_choice, NamedTool) and choice.function.name not in names:
            raise ValueError(f"tool_choice names '{choice.function.name}', which is not a tool")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def list_functions(self) -> list[Function]:
        """Those that the model may call."""
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return [each for each in functions if each.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions


class EmbeddingBody(Body):
    input: Annotated[Texts, Field(max_length=2048), BeforeValidator(_wrap_single)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


Kind = TypeVar("Kind", bound=Body)


def parse_body(kind: type[Kind], content: bytes) -> Kind:
    try:
        return kind.model_validate_json(content)
    except pydantic.ValidationError as error:
        problem = error.errors(include_input=False)[0]
    # pydantic also lists the member of a union that it tried, as in `list[str]`.
    param = ".".join(str(step) for step in problem["loc"] if "[" not in str(step)) or None
    if problem["type"] == "extra_forbidden":
        message = f"the parameter '{param}' is not supported"
        raise ApiError(message, code="unsupported_parameter", param=param)
    message = problem["msg"].removeprefix("Value error, ")
    raise ApiError(f"{param}: {message}" if param else message, param=param)
