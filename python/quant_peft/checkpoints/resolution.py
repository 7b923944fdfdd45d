"""What transformers made of a model's folder, kept in the cache so that it is asked only once."""

import contextlib
import hashlib
import importlib.metadata
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quant_peft.checkpoints import resolving
from quant_peft.support import cache
from quant_peft.support.apart import call_apart
from quant_peft.support.files import stamp_file

_SUFFIX = ".resolved"


@dataclass(frozen=True)
class Resolution:
    weight_files: list[str] = field(default_factory=list)
    has_conversions: bool = False
    """Whether transformers stacks, splits or otherwise changes tensors of such a model."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The settings of its GenerationConfig that are set."""
    tokenizer: str | None = None
    """For the tokenizers library. Without one, `tokenizer_problem` says why."""
    tokenizer_problem: str | None = None
    splits_special_tokens: bool = False
    sanitizes_control_tokens: bool = False
    special_tokens: dict[str, str] = field(default_factory=dict)
    templates: dict[str, str] = field(default_factory=dict)
    """The chat templates by name."""


def _make_key(folder: Path) -> str:
    inputs = [
        str(folder),
        [(path.name, stamp_file(path)) for path in resolving.list_side_files(folder)],
        sorted(path.name for path in folder.glob("*.safetensors") if path.exists()),
        Path(resolving.__file__).read_bytes(),
        [importlib.metadata.version(name) for name in ("tokenizers", "transformers")],
    ]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def find_resolution(folder: Path) -> Resolution | None:
    """None unless the folder was resolved as it is now."""
    entry = cache.find(_make_key(folder), _SUFFIX)
    return Resolution(**json.loads(entry.path.read_bytes())) if entry else None


def resolve(
    folder: Path, name: str, commit: str | None = None, is_adapter: bool = False
) -> Resolution:
    """`commit` says that the folder is that snapshot of `name` on the hub."""
    if known := find_resolution(folder):
        return known
    request = str(folder), name, commit, is_adapter
    answer = call_apart(f"reading {name}", resolving.resolve, *request)

    def write(path: Path) -> dict[str, Any]:
        path.write_text(json.dumps(answer), encoding="utf-8")
        return {"model": name}

    # The key comes last, since downloading changes it.
    with contextlib.suppress(cache.UnwritableError):  # Not every command needs the cache.
        cache.find_or_fill(_make_key(folder), write, _SUFFIX)
    return Resolution(**answer)
