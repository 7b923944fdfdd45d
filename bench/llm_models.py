"""Language models as GGUF files that llama.cpp has quantized. All but one have random weights."""

import itertools
import pydoc_data.topics
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
import tokenizers
from numpy.typing import NDArray

import quant_peft
from quant_peft.adapters.adapter import Adapter
from quant_peft.adapters.factors import Factors
from quant_peft.support import cache
from timing import THREADS

Config = dict[str, Any]


def _describe(
    vocabulary: int, width: int, inner: int, layers: int, heads: tuple[int, int]
) -> Config:
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
    }


CONFIGS = {
    "135m": _describe(49152, 576, 1536, 30, (9, 3)),
    "1b": _describe(128256, 2048, 8192, 16, (32, 8)),
}
"""The shapes of SmolLM2-135M and Llama-3.2-1B."""
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
"""Its own weights, since the work depends on how evenly its routers choose."""
HYBRID = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
"""A Qwen3.5 of 0.8 billion weights. Three layers in four are DeltaNet."""


def _list_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield "model.embed_tokens", (config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())
    yield "model.norm", (width,)


def _draw(random: np.random.Generator, shape: tuple[int, ...], gain: float) -> NDArray[Any]:
    values = (random.random(shape, np.float32) - 0.5) * gain
    return values + 1 if len(shape) == 1 else (values * shape[1] ** -0.5).astype(np.float16)


def _start_gguf(config: Config, path: Path) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    return writer


def _finish_gguf(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_floats(config: Config, path: Path) -> None:
    random, writer = np.random.default_rng(0), _start_gguf(config, path)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, shape in _list_shapes(config):
        # Larger scores make attention uneven, so that the check of the logits depends on it.
        gain = 3 if name.endswith(("q_proj", "k_proj")) else 1
        writer.add_tensor(f"{names.get_name(name)}.weight", _draw(random, shape, gain))
    _finish_gguf(writer)


def _export_hybrid(path: Path) -> None:
    import torch
    import transformers

    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **HYBRID, initializer_range=0.005)
    folder = path.with_suffix("")
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(MIXTURE).save_pretrained(folder)
    quant_peft.export_model(folder, path, "gguf", quantize="none", table="none", allow_inexact=True)


def draw_tokens(size: str, vocabulary: int, count: int) -> list[int]:
    """Trained routers get English, on which they choose as they do in use."""
    if size != "moe":
        return np.random.default_rng(0).integers(0, vocabulary, count).tolist()
    import transformers

    text = " ".join(pydoc_data.topics.topics["execmodel"].split())
    return transformers.AutoTokenizer.from_pretrained(MIXTURE).encode(text)[:count]


def find_model(size: str, kind: str) -> Path:
    """`kind` is a choice of `llama-quantize`. Q4_0 is used throughout, and the others as they mix.

    Quantizing takes minutes, so the file is cached.
    """

    def write(output: Path) -> dict[str, Any]:
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
        settings.pure, settings.nthread = kind == "q4_0", THREADS
        with tempfile.TemporaryDirectory() as scratch:
            floats = Path(scratch, "floats.gguf")
            if size == "moe":
                quant_peft.export_model(MIXTURE, floats, "gguf", quantize="none", table="none")
            elif size == "hybrid":
                _export_hybrid(floats)
            else:
                _write_floats(CONFIGS[size], floats)
            if llama.llama_model_quantize(bytes(floats), bytes(output), settings):
                raise RuntimeError(f"llama.cpp cannot quantize to {kind}")
        return {}

    return cache.find_or_fill(f"bench-llm-{size}-{kind}-{llama.__version__}", write, ".gguf").path


def _add_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    """Of bytes and made-up words. Its last token ends a text."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in (2, 3, 4))
    count = vocabulary - len(letters) - 1
    words = list(map("".join, itertools.islice(itertools.chain(*spellings), count)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, *words, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (vocabulary - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(vocabulary - 1)
    writer.add_eos_token_id(vocabulary - 1)


def find_model_with_tokenizer(size: str, kind: str) -> Path:
    """A copy, since a tokenizer would count towards llama.cpp's memory where only logits matter."""
    original = find_model(size, kind)

    def write(output: Path) -> dict[str, Any]:
        writer = _start_gguf(CONFIGS[size], output)
        _add_tokenizer(writer, CONFIGS[size]["vocab_size"])
        for tensor in gguf.GGUFReader(original).tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        _finish_gguf(writer)
        return {}

    return cache.find_or_fill(f"{original.stem}-tokenizer", write, ".gguf").path


def draw_adapter(size: str, rank: int, seed: int) -> Adapter:
    """For all linear layers but the head. It changes their results by about a third."""
    random = np.random.default_rng(seed)

    def draw_factors(outputs: int, inputs: int) -> Factors:
        a = random.standard_normal((inputs, rank), np.float32) * inputs**-0.5
        return Factors(a, random.standard_normal((rank, outputs), np.float32) * 0.1 * rank**-0.5)

    shapes = _list_shapes(CONFIGS[size])
    return Adapter({name: draw_factors(*shape) for name, shape in shapes if name.endswith("_proj")})
