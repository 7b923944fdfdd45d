"""The `quant-peft` command."""

from quant_peft.cli.entry import main

__all__ = ["main"]
