"""From a checkpoint's tokenizer to the settings with which llama.cpp gives the same tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from quant_peft.errors import Error
from quant_peft.formats import gguf_pretokenizers
from quant_peft.formats.gguf_pretokenizers import list_steps
from quant_peft.formats.gguf_tokenizer_import import (
    ESCAPE_SPACES,
    PREFIX,
    PREPEND_SPACE,
    ROLES,
    SPACE,
)
from quant_peft.formats.losses import Losses
from quant_peft.language.chat import find_special_tokens, find_template
from quant_peft.language.checkpoint import Checkpoint
from quant_peft.language.text import load_tokenizer


def _find_space_prefix(parts: Mapping[str, Any]) -> bool | None:
    """Whether a space goes before the text, or None if it is not prepared as by SentencePiece."""
    steps = list_steps(parts["normalizer"]) + list_steps(parts["pre_tokenizer"])
    # Gemma splits at spaces once they have all been replaced.
    if steps[1:] and steps[-1]["type"] == "Split" and steps[-1]["pattern"] == {"String": " "}:
        steps.pop()
    if steps in ([ESCAPE_SPACES], [PREPEND_SPACE, ESCAPE_SPACES]):
        return len(steps) == 2
    if [(step["type"], step.get("replacement")) for step in steps] != [("Metaspace", SPACE)]:
        return None
    if steps[0]["split"] and any(SPACE in token[1:] for token in parts["model"]["vocab"]):
        return None
    return steps[0]["prepend_scheme"] != "never"


def _describe_model(parts: Mapping[str, Any], tokens: Sequence[str], name: str) -> dict[str, Any]:
    model = parts["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise Error(f"the tokenizer of {name} is no plain BPE, which alone is written to GGUF")
    if known := gguf_pretokenizers.identify(parts):
        values = {"model": "gpt2", "pre": known, "merges": list(map(" ".join, model["merges"]))}
        return values | {"normalizer.nfc": bool(list_steps(parts["normalizer"]))}
    prefix = _find_space_prefix(parts)
    if prefix is None or not model["byte_fallback"]:
        raise Error(
            f"the tokenizer of {name} splits text neither as SentencePiece does nor as one of "
            f"llama.cpp's pre-tokenizers {gguf_pretokenizers.NAMES}, so its tokens would differ"
        )
    ranks: dict[str, int] = {}
    for pair in model["merges"]:
        ranks.setdefault("".join(pair), len(ranks))
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _list_tokens(parts: Mapping[str, Any], known: Mapping[int, str], count: int) -> dict[str, Any]:
    """A table may have more rows than there are tokens."""
    added = {each["id"]: each["special"] for each in parts["added_tokens"]}
    is_pieces = parts["model"].get("byte_fallback")
    tokens, types = [], []
    for index in range(count):
        token, kind = known.get(index, f"[PAD{index}]"), TokenType.NORMAL
        if index not in known:
            kind = TokenType.UNUSED
        elif is_pieces and token == parts["model"].get("unk_token"):
            kind = TokenType.UNKNOWN
        elif is_pieces and re.fullmatch("<0x[0-9A-F]{2}>", token):
            kind = TokenType.BYTE
        elif added.get(index):
            kind = TokenType.CONTROL
        # Such a token is only ever found in the text as it is, where the spaces are plain.
        elif index in added and not (is_pieces and SPACE in token):
            kind = TokenType.USER_DEFINED
        tokens.append(token)
        types.append(int(kind))
    return {"tokens": tokens, "token_type": types}


def _check_merges(parts: Mapping[str, Any], values: Mapping[str, Any], losses: Losses) -> None:
    """llama.cpp gets no list of merges for SentencePiece, but joins whatever makes a token."""
    added = {each["content"] for each in parts["added_tokens"]}
    pairs = zip(values["tokens"], values["token_type"], strict=True)
    plain = {token for token, kind in pairs if kind == TokenType.NORMAL} - added
    possible = {(token[:cut], token[cut:]) for token in plain for cut in range(1, len(token))}
    lacking = possible - set(map(tuple, parts["model"]["merges"]))
    if pair := min((pair for pair in lacking if plain.issuperset(pair)), default=None):
        losses.add(f"llama.cpp would join tokens that the tokenizer keeps apart, such as {pair}")


def _describe_roles(checkpoint: Checkpoint, tokenizer: Tokenizer, count: int) -> dict[str, Any]:
    named = find_special_tokens(checkpoint)
    roles = {}
    for role, name in ROLES.items():
        index = tokenizer.token_to_id(named.get(f"{role}_token", ""))
        roles[name] = checkpoint.config.get(f"{role}_token_id") if index is None else index
    ends = [each for each in (roles.pop("eos"), *checkpoint.end_tokens) if isinstance(each, int)]
    roles |= zip(("eos", "eot", "eom"), dict.fromkeys(ends), strict=False)

    probe = tokenizer.encode("a")
    marks, ids = probe.special_tokens_mask, probe.ids
    start = marks.index(0) if 0 in marks else len(marks)
    first, last = ids[:start], [each for each, mark in zip(ids, marks, strict=True) if mark][start:]
    if first[1:] or last[1:]:
        raise Error(f"the tokenizer of {checkpoint.name} adds several tokens at one end of a text")
    roles |= {name: ids[0] for name, ids in (("bos", first), ("eos", last)) if ids}
    values = {
        f"{name}_token_id": i for name, i in roles.items() if type(i) is int and 0 <= i < count
    }
    return values | {"add_bos_token": bool(first), "add_eos_token": bool(last)}


def describe_tokenizer(checkpoint: Checkpoint, count: int, losses: Losses) -> dict[str, Any]:
    """`count` is the number of rows in the model's table."""
    tokenizer = load_tokenizer(checkpoint)
    # The library spells out what the file leaves to defaults.
    parts = json.loads(tokenizer.to_str())
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    added = {each["id"] for each in parts["added_tokens"]}
    if (last := max(known.keys() - added, default=0)) >= count:
        raise Error(f"the tokenizer of {checkpoint.name} has a token {last}, and its table {count}")
    values = _list_tokens(parts, known, count)
    values |= _describe_model(parts, values["tokens"], checkpoint.name)
    if values["model"] == "llama":
        _check_merges(parts, values, losses)
    values |= _describe_roles(checkpoint, tokenizer, count)
    settings = {PREFIX + key: value for key, value in values.items()}
    if template := find_template(checkpoint):
        settings["tokenizer.chat_template"] = template
    return settings
