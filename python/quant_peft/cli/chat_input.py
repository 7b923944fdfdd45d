"""What the user of a chat types or pipes in."""

import importlib.util
import os
import sys
from collections.abc import Iterator

from quant_peft.errors import MissingExtraError
from quant_peft.support.decoding import NotTextError, decode_pieces


class CtrlC(KeyboardInterrupt):
    """SIGTERM raises a plain KeyboardInterrupt, and that does end a chat."""


def is_typed() -> bool:
    return sys.stdin is not None and os.isatty(0)


def require_line_editor() -> None:
    if importlib.util.find_spec("prompt_toolkit") is None:
        raise MissingExtraError(
            "editing lines needs prompt_toolkit; install it with: pip install 'quant-peft[text]'"
        )


def read_typed_lines() -> Iterator[str]:
    """Until Ctrl-D. The history of lines is not written to disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    # Standard output is for the answers, and may be a file.
    editor: PromptSession[str] = PromptSession(
        "> ", output=create_output(sys.stderr), interrupt_exception=CtrlC
    )
    while True:
        try:
            yield editor.prompt()
        except CtrlC:
            continue
        except EOFError:
            return


def read_piped_lines() -> Iterator[str]:
    """Each as soon as it comes, since the writer may be waiting for its answer."""
    if sys.stdin is None:
        return
    try:
        with open(0, "rb", closefd=False) as piped:
            for text in decode_pieces(piped):
                yield from text.split("\n")
    except NotTextError as error:
        raise ValueError(f"the piped input, {error}") from error
