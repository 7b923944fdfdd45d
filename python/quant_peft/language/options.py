"""How a language model is compiled."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quant_peft.compiler import File, check_options
from quant_peft.query.rules import read_rule_scheme, read_rules
from quant_peft.support.formatting import parse_size

METHODS = "rtn", "mse", "gptq", "best"
MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}
"""llama.cpp's choices of a type for each layer, with the type that most of them get."""
TABLE = "int8"
CACHE_TYPES = "f32", "f16", "bf16", "int8"


@dataclass(frozen=True)
class CompileOptions:
    quantize: str | None = None
    """A scheme, a mix, or `none`, which leaves the vocabulary table in float too. By default it
    follows from the size of the model."""
    table: str | None = None
    """By default a mix's own, and else 8 bits: at 4, GPT-2 only repeats itself."""
    rules: Sequence[str] = ()
    """Each is PATTERN=SCHEME. They come before `table` and `quantize`."""
    activations: str | None = None
    """By default int8 on a CPU, and on a GPU the type of the checkpoint."""
    gpu: str | None = None
    cpu: str | None = None
    """By default the host's."""
    cache_type: str | None = None
    """Of stored keys and values: by default f32 on a CPU, and on a GPU the type of the checkpoint.
    In 16 bits, a long context is read in half the time. int8 halves the memory again."""
    sequences: int = 1
    """How many are decoded at once, for one reading of the weights."""
    method: str = "rtn"
    """How codes are chosen: `rtn`, `mse`, `gptq` or `best`."""
    calibration: File | None = None
    """A file of text like that which the model is going to see. By default the model writes one."""
    calibration_tokens: int = 32768
    """With 0, `mse` looks at the weights alone."""
    budget: float | str | None = None
    """It takes the place of `quantize`. A number is the bits per weight of the layers that neither
    a rule nor `table` covers. A size, such as `90MB`, is for all weights."""
    rules_file: File | None = None
    """A rule on each line. They come after `rules`, and before `table`."""
    candidates: Sequence[str] = ()
    """The schemes that a budget chooses from."""
    time_limit: float | None = None
    """The seconds that `best` may take. It then uses less of the calibration text."""

    @property
    def is_float(self) -> bool:
        return self.quantize == "none" and not self.rules and self.rules_file is None

    @property
    def is_mix(self) -> bool:
        return self.quantize in MIXES

    @property
    def budget_bytes(self) -> int | None:
        """None unless the budget is a size."""
        text = self.budget if isinstance(self.budget, str) else ""
        return parse_size(text) if text.strip()[-1:] in ("b", "B") else None

    @property
    def needs_calibration(self) -> bool:
        is_blind = self.method == "rtn" or (self.method, self.calibration_tokens) == ("mse", 0)
        return not is_blind or self.budget is not None

    def _resolve_budget(self) -> float | str | None:
        if self.budget is None or self.budget_bytes:
            return self.budget and f"{self.budget_bytes}B"
        with contextlib.suppress(ValueError):
            if 0 < (bits := float(self.budget)) < math.inf:
                return bits
        wanted = "a positive number of bits, or a size such as 90MB"
        raise ValueError(f"the budget must be {wanted}, not {self.budget}")

    def resolve(self) -> "CompileOptions":
        """Spells out defaults, so that options which mean the same are equal."""
        activations = self.activations or ("float" if self.gpu else "int8")
        rules = (self.rules,) if isinstance(self.rules, str) else tuple(self.rules)
        chooses_table = self.is_mix or self.budget_bytes
        return replace(
            self,
            table="none"
            if self.quantize == "none"
            else self.table or (None if chooses_table else TABLE),
            rules=rules,
            activations="float" if self.is_float else activations,
            cache_type=self.cache_type or "f32",
            cpu=self.cpu or (None if self.gpu else "host"),
            calibration=None if self.calibration is None else os.fspath(self.calibration),
            budget=self._resolve_budget(),
            candidates=tuple(self.candidates),
            rules_file=None if self.rules_file is None else os.fspath(self.rules_file),
        )

    def list_files(self) -> list[File]:
        """Those that it reads."""
        return [file for file in (self.calibration, self.rules_file) if file is not None]

    def list_rules(self) -> list[str]:
        """`rules`, and then those of `rules_file`.

        Given the file itself, the compiler would put its rules after that of the table.
        """
        from_file = [] if self.rules_file is None else read_rules(Path(self.rules_file))
        return [*self.resolve().rules, *from_file]

    def list_schemes(self) -> list[str]:
        """Each that it names, once."""
        named = {self.quantize, self.resolve().table, *map(read_rule_scheme, self.list_rules())}
        return sorted(
            MIXES.get(each, each) for each in named if each is not None and each != "none"
        )

    def to_arguments(
        self, table_layers: Sequence[str] = (), is_quantized: bool = False
    ) -> dict[str, Any]:
        """For `compile_files`. `table_layers` are the names of the lookup and the head.

        What a checkpoint that `is_quantized` has left in float stays so, but for the rules.
        """
        options = self.resolve()
        rules, scheme = options.list_rules(), "none" if is_quantized else options.quantize
        if table_layers and scheme != "none" and options.table:
            rules.append(f"{'|'.join(table_layers)}={options.table}")
            # The compiler would give 8 bits to other tables too, such as that of positions.
            rules += [f"<tables>={scheme}"] if scheme else []
        flags = ["--target=cuda", f"--gpu={options.gpu}"] if options.gpu else []
        return {
            "quantize": scheme,
            "rules": rules,
            "activations": options.activations,
            "flags": [*flags, f"--cpu={options.cpu}"] if options.cpu else flags,
        }

    def _check_method(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"the method must be rtn, mse, gptq or best, not {self.method!r}")
        least = 0 if self.method == "mse" and self.budget is None else 1
        if not isinstance(self.calibration_tokens, int) or self.calibration_tokens < least:
            count = self.calibration_tokens
            raise ValueError(f"calibration_tokens must be a positive integer, not {count!r}")
        if self.time_limit is not None and self.method != "best":
            raise ValueError("only the method best takes a time limit")
        if self.time_limit is not None and not self.time_limit > 0:
            raise ValueError(f"the time limit must be positive, not {self.time_limit}")
        if self.candidates and self.budget is None:
            raise ValueError("only a budget has candidates")
        if self.budget is not None and self.quantize is not None:
            raise ValueError(f"a budget chooses the schemes, so leave out '{self.quantize}'")

    def check(self) -> None:
        """Lets the compiler refuse a misspelt option now, and not after a slow export."""
        options = self.resolve()
        if options.cache_type not in CACHE_TYPES:
            raise ValueError(f"the cache holds f32, f16, bf16 or int8, not '{options.cache_type}'")
        options._check_method()
        flags = tuple(options.to_arguments()["flags"])
        for scheme in options.list_schemes() or ["none"]:
            check_options(scheme, options.activations, flags)
