"""The files of a model in the Hugging Face layout, read without transformers."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_peft._files import parse_json
from quant_peft.errors import Error
from quant_peft.language.tensor_files import read_header, read_metadata

CODES_KEY = "quant_peft:"
"""With a weight's name, the metadata that gives the scheme of its codes."""
DEQUANTIZED_KEY = "dequantized"
"""The metadata of a file whose floats were quantized once."""
ORIGIN_FILE = "origin.json"
"""Says what a checkpoint in the cache was converted from."""
SIDE_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where older checkpoints have their quantization_config, and the method that each implies."""
MAX_LAYERS = 10_000


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    """As safetensors spells it, such as BF16."""
    shape: tuple[int, ...]
    scheme: str | None = None
    """If it is stored as codes."""


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = read_text(path)
    try:
        content = {} if text is None else parse_json(text)
    except ValueError as error:
        raise Error(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object")
    return content


def check_depth(layers: object, name: str) -> None:
    """A model is built layer by layer before any is looked for among its weights."""
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise Error(f"{name} has {layers:,} layers, and the limit is {MAX_LAYERS:,}")


class Checkpoint:
    """A folder with `config.json` and safetensors weights. `name` is what messages call it."""

    def __init__(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.name = name or os.fspath(folder)
        self.config = self.read_json("config.json")
        if not self.config:
            raise Error(f"{self.name} has no config.json")
        check_depth(self._find_setting("num_hidden_layers", "n_layer"), self.name)
        self.weight_files = self._find_weight_files()

    def read_text(self, file: str) -> str | None:
        return read_text(self.folder / file)

    def read_json(self, file: str) -> dict[str, Any]:
        return read_json(self.folder / file)

    def read_side_files(self) -> dict[str, str]:
        """The text of the tokenizer and the like."""
        return {name: text for name in SIDE_FILES if (text := self.read_text(name)) is not None}

    @property
    def quantization_config(self) -> dict[str, Any]:
        """Empty unless the weights are packed in another tool's format."""
        config = self.config.get("quantization_config") or {}
        if not isinstance(config, dict):
            raise Error(f"the quantization_config of {self.name} is not a JSON object")
        for file, method in QUANTIZATION_FILES.items():
            apart = self.read_json(file) if config.get("quant_method", method) == method else {}
            if apart and any(name.endswith(".qweight") for name in self.list_tensors()):
                return {"quant_method": method} | apart | config
        return config

    def _find_weight_files(self) -> list[Path]:
        if (self.folder / "model.safetensors").exists():
            return [self.folder / "model.safetensors"]
        index = "model.safetensors.index.json"
        shards = self.read_json(index).get("weight_map")
        if not shards and len(named := list(self.folder.glob("gptq_model*.safetensors"))) == 1:
            return named  # AutoGPTQ puts the bits and the group size into the name.
        if not shards or not isinstance(shards, dict):
            raise Error(
                f"{self.name} has no model.safetensors, nor a {index} that lists shards; "
                "pickled weights such as pytorch_model.bin are never read"
            )
        names = sorted({str(name) for name in shards.values()})
        for name in names:
            if Path(name).name != name or not (self.folder / name).is_file():
                raise Error(f"{index} lists '{name}', which is not a file in {self.name}")
        return [self.folder / name for name in names]

    @functools.cached_property
    def _metadata(self) -> dict[str, str]:
        return {key: text for at in self.weight_files for key, text in read_metadata(at).items()}

    @property
    def is_quantized(self) -> bool:
        """Whether it holds codes, or floats that were codes, which should not be rounded again."""
        return any(key.startswith(CODES_KEY) or key == DEQUANTIZED_KEY for key in self._metadata)

    def require_float(self, purpose: str) -> None:
        if self.is_quantized:
            raise Error(f"{self.name} is quantized already, and {purpose} needs its float weights")

    def list_tensors(self) -> dict[str, StoredTensor]:
        """Reads only the headers of the weight files. Codes count as the floats they stand for."""
        tensors = {
            name: StoredTensor(entry["dtype"], tuple(entry["shape"]))
            for path in self.weight_files
            for name, entry in sorted(read_header(path).entries.items())
        }
        for key, entry in self._metadata.items():
            name = key.removeprefix(CODES_KEY)
            if name != key and (codes := tensors.pop(f"{name}:codes", None)):
                try:
                    scheme = parse_json(entry)["scheme"]
                except (ValueError, KeyError, TypeError) as error:
                    raise Error(f"the codes of '{name}' in {self.name} have no scheme") from error
                tensors.setdefault(name, StoredTensor("F32", codes.shape, scheme))
                for part in "scale", "order":
                    tensors.pop(f"{name}:{part}", None)
        return tensors

    def _find_setting(self, *keys: str) -> Any:
        """A model that also takes images keeps its language settings apart."""
        sections = self.config, self.config.get("text_config")
        values = (part.get(key) for part in sections if isinstance(part, dict) for key in keys)
        return next((value for value in values if value is not None), None)

    @property
    def max_context(self) -> int | None:
        """The most positions that the model has, if its config says so."""
        limit = self._find_setting("max_position_embeddings", "n_positions")
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def end_tokens(self) -> list[int]:
        tokens = self.read_json("generation_config.json").get("eos_token_id")
        if tokens is None:
            tokens = self._find_setting("eos_token_id")
        return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]
