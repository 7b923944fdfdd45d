"""The few numbers from which a test is made again."""

import re
from dataclasses import dataclass

_SPELLING = re.compile(r"(program|layer):(\d+)(?::extent=([1-9]\d*))?(?::keep=([\d,]*))?")


@dataclass(frozen=True)
class Case:
    family: str
    seed: int
    extent: int | None = None
    """No extent that is drawn is larger."""
    keep: frozenset[int] | None = None
    """The steps that stay, if not all do."""

    def keeps(self, step):
        return self.keep is None or step in self.keep

    def cap(self, extent):
        return min(extent, self.extent or extent)

    def __str__(self):
        extent = f":extent={self.extent}" if self.extent else ""
        keep = "" if self.keep is None else f":keep={','.join(map(str, sorted(self.keep)))}"
        return f"{self.family}:{self.seed}{extent}{keep}"


def read_case(text):
    if not (found := _SPELLING.fullmatch(text)):
        raise ValueError(text)
    family, seed, extent, keep = found.groups()
    steps = None if keep is None else frozenset(map(int, re.findall(r"\d+", keep)))
    return Case(family, int(seed), extent and int(extent), steps)
