"""The joins and views that a checkpoint needs, kept in the cache so that they are found once."""

import hashlib
import importlib.metadata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quant_peft.errors import Error
from quant_peft.query.files import lay_out
from quant_peft.support import cache
from quant_peft.support.apart import call_apart
from quant_peft.tensors.rearrangement import Rearrangement

_DECIDING_FILES = "classes.py", "conversions.py", "rearranging.py"


def _plan(name: str, settings: dict[str, Any], shapes: Mapping[str, Any]) -> dict[str, str]:
    from quant_peft.checkpoints.classes import build_model, load_config
    from quant_peft.checkpoints.conversions import plan_rearrangement

    try:
        model = build_model(load_config(settings))
    except Exception:  # The files can still be inspected, and compiling says what is wrong.
        return {}
    stored = {key: tuple(shape) for key, shape in shapes.items()}
    return plan_rearrangement(model, name, stored).to_metadata()


def ask_for_rearrangement(
    name: str, config: dict[str, Any], shapes: Mapping[str, Sequence[int]]
) -> Rearrangement:
    return Rearrangement.from_metadata(call_apart(f"reading {name}", _plan, name, config, shapes))


def find_rearrangement(
    name: str, config: dict[str, Any], types: Mapping[str, tuple[str, Sequence[int]]]
) -> cache.CacheEntry | None:
    """A safetensors file of nothing but metadata. None if the tensors serve as they are."""

    def write(path: Path) -> dict[str, Any]:
        plan = ask_for_rearrangement(name, config, {key: x for key, (_, x) in types.items()})
        for first, *others in (each.parts for each in plan.joins.values()):
            for part in others:
                if types[part][0] != types[first][0]:
                    raise Error(
                        f"'{part}' in {name} is {types[part][0]}, "
                        f"but '{first}' in the same stack is {types[first][0]}"
                    )
        path.write_bytes(lay_out({}, plan.to_metadata()).start)
        return {"model": name, "is_needed": bool(plan.list_sources())}

    sources = [Path(__file__).with_name(file).read_bytes() for file in _DECIDING_FILES]
    inputs = config, types, sources, importlib.metadata.version("transformers")
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    entry = cache.find_or_fill(key, write, ".resolved")
    return entry if entry.details["is_needed"] else None
