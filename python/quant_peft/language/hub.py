"""From the name of a model to its files."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from quant_peft._extras import require
from quant_peft.errors import Error
from quant_peft.language.checkpoint import QUANTIZATION_FILES, SIDE_FILES, Checkpoint
from quant_peft.language.progress import shows_progress

__all__ = ["SIDE_FILES", "find_model", "is_gguf", "open_checkpoint"]

_WANTED = ["config.json", "model*.safetensors", "model.safetensors.index.json", *SIDE_FILES]
"""Data only: no code and no pickle is ever downloaded."""
_Found = TypeVar("_Found")


def is_gguf(path: Path) -> bool:
    """By its content too, since Ollama names its files by their digest."""
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _download(
    name: str, revision: str | None, patterns: list[str], open_folder: Callable[[Path], _Found]
) -> _Found:
    """The hub is contacted only if `open_folder` fails on what has been downloaded before."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch(offline: bool) -> _Found:
        with contextlib.nullcontext() if shows_progress() else disable_progress_bars():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=patterns, local_files_only=offline
            )
        return open_folder(Path(folder))

    with contextlib.suppress(Error, OSError, HFValidationError):
        return fetch(offline=True)
    try:
        return fetch(offline=False)
    except (HFValidationError, RepositoryNotFoundError) as error:
        message = f"'{name}' is neither a folder nor a model that you may read on the hub"
        raise Error(message) from error
    except Error:
        raise
    except Exception as error:  # The hub's client also lets those of its HTTP library through.
        raise Error(f"'{name}' is no folder, and downloading it failed: {error}") from error


def _download_gguf(name: str, revision: str | None) -> Path:
    from quant_peft.formats.conversion import list_parts

    found = re.fullmatch(r"(\w[^/]*/[^/]+)/(.+)", name)
    if not found or Path(name.partition("/")[0]).is_dir():
        raise Error(f"there is no file {name}")
    repository, parts = found[1], list_parts(Path(found[2]))

    def open_folder(folder: Path) -> Path:
        if missing := [part for part in parts if not (folder / part).is_file()]:
            raise Error(f"{repository} has no file {missing[0]}")
        return folder / parts[0]

    return _download(repository, revision, list(map(str, parts)), open_folder)


def find_model(name: str, revision: str | None = None) -> Checkpoint | Path:
    """A checkpoint as it is stored, or a GGUF file."""
    path = Path(name)
    if name and path.exists():
        kind = "folder" if path.is_dir() else "file"
        if kind == "file" and not is_gguf(path):
            raise Error(f"{name} is a file, and not GGUF; give the model's folder, or its hub name")
        if revision is not None:
            raise Error(f"{name} is a {kind}, and only a model on the hub has revisions")
        return Checkpoint(name) if path.is_dir() else path
    require("hub", "downloading a model")
    if is_gguf(path):
        return _download_gguf(name, revision)
    patterns = [*_WANTED, *QUANTIZATION_FILES, "gptq_model*.safetensors"]
    return _download(name, revision, patterns, lambda folder: Checkpoint(folder, name))


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """A folder or a GGUF file, or else one on the hub, which is contacted only for missing files.

    GGUF, GPTQ, AWQ and compressed-tensors are converted into the cache, with their codes unchanged.
    """
    require("hub", "opening a language model")
    name = os.fspath(model)
    found = find_model(name, revision)
    if isinstance(found, Checkpoint) and not found.quantization_config:
        return found

    from quant_peft.formats.conversion import open_gguf, open_quantized_folder

    return open_gguf(found, name) if isinstance(found, Path) else open_quantized_folder(found)
