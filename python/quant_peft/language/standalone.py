"""A `.qpf` file that holds all that generating needs, from its tokenizer to its settings."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.resolution import Resolution
from quant_peft.errors import Error
from quant_peft.language.limits import KEY, Limits
from quant_peft.query.files import copy_qpf
from quant_peft.runtime.model import Model
from quant_peft.support.cache import CacheEntry

_TEXT_KEY = "quant_peft.text"


def is_standalone(model: str | os.PathLike[str]) -> bool:
    return Path(model).suffix.lower() == ".qpf" and not Path(model).is_dir()


def describe_room(entry: CacheEntry) -> dict[str, Any]:
    """What placing an adapter needs of the compiler's report."""
    sites = entry.details["report"].get("adapters", [])
    return {"adapters": sites, "has_gains": entry.details["has_gains"]}


def write_standalone(checkpoint: Checkpoint, entry: CacheEntry, output: Path) -> None:
    """A failure leaves an older `output` whole."""
    own = Limits.of_checkpoint(checkpoint)
    limits = own.narrow(entry.details["context"], entry.details["options"]["sequences"])
    text = dataclasses.replace(
        checkpoint.text, weight_files=[], generation=checkpoint.generation_config
    )
    if text.tokenizer is None:  # The problem names the folder.
        text = dataclasses.replace(text, tokenizer_problem="the compiled model had no tokenizer")
    metadata = {
        KEY: dataclasses.asdict(limits) | {"end_tokens": checkpoint.end_tokens},
        _TEXT_KEY: {"text": dataclasses.asdict(text), "room": describe_room(entry)},
    }
    copy_qpf(entry.path, output, json.dumps(metadata, ensure_ascii=False))


@dataclass(frozen=True)
class Standalone:
    """It answers for its text as a `Checkpoint` does."""

    name: str
    model: Model
    limits: Limits
    text: Resolution
    end_tokens: list[int]
    room: dict[str, Any]
    text_folder: None = None

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.text.generation

    @staticmethod
    def load(path: str | os.PathLike[str], threads: int) -> "Standalone":
        name, model = os.fspath(path), Model(path, threads)
        limits = Limits.read(model)
        metadata = json.loads(model.metadata) if limits else {}
        if not limits or _TEXT_KEY not in metadata:
            remedy = "write one that does with `quant-peft compile MODEL -o FILE`"
            raise Error(f"{name} holds no tokenizer; {remedy}")
        try:
            own, ends = metadata[_TEXT_KEY], metadata[KEY]["end_tokens"]
            return Standalone(name, model, limits, Resolution(**own["text"]), ends, own["room"])
        except (LookupError, TypeError) as error:
            raise Error(f"the metadata of {name} is malformed: {error}") from None
