"""Optional dependencies."""

import importlib.util

from quant_peft.errors import MissingExtraError

_MODULES = {
    "jax": ("jax",),
    "torch": ("torch", "xxhash"),
    "text": ("jinja2", "tokenizers", "tqdm"),
    "serve": (
        *("aiohttp", "jinja2", "llguidance", "prometheus_client"),
        *("pydantic", "tokenizers", "tqdm"),
    ),
    "hub": (
        *("datasets", "huggingface_hub", "jinja2", "peft", "pygal"),
        *("tokenizers", "torch", "tqdm", "transformers"),
    ),
    "gguf": ("gguf", "tokenizers"),
    "compressed-tensors": ("compressed_tensors",),
}


def require(extra: str, purpose: str) -> None:
    """Checks that the modules of an extra are there, without the cost of importing them."""
    for module in _MODULES[extra]:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"{purpose} needs {module}; install it with: pip install 'quant-peft[{extra}]'"
            )
