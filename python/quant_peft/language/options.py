"""How a language model is compiled."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quant_peft.compiler import compile_files

_EMPTY_MODEL = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"


@dataclass(frozen=True)
class CompileOptions:
    quantize: str = "q4_0"
    """A scheme, or `none`, which leaves the vocabulary table in float too."""
    table: str = "int8"
    """The vocabulary table suffers most from rounding: at 4 bits, GPT-2 only repeats itself."""
    rules: Sequence[str] = ()
    """Each is PATTERN=SCHEME. They come before `table` and `quantize`."""
    activations: str | None = None
    """By default int8 on a CPU and float on a GPU."""
    gpu: str | None = None
    cpu: str | None = None
    """By default the host's."""
    cache_type: str = "f32"
    """Of stored keys and values. With f16, a long context is read in half the time."""
    sequences: int = 1
    """How many can be decoded at once, for one reading of the weights."""

    def resolve(self) -> "CompileOptions":
        """Spells out defaults, so that options which mean the same are equal."""
        activations = self.activations or ("float" if self.gpu else "int8")
        rules = (self.rules,) if isinstance(self.rules, str) else tuple(self.rules)
        return replace(
            self,
            table="none" if self.quantize == "none" else self.table,
            rules=rules,
            activations=activations if rules or self.quantize != "none" else "float",
            cpu=self.cpu or (None if self.gpu else "host"),
        )

    def to_arguments(self, table_layers: Sequence[str] = ()) -> dict[str, Any]:
        """For `compile_files`. `table_layers` are the names of the lookup and the head."""
        options = self.resolve()
        rules = list(options.rules)
        if table_layers and options.quantize != "none":
            rules.append(f"{'|'.join(table_layers)}={options.table}")
        flags = ["--target=cuda", f"--gpu={options.gpu}"] if options.gpu else []
        return {
            "quantize": options.quantize,
            "rules": rules,
            "activations": options.activations,
            "flags": [*flags, f"--cpu={options.cpu}"] if options.cpu else flags,
        }

    def check(self) -> None:
        """Lets the compiler refuse a misspelt option now, and not after a slow export."""
        options = self.resolve()
        if options.cache_type not in ("f32", "f16"):
            raise ValueError(f"the cache holds f32 or f16, not '{options.cache_type}'")
        if not isinstance(options.sequences, int) or options.sequences < 1:
            raise ValueError(f"sequences must be a positive integer, not {options.sequences!r}")
        for rule in options.rules:
            if "=" not in rule:
                raise ValueError(f"the rule '{rule}' is not of the form PATTERN=SCHEME")
        schemes = {options.quantize, options.table, *(r.rpartition("=")[2] for r in options.rules)}
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = Path(scratch) / "empty.mlir"
            model.write_text(_EMPTY_MODEL, encoding="utf-8")
            for scheme in sorted(schemes - {"none"}) or ["none"]:
                arguments = self.to_arguments()
                arguments.update(quantize=scheme, rules=())
                compile_files(model, model.with_suffix(".qpf"), **arguments)
