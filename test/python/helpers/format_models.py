"""Small models whose weights follow from their names, so that test/formats need not hold them."""

import zlib

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

VOCABULARY = 320
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
TEXT = (
    "The  theme isn't there:\n\nit's in 12345 / 678 Grüße,  I'M 日本 camelCase\r\n\ttab !!\n end "
)

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
GEMMA = SIZES | {"head_dim": 16, "intermediate_size": 32, "num_attention_heads": 2}
GEMMA |= {"num_key_value_heads": 1, "rope_parameters": None}
WINDOWS = GEMMA | {"query_pre_attn_scalar": 16, "sliding_window": 5}
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 32}
GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MODELS = {
    "llama": ("llama", "llama-bpe", SIZES | {"head_dim": 16, "rope_parameters": LLAMA_3_ROPE}),
    "biased": (
        "llama",
        "smollm",
        SIZES | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", "pieces", SIZES | {"sliding_window": None}),
    "qwen2": ("qwen2", "qwen2", SIZES | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "tekken", SIZES | {"head_dim": 16, "tie_word_embeddings": True}),
    "gemma": ("gemma", "gemma", GEMMA),
    "gemma2": (
        "gemma2",
        "gemma",
        WINDOWS
        | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        "gemma",
        WINDOWS | {"num_hidden_layers": 6, "rope_parameters": GEMMA_3_ROPE},
    ),
    "gpt2": (
        "gpt2",
        "gpt-2",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 128}
        | {"n_ctx": 128},
    ),
}
"""The type, tokenizer and config of each model that llama.cpp's converter has written as GGUF."""
WIDE = {"hidden_size": 64, "intermediate_size": 96}

_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "llama-bpe": _LLAMA_3,
    "smaug-bpe": _LLAMA_3,
    "qwen2": _LLAMA_3.replace("{1,3}", ""),
    "tekken": "|".join(r"[^\r\n\p{L}\p{N}]?" + _CASES % each for each in [("*", "+"), ("+", "*")])
    + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "qwen35": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-4o": "|".join(
        r"[^\r\n\p{L}\p{N}]?" + _CASES % each + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for each in [("*", "+"), ("+", "*")]
    )
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
# Many of these cross a boundary that only some of the pre-tokenizers draw.
_MERGES = "h e,_ t,_t he,i n,_ i,_i n,r e,1 2,12 3,4 5,123 45,' t,' M,l C,_ _,! !,m e,_ 6,_ /"


def _make_bytes_tokenizer(kind):
    merges = [tuple(each.split()) for each in f"{_MERGES},: Ċ,Ċ Ċ".replace("_", "Ġ").split(",")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "Ġend"]
    whole = kind in ("llama-bpe", "tekken")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)]
    if kind in PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated"))
    elif kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    core.pre_tokenizer = pre_tokenizers.Sequence(steps) if steps[1:] else steps[0]
    core.decoder = decoders.ByteLevel()
    if kind == "qwen2":
        core.normalizer = normalizers.NFC()
        core.add_special_tokens(["<|endoftext|>"])
    return core, whole


def _make_pieces_tokenizer(kind):
    merges = [tuple(each.split()) for each in _MERGES.replace("_", "▁").split(",")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*map("".join, merges), *sorted({part for pair in merges for part in "".join(pair)})]
    tokens += [chr(0x400 + index) for index in range(VOCABULARY - len(tokens) - 1)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    # A tokenizer that comes from SentencePiece has every way to make a token.
    cuts = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    merges = [pair for pair in cuts if vocabulary.keys() >= set(pair)]
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    escape = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "gemma":
        core.normalizer = escape
        core.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif kind == "metaspace":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), escape])
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (kind != "gemma"))
    core.add_special_tokens(["<unk>"])
    return core, True


def make_tokenizer(kind):
    is_pieces = kind in ("pieces", "metaspace", "gemma")
    core, adds_first = (_make_pieces_tokenizer if is_pieces else _make_bytes_tokenizer)(kind)
    core.add_special_tokens(["<s>", "</s>"])
    core.add_tokens([transformers.AddedToken("<tool>", normalized=False)])
    if adds_first:
        first = [("<s>", core.token_to_id("<s>"))]
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def draw(name, low, high, shape):
    """Integers. NumPy promises never to change this generator's stream."""
    return np.random.RandomState(zlib.crc32(name.encode())).randint(low, high, shape)


def save_model(folder, name, tokenizer_kind=None, **changes):
    """In bf16. Returns it in f32."""
    kind, usual, settings = MODELS[name]
    tokenizer = make_tokenizer(tokenizer_kind or usual)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(kind, **settings | ends | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for key, parameter in model.named_parameters():
        is_gain = ("norm" in key or ".ln_" in key) and "bias" not in key and "gemma" not in kind
        values = draw(key, -15, 16, parameter.shape) / 64 + is_gain
        parameter.data = torch.tensor(values, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model.eval().requires_grad_(False)


def list_layers(model):
    kinds = torch.nn.Linear | transformers.Conv1D
    return {k: m for k, m in model.named_modules() if isinstance(m, kinds) and k != "lm_head"}


PACKED = {
    "autogptq-ordered": {"bits": 4, "group": 32, "zeros": (1, 16), "is_ordered": True},
    "autogptq-8-channel": {"bits": 8, "group": -1, "zeros": (128, 129)},
    "autogptq-gpt2": {"bits": 4, "group": 32, "zeros": (8, 9)},
    "gptqmodel-v1": {"bits": 4, "group": 32, "zeros": (0, 16)},
    "gptqmodel-v2": {"bits": 4, "group": 64, "zeros": (0, 16), "is_ordered": True},
    "gptqmodel-8-v1": {"bits": 8, "group": 32, "zeros": (0, 256)},
    "autoawq": {"bits": 4, "group": 32, "zeros": (0, 16)},
    "compressed-ordered": {"bits": 4, "group": 32, "zeros": (0, 16), "is_ordered": True},
}
"""What each tool was given to pack. `zeros` is the range of the unsigned zero points."""


def save_wide_model(folder, case=""):
    if "gpt2" in case:
        return save_model(folder, "gpt2")
    return save_model(folder, "llama", **WIDE)


def draw_grid(name, layer, bits, group, zeros, is_ordered=False):
    """A layer's steps and zero points as [out, group], each input's group, and the values."""
    is_linear = isinstance(layer, torch.nn.Linear)
    outputs, inputs = layer.weight.shape if is_linear else layer.weight.shape[::-1]
    groups = np.arange(inputs) // (inputs if group == -1 else group)
    if is_ordered:
        groups = groups[np.argsort(draw(f"{name} order", 0, 1000, inputs), kind="stable")]
    shape = outputs, groups.max() + 1
    step = (draw(f"{name} step", 1000, 2048, shape) * 2.0 ** (-12 - bits)).astype(np.float32)
    zero = draw(f"{name} zero", *zeros, shape)
    codes = draw(f"{name} codes", 0, 1 << bits, (outputs, inputs))
    values = ((codes - zero[:, groups]) * step[:, groups]).astype(np.float32)
    layer.weight.data = torch.tensor(values if is_linear else values.T.copy())
    return step, zero, groups, values
