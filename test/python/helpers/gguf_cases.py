"""Unusual files and tokenizers. test/formats/answers.json has what llama.cpp makes of each."""

import json
from pathlib import Path

import gguf
import numpy as np
import transformers

from helpers.format_models import draw, save_model

RECORDED = Path(__file__).resolve().parents[2] / "formats"
Type = gguf.TokenType


def rewrite(name, path, settings=None, tensors=None, **options):
    """A file with changes, in which None removes. `name` is a path, or that of a recorded file."""
    source = RECORDED / f"{name}.gguf" if isinstance(name, str) else name
    reader, settings = gguf.GGUFReader(source), dict(settings or {})
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, settings.pop("general.architecture", architecture), **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")) and key not in settings:
            writer.add_key_value(key, field.contents(), field.types[0])
    for key, value in settings.items():
        if type(value) is int and not key.startswith("general.sampling"):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    for key, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_answers(kind):
    return json.loads((RECORDED / "answers.json").read_text())[kind]


# Vocabularies

FIRST = 300
"""The tokens of a case replace those from here on."""
VOCABULARIES = {
    "a turn's end": ("gemma2", "<end_of_turn> <eos> <start_of_turn>", {"eos_token_id": FIRST}),
    "by name": (
        "llama",
        "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <EOT> _<EOT> [EOT] "
        "[EOS] <end_of_utterance> <turn|> <\uff5cend▁of▁sentence\uff5c> <|im_start|> <end>",
        {},
    ),
    "by role": ("llama", "<a> <b> <c> <d>", {"eot_token_id": 300, "eom_token_id": 301}),
    "infill": ("qwen2", "<|fim_prefix|> <|fim_pad|> <|repo_name|> <|file_sep|> <|fim_middle|>", {}),
    "stated infill": ("qwen2", "<a> [PAD] <reponame>", {"fim_pad_token_id": FIRST}),
    "harmony": ("llama", "<|end|> <|return|> <|call|> <|message|>", {"eot_token_id": FIRST}),
    "solar": ("llama", "<|end|> <|calls|> <|flush|>", {}),
    "half of harmony": ("llama", "<|end|> <|return|>", {}),
    "plain </s>": ("gemma2", "<eos> <|tool_response>", {"eos_token_id": FIRST}),
    "no roles": ("biased", "<a>", {"eos_token_id": None, "bos_token_id": None}),
    "a role out of range": ("mistral", "<a>", {"eos_token_id": 999}),
    "a plain padding token": ("qwen2", "<a>", {"padding_token_id": 71}),
    "another's pre-tokenizer": ("qwen2", "<a>", {"pre": "llama-bpe"}),
    "Phi-3": ("mistral", "<|user|> <|endoftext|>", {"name": "Phi-3 mini"}),
}


def write_vocabulary(case, path):
    """Returns a text with the case's tokens. Every second one is typed as a plain token."""
    name, added, changes = VOCABULARIES[case]
    fields = gguf.GGUFReader(RECORDED / f"{name}.gguf").fields
    tokens, types = (fields[f"tokenizer.ggml.{x}"].contents() for x in ("tokens", "token_type"))
    for index, token in enumerate(added.split(), FIRST):
        tokens[index], types[index] = token, int(Type.NORMAL if index % 2 else Type.CONTROL)
    changes = changes | {"tokens": tokens, "token_type": types}
    if "tokenizer.ggml.scores" in fields:  # The recorded ones are all equal.
        changes["scores"] = [-float(index) for index in range(len(tokens))]
    keys = {key: "general.name" if key == "name" else f"tokenizer.ggml.{key}" for key in changes}
    rewrite(name, path, {keys[key]: value for key, value in changes.items()})
    return " the 12345 ".join(["", *added.split(), "</s>", "<s>", ""])


# Tensors and settings

PROMPT = "the theme is in 12345"


def _add(*keys, size):
    return lambda _: {key: draw(key, -15, 16, size) / 16 for key in keys}


def _remove(*keys):
    return lambda _: dict.fromkeys(keys)


def _fuse(*parts):
    def change(tensors):
        changes = {}
        for part in parts:
            keys = [f"blk.0.attn_{x}.{part}" for x in "qkv"]
            changes |= dict.fromkeys(keys)
            changes[f"blk.0.attn_qkv.{part}"] = np.concatenate([tensors[key] for key in keys])
        return changes

    return change


def _scale(_):
    scales = {"attn_q.scale": 3, "ffn_down.scale": 0.25, "attn_v.input_scale": 5}
    return {f"blk.0.{key}": np.array([value]) for key, value in scales.items()}


FILES = {
    "some biases": ("llama", _add("blk.0.attn_v.bias", "blk.0.ffn_down.bias", size=32), {}),
    "no output bias": ("biased", _remove("blk.0.attn_output.bias", "blk.0.ffn_up.bias"), {}),
    "Qwen2 without biases": ("qwen2", _remove("blk.0.attn_q.bias", "blk.0.attn_v.bias"), {}),
    "Qwen3 with a bias": ("qwen3", _add("blk.0.attn_v.bias", size=32), {}),
    "Gemma 2 with a bias": ("gemma2", _add("blk.1.attn_v.bias", size=16), {}),
    "Qwen3 with an output bias": ("qwen3", _add("blk.0.attn_output.bias", size=32), {}),
    "Gemma with an MLP bias": ("gemma", _add("blk.0.ffn_up.bias", size=32), {}),
    "fused": ("biased", _fuse("weight", "bias"), {}),
    "fused in Qwen3": ("qwen3", _fuse("weight"), {}),
    "scales": ("llama", _scale, {}),
    "no head": ("llama", _remove("output.weight"), {}),
    "Gemma 2 with a head": ("gemma2", _add("output.weight", size=(320, 32)), {}),
    "Gemma 3 with a head": ("gemma3", _add("output.weight", size=(320, 32)), {}),
    "GPT-2 with a head": ("gpt2", _add("output.weight", size=(320, 32)), {}),
    "Qwen3 with Llama 3's factors": ("qwen3", lambda _: {"rope_freqs.weight": np.ones(8)}, {}),
    "YaRN's gain": ("qwen2", None, {"rope.scaling.attn_factor": 2.0}),
    "unread by YaRN": ("qwen2", None, {"rope.scaling.yarn_beta_fast": 2.0}),
    "unread by Llama": (
        "llama",
        None,
        {"attention.scale": 2.0, "attention.sliding_window": 2, "logit_scale": 3.0},
    ),
    "sizes by layer": ("gemma2", None, {"feed_forward_length": [32, 32]}),
    "other sliding layers": ("gemma3", None, {"attention.sliding_window_pattern": 2}),
}


def write_file(case, path):
    """In f32, since with narrower weights llama.cpp would round activations too."""
    name, change, settings = FILES[case]
    reader = gguf.GGUFReader(RECORDED / f"{name}.gguf")
    tensors = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in reader.tensors}
    tensors |= change(tensors) if change else {}
    tensors = {k: None if v is None else (v.astype("f4"), None) for k, v in tensors.items()}
    prefix = reader.fields["general.architecture"].contents()
    return rewrite(name, path, {f"{prefix}.{k}": v for k, v in settings.items()}, tensors)


# Tokenizers to export

PROBES = ["the <turn> in<turn>the</s> in", " the", "a <turn>>> <|endoftext|> Gru\u0308n"]
_PHI_3 = {"<turn>": {"rstrip": True}, "</s>": {"rstrip": True}, "<tool>": {"rstrip": True}}
TOKENIZERS = {
    "plain": ("gpt-2", {"<turn>": {"normalized": True}}, None),
    "rstrip": ("gpt-2", {"<turn>": {"rstrip": True}}, "white space after '<turn>', against rstrip"),
    "lstrip": ("gemma", {"<turn>": {"lstrip": True}}, "white space before '<turn>'"),
    "single_word": ("gpt-2", {"<turn>": {"single_word": True}}, "inside words for '<turn>'"),
    "normalized": ("pieces", {"<turn>": {"normalized": True}}, "'<turn>' in the normalized text"),
    "normalized alike": ("gemma", {"<turn>": {"normalized": True}}, None),
    "overlap": ("gpt-2", {"<turn>": {}, "urn>>> <": {}}, "choose otherwise among the added tokens"),
    "pieces": ("pieces", {"<turn>": {}}, None),
    "metaspace": ("metaspace", {"<turn>": {}}, "space before .* and after each special token"),
    "NFC": ("qwen2", {"<turn>": {}}, "NFC"),
    "phi-3": ("pieces", _PHI_3 | {"<|endoftext|>": {"special": True}}, None),
    "not-phi-3": ("pieces", {"<turn>": {}}, None),
}
"""The kind, the added tokens, and what the export has to report. The key names the model."""


def save_tokenizer_case(case, parent):
    kind, added, _ = TOKENIZERS[case]
    save_model(folder := parent / case, "llama", kind, vocab_size=324)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(
        [transformers.AddedToken(x, **{"normalized": False} | flags) for x, flags in added.items()]
    )
    tokenizer.save_pretrained(folder)
    return folder
