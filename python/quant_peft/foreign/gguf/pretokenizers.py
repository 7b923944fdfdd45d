"""The ways of splitting text that llama.cpp knows by name, as tokenizer.json spells them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers.models import BPE

_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _SUFFIX + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKED_WORDS = _WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
_MARKED_REST = _REST.replace(r"\p{L}", r"\p{L}\p{M}")


def _split_by_case(suffix: str, number: str) -> str:
    words = f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"
    rest = _REST.replace(r"+[\r\n]*", r"+[\r\n/]*")
    return "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{word}{suffix}|" for word in words) + number + rest


Splitter = dict[str, Any]


def byte_level(use_regex: bool) -> Splitter:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _split(pattern: str) -> list[Splitter]:
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [step, byte_level(use_regex=False)]


@dataclass(frozen=True)
class Pretokenizer:
    names: tuple[str, ...]
    """The first is the one to write."""
    steps: list[Splitter]
    ignores_merges: bool = False
    """Whether a word that is a token is taken whole."""
    adds_first: bool = False
    """Whether llama.cpp puts a token before each text, unless the file says otherwise."""
    composes: bool = False
    """Whether its models bring text to NFC first, which older files do not say."""


_KNOWN = [
    Pretokenizer(("gpt-2", "phi-2", "olmo"), [byte_level(use_regex=True)]),
    Pretokenizer(
        ("smollm", "starcoder", "refact"),
        [{"type": "Digits", "individual_digits": True}, byte_level(use_regex=True)],
    ),
    Pretokenizer(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        _split(_WORDS + r"\p{N}{1,3}" + _REST),
        True,
        adds_first=True,
    ),
    Pretokenizer(("glm4",), _split(_WORDS + r"\p{N}{1,3}" + _REST), True),
    Pretokenizer(("smaug-bpe", "dbrx"), _split(_WORDS + r"\p{N}{1,3}" + _REST)),
    Pretokenizer(("qwen2", "deepseek-r1-qwen"), _split(_WORDS + r"\p{N}" + _REST), composes=True),
    Pretokenizer(("qwen35",), _split(_MARKED_WORDS + r"\p{N}" + _MARKED_REST), composes=True),
    Pretokenizer(
        ("tekken", "pixtral"), _split(_split_by_case("", r"\p{N}")), True, adds_first=True
    ),
    Pretokenizer(("gpt-4o",), _split(_split_by_case(f"{_SUFFIX}?", r"\p{N}{1,3}"))),
]
BY_NAME = {name: each for each in _KNOWN for name in each.names}
NAMES = ", ".join(each.names[0] for each in _KNOWN)


def list_steps(part: Mapping[str, Any] | None) -> list[Splitter]:
    """Of a normalizer, a pre-tokenizer or a post-processor, without its nesting."""
    if part is None or part["type"] != "Sequence":
        return [dict(part)] if part else []
    (children,) = (value for key, value in part.items() if key != "type")
    return [step for child in children for step in list_steps(child)]


def _merges_make_each_token(tokenizer: Mapping[str, Any]) -> bool:
    """Then it makes no difference whether a word that is a token is taken whole."""
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    model = BPE(vocabulary, list(map(tuple, merges)))
    words = vocabulary.keys() - {each["content"] for each in tokenizer["added_tokens"]}
    return all([each.value for each in model.tokenize(word)] == [word] for word in words)


def identify(tokenizer: Mapping[str, Any]) -> str | None:
    """By all that the tokenizer does before it merges, and not by trying a text on it."""
    steps = list_steps(tokenizer["pre_tokenizer"])
    steps = [each | {"trim_offsets": True} if "trim_offsets" in each else each for each in steps]
    if list_steps(tokenizer["normalizer"]) not in ([], [{"type": "NFC"}]):
        return None
    alike = [known for known in _KNOWN if steps == known.steps]
    for known in alike:
        if known.ignores_merges == tokenizer["model"]["ignore_merges"]:
            return known.names[0]
    return alike[0].names[0] if alike and _merges_make_each_token(tokenizer) else None
