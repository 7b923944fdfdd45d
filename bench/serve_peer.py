"""llama.cpp, batching requests as its server does, but without HTTP or a sampler's overhead."""

import itertools
import time
from pathlib import Path

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from llama_model import LlamaModel
from serve_answers import Answer, Texts, compute_decode_rate

BATCH, MICRO_BATCH = 2048, 512
"""The server's defaults."""
TRIAL_TOKENS = 12


class PeerServer:
    def __init__(self, path: Path, clients: int, positions: int) -> None:
        self._model, self._batch = LlamaModel(path), llama.llama_batch_init(BATCH, 0, 1)
        self._contexts = {
            (flash, unified): self._model.make_context(
                n_ctx=clients * positions,
                n_seq_max=clients,
                n_batch=BATCH,
                n_ubatch=MICRO_BATCH,
                flash_attn_type=int(flash),
                kv_unified=unified,
            )
            for flash, unified in itertools.product((False, True), repeat=2)
        }
        self._context = self._contexts[False, False]
        self._lengths: list[int] = []

    def _append(self, texts: Texts) -> list[NDArray[np.float32]]:
        """One batch with the next tokens of each sequence. Returns the logits that follow each."""
        batch, row, last_rows = self._batch, 0, []
        if sum(map(len, texts)) > BATCH:
            raise ValueError(f"the prompts must fit in one batch of {BATCH} tokens")
        for sequence, tokens in enumerate(texts):
            for token in tokens:
                batch.token[row], batch.pos[row] = token, self._lengths[sequence]
                batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, sequence, False
                self._lengths[sequence] += 1
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        self._model.decode(self._context, batch)
        return [self._model.read_logits(self._context, row) for row in last_rows]

    def _choose(self, logits: NDArray[np.float32]) -> int:
        logits[self._model.end_token] = -np.inf
        return int(logits.argmax())

    def _clear(self, clients: int) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        self._lengths = [0] * clients

    def answer(self, prompts: Texts, tokens: int) -> list[Answer]:
        self._clear(len(prompts))
        answers, pending, arrived = [Answer() for _ in prompts], prompts, time.perf_counter()
        for _ in range(tokens):
            pending = [[self._choose(logits)] for logits in self._append(pending)]
            for answer, chosen in zip(answers, pending, strict=True):
                answer.tokens += chosen
                answer.times.append(time.perf_counter() - arrived)
        return answers

    def compute_logits(self, prompts: Texts, answers: Texts) -> NDArray[np.float32]:
        """Those before each token of each answer."""
        self._clear(len(prompts))
        steps, pending = [], prompts
        for tokens in zip(*answers, strict=True):
            steps.append(np.stack(self._append(pending)))
            pending = [[token] for token in tokens]
        return np.stack(steps, axis=1)

    def choose_setting(self, prompts: Texts, tokens: int) -> str:
        """Takes the one that would finish these requests first, judged by their first tokens."""

        def estimate_seconds(setting: tuple[bool, bool]) -> float:
            self._context = self._contexts[setting]
            self.answer([prompt[:1] for prompt in prompts], 1)
            answers = self.answer(prompts, TRIAL_TOKENS)
            return answers[-1].times[0] + len(prompts) * (tokens - 1) / compute_decode_rate(answers)

        best = min(self._contexts, key=estimate_seconds)
        self._context = self._contexts[best]
        flash, unified = ("on" if each else "off" for each in best)
        return f"flash attention {flash}, unified cache {unified}"
