"""Each side of `bench/run llm`, in a process of its own so that its memory can be measured."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from timing import THREADS

Feed = Callable[[Sequence[int], bool], NDArray[np.float32]]
"""Takes tokens, and whether they start a sequence. Returns the logits after the last."""


@dataclass
class Turn:
    prefill: float
    decode: float
    """Both in tokens per second."""
    logits: NDArray[np.float32]
    """After the prompt, and after the last token."""
    megabytes: float
    """The peak resident size so far."""


def load_ours(path: Path) -> Feed:
    import quant_peft
    from quant_peft.language import Decoder

    decoder = Decoder(quant_peft.load(path, THREADS))

    def feed(tokens: Sequence[int], restarts: bool) -> NDArray[np.float32]:
        if restarts:
            decoder.position = 0
        return decoder.feed(tokens)

    return feed


def load_peer(path: Path, context: int, flash_attention: bool) -> Feed:
    import llama_cpp as llama

    from llama_model import LlamaModel

    model = LlamaModel(path)
    state = model.make_context(n_ctx=context, flash_attn_type=int(flash_attention))

    def feed(tokens: Sequence[int], restarts: bool) -> NDArray[np.float32]:
        if restarts:
            llama.llama_memory_clear(llama.llama_get_memory(state), False)
        array = (llama.llama_token * len(tokens))(*tokens)
        model.decode(state, llama.llama_batch_get_one(array, len(tokens)))
        return model.read_logits(state, -1)

    return feed


class Engine:
    def __init__(self, load: Callable[..., Feed], *arguments: Any) -> None:
        self._feed = load(*arguments)

    def take_turn(self, prompt: Sequence[int], generated: Sequence[int]) -> Turn:
        started = time.perf_counter()
        first = self._feed(prompt, True).copy()
        prefilled = time.perf_counter()
        for token in generated:
            last = self._feed([token], False)
        rates = (
            len(prompt) / (prefilled - started),
            len(generated) / (time.perf_counter() - prefilled),
        )
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return Turn(*rates, np.stack([first, last]), int(kibibytes) * 1024 / 1e6)
