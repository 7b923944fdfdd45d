"""From cases to reports of their failures."""

import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from differential import layers, programs
from differential.case import Case
from differential.shrinking import shrink
from differential.trial import Failure, Trial, check

FAMILIES = {"program": programs.make_trial, "layer": layers.make_trial}


@dataclass
class Finding:
    case: Case
    trial: Trial
    failure: Failure

    def __str__(self):
        return f"{self.case}: {self.failure.kind}\n{self.trial.summary}\n{self.failure.detail}"


class Judge:
    def __init__(self, target, shrinks=True, saved=None):
        """`target` has the compiler's flags, and `saved` is a folder for the files of failures."""
        self._target, self._shrinks, self._saved = target, shrinks, saved

    def make_trial(self, case):
        return FAMILIES[case.family](case)

    def find_failure(self, trials, folder=None):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                check(trials, folder or Path(scratch), self._target)
            except Failure as failure:
                return failure
        return None

    def examine(self, case, trial=None):
        trial = trial or self.make_trial(case)
        failure = self.find_failure([trial])
        return failure and Finding(case, trial, failure)

    def _report_one(self, case, trial):
        if not (finding := self.examine(case, trial)):
            return []
        finding = shrink(finding, self.examine) if self._shrinks else finding
        if self._saved:
            folder = self._saved / f"{case.family}-{case.seed}"
            folder.mkdir(parents=True, exist_ok=True)
            self.find_failure([finding.trial], folder)
        return [str(finding)]

    def _report_together(self, trials):
        failure = self.find_failure([*trials.values()]) if len(trials) > 1 else None
        if len(trials) > 1 and not failure:
            return []
        reports = [report for each in trials.items() for report in self._report_one(*each)]
        if failure and not reports:
            return [f"{' '.join(map(str, trials))}: together, {failure.kind}\n{failure.detail}"]
        return reports

    def report(self, cases):
        """A text for each failure."""
        reports, groups = [], {}
        for case in cases:
            try:
                group = groups.setdefault(case if case.family == "layer" else None, {})
                group[case] = self.make_trial(case)
            except Exception:
                reports.append(f"{case}: the reference fails\n{traceback.format_exc(-2)}")
        return reports + [
            text for group in groups.values() for text in self._report_together(group)
        ]
