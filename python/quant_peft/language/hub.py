"""From the name of a model to its files."""

import contextlib
import errno
import os
import re
import warnings
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint, check_depth
from quant_peft.checkpoints.resolution import find_resolution, resolve
from quant_peft.checkpoints.resolving import AUTOGPTQ_PATTERN, SIDE_PATTERNS
from quant_peft.errors import Error
from quant_peft.support.apart import call_apart
from quant_peft.support.extras import require
from quant_peft.support.files import read_json
from quant_peft.support.progress import announcing, hiding_downloads

_WANTED = [*SIDE_PATTERNS, AUTOGPTQ_PATTERN, "adapter_model.safetensors"]
"""transformers fetches the weights that it chooses."""
_UNWANTED = ["[!a]*/*"]
"""Folders hold the model in other formats, except for additional_chat_templates."""


def is_gguf(path: Path) -> bool:
    """By its content too, since Ollama names its files by their digest."""
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"'{name}' is a gated repository; ask for access at https://huggingface.co/{name}, "
            "and then log in with `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.HFValidationError | errors.RepositoryNotFoundError):
        return f"'{name}' is neither a folder nor a model that you may read on the hub"
    if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
        return (
            f"cannot download '{name}': the hub's cache is read-only ({error}); "
            "set HF_HUB_CACHE to a writable folder"
        )
    return f"'{name}' is no folder, and downloading it failed: {error}"


def _find_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder of what has been downloaded before, which need not be all."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    with contextlib.suppress(OSError, HFValidationError):
        folder = snapshot_download(
            name, revision=revision, ignore_patterns="*", local_files_only=True
        )
        return Path(folder)
    return None


def _download(name: str, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
    """Completes the snapshot that is there, so that a model changes only when it is updated."""
    from huggingface_hub import snapshot_download

    if snapshot := _find_snapshot(name, revision):
        revision = snapshot.name
    try:
        with hiding_downloads():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
            )
    except Exception as error:  # The hub's client also lets those of its HTTP library through.
        raise Error(_explain(name, error)) from error
    return Path(folder)


def _download_gguf(name: str, revision: str | None) -> Path:
    from quant_peft.foreign.conversion import list_parts

    found = re.fullmatch(r"(\w[^/]*/[^/]+)/(.+)", name)
    if not found or Path(name.partition("/")[0]).is_dir():
        raise Error(f"there is no file {name}")
    repository, parts = found[1], list_parts(Path(found[2]))
    folder = _find_snapshot(repository, revision)
    if not folder or not all((folder / part).is_file() for part in parts):
        folder = _download(repository, revision, list(map(str, parts)), [])
    if missing := [part for part in parts if not (folder / part).is_file()]:
        raise Error(f"{repository} has no file {missing[0]}")
    return folder / parts[0]


def _is_listed(name: str, commit: str) -> bool:
    """Without a listing, the hub's client takes the files that it has for all that there are."""
    from huggingface_hub import errors, get_cached_repo_tree

    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return bool(get_cached_repo_tree(name, revision=commit))
    return False


def _require_listing(name: str, commit: str) -> None:
    from huggingface_hub import HfApi

    try:
        HfApi().list_repo_files(name, revision=commit)
    except Exception as error:  # As for a download.
        raise Error(_explain(name, error)) from error


def _try_tracing(name: str, config: dict[str, Any]) -> None:
    from quant_peft.architectures.functions import Architecture

    Architecture(name, config).export_step()


def _refuse_before_download(folder: Path, name: str) -> None:
    """Tracing needs no weights, and takes seconds where they may take an hour."""
    if not any(folder.glob("*.safetensors")):
        config = read_json(folder / "config.json")
        check_depth(config.get("num_hidden_layers"), name)
        config.pop("quantization_config", None)
        with announcing(f"Checking that {name} can be compiled"):
            call_apart(f"checking {name}", _try_tracing, name, config)


def _download_model(name: str, revision: str | None, is_to_compile: bool) -> Path:
    snapshot = _find_snapshot(name, revision)
    known = find_resolution(snapshot.resolve()) if snapshot else None
    if snapshot and known and known.tokenizer and known.templates:
        return snapshot
    folder = _download(name, revision, SIDE_PATTERNS, _UNWANTED)
    if is_to_compile and (folder / "config.json").exists():
        _refuse_before_download(folder, name)
    folder = _download(name, folder.name, _WANTED, _UNWANTED)
    if (folder / "config.json").exists():
        resolution = resolve(folder.resolve(), name, commit=folder.name)
        if not resolution.templates and not _is_listed(name, folder.name):
            warnings.warn(
                f"the files of {name} that are here have no chat template, and the hub cannot be "
                "reached to see whether it has one",
                stacklevel=2,
            )
    elif not (folder / ADAPTER_CONFIG).exists():
        _require_listing(name, folder.name)
    return folder


def _find_base(adapter: Path, name: str) -> Checkpoint:
    config = read_json(adapter / ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    advice = f"name the base model instead, with --adapter {name}"
    if not base or not isinstance(base, str) or Path(base).resolve() == adapter.resolve():
        raise Error(f"{name} is an adapter that does not name its base model; {advice}")
    try:
        revision = None if Path(base).exists() else config.get("revision")
        checkpoint = _convert(_locate(base, revision), base)
    except Error as error:
        raise Error(f"{name} is an adapter, and its base fails: {error}; {advice}") from error
    checkpoint.attach_adapter(adapter)
    return checkpoint


def _locate(name: str, revision: str | None, is_to_compile: bool = True) -> Path:
    """A folder, or a GGUF file."""
    path = Path(name)
    if name and path.exists():
        kind = "folder" if path.is_dir() else "file"
        if kind == "file" and not is_gguf(path):
            raise Error(f"{name} is a file, and not GGUF; give the model's folder, or its hub name")
        if revision is not None:
            raise Error(f"{name} is a {kind}, and only a model on the hub has revisions")
        return path
    require("hub", "downloading a model")
    if is_gguf(path):
        return _download_gguf(name, revision)
    return _download_model(name, revision, is_to_compile)


def _convert(path: Path, name: str) -> Checkpoint:
    stored = Checkpoint(path, name) if path.is_dir() else None
    if stored and not stored.quantization_config:
        return stored

    from quant_peft.foreign.conversion import open_gguf, open_quantized_folder

    converted = open_quantized_folder(stored) if stored else open_gguf(path, name)
    if stored and stored.adapter_folder:
        converted.attach_adapter(stored.adapter_folder)
    return converted


def find_model(name: str, revision: str | None = None) -> Checkpoint | Path:
    """A checkpoint as it is stored, or a GGUF file."""
    path = _locate(name, revision, is_to_compile=False)
    if not path.is_dir():
        return path
    require("hub", "opening a language model")
    checkpoint = Checkpoint(path, name)
    checkpoint.require_no_adapter("importing")
    return checkpoint


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, *, is_to_compile: bool = True
) -> Checkpoint:
    """A folder or a GGUF file, or else one on the hub, which is contacted only for missing files.

    GGUF, GPTQ, AWQ and compressed-tensors are converted into the cache, with their codes unchanged.
    An adapter's folder gives its base model, with the `adapter_folder` set.
    If the model `is_to_compile` and cannot be, its weights are not downloaded.
    """
    require("hub", "opening a language model")
    name = os.fspath(model)
    path = _locate(name, revision, is_to_compile)
    if (path / ADAPTER_CONFIG).is_file() and not (path / "config.json").exists():
        return _find_base(path, name)
    checkpoint = _convert(path, name)
    if os.path.exists(name):
        checkpoint.source = os.path.abspath(name), None
    else:
        checkpoint.source = (
            name,
            next(x.name for x in (path, *path.parents) if x.parent.name == "snapshots"),
        )
    return checkpoint
