"""The files of a model in the Hugging Face layout."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.rearranging import find_rearrangement
from quant_peft.checkpoints.resolution import Resolution, resolve
from quant_peft.checkpoints.resolving import list_side_files
from quant_peft.errors import Error
from quant_peft.query.files import list_codes, read_header
from quant_peft.support.files import read_json, read_text
from quant_peft.tensors.rearrangement import Rearrangement, View

DEQUANTIZED_KEY = "dequantized"
"""The metadata of a file whose floats were quantized once."""
ORIGIN_FILE = "origin.json"
"""Says what a checkpoint in the cache was converted from."""
ADAPTER_CONFIG = "adapter_config.json"
_TEXT_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "*.jinja"),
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
    view: View | None = None
    """If it is a piece or a transpose of a tensor in the files."""


def _list_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    headers = list(map(read_header, files))
    tensors = {
        name: StoredTensor(entry["dtype"], tuple(entry["shape"]))
        for header in headers
        for name, entry in sorted(header.tensors.items())
    }
    entries = [entry for path in files for entry in list_codes(path)]
    hidden = {name for each in entries for name in (each.codes, each.scale, each.order)}
    for entry in entries:
        if not entry.view:
            tensors.setdefault(entry.weight, StoredTensor("F32", tuple(entry.shape), entry.scheme))
    made = {}
    for plan in (Rearrangement.from_metadata(header.metadata) for header in headers):
        plan.check_sources(tensors)
        hidden |= plan.list_sources()
        for name, join in plan.joins.items():
            made[name] = replace(tensors[join.parts[0]], shape=tuple(join.shape))
        for name, view in plan.views.items():
            made[name] = replace(tensors[view.source], shape=tuple(view.shape), view=view)
    return {name: tensor for name, tensor in tensors.items() if name not in hidden} | made


def check_depth(layers: object, name: str) -> None:
    """A model is built layer by layer before any is looked for among its weights."""
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise Error(f"{name} has {layers:,} layers, and the limit is {MAX_LAYERS:,}")


class Checkpoint:
    """A folder with `config.json` and safetensors weights. `name` is what messages call it."""

    def __init__(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        self.folder = Path(folder).resolve()
        self.name = name or os.fspath(folder)
        self.source: tuple[str, str | None] = os.path.abspath(folder), None
        """The path, or the name and commit on the hub, that opens this model from anywhere."""
        self.config = self.read_json("config.json")
        if not self.config:
            raise Error(f"{self.name} has no config.json")
        check_depth(self._find_setting("num_hidden_layers", "n_layer"), self.name)
        self._resolution = resolve(self.folder, self.name)
        self.stored_files = [self.folder / file for file in self._resolution.weight_files]
        """The weights files in the folder."""
        self.has_conversions = self._resolution.has_conversions
        for file in self._resolution.weight_files:
            if not (self.folder / file).is_file():
                raise Error(
                    f"the index of shards lists '{file}', which is not a file in {self.name}"
                )
        self.text_folder = self.folder
        """Where the tokenizer and the chat template are."""
        self.adapter_folder: Path | None = None
        """Of the adapter that is part of the model, as it is for transformers."""
        if (self.folder / ADAPTER_CONFIG).is_file():
            self.adapter_folder = self.folder

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        """With a last file that says how to join and split the tensors, if transformers would."""
        if not self.has_conversions or self.quantization_config:
            return self.stored_files
        types = {name: (x.dtype, x.shape) for name, x in _list_tensors(self.stored_files).items()}
        # While the entry is held, it is not evicted.
        self._entry = find_rearrangement(self.name, self.config, types)
        return [*self.stored_files, self._entry.path] if self._entry else self.stored_files

    def attach_adapter(self, folder: Path) -> None:
        """A tokenizer that was saved with the adapter is the one that it was trained with."""
        self.adapter_folder = folder.resolve()
        if (folder / "tokenizer_config.json").exists() and not (folder / "config.json").exists():
            self.text_folder = self.adapter_folder
            vars(self).pop("text", None)

    def require_no_adapter(self, purpose: str) -> None:
        if self.adapter_folder:
            raise Error(
                f"{purpose} would leave out the adapter in {self.adapter_folder}; "
                "make it part of the weights with `quant-peft merge` first"
            )

    @functools.cached_property
    def text(self) -> Resolution:
        """Has the tokenizer, the special tokens and the chat templates."""
        if self.text_folder == self.folder:
            return self._resolution
        return resolve(self.text_folder, str(self.text_folder), is_adapter=True)

    @property
    def generation_config(self) -> dict[str, Any]:
        return self._resolution.generation

    def list_files(self) -> list[Path]:
        """All that the model is read from."""
        files = [*self.stored_files, *list_side_files(self.folder)]
        if self.adapter_folder:
            files += [*list_side_files(self.adapter_folder), *self.adapter_folder.glob("adapter_*")]
        origin = self.read_json(ORIGIN_FILE).get("sources", [])
        return [*files, *map(Path, origin)]

    def read_text(self, file: str) -> str | None:
        return read_text(self.folder / file)

    def read_json(self, file: str) -> dict[str, Any]:
        return read_json(self.folder / file)

    def read_side_files(self) -> dict[str, str]:
        """The text of the tokenizer and the like, by path within the folder."""
        paths = (x for x in list_side_files(self.text_folder) if any(map(x.match, _TEXT_FILES)))
        files = {str(path.relative_to(self.text_folder)): read_text(path) for path in paths}
        files.setdefault("tokenizer.json", self.text.tokenizer)
        files["generation_config.json"] = self.read_text("generation_config.json")
        return {name: text for name, text in files.items() if text is not None}

    @property
    def quantization_config(self) -> dict[str, Any]:
        """Empty unless the weights are packed in another tool's format."""
        config = self.config.get("quantization_config") or {}
        if not isinstance(config, dict):
            raise Error(f"the quantization_config of {self.name} is not a JSON object")
        for file, method in QUANTIZATION_FILES.items():
            apart = self.read_json(file) if config.get("quant_method", method) == method else {}
            if apart and any(
                name.endswith(".qweight") for name in _list_tensors(self.stored_files)
            ):
                return {"quant_method": method} | apart | config
        return config

    @functools.cached_property
    def is_quantized(self) -> bool:
        """Whether it holds codes, or floats that were codes, which should not be rounded again."""
        headers = map(read_header, self.weight_files)
        return any(each.has_codes or DEQUANTIZED_KEY in each.metadata for each in headers)

    def require_float(self, purpose: str) -> None:
        if self.is_quantized:
            raise Error(f"{self.name} is quantized already, and {purpose} needs its float weights")

    def list_tensors(self) -> dict[str, StoredTensor]:
        """Reads no weight's values. Codes count as the floats that they stand for."""
        return _list_tensors(self.weight_files)

    def _find_setting(self, *keys: str) -> Any:
        """A model that also takes images keeps its language settings apart."""
        sections = self.config, self.config.get("text_config")
        values = (part.get(key) for part in sections if isinstance(part, dict) for key in keys)
        return next((value for value in values if value is not None), None)

    @property
    def max_context(self) -> int | None:
        """The most positions that the model has, if its config says so."""
        limit = self._find_setting("max_position_embeddings", "n_positions")
        if not isinstance(limit, int) or limit < 1:
            return None
        # Dynamic scaling starts where the usual positions end.
        scaling = self._find_setting("rope_scaling", "rope_parameters")
        if isinstance(scaling, dict) and "dynamic" in (
            scaling.get("rope_type"),
            scaling.get("type"),
        ):
            factor = scaling.get("factor")
            limit = (
                int(limit * factor)
                if isinstance(factor, int | float) and 1 < factor < 1e3
                else limit
            )
        return limit

    @property
    def end_tokens(self) -> list[int]:
        tokens = self.generation_config.get("eos_token_id")
        if tokens is None:
            tokens = self._find_setting("eos_token_id")
        return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]
