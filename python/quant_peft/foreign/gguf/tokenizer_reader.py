"""From the vocabulary in a GGUF file to the files of a tokenizer."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from quant_peft.errors import Error
from quant_peft.foreign.gguf import pretokenizers
from quant_peft.foreign.gguf.file import Settings
from quant_peft.foreign.gguf.vocabulary import PREFIX, ROLES, Vocabulary

TEMPLATE = "tokenizer.chat_template"
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_MAX_TOKEN = 4096
"""In characters. Each cut of a token is tried, which takes the square of its length."""


def _read_bytes_model(settings: Settings) -> dict[str, Any]:
    name = settings.get(f"{PREFIX}pre", str, "default")
    if (known := pretokenizers.BY_NAME.get(name)) is None:
        names = pretokenizers.NAMES
        raise Error(f"{settings.name} has the pre-tokenizer '{name}'; those read are {names}")
    merges = [merge.split(" ", 1) for merge in settings.get_list(f"{PREFIX}merges", str)]
    composes = settings.get(f"{PREFIX}normalizer.nfc", bool, known.composes)
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": known.steps},
        "decoder": pretokenizers.byte_level(use_regex=True),
        "model": {"merges": merges, "ignore_merges": known.ignores_merges},
    }


def _read_pieces_model(settings: Settings, tokens: Sequence[str]) -> dict[str, Any]:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    scores = settings.get(f"{PREFIX}scores", list, [0] * len(tokens))
    if len(scores) < len(tokens) or (scores and isinstance(scores[0], str)):
        raise Error(f"{settings.name} has {len(scores)} scores for {len(tokens)} tokens")
    if (longest := max(map(len, tokens), default=0)) > _MAX_TOKEN:
        cause = f"a token of {longest:,} characters, and the limit is {_MAX_TOKEN:,}"
        raise Error(f"{settings.name} has {cause}")
    known = set(tokens)
    merges = [
        [token[:cut], token[cut:]]
        for index in sorted(range(len(tokens)), key=lambda index: -scores[index])
        for token in [tokens[index]]
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    normalizers: list[Any] = [ESCAPE_SPACES]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if settings.get(f"{PREFIX}add_space_prefix", bool, True):
        normalizers.insert(0, PREPEND_SPACE)
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }


def _surround(tokens: Sequence[str], first: int | None, last: int | None) -> dict[str, Any]:
    def name(index: int | None) -> list[Any]:
        return [] if index is None else [{"SpecialToken": {"id": tokens[index], "type_id": 0}}]

    def wrap(text: str) -> list[Any]:
        return [*name(first), {"Sequence": {"id": text, "type_id": 0}}, *name(last)]

    used = {tokens[index]: index for index in (first, last) if index is not None}
    return {
        "type": "TemplateProcessing",
        "single": wrap("A"),
        "pair": wrap("A") + wrap("B"),
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in used.items()},
    }


def _read_templates(settings: Settings) -> dict[str, str]:
    keys = [key for key in settings.values if f"{key}.".startswith(f"{TEMPLATE}.")]
    templates = {key[len(TEMPLATE) + 1 :] or "default": settings.get(key, str) for key in keys}
    return {name: template for name, template in templates.items() if template}


def _name_tokens(vocabulary: Vocabulary, templates: Mapping[str, str]) -> dict[str, int]:
    """transformers cuts a text at each token that has a name, so a plain one gets none in vain."""
    return {
        f"{role}_token": index
        for role, index in vocabulary.roles.items()
        if role in ROLES
        and (index in vocabulary.whole or any(f"{role}_token" in x for x in templates.values()))
    }


def _list_added_tokens(vocabulary: Vocabulary, named: Collection[int]) -> list[dict[str, Any]]:
    return [
        {
            "id": index,
            "content": vocabulary.tokens[index],
            "special": vocabulary.types[index] != TokenType.USER_DEFINED,
            "rstrip": index in vocabulary.stripping,
            **dict.fromkeys(["single_word", "lstrip", "normalized"], False),
        }
        for index in sorted({*vocabulary.whole, *named})
    ]


def _choose_class(settings: Settings, parts: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which transformers takes tokenizer.json as it is."""
    config: dict[str, Any] = {"tokenizer_class": "TokenizersBackend"}
    if settings.get("general.architecture", str) == "qwen2":
        steps = pretokenizers.list_steps(parts.get("pre_tokenizer"))
        # For this architecture it builds Qwen's own tokenizer, unless an auto_map names a class.
        if steps != pretokenizers.BY_NAME["qwen2"].steps or not parts["normalizer"]:
            config["auto_map"] = {"AutoTokenizer": [None, "TokenizersBackend"]}
    return config


def read_tokenizer(settings: Settings, vocabulary: Vocabulary) -> dict[str, str]:
    """The text of each file."""
    kind = settings.get(f"{PREFIX}model", str, "none")
    if kind in ("none", "no_vocab"):
        return {}
    if kind not in ("gpt2", "llama"):
        raise Error(f"{settings.name} has the tokenizer '{kind}'; those read are gpt2 and llama")
    tokens, roles, is_pieces = vocabulary.tokens, vocabulary.roles, kind == "llama"
    if not tokens:
        raise Error(f"{settings.name} lacks the setting '{PREFIX}tokens'")
    parts = _read_pieces_model(settings, tokens) if is_pieces else _read_bytes_model(settings)
    parts["model"] |= {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}}
    if is_pieces and "unk" in roles:
        parts["model"]["unk_token"] = tokens[roles["unk"]]
    templates = _read_templates(settings)
    named = _name_tokens(vocabulary, templates)
    parts["added_tokens"] = _list_added_tokens(vocabulary, named.values())
    usually = is_pieces or pretokenizers.BY_NAME[settings.get(f"{PREFIX}pre", str)].adds_first
    first = roles.get("bos") if settings.get(f"{PREFIX}add_bos_token", bool, usually) else None
    last = roles.get("eos") if settings.get(f"{PREFIX}add_eos_token", bool, False) else None
    parts["post_processor"] = _surround(tokens, first, last)
    try:
        files = {"tokenizer.json": Tokenizer.from_str(json.dumps(parts)).to_str()}
    except Exception as error:  # The library raises nothing more specific.
        raise Error(f"the tokenizer in {settings.name} is damaged: {error}") from error

    # A role that is left out would get the default token of the tokenizer's class.
    config = dict.fromkeys(f"{role}_token" for role in ROLES) | _choose_class(settings, parts)
    config |= {key: tokens[index] for key, index in named.items()}
    if list(templates) == ["default"]:
        files["chat_template.jinja"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    return files | {"tokenizer_config.json": json.dumps(config)}
