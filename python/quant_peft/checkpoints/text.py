"""Between text and tokens."""

import bisect
import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from tokenizers import Tokenizer

from quant_peft.checkpoints.resolution import Resolution
from quant_peft.errors import Error


class TextSource(Protocol):
    """A checkpoint, or a compiled file, which has no folder."""

    @property
    def name(self) -> str: ...
    @property
    def text(self) -> Resolution: ...
    @property
    def text_folder(self) -> Path | None: ...


def load_tokenizer(checkpoint: TextSource) -> Tokenizer:
    """The one that transformers builds, which need not be that of tokenizer.json."""
    if checkpoint.text.tokenizer is None:
        raise Error(checkpoint.text.tokenizer_problem)
    tokenizer = Tokenizer.from_str(checkpoint.text.tokenizer)
    tokenizer.encode_special_tokens = checkpoint.text.splits_special_tokens
    # The file may keep these from training, and they would change the prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = True) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError("the prompt is not valid UTF-8") from error
    # Unlike `encode`, this lets other threads run.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class _Decoding:
    """The text of tokens as they come, with or without the special ones.

    The library's DecodeStream raises when a model follows a whole character with a stray byte.
    """

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int]) -> None:
        self._decode = decode
        self._previous = list(after)
        self._pending: list[int] = []
        self.text = ""

    def decode_pending(self) -> str:
        before, both = self._decode(self._previous), self._decode(self._previous + self._pending)
        return both[len(before) :] if both.startswith(before) else self._decode(self._pending)

    def add(self, token: int) -> None:
        """Half a character waits for its other half."""
        self._pending.append(token)
        new = self.decode_pending()
        if new and not new.endswith("\N{REPLACEMENT CHARACTER}"):
            self._previous, self._pending = self._pending, []
            self.text += new


def _hide_special(tokenizer: Tokenizer, shown: Collection[int]) -> Callable[[list[int]], str]:
    if not shown:
        return tokenizer.decode
    added = tokenizer.get_added_tokens_decoder()
    hidden = {token for token, each in added.items() if each.special}.difference(shown)
    return lambda tokens: tokenizer.decode([x for x in tokens if x not in hidden], False)


class TextStream:
    """Turns tokens into text. It holds back half a character, and what may become a stop string.

    Special tokens other than the `shown` ones are hidden, but a stop string may spell them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        after: Sequence[int],
        shown: Collection[int] = (),
    ) -> None:
        """`after` are the tokens that the text continues, on which its first space depends."""
        self._stop = stop
        self._shown = _Decoding(_hide_special(tokenizer, shown), after)
        spell = functools.partial(tokenizer.decode, skip_special_tokens=False)
        self._spelt = _Decoding(spell, after)
        self._lengths = [(0, 0)]
        """Of the spelt and the shown text, after each token."""
        self._given = 0
        self.has_stopped = False

    def _to_shown(self, place: int) -> int:
        """Where a place of the spelt text lies in the shown one."""
        token = bisect.bisect_right(self._lengths, place, key=lambda pair: pair[0])
        if token == len(self._lengths):
            return len(self._shown.text)
        (_, first), (spelt_end, shown_end) = self._lengths[token - 1 : token + 1]
        return max(first, shown_end - (spelt_end - place))

    def _search(self, text: str, old_length: int) -> tuple[int | None, int]:
        """Where a stop string starts, if one does, and the first place where one may yet start."""
        start = max(0, old_length - max(map(len, self._stop), default=0))
        found = [place for stop in self._stop if (place := text.find(stop, start)) >= 0]
        firsts = {stop[0] for stop in self._stop}
        places = (at for at in range(start, len(text)) if text[at] in firsts)
        open_ends = (at for at in places if any(s.startswith(text[at:]) for s in self._stop))
        return min(found, default=None), next(open_ends, len(text))

    def add(self, token: int) -> str:
        """Returns the text that is now certain."""
        self._shown.add(token)
        end = len(self._shown.text)
        if self._stop:
            self._spelt.add(token)
            spelt_length, shown_length = self._lengths[-1]
            self._lengths.append((len(self._spelt.text), end))
            found, certain = self._search(self._shown.text, shown_length)
            spelt_found, spelt_certain = self._search(self._spelt.text, spelt_length)
            stops = [] if spelt_found is None else [self._to_shown(spelt_found)]
            stops += [] if found is None else [found]
            self.has_stopped = bool(stops)
            end = min(stops or [certain, self._to_shown(spelt_certain)])
        piece = self._shown.text[self._given : end]
        self._given += len(piece)
        return piece

    def get_rest(self) -> str:
        """What is still held back when no token follows."""
        if self.has_stopped:
            return ""
        return self._shown.text[self._given :] + self._shown.decode_pending()
