"""Writes a LoRA adapter as the GGUF file that llama.cpp's `--lora` takes."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from quant_peft.adapters.adapter import Adapter
from quant_peft.errors import Error
from quant_peft.foreign.gguf.config import describe_config
from quant_peft.foreign.gguf.link import move_columns
from quant_peft.foreign.gguf.tensors import TABLE, list_links
from quant_peft.foreign.gguf.writer import as_checked_bytes
from quant_peft.foreign.source import Source


def write_adapter(path: Path, source: Source, adapter: Adapter) -> dict[str, int]:
    """Returns the number of elements of each type."""
    name, tensors = source.checkpoint.name, dict[str, NDArray[Any]]()
    settings, config = describe_config(source)
    is_tied, links = config["tie_word_embeddings"], dict(list_links(config))
    for module, factors in adapter.layers.items():
        if factors.a.ndim > 2:
            raise Error(
                f"the experts '{module}' can only be written merged; leave out --adapter-only"
            )
        own = {key: link for key, link in links.items() if link.name == f"{module}.weight"}
        if not own or not all(
            link.is_layer and not (link.is_table and (is_tied or key != TABLE))
            for key, link in own.items()
        ):
            is_table = module == "lm_head" or TABLE in own
            cause = "is tied to the table" if is_tied and is_table else "takes no adapter"
            raise Error(f"in llama.cpp, '{module}' of {name} {cause}; leave out --adapter-only")
        folded = factors.fold_scale()
        for key, link in own.items():
            a = folded.a if key == TABLE else folded.a.T
            tensors[f"{key}.lora_a"] = move_columns(a, link.columns()) if link.columns else a
            tensors[f"{key}.lora_b"] = folded.b.T[link.rows() if link.rows else slice(None)]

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
