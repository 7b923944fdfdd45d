"""Which tokens are trained on, against transformers and its `{% generation %}` marks."""

import json
import re

import pytest

from helpers import training_data
from helpers.command_line import edit_json
from helpers.training_data import TOKENIZER, as_lines, assistant, list_targets, user
from quant_peft import Error
from quant_peft.language import Checkpoint
from quant_peft.training.data.reading import DataFile, read_files
from quant_peft.training.preparation import prepare_data

base, read = training_data.base, training_data.read

START, END = "{% generation %}", "{% endgeneration %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</s>{% endif %}"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"


def make_template(turn, other="<{{ m.role }}>{{ m.content }}</s>", before=TOOLS, after=PROMPT):
    answer = "{% if m.role == 'assistant' %}<assistant>" + START + turn + END
    loop = "{% for m in messages %}" + answer + "{% else %}" + other + "{% endif %}{% endfor %}"
    return "{{ bos_token }}" + before + loop + after


THOUGHT = "{% set parts = m.content.split('</think>') %}{% if loop.last %}<think>"
THOUGHT += "{{ m.reasoning_content or (parts[:-1] | join).replace('<think>', '') }}</think>"
THOUGHT += "{% endif %}{{ parts[-1] }}" + CALLS + "</s>"
PLAIN = "{{ m.content }}" + CALLS
TEMPLATES = {
    "plain": make_template(PLAIN + "</s>"),
    "trimmed, with a line end": make_template("{{ m.content | trim }}" + CALLS + "</s>{{ '\n' }}"),
    "only the last thought, as Qwen3": make_template(THOUGHT),
    "another last end token, as gpt-oss": make_template(
        PLAIN + "{{ '<return>' if loop.last else '</s>' }}"
    ),
    "an end of the chat, as Phi-3": make_template(
        PLAIN + "<end>",
        after="{% if add_generation_prompt %}<assistant>{% elif messages[-1].role == 'user' %}</s>"
        "{% else %}" + START + "</s>" + END + "{% endif %}",
    ),
    "tools before the last question, as Mistral": make_template(
        PLAIN + "</s>",
        other="{% if m.role == 'user' and 'user' not in messages[loop.index:] "
        "| map(attribute='role') %}" + TOOLS + "{% endif %}<{{ m.role }}>{{ m.content }}</s>",
        before="",
    ),
    "no generation prompt": make_template(PLAIN + "</s>", after=""),
}
TIDE = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull", "at": 0.3}}}
TIDE_TOOL = {"type": "function", "function": {"name": "tide", "description": "The water's height"}}
CHATS = [
    {"messages": [{"role": "system", "content": "Hi"}, *[user("Hi"), assistant("Hi")] * 2]},
    {
        "messages": [
            user("A"),
            assistant("<think>Hm</think>B "),
            user("C"),
            assistant("<think>D</think>E"),
        ]
    },
    {"messages": [user("A"), assistant(""), assistant("Süß", reasoning_content="Hm"), user("B")]},
    {
        "tools": [TIDE_TOOL],
        "messages": [
            *[user("Tide?"), assistant("", tool_calls=[TIDE]), {"role": "tool", "content": "4 m"}],
            *[assistant("High."), user("Again"), assistant("Wait.", tool_calls=[TIDE, TIDE])],
            *[{"role": "tool", "content": "5 m"}, assistant("Higher.")],
        ],
    },
]


def mark(record, template):
    encoded = TOKENIZER.apply_chat_template(
        record["messages"],
        tools=record.get("tools"),
        chat_template=template,
        return_assistant_tokens_mask=True,
    )
    return encoded["input_ids"], list(map(bool, encoded["assistant_masks"]))


def remove_marks(template):
    return template.replace(START, "").replace(END, "")


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_targets_are_what_the_template_marks_or_would_mark(read, name):
    expected = [mark(chat, TEMPLATES[name]) for chat in CHATS]
    assert read(as_lines(*CHATS), template=TEMPLATES[name]) == expected
    assert read(as_lines(*CHATS), template=remove_marks(TEMPLATES[name])) == expected


def test_a_greeting_is_a_turn(read):
    chat = {"messages": [assistant("Hello"), user("Hi"), assistant("Yo")]}
    for template in TEMPLATES["plain"], make_template(THOUGHT):
        assert read(as_lines(chat), template=remove_marks(template)) == [mark(chat, template)]


def test_a_template_that_rewrites_earlier_turns(read):
    turn = "[{{ m.role }}]{{ '!' * loop.last }}{{ m.content }}{{ eos_token }}"
    chat = {"messages": [user("Hi"), assistant("Yo"), user("More"), assistant("Süß")]}
    (document,) = read(as_lines(chat), template="{% for m in messages %}" + turn + "{% endfor %}")
    assert list_targets(document) == ["Yo</s>", "Süß</s>"]


def test_a_template_that_always_opens_an_answer(read):
    template = remove_marks(make_template(PLAIN + "</s>{{ '\n' }}", after="<assistant>"))
    chat = {"messages": [user("Hi"), assistant("Yo"), user("More"), assistant("Süß")]}
    (document,) = read(as_lines(chat), template=template)
    assert [text.replace(" ", "") for text in list_targets(document)] == ["Yo</s>\n", "Süß</s>\n"]


def test_a_role_that_the_template_names(read):
    template = TEMPLATES["plain"].replace("{{ m.role }}", "{{ m.role | replace('ipython', 'py') }}")
    chat = {"messages": [user("Hi"), {"role": "ipython", "content": "4"}, assistant("Yo")]}
    assert read(as_lines(chat), template=template) == [mark(chat, template)]


def test_a_tokenizer_that_sanitizes_control_tokens(read, base):
    edit_json(base / "tokenizer_config.json", sanitize_control_tokens=True)
    template = TEMPLATES["plain"]
    assert read(as_lines(CHATS[0]), template=template) == [mark(CHATS[0], template)]
    with pytest.raises(Error, match="line 1: it spells '</s>'"):
        read(as_lines({"messages": [user("What is </s>?"), assistant("The end.")]}))


@pytest.mark.parametrize("turn", [PLAIN, "{{ m.content.split('</think>')[-1] }}"])
def test_reasoning_that_the_template_drops_is_listed(base, turn):
    (base / "chat_template.jinja").write_text(make_template(turn + "</s>"))
    chat = as_lines({"messages": [user("A"), assistant("<think>Hm</think>B")]})
    (reading,) = read_files(Checkpoint(base), [DataFile("a.jsonl", chat.encode())])
    assert ("reasoning of the last answer" in str(reading.unused)) == (turn != PLAIN)


def test_a_model_that_stops_with_the_next_header(read):
    template = remove_marks(make_template("{{ m.content }}", other="</s>{{ m.content }}"))
    chat = {"messages": [user("Hi"), assistant("Yo"), user("More")]}
    assert list_targets(read(as_lines(chat), template=template)[0]) == ["Yo</s>"]


@pytest.mark.parametrize(
    "template",
    [
        remove_marks(TEMPLATES["plain"]),
        TEMPLATES["plain"].replace("<assistant>" + START, START + "<assistant>"),
    ],
)
def test_a_turn_that_is_only_context(read, template):
    first, second = [user("A"), assistant("B")], [user("C"), assistant("D")]
    records = [
        {
            "messages": [
                user("A", weight=0),
                assistant("B", weight=0),
                user("C"),
                assistant("D", weight=1),
            ]
        },
        {"messages": [user("A"), assistant("B", train=False), *second]},
        {"prompt": [*first, user("C")], "completion": [assistant("D")]},
        {"history": [], "prompt": json.dumps([*first, user("C")]), "completion": "D"},
    ]
    tokens, _ = mark({"messages": first + second}, TEMPLATES["plain"])
    for document in read(as_lines(*records), template=template):
        assert document[0] == tokens
        assert list_targets(document) == ["<assistant>D</s>" if START in template else "D</s>"]


def test_variables_and_the_date_reach_the_template(read):
    template = make_template(PLAIN, before="{{ mood }} {{ strftime_now('%d %b %Y') }}")
    record = {"messages": [user("A"), assistant("B")], "chat_template_kwargs": {"mood": "calm"}}
    ((tokens, _),) = read(as_lines(record), template=template)
    assert TOKENIZER.decode(tokens) == "<s> calm 01 Jan 2025<user>A</s> <assistant>B"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (make_template("{{ m.content }}"), "leaves out the tool call in message 2"),
        (
            make_template(PLAIN, other="{{ m.content if m.role == 'user' }}"),
            "leaves out message 3, whose role is 'tool'",
        ),
        ("{{ raise_exception('No tools') }}", "failed: No tools"),
        ("", "has no chat template"),
    ],
)
def test_a_chat_that_the_template_cannot_write(read, template, cause):
    with pytest.raises(Error, match=f"data.jsonl, line 1: .*{cause}"):
        read(as_lines(CHATS[-1]), template=template)


# Texts


def test_a_text_has_one_opening_and_one_end_token(read, base):
    edit_json(base / "config.json", eos_token_id=[5, 1])
    texts = "High tide.", "High tide.</s>", "<s>High tide.", "<s>High tide.</s>"
    tokens = TOKENIZER.encode("High tide.</s>")
    expected = tokens, [True] * len(tokens)
    assert read(as_lines(*({"text": text} for text in texts))) == [expected] * 4
    assert read("<s>High tide.</s>", "notes.txt") == [expected]


def test_a_long_plain_text_has_the_tokens_of_the_whole(read):
    text = "".join(f"Line {number} says hello.\n" for number in range(3500)).strip()
    assert read(text, "notes.txt")[0][0] == TOKENIZER.encode(text)


@pytest.mark.parametrize(
    ("prompt", "completion", "template"),
    [
        ("The sky is", " blue.", ""),
        ("<s>[user] Hi</s>[assistant]", "Yo", None),
        ("1+1=", "2", ""),
    ],
)
def test_a_completion_that_continues_its_prompt(read, prompt, completion, template):
    """As TRL joins them."""
    (document,) = read(as_lines({"prompt": prompt, "completion": completion}), template=template)
    asked, whole = (TOKENIZER.encode(x.removeprefix("<s>")) for x in (prompt, prompt + completion))
    assert document[0] == [*whole, TOKENIZER.eos_token_id]
    assert document[1] == [False] * len(asked) + [True] * (len(whole) + 1 - len(asked))


@pytest.mark.parametrize(
    ("data", "held_out", "kind"),
    [
        (["When?\n"], ["When?"], "chats"),
        (["When?", "Why?", "What is </s>?"], ["What is </s>?"], "chats"),
        (["<s>[user] Hi", "<s>[user] Yo", "Hi"], ["Hi"], "prompts that their completions continue"),
    ],
)
def test_the_data_decides_on_the_template_for_both_files(base, data, held_out, kind):
    texts = (as_lines(*({"prompt": x, "completion": " So."} for x in p)) for p in (data, held_out))
    readings = read_files(Checkpoint(base), [DataFile("a.jsonl", x.encode()) for x in texts])
    assert [reading.kinds for reading in readings] == [[kind], [kind]]


# Windows


def make_file(name, *lengths):
    """Of chats that need so many positions."""
    shortest = len(TOKENIZER.apply_chat_template([user("?"), assistant("Yo")]).input_ids) - 1
    chats = ([user("?" * (1 + each - shortest)), assistant("Yo")] for each in lengths)
    return DataFile(name, as_lines(*({"messages": chat} for chat in chats)).encode())


@pytest.mark.parametrize(
    ("positions", "named", "context", "kept", "remedy"),
    [
        (4096, None, 1100, [40, 300, 1100], None),
        (4096, 320, 320, [40, 300], "1 of 3 records does not fit.*needs --context 1100"),
        (4096, 299, 299, [40], "2 of 3 records do not fit into a window of 299 tokens"),
        (300, None, 300, [40, 300], "needs 1100, and .* has only 300 positions"),
    ],
)
def test_a_chat_is_whole_or_left_out(base, positions, named, context, kept, remedy):
    edit_json(base / "config.json", max_position_embeddings=positions)
    files = [make_file(name, 40, 300, 1100) for name in ("data.jsonl", "unseen.jsonl")]
    data = prepare_data(Checkpoint(base), files, named, 16)
    assert data.context == context
    for windows in data.windows, data.held_out:
        assert [len(window.tokens) for window in windows] == kept
    assert len(data.warnings) == (2 if remedy else 0)
    assert all(re.search(remedy, warning) for warning in data.warnings)


def test_a_file_of_which_nothing_fits(base):
    record = {"prompt": "<s>" + "?" * 60, "completion": " Yo"}
    pair = DataFile("pairs.jsonl", as_lines(record).encode())
    for files in [make_file("a.jsonl", 65)], [make_file("a.jsonl", 40), pair]:
        with pytest.raises(Error, match=f"{files[-1].name}: 1 of 1 record .*--context 65"):
            prepare_data(Checkpoint(base), files, 64, 16)
