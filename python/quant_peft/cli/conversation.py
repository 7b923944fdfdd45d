"""The messages of a chat, and those of them that the model's context still holds."""

import sys

from quant_peft.language.model import LanguageModel

Message = dict[str, str]
_ANSWER_TOKENS = 1024
"""The room to keep for an answer that has no limit of its own."""


class Conversation:
    def __init__(self, model: LanguageModel, system: str | None, answer_tokens: int | None) -> None:
        self._model = model
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._room = min(answer_tokens or _ANSWER_TOKENS, model.context // 4)
        self._turns: list[list[Message]] = []
        """Each is a question and its answer."""
        self._forgotten = 0

    @property
    def messages(self) -> list[Message]:
        """All of them, including those that no longer fit."""
        return self._list_messages(0)

    def _list_messages(self, first_turn: int) -> list[Message]:
        return [*self._opening, *(each for turn in self._turns[first_turn:] for each in turn)]

    def make_prompt(self, question: str) -> list[Message] | None:
        """None if `question` is too long by itself. Whatever is left out gets a warning."""
        asked, context = {"role": "user", "content": question}, self._model.context

        def count_tokens(first_turn: int) -> int:
            return len(self._model.encode([*self._list_messages(first_turn), asked]))

        if (least := count_tokens(len(self._turns))) > context:
            cause = f"it needs {least} tokens, and the context has {context}"
            print(f"warning: this message is skipped, because {cause}", file=sys.stderr)
            return None
        if self._forgotten < len(self._turns) and (
            count_tokens(self._forgotten) + self._room > context
        ):
            # What stays has to be read again, so make room for several turns at once.
            later = range(self._forgotten + 1, len(self._turns))
            fitting = (first for first in later if count_tokens(first) <= context // 2)
            self._forgotten = next(fitting, len(self._turns))
            turns = "turn" if self._forgotten == 1 else f"{self._forgotten} turns"
            print(
                f"warning: the conversation has outgrown the context of {context} tokens, "
                f"so the model no longer sees its first {turns}",
                file=sys.stderr,
            )
        return [*self._list_messages(self._forgotten), asked]

    def add_turn(self, question: str, answer: str) -> None:
        turn = ("user", question), ("assistant", answer)
        self._turns.append([{"role": role, "content": content} for role, content in turn])

    def reset(self) -> None:
        self._turns, self._forgotten = [], 0
