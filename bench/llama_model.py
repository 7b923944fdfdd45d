"""A model in llama.cpp, which refuses to load unless that is built to be a fair baseline."""

from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from timing import THREADS

FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "i8mm": "MATMUL_INT8",
}
"""As Linux and llama.cpp name them."""


class LlamaModel:
    def __init__(self, path: Path) -> None:
        self._log: list[bytes] = []
        self._keep_log = llama.llama_log_callback(lambda _, text, __: self._log.append(text))
        llama.llama_log_set(self._keep_log, None)
        llama.llama_backend_init()
        flags, built = Path("/proc/cpuinfo").read_text().split(), llama.llama_print_system_info()
        for flag, name in FEATURES.items():
            if flag in flags and f"{name} = 1" not in built.decode():
                raise RuntimeError(f"this llama.cpp was built for a CPU without {name}")
        loading = llama.llama_model_default_params()
        # A mapped file would count towards its memory beside the repacked copy.
        loading.load_mode = llama.LLAMA_LOAD_MODE_NONE
        self._model = llama.llama_model_load_from_file(bytes(path), loading)
        log = b"".join(self._log)
        # It repacks only some types, and Q4_0 on every CPU that we compare on.
        if not self._model or (b"type q4_0" in log and b"CPU_REPACK" not in log):
            raise RuntimeError(f"this llama.cpp is no baseline:\n{log.decode(errors='replace')}")
        vocabulary = llama.llama_model_get_vocab(self._model)
        self._vocabulary_size = llama.llama_vocab_n_tokens(vocabulary)
        self.end_token = llama.llama_vocab_eos(vocabulary)

    def make_context(self, **changes: int) -> Any:
        """`changes` are fields of llama_context_params."""
        settings = llama.llama_context_default_params()
        for name, value in ({"n_threads": THREADS, "n_threads_batch": THREADS} | changes).items():
            setattr(settings, name, value)
        return llama.llama_init_from_model(self._model, settings)

    def decode(self, context: Any, batch: Any) -> None:
        if llama.llama_decode(context, batch):
            raise RuntimeError(f"llama.cpp failed: {self._log[-1].decode()}")

    def read_logits(self, context: Any, row: int) -> NDArray[np.float32]:
        """A view, which the next batch overwrites."""
        logits = llama.llama_get_logits_ith(context, row)
        return np.ctypeslib.as_array(logits, (self._vocabulary_size,))
