"""Between text and tokens."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from quant_peft.errors import Error
from quant_peft.language.checkpoint import Checkpoint


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    text = checkpoint.read_text("tokenizer.json")
    if text is None:
        raise Error(f"{checkpoint.name} has no tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise Error(f"cannot read {checkpoint.folder / 'tokenizer.json'}: {error}") from error
    # The file may keep these from training, and they would change the prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class TextStream:
    """Turns tokens into text. It holds back half a character, and what may become a stop string.

    The library's DecodeStream raises when a model follows a whole character with a stray byte.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], after: Sequence[int]) -> None:
        """`after` are the tokens that the text continues, on which its first space depends."""
        self._tokenizer, self._stop = tokenizer, stop
        self._previous = list(after)
        self._pending: list[int] = []
        self._held = ""
        self.has_stopped = False

    def _decode_pending(self) -> str:
        decode = self._tokenizer.decode
        before, both = decode(self._previous), decode(self._previous + self._pending)
        return both[len(before) :] if both.startswith(before) else decode(self._pending)

    def add(self, token: int) -> str:
        """Returns the text that is now certain."""
        self._pending.append(token)
        new = self._decode_pending()
        if not new or new.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._previous, self._pending = self._pending, []
        text = self._held + new
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self._held, self.has_stopped = "", True
            return text[: min(found)]
        certain = 0
        while certain < len(text) and not any(s.startswith(text[certain:]) for s in self._stop):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def get_rest(self) -> str:
        """What is still held back when no token follows."""
        return self._held + self._decode_pending()
