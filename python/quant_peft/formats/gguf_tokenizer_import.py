"""From the vocabulary in a GGUF file to the files of a tokenizer."""

import json
from collections.abc import Sequence
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from quant_peft.errors import Error
from quant_peft.formats import gguf_pretokenizers
from quant_peft.formats.gguf_file import Settings

PREFIX = "tokenizer.ggml."
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""GGUF's name for each role of a token."""
_ADDED = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED
_MAX_TOKEN = 4096
"""In characters. Each cut of a token is tried, which takes the square of its length."""
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
"""llama.cpp stops at these tokens too, whatever the file says."""


def _read_bytes_model(settings: Settings) -> dict[str, Any]:
    name = settings.get(f"{PREFIX}pre", str, "default")
    if (known := gguf_pretokenizers.BY_NAME.get(name)) is None:
        names = gguf_pretokenizers.NAMES
        raise Error(f"{settings.name} has the pre-tokenizer '{name}'; those read are {names}")
    merges = [merge.split(" ", 1) for merge in settings.get_list(f"{PREFIX}merges", str)]
    composes = settings.get(f"{PREFIX}normalizer.nfc", bool, known.composes)
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": known.steps},
        "decoder": gguf_pretokenizers.byte_level(use_regex=True),
        "model": {"merges": merges, "ignore_merges": known.ignores_merges},
    }


def _read_pieces_model(
    settings: Settings, tokens: Sequence[str], types: Sequence[int]
) -> dict[str, Any]:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    scores = settings.get_list(f"{PREFIX}scores", float, [0.0] * len(tokens))
    if len(scores) != len(tokens):
        raise Error(f"{settings.name} has {len(scores)} scores for {len(tokens)} tokens")
    if (longest := max(map(len, tokens), default=0)) > _MAX_TOKEN:
        cause = f"a token of {longest:,} characters, and the limit is {_MAX_TOKEN:,}"
        raise Error(f"{settings.name} has {cause}")
    known = set(tokens)
    merges = [
        [token[:cut], token[cut:]]
        for index in sorted(range(len(tokens)), key=lambda index: -scores[index])
        if types[index] == TokenType.NORMAL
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


def _read_roles(settings: Settings, count: int, is_pieces: bool) -> dict[str, int]:
    roles = {}
    defaults = {"unk": 0, "bos": 1, "eos": 2} if is_pieces else {}
    for role, name in (ROLES | {"eot": "eot", "eom": "eom"}).items():
        index = settings.get(f"{PREFIX}{name}_token_id", int, defaults.get(role, -1))
        if 0 <= index < count:
            roles[role] = index
    return roles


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


def read_tokenizer(settings: Settings) -> tuple[dict[str, str], dict[str, Any]]:
    """The text of each file, and the tokens that config.json names."""
    kind = settings.get(f"{PREFIX}model", str, "none")
    if kind in ("none", "no_vocab"):
        return {}, {}
    if kind not in ("gpt2", "llama"):
        raise Error(f"{settings.name} has the tokenizer '{kind}'; those read are gpt2 and llama")
    tokens, is_pieces = settings.get_list(f"{PREFIX}tokens", str), kind == "llama"
    types = settings.get_list(f"{PREFIX}token_type", int, [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise Error(f"{settings.name} has {len(types)} token types for {len(tokens)} tokens")
    roles = _read_roles(settings, len(tokens), is_pieces)
    parts = (
        _read_pieces_model(settings, tokens, types) if is_pieces else _read_bytes_model(settings)
    )
    parts["model"] |= {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}}
    if is_pieces and "unk" in roles:
        parts["model"]["unk_token"] = tokens[roles["unk"]]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = {index: each for index, each in enumerate(types) if each in _ADDED}
    parts["added_tokens"] = [
        {"id": index, "content": tokens[index], "special": each != TokenType.USER_DEFINED, **plain}
        for index, each in added.items()
    ]
    usually = is_pieces or parts["model"]["ignore_merges"]
    first = roles.get("bos") if settings.get(f"{PREFIX}add_bos_token", bool, usually) else None
    last = roles.get("eos") if settings.get(f"{PREFIX}add_eos_token", bool, False) else None
    parts["post_processor"] = _surround(tokens, first, last)
    try:
        files = {"tokenizer.json": Tokenizer.from_str(json.dumps(parts)).to_str()}
    except Exception as error:  # The library raises nothing more specific.
        raise Error(f"the tokenizer in {settings.name} is damaged: {error}") from error

    named = {f"{role}_token": tokens[roles[role]] for role in ROLES if role in roles}
    files["tokenizer_config.json"] = json.dumps(named | {"tokenizer_class": "TokenizersBackend"})
    if template := settings.get("tokenizer.chat_template", str, ""):
        files["chat_template.jinja"] = template
    ends = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    ends += [index for index in added if tokens[index] in _ENDS]
    files["generation_config.json"] = json.dumps({"eos_token_id": list(dict.fromkeys(ends))})
    return files, {f"{role}_token_id": roles[role] for role in ("bos", "eos") if role in roles}
