"""Tools and reasoning, in the formats of today's chat templates."""

import json
import types

import jinja2
import numpy as np
import pytest
from servers import HELLO, PAINT, WAIT

from helpers.command_line import CHAT, make_tokenizer
from quant_peft.errors import Error
from quant_peft.serving.answer_parser import AnswerParser
from quant_peft.serving.api_error import ApiError
from quant_peft.serving.bodies import ChatBody, parse_body
from quant_peft.serving.call_formats import GRANITE, LLAMA, MISTRAL, TAGGED, find_format
from quant_peft.serving.chat_prompt import ChatPrompter
from quant_peft.serving.grammar import compile_mask
from quant_peft.serving.vocabulary import Vocabulary

SCHEMAS = {"f": {"properties": {"s": {"anyOf": [{"type": "string"}]}}}, "g": {}}
F, G = '{"name": "f", "arguments": {"s": "1"}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", {"s": "1"}), ("g", {})]
XML = (
    "<tool_call>\n<function=f>\n<parameter=s>\n1\n</parameter>\n<parameter=n>\n[1]\n</parameter>\n"
    "<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>"
)


def parse_in_pieces(text, size, format, is_thinking=False):
    parser = AnswerParser(is_thinking, format, SCHEMAS)
    parts = [parser.add(text[i : i + size], False) for i in range(0, len(text), size)]
    parts.append(parser.add("", True))
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), parts[-1].calls


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (TAGGED, f"Ok.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}", "Ok.", BOTH),
        (TAGGED, XML, "", [("f", {"s": "1", "n": [1], "b": True})]),
        (
            TAGGED,
            f"<tool_call>{F.replace('1', '</tool_call>')}",
            "",
            [("f", {"s": "</tool_call>"})],
        ),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "1"}[TOOL_CALLS]g[CALL_ID]x1[ARGS]{}', "", BOTH),
        (GRANITE, f"<|tool_call|>[{F}, {G}]", "", BOTH),
        (GRANITE, f"<tool_call>[{F}, {G}]", "", BOTH),
        (TAGGED, f"<tool_call>{F}</tool_call><tool_call>{G}</tool_", "", BOTH),
        (LLAMA, f"{F.replace('arguments', 'parameters')}; {G}", "", BOTH),
        (LLAMA, '{"name": "Ada"}', None, []),
        (LLAMA, f"As in {F}", None, []),
        (TAGGED, f"Cut: <tool_call>{F[:-3]}", None, []),
        (TAGGED, '<tool_call>{"name": "f", "arguments": 1}', None, []),
        (TAGGED, "<tool_call>" + "[" * 5000, None, []),
        (TAGGED, " a < b <tool \n", None, []),
        (None, f"<thin <tool_call>{F}", None, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_calls_are_found_however_the_text_is_cut(format, text, content, calls):
    """A `content` of None is the whole text."""
    for size in 1, 5, len(text):
        expected = "", text if content is None else content, calls
        assert parse_in_pieces(text, size, format) == expected


def test_reasoning_is_split_off():
    for size in 1, 4, 100:
        text = f"a </b>\n<tool_call>{G}\n</think>\n\nSo <think>"
        expected = text.partition("\n</think>")[0], "So <think>", []
        assert parse_in_pieces(f"\n<think>\n{text}", size, TAGGED) == expected
        assert parse_in_pieces(text, size, TAGGED, is_thinking=True) == expected
        assert parse_in_pieces("<think>cut </thi", size, None) == ("cut </thi", "", [])


def make_model(template=CHAT, special=()):
    """Stands in for a LanguageModel, with transformers' rendering of the template."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)

    def encode(messages, **variables):
        try:
            return tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, **variables
            )["input_ids"]
        except jinja2.TemplateError as error:
            raise Error(error) from error

    return types.SimpleNamespace(
        tokenizer=tokenizer.backend_tokenizer,
        context=4096,
        vocabulary=len(tokenizer),
        end_tokens=[tokenizer.eos_token_id],
        chat_template=template,
        has_chat_template=True,
        encode=encode,
    )


def make_body(**fields):
    return parse_body(ChatBody, json.dumps({"messages": HELLO} | fields).encode())


def render(template, **fields):
    """The prompt, and what follows from it about reasoning."""
    vocabulary = Vocabulary(model := make_model(template))
    prompter = ChatPrompter(model, vocabulary)
    prompt = prompter.encode(make_body(**fields))
    return vocabulary.decode(prompt), prompter.find_thinking(prompt)


HISTORY = [
    *HELLO,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "function": {"name": "paint", "arguments": '{"hue": "red"}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Wet"},
    {"role": "tool", "tool_call_id": "1", "content": "Dry"},
]
LISTING = "{% for t in tools or [] %}[has {{ t.function.name }}]{% endfor %}"
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }} {{ c.function.arguments.hue }}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"


def test_a_template_gets_what_it_knows_and_text_for_the_rest():
    def show(template):
        return render(template, messages=HISTORY, tools=[PAINT])[0]

    start, results = "[has paint][user]Hello[assistant]", "[tool]Wet[tool]Dry"
    native = LISTING + TURNS.replace("CALLS", CALLS + "{% endfor %}")
    assert show(native) == f"{start}<tool_call>paint red{results}"

    call, plain = '{"name": "paint", "arguments": {"hue": "red"}}', TURNS.replace("CALLS", "")
    assert show("{# <|tool_call|> #}" + LISTING + plain) == f"{start}<|tool_call|>[{call}]{results}"

    results = "<tool_response>\nWet\n</tool_response>\n<tool_response>\nDry\n</tool_response>"
    for template, role in (
        (plain, "system"),
        (LISTING + plain, "system"),
        (NO_SYSTEM + plain, "user"),
    ):
        prompt = show(template)
        assert prompt.startswith(f"[{role}]You can call") and '"enum": ["red", "blue"]' in prompt
        assert prompt.endswith(f"Hello[assistant]<tool_call>\n{call}\n</tool_call>[user]{results}")


def test_formats_are_known_by_their_markers():
    assert find_format('ipython {"name": function name, "parameters": dictionary}') == LLAMA
    assert find_format("[AVAILABLE_TOOLS] [TOOL_CALLS]") == MISTRAL
    assert find_format("<tool_call>name<arg_key>") is None


def test_the_template_decides_about_reasoning():
    template = CHAT + "<think>{% if enable_thinking is false %}</think>{% endif %}"
    assert render(template)[1] == "opened"
    assert render(template, reasoning_effort="none")[1] == "no"
    assert render(template, chat_template_kwargs={"enable_thinking": False, "other": 1})[1] == "no"
    assert render(CHAT + "{# <think> #}")[1] == "possible"
    assert render(CHAT + "{{ reasoning_effort }}", reasoning_effort="low")[0].endswith("low")


@pytest.fixture(params=["as text", "as special tokens"])
def allows(request):
    """Whether the grammar of a request lets the model write a text and then end."""
    markers = TAGGED.opener, TAGGED.closer, MISTRAL.opener, "<think>", "</think>"
    vocabulary = Vocabulary(
        model := make_model(special=markers if "special" in request.param else ())
    )

    def check(text, format=TAGGED, thinking="no", **fields):
        mask = compile_mask(make_body(**fields), vocabulary, format, thinking)
        bits, last = np.zeros(-(-model.vocabulary // 32), np.uint32), None
        guide = vocabulary.get_guide()
        for token in *guide.tokenize_str(text, parse_special=True), *model.end_tokens:
            mask(last, bits)
            if not bits[token // 32] >> token % 32 & 1:
                return False
            last = token
        return True

    return check


RED = '{"name": "paint", "arguments": {"hue": "red"}}'
ONE = f"<tool_call>\n{RED}\n</tool_call>"


def test_required_calls_are_in_the_models_own_format(allows):
    required = {"tools": [PAINT, WAIT], "tool_choice": "required"}
    assert allows(ONE, **required) and allows(f"{ONE}\n{ONE}", **required)
    assert not allows(f"{ONE}\n{ONE}", **required, parallel_tool_calls=False)
    for wrong in "", "Hi", ONE.replace("red", "green"), ONE.replace("paint", "wait"):
        assert not allows(wrong, **required)
    assert not allows(ONE.replace('"red"', '"red", "wet": true'), **required)
    assert allows(f"[TOOL_CALLS][{RED}, {RED}]", MISTRAL, **required)
    assert allows(RED.replace("arguments", "parameters"), LLAMA, **required)


def test_a_strict_function_binds_only_its_calls(allows):
    tools = [{"type": "function", "function": PAINT["function"] | {"strict": True}}]
    for text in "Just <text>.", ONE, f"Sure.\n{ONE}":
        assert allows(text, tools=tools)
    assert not allows(f"Sure.\n{ONE.replace('red', 'green')}", tools=tools)
    assert not allows('<tool_call>[{"arguments": {}}]', GRANITE, tools=tools)
    assert allows("Just {text}.", LLAMA, tools=tools) and not allows("{}", LLAMA, tools=tools)


def test_a_schema_leaves_room_for_reasoning_and_calls(allows):
    as_json = {"response_format": {"type": "json_object"}}
    assert allows("Hm.\n</think>\n\n{}", thinking="opened", **as_json)
    assert not allows("{}", thinking="opened", **as_json)
    assert not allows("Hm.</think>Hi", thinking="opened", **as_json)
    for text in "{}", "<think>Hm.</think>{}", ONE:
        assert allows(text, thinking="possible", tools=[PAINT], **as_json)
    assert not allows("Hi", thinking="possible", tools=[PAINT], **as_json)


def test_only_a_strict_function_needs_a_schema_that_can_be_enforced():
    def compile_for(is_strict):
        parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
        function = {"name": "f", "parameters": parameters, "strict": is_strict}
        body = make_body(tools=[{"type": "function", "function": function}], tool_choice="required")
        return compile_mask(body, Vocabulary(make_model()), TAGGED, "no")

    assert compile_for(False)
    with pytest.raises(ApiError, match="uniqueItems"):
        compile_for(True)
