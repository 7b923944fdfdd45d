"""Exports a Hugging Face checkpoint as a prefill and a decode function."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors import safe_open

import quant_peft
from gpt2 import GPT2
from llama import Llama

PREFILL_TOKENS = 32
"""A prompt goes through in pieces of this length, the last one padded."""

_ARCHITECTURES: dict[str, type[GPT2] | type[Llama]] = {"gpt2": GPT2, "llama": Llama}
_FLOATS = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}


def weight_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise ValueError(f"{folder} has no model.safetensors")
    return files


def _stored_types(folder: Path) -> dict[str, str]:
    types = {}
    for path in weight_files(folder):
        with safe_open(path, "numpy") as file:
            types.update({name: file.get_slice(name).get_dtype() for name in list(file.keys())})
    return types


def export_checkpoint(folder: Path, context: int, output: Path) -> list[Path]:
    """Writes `prefill.mlir` and `decode.mlir` into `output`. No weight is read."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    if config.get("model_type") not in _ARCHITECTURES:
        raise ValueError(f"examples/ defines gpt2 and llama, not {config.get('model_type')!r}")
    model = _ARCHITECTURES[config["model_type"]](config)
    if context > model.max_context():
        raise ValueError(f"{context} positions are needed, and the model has {model.max_context()}")

    scalar, cache = jax.ShapeDtypeStruct((), jnp.int32), model.cache_shapes(context)
    stored = _stored_types(folder)
    # Some GPT-2 checkpoints put everything below this module.
    root = "transformer" if "transformer.wte.weight" in stored else ""

    def as_stored(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        name = ".".join(key.key for key in path).replace("/", ".")
        if stored.get(name) not in _FLOATS:
            raise ValueError(f"{folder} has no float tensor '{name}'")
        return jax.ShapeDtypeStruct(leaf.shape, _FLOATS[stored[name]])

    def step(params: Any, tokens: jax.Array, start: jax.Array, last: jax.Array, cache: Any) -> Any:
        variables = {"params": params[root] if root else params}
        logits, cache = model.apply(variables, tokens, start, last, cache)
        return {"logits": logits, "cache": cache}

    token = jax.ShapeDtypeStruct((1,), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), token, scalar, scalar, cache)["params"]
    params = jax.tree.map_with_path(as_stored, {root: params} if root else params)
    files = []
    for name, length in ("prefill", PREFILL_TOKENS), ("decode", 1):
        tokens = jax.ShapeDtypeStruct((length,), jnp.int32)
        files.append(output / f"{name}.mlir")
        text = quant_peft.export(step, params, tokens, scalar, scalar, cache, donate=["cache"])
        files[-1].write_text(text, encoding="utf-8")
    return files
