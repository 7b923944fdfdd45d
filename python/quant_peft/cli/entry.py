"""Runs a subcommand, and turns its failure into one line and exit status 1."""

import contextlib
import importlib.metadata
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from quant_peft.cli import (
    cache_command,
    chat_command,
    compile_command,
    eval_command,
    export_command,
    finetune_command,
    generate_command,
    import_command,
    inspect_command,
    merge_command,
    serve_command,
    tune_command,
)
from quant_peft.cli.arguments import Parser
from quant_peft.cli.interruption import interruptible
from quant_peft.errors import CompileError, Error
from quant_peft.support.progress import LOG

_COMMANDS = {
    "cache": cache_command,
    "chat": chat_command,
    "compile": compile_command,
    "eval": eval_command,
    "export": export_command,
    "finetune": finetune_command,
    "generate": generate_command,
    "import": import_command,
    "inspect": inspect_command,
    "merge": merge_command,
    "serve": serve_command,
    "tune": tune_command,
}


def _find_version() -> str:
    try:
        return importlib.metadata.version("quant-peft")
    except importlib.metadata.PackageNotFoundError:
        return "(from a checkout)"


def _make_parser() -> Parser:
    parser = Parser(
        prog="quant-peft",
        description="Compiles, runs, measures and fine-tunes low-bit language models.",
    )
    parser.add_argument("--version", action="version", version=f"quant-peft {_find_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)
    return parser


def _summarize(error: BaseException) -> str:
    text = str(error).strip() or type(error).__name__
    if isinstance(error, CompileError):
        # Around the message are a place in a temporary file, and IR.
        return (text.partition("error: ")[2] or text).splitlines()[0]
    return " ".join(text.partition("\n\n")[0].split())


def _show_warning(message: Warning | str, *_: Any) -> None:
    print(f"warning: {str(message).removeprefix('warning: ')}", file=sys.stderr)


@contextlib.contextmanager
def _showing_notes() -> Iterator[None]:
    handler, level = logging.StreamHandler(sys.stderr), LOG.level
    LOG.addHandler(handler)
    LOG.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOG.setLevel(level)
        LOG.removeHandler(handler)


def _fill_closed_streams() -> None:
    """The next file to be opened would take the place of one, and get what is printed there."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for number, name in enumerate(("stdout", "stderr"), 1):
        if getattr(sys, name) is None:
            setattr(sys, name, open(number, "w", encoding="utf-8", closefd=False))  # noqa: SIM115


def main(arguments: Sequence[str] | None = None) -> int:
    _fill_closed_streams()
    # The libraries' notes are meant for people who call them from Python.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with interruptible(), _showing_notes(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", module=r"quant_peft\.")
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            args = _make_parser().parse_args(arguments)
            args.run(args)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        cause = "interrupted"
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        cause = "the output was closed"
    except (Error, OSError, ValueError, MemoryError) as error:
        cause = _summarize(error)
    print(f"error: {cause}", file=sys.stderr)
    return 1
