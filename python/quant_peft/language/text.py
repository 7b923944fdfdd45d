"""Between text and tokens."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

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
    """Turns tokens into text, and holds back what may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], after: Sequence[int]) -> None:
        """`after` are the tokens that the text continues, on which its first space depends."""
        self._tokenizer, self._stop = tokenizer, stop
        self._stream = DecodeStream(list(after), skip_special_tokens=True)
        self.held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        """Returns the text that is now certain."""
        text = self.held + (self._stream.step(self._tokenizer, token) or "")
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.held, self.has_stopped = "", True
            return text[: min(found)]
        certain = 0
        while certain < len(text) and not any(s.startswith(text[certain:]) for s in self._stop):
            certain += 1
        self.held = text[certain:]
        return text[:certain]
