"""Makes a failing case as small as it can."""

from dataclasses import replace

_EXTENTS = 1, 2, 3, 5, 9, 33


class _Shrinker:
    def __init__(self, finding, examine):
        self.finding, self._examine = finding, examine

    def attempt(self, **changes):
        smaller = self._examine(replace(self.finding.case, **changes))
        if is_same := smaller and smaller.failure.kind == self.finding.failure.kind:
            self.finding = smaller
        return is_same

    def drop_steps(self):
        """Halves first, and single steps last."""
        length = len(self.finding.trial.steps)
        while length:
            steps = self.finding.trial.steps
            for start in reversed(range(0, len(steps), length)):
                kept, dropped = set(self.finding.trial.steps), set(steps[start : start + length])
                if kept & dropped:
                    self.attempt(keep=frozenset(kept - dropped))
            length //= 2

    def lower_extents(self):
        limit = self.finding.case.extent
        return any(self.attempt(extent=n) for n in _EXTENTS if not limit or n < limit)


def shrink(finding, examine):
    """`examine` gives the finding of a case, or None. The failure stays of the same kind."""
    shrinker = _Shrinker(finding, examine)
    shrinker.drop_steps()
    if shrinker.lower_extents():
        shrinker.drop_steps()
    return shrinker.finding
