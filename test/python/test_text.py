"""Text from tokens, and prompts from chat templates."""

import pytest

import command_line
from command_line import CHAT, MESSAGES, make_tokenizer
from quant_peft.language import Checkpoint
from quant_peft.language.chat import render_chat
from quant_peft.language.text import TextStream, load_tokenizer

tiny, copy, refuse = command_line.tiny, command_line.copy, command_line.refuse


@pytest.mark.parametrize(
    ("stop", "pieces", "held"),
    [
        ([], [" ", "a", "a", "b", "", "ü"], ""),
        (["ab"], [" ", "", "a", ""], ""),
        (["aaa", "üx"], [" ", "", "", "aab", "", ""], "ü"),
    ],
)
def test_text_is_held_back_only_while_it_is_uncertain(tiny, stop, pieces, held):
    tokenizer = load_tokenizer(Checkpoint(tiny))
    before = tokenizer.encode("x").ids
    stream = TextStream(tokenizer, stop, before)
    tokens = tokenizer.encode("x aabü").ids[len(before) :]
    assert [stream.add(token) for token in tokens if not stream.has_stopped] == pieces
    assert stream.get_rest() == held


def test_stray_bytes_neither_fail_nor_spoil_their_neighbours(tiny):
    tokenizer = load_tokenizer(Checkpoint(tiny))
    stream = TextStream(tokenizer, [], tokenizer.encode("ü").ids)
    pieces = [stream.add(tokenizer.token_to_id(t)) for t in ("<0xBC>", "a", "<0xC3>")]
    assert [*pieces, stream.get_rest()] == ["", "\ufffda", "", "\ufffd"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}{{ messages[1] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "  {% generation %}{{ m.content }}{% endgeneration %}\n{% break %}{% endfor %}\n",
        "{{ strftime_now('%%') }} {{ tools is none }} {{ pad_token is defined }} {{ eos_token }}",
        "{% set n = namespace(k=0) %}{% for m in messages %}{% set n.k = n.k + 1 %}{% endfor %}"
        "{{ n.k }}",
        {"tool_use": "other", "default": CHAT},
    ],
)
@pytest.mark.parametrize("in_own_file", [True, False])
def test_templates_render_as_in_transformers(copy, template, in_own_file):
    (copy / "chat_template.jinja").unlink()
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(copy, save_jinja_files=in_own_file)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert render_chat(Checkpoint(copy), MESSAGES) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "chat template"),
        ("", "has no chat template"),
    ],
)
def test_a_template_that_fails(copy, refuse, template, cause):
    (copy / "chat_template.jinja").write_text(template)
    refuse(cause, "generate", copy, "--system=x")
