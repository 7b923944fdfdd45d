"""A set of LoRA adapters, as it is stored and as compiled functions take it."""

import dataclasses
import functools
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.factors import Factors, pair_factors, read_floats
from quant_peft.adapters.peft_layout import CONFIG_FILE, Contents, read_peft, write_peft
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.layers import Layer, index_adapters, name_factor
from quant_peft.errors import Error
from quant_peft.tensors.files import write_tensors

Layout = Literal["peft", "gemma"]
_GEMMA_FILE = "adapter.safetensors"
_GEMMA_TENSOR = re.compile(r"(.+)[/.]lora[/.]([ab])")


def _read_gemma(file: Path) -> dict[str, Factors]:
    parts: defaultdict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    for name, tensor in read_floats(file).items():
        if not (match := _GEMMA_TENSOR.fullmatch(name)):
            raise Error(f"'{name}' in {file} is not a LoRA factor of a linear layer")
        parts[match[1].replace("/", ".")][match[2]] = tensor
    return {name: Factors(*pair) for name, pair in pair_factors(parts, file).items()}


@dataclass(frozen=True)
class Adapter:
    layers: Mapping[str, Factors]
    """By module, such as `model.layers.0.mlp.up_proj`."""
    peft_options: Mapping[str, Any] = field(default_factory=dict)
    """Further entries for PEFT's config. They change no result."""
    saved: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The parameters of PEFT's `modules_to_save`, such as `lm_head.weight`. They are untied."""
    replaced: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """New values for other parameters, and so for all that are tied to them."""

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Adapter":
        """Reads PEFT's folder, or a file in gemma.peft's layout, or a folder that `save` wrote."""
        path = Path(path)
        is_part = not path.is_dir() and path.stem in ("adapter_model", "adapter_config")
        folder = path.parent if is_part else path
        if (folder / CONFIG_FILE).is_file():
            if (path / _GEMMA_FILE).exists():
                raise Error(f"{path} holds adapters in both layouts; name the file of one")
            return Adapter(**read_peft(folder)._asdict())
        file = path / _GEMMA_FILE if path.is_dir() else path
        if not file.is_file():
            raise Error(f"{path} is no file, nor a folder with {CONFIG_FILE} or {_GEMMA_FILE}")
        return Adapter(_read_gemma(file))

    @staticmethod
    def find(checkpoint: Checkpoint) -> "Adapter | None":
        """The one that is part of a model."""
        folder = checkpoint.adapter_folder
        return Adapter.load(folder / CONFIG_FILE) if folder else None

    def save(self, folder: str | os.PathLike[str], layout: Layout = "peft") -> None:
        folder = Path(folder)
        if layout == "peft":
            write_peft(folder, Contents(self.layers, self.saved, self.replaced), self.peft_options)
        elif layout == "gemma":
            self.require_plain("gemma.peft's layout")
            tensors: dict[str, NDArray[Any]] = {}
            for name, factors in self.layers.items():
                prefix, folded = f"{name.replace('.', '/')}/lora", factors.fold_scale()
                tensors |= {f"{prefix}/a": folded.a, f"{prefix}/b": folded.b}
            folder.mkdir(parents=True, exist_ok=True)
            write_tensors(folder / _GEMMA_FILE, tensors)
        else:
            raise ValueError(f"the layout must be peft or gemma, not {layout!r}")

    @property
    def is_dora(self) -> bool:
        return any(factors.magnitude is not None for factors in self.layers.values())

    def require_plain(self, place: str) -> None:
        """For a `place` that holds nothing but factors."""
        if self.is_dora:
            raise Error(f"{place} cannot hold DoRA's magnitudes")
        if whole := [*self.saved, *self.replaced]:
            raise Error(f"{place} cannot hold the fully trained '{whole[0]}'")

    @functools.cached_property
    def structure(self) -> tuple[object, ...]:
        """Adapters for which this is equal can be inputs of one compiled model."""
        digest = hashlib.sha256()
        for whole in self.saved, self.replaced:
            for name, tensor in sorted(whole.items()):
                digest.update(
                    repr((whole is self.saved, name, tensor.dtype, tensor.shape)).encode()
                )
                digest.update(np.ascontiguousarray(tensor).view(np.uint8).data)
        return *self.list_ranks(), self.is_dora, digest.hexdigest()

    def list_ranks(self) -> list[tuple[str, int]]:
        return sorted((name, factors.rank) for name, factors in self.layers.items())

    def check_shapes(self, name: str, a: list[int], b: list[int]) -> None:
        found = [list(factor.shape) for factor in (self.layers[name].a, self.layers[name].b)]
        if found != [a, b]:
            raise Error(
                f"the adapter does not fit '{name}': its factors a and b are "
                f"{found[0]} and {found[1]}, and the layer needs {a} and {b}"
            )
        magnitude = self.layers[name].magnitude
        if self.is_dora and (magnitude is None or list(magnitude.shape) != b[1:]):
            raise Error(f"the adapter does not fit '{name}': DoRA needs {b[1:]} magnitudes")

    def check_fit(self, layers: Iterable[Layer], model_name: str) -> None:
        known = {layer.name: layer for layer in layers}
        for name, rank in self.list_ranks():
            if name not in known:
                kinds = "linear layer or embedding"
                raise Error(f"the adapter is for '{name}', which is no {kinds} of {model_name}")
            stack = [layer.experts] if (layer := known[name]).experts else []
            self.check_shapes(name, [*stack, layer.inputs, rank], [*stack, rank, layer.outputs])

    def to_inputs(self, report: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
        """For the model that the compiler's `report` describes, whatever scales that has."""
        compiled, inputs = index_adapters(report), {}
        for name in sorted(compiled.keys() ^ self.layers.keys()):
            raise Error(f"only the {'model' if name in compiled else 'adapter'} adapts '{name}'")
        for name, site in compiled.items():
            self.check_shapes(name, site["a_shape"], site["b_shape"])
            given = self.layers[name]
            folded = dataclasses.replace(given, scale=given.scale / site["scale"]).fold_scale()
            for part in "a", "b", "magnitude":
                if (values := getattr(folded, part)) is not None:
                    inputs[name_factor(site, part)] = np.ascontiguousarray(values, np.float32)
        return inputs
