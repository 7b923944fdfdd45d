"""Writes a LoRA adapter as the GGUF file that llama.cpp's `--lora` takes."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.errors import Error
from quant_peft.foreign.gguf.config import describe_config, read_config
from quant_peft.foreign.gguf.file import Settings
from quant_peft.foreign.gguf.tensors import HEAD, TABLE, list_links
from quant_peft.foreign.gguf.writer import as_checked_bytes
from quant_peft.foreign.source import Source


def write_adapter(path: Path, source: Source, adapter: Adapter) -> dict[str, int]:
    """Returns the number of elements of each type."""
    name, tensors = source.checkpoint.name, dict[str, NDArray[Any]]()
    settings = describe_config(source.config, name)
    is_tied = any(layer.is_head and layer.tied_to for layer in source.layers)
    optional = [] if is_tied else [HEAD]
    config = read_config(Settings(settings, name), optional, source.config["vocab_size"], None)
    links = {link.name: (key, link) for key, link in list_links(config)}
    for module, factors in adapter.layers.items():
        key, link = links.get(f"{module}.weight", (None, None))
        if link is None or (link.is_table and (is_tied or key != TABLE)):
            cause = "is tied to the table" if is_tied else "takes no adapter"
            raise Error(f"in llama.cpp, '{module}' of {name} {cause}; leave out --adapter-only")
        folded = factors.fold_scale()
        tensors[f"{key}.lora_a"] = folded.a if key == TABLE else folded.a.T
        tensors[f"{key}.lora_b"] = folded.b.T[slice(None) if key == TABLE else link.order_rows()]

    writer = gguf.GGUFWriter(path, settings["general.architecture"])
    try:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # With an alpha of 0 the scale is 1, whatever each layer's rank.
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)
        for key, values in tensors.items():
            writer.add_tensor_info(key, values.shape, np.dtype(np.float32), 4 * values.size)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in tensors.values():
            writer.write_tensor_data(as_checked_bytes(values.astype(np.float32)))
    finally:
        writer.close()
    return {"F32": sum(values.size for values in tensors.values())}
