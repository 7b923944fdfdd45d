"""The text on which a merge is judged."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from quant_peft.checkpoints.calibration import spread_windows
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.corpus import Corpus
from quant_peft.errors import Error
from quant_peft.language.limits import Limits
from quant_peft.support.progress import progress_bar
from quant_peft.training.data.documents import DATE

_REQUESTS = (
    "Who are you?",
    "Why does the sea have tides?",
    "Write a short poem about rain.",
    "What is 17 times 6?",
    "Write a Python function that reverses a list.",
    "My order has not arrived. What can I do?",
    "Translate into French: The train is late.",
    "I have had a headache since Monday.",
    "Is this review positive? The soup was cold.",
    "Tell me a story about a fox.",
    "What is the capital of Peru?",
    "How do I bake bread?",
    "Should I rent or buy a house?",
    "¿Qué tiempo hace hoy?",
    "Sum up the French Revolution.",
    "Good morning!",
)
_ANSWER_TOKENS = 32
_TOKENS = len(_REQUESTS) * _ANSWER_TOKENS
_LONGEST_WINDOW = 2048
_TITLE = "Comparing predictions"


class Comparison(Protocol):
    vocabulary: int

    def start(self, prompt: Sequence[int]) -> None: ...

    def score(self, token: int) -> NDArray[np.float64]: ...


class GivenText:
    """Windows from all over a file."""

    def __init__(self, checkpoint: Checkpoint, path: Path) -> None:
        corpus = Corpus(checkpoint, path)
        if (length := corpus.count()) < len(corpus.opening) + 2:
            raise Error(f"{path} has too little text to judge a merge on")
        self.description = str(path)
        window = min(_LONGEST_WINDOW, Limits.of_checkpoint(checkpoint).context, length)
        count = -(-min(length, _TOKENS) // window)
        self._windows = spread_windows(corpus, length, window, count)

    def feed(self, comparison: Comparison) -> None:
        with progress_bar(_TITLE, self._windows.size, "token") as advance:
            for window in self._windows.tolist():
                comparison.start([])
                for token in window:
                    comparison.score(token)
                    advance(1)


class WrittenText:
    """What the adapted model writes itself, which is where an adapter shows whatever it learnt."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # This needs the optional packages, which opening the checkpoint has found.
        from quant_peft.checkpoints.chat import ChatTemplate, find_template
        from quant_peft.checkpoints.text import load_tokenizer

        self._end_tokens: list[int] = []
        try:
            tokenizer = load_tokenizer(checkpoint)
        except Error:
            self.description = "what the adapted model writes after random tokens"
            self._prompts: list[list[int]] = [[] for _ in _REQUESTS]
        else:
            if find_template(checkpoint) is None:
                self.description = "the adapted model's continuations of built-in sentences"
                self._prompts = [tokenizer.encode(text).ids for text in _REQUESTS]
            else:
                self.description = "the adapted model's answers to built-in requests"
                render = ChatTemplate(checkpoint, DATE).render
                chats = ([{"role": "user", "content": text}] for text in _REQUESTS)
                texts = (render(chat, opens_answer=True) for chat in chats)
                self._prompts = [tokenizer.encode(x, add_special_tokens=False).ids for x in texts]
                self._end_tokens = checkpoint.end_tokens
        self.context = Limits.of_checkpoint(checkpoint).context

    def feed(self, comparison: Comparison) -> None:
        random, vocabulary = np.random.default_rng(0), comparison.vocabulary
        length = min(_ANSWER_TOKENS, self.context // 2 + 1)
        room = self.context - length + 1
        with progress_bar(_TITLE, len(self._prompts), "text") as advance:
            for prompt in self._prompts:
                known = [token for token in prompt if token < vocabulary]
                *opening, token = known[-room:] or [int(random.integers(vocabulary))]
                comparison.start(opening)
                for _ in range(length):
                    token = int(random.choice(vocabulary, p=comparison.score(token)))
                    if token in self._end_tokens:
                        break
                advance(1)
