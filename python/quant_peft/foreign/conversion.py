"""Converts a GGUF file or a quantized folder, once, to a checkpoint in the cache."""

import functools
import hashlib
import json
import re
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from quant_peft.checkpoints.checkpoint import DEQUANTIZED_KEY, ORIGIN_FILE, Checkpoint
from quant_peft.checkpoints.rearranging import ask_for_rearrangement
from quant_peft.errors import Error
from quant_peft.foreign.awq import import_awq
from quant_peft.foreign.bitsandbytes import import_bitsandbytes
from quant_peft.foreign.compressed_reader import import_compressed
from quant_peft.foreign.converted import Converted
from quant_peft.foreign.fp8 import import_fp8
from quant_peft.foreign.gptq import import_gptq
from quant_peft.foreign.mxfp4 import import_mxfp4
from quant_peft.support import cache
from quant_peft.support.extras import require
from quant_peft.support.files import parse_json, stamp_file, write_text, write_texts
from quant_peft.tensors.codes import rearrange, write_weights

_IMPORTERS = {
    "gptq": import_gptq,
    "awq": import_awq,
    "compressed-tensors": import_compressed,
    "bitsandbytes": import_bitsandbytes,
    "fp8": import_fp8,
    "fbgemm_fp8": import_fp8,
    "mxfp4": import_mxfp4,
}


def list_parts(path: Path) -> list[Path]:
    """All files of a GGUF model that is split, from the name of any of them."""
    if not (part := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)):
        return [path]
    names = (f"{part[1]}-{n:05}-of-{part[2]}.gguf" for n in range(1, max(int(part[2]), 1) + 1))
    return [path.with_name(name) for name in names]


def read_gguf_model(path: Path, name: str) -> Converted:
    require("gguf", "reading a GGUF file")
    from quant_peft.foreign.gguf.reader import import_gguf

    return import_gguf(list_parts(path), name)


def read_quantized_folder(checkpoint: Checkpoint) -> Converted:
    config = checkpoint.quantization_config
    if (method := str(config.get("quant_method")).lower()) in _IMPORTERS:
        model = _IMPORTERS[method](checkpoint, config)
        if checkpoint.has_conversions:
            shapes = {name: weight.shape for name, weight in model.weights.items()}
            plan = ask_for_rearrangement(checkpoint.name, model.config, shapes)
            model.weights = rearrange(model.weights, plan)
        return model
    floats = "F64", "F32", "F16", "BF16"
    others = [name for name, each in checkpoint.list_tensors().items() if each.dtype not in floats]
    subject = f"'{others[0]}' in {checkpoint.name}" if others else checkpoint.name
    known = ", ".join(_IMPORTERS)
    raise Error(f"{subject} is quantized already, with '{method}'; the methods read are {known}")


def write_converted(path: Path, model: Converted) -> None:
    metadata = {DEQUANTIZED_KEY: json.dumps(model.dequantized)} if model.dequantized else {}
    write_weights(path, model.weights, metadata)


def _make_key(files: Sequence[Path]) -> str:
    digest = hashlib.sha256(repr([stamp_file(path) for path in files]).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _stamp_files(folder: Path) -> dict[str, list[int]]:
    """A checksum would read the whole model each time that it is opened."""
    paths = (path for path in folder.rglob("*") if path.name != ORIGIN_FILE)
    files = {str(path.relative_to(folder)): path.stat() for path in paths}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in files.items()}


def _is_whole(folder: Path) -> bool:
    try:
        return parse_json((folder / ORIGIN_FILE).read_bytes())["files"] == _stamp_files(folder)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _fill(folder: Path, model: Converted, source: Path, files: Sequence[Path]) -> None:
    """The origin comes last, so a folder that has one is whole."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        write_converted(folder / "model.safetensors", model)
        write_texts(folder, {**model.side_files, "config.json": json.dumps(model.config)})
        origin = {"format": model.format, "path": str(source.resolve()), "notices": model.notices}
        sources = [str(path.resolve()) for path in files]
        origin_text = json.dumps({**origin, "sources": sources, "files": _stamp_files(folder)})
        write_text(folder / ORIGIN_FILE, origin_text)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _open_converted(
    source: Path, name: str, files: Sequence[Path], read: Callable[[], Converted]
) -> Checkpoint:
    folder = cache.entry_path(_make_key(files), ".imported")
    if not _is_whole(folder):
        with cache.locking(folder):
            if not _is_whole(folder):
                _fill(folder, read(), source, files)
    cache.note_use(folder, read)  # Resolving it may evict something.
    checkpoint = Checkpoint(folder, name)
    cache.note_use(folder, checkpoint)
    for notice in checkpoint.read_json(ORIGIN_FILE)["notices"]:
        warnings.warn(f"{name}: {notice}", stacklevel=1)
    return checkpoint


def open_gguf(path: Path, name: str) -> Checkpoint:
    return _open_converted(
        path, name, list_parts(path), functools.partial(read_gguf_model, path, name)
    )


def open_quantized_folder(packed: Checkpoint) -> Checkpoint:
    read = functools.partial(read_quantized_folder, packed)
    return _open_converted(packed.folder, packed.name, packed.list_files(), read)
