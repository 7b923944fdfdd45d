"""From the name of a model to its files."""

import contextlib
import os
from pathlib import Path

from quant_peft._extras import require
from quant_peft.errors import Error
from quant_peft.language.checkpoint import Checkpoint
from quant_peft.language.progress import shows_progress

SIDE_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_WANTED = ["config.json", "model*.safetensors", "model.safetensors.index.json", *SIDE_FILES]
"""Data only: no code and no pickle is ever downloaded."""


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """A folder, or else a repository on the hub, which is contacted only for missing files."""
    require("hub", "opening a language model")
    name = os.fspath(model)
    if name and Path(name).is_dir():
        if revision is not None:
            raise Error(f"{name} is a folder, and only a model on the hub has revisions")
        return Checkpoint(name)
    if Path(name).is_file():
        raise Error(f"{name} is a file; give the model's folder, or its name on the hub")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch(offline: bool) -> Checkpoint:
        with contextlib.nullcontext() if shows_progress() else disable_progress_bars():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=_WANTED, local_files_only=offline
            )
        return Checkpoint(folder, name)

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
