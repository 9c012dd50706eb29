"""Decides each comparison as the test makes it, and says whether the test as a whole is proved."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from formalera.api.comparisons import decided
from formalera.api.tasks import unknown
from formalera.domains.core.primitives import Location
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.verdict import Verdict
from formalera.frontends.recording import Recorder
from formalera.frontends.recording.comparisons import asserted, pairs_in
from formalera.frontends.recording.provenance import Provenance
from formalera.frontends.recording.repeats import NO_KERNEL
from formalera.frontends.recording.tensors import unwatched
from formalera.frontends.standins.base.recording import ACTIVE, here
from formalera.reports.findings import record_of
from formalera.reports.results import result_of
from formalera.reports.terminal import explanation
from formalera.targets.options import Options


class Standing(NamedTuple):
    """Of a test that has compared a kernel's result, or needs a GPU."""

    result: str  # "proved", "refuted" or "not proved".
    reason: str = ""
    place: str = ""


def _place(location: Location | None) -> str:
    return f"{os.path.basename(location.file)}:{location.line}" if location and location.line else ""


@dataclass
class Proofs:
    recorder: Recorder
    options: Options
    standings: dict[str, Standing] = field(default_factory=dict)  # By the test's id.
    _verdicts: list[Verdict] = field(default_factory=list)  # Of the running test.
    uses_kernels: bool = False  # Whether any of those compares a kernel's result.

    def __post_init__(self) -> None:
        marks = self.recorder.marks
        self.provenance = marks.provenance = Provenance(marks.valueless)
        marks.on_comparison = self._compare

    def _compare(self, actual: Any, expected: Any, options: Mapping[str, Any]) -> None:
        __tracebackhide__ = True
        for pair in pairs_in(actual, expected) if ACTIVE.get() is None else ():
            location = here()
            if not self.recorder.marks.lacks_values(pair):  # torch compares these itself.
                self._verdicts += [unknown(NO_KERNEL, location)] * any(map(torch.is_tensor, pair))
                continue
            self.uses_kernels = True
            self._verdicts.append(unknown("it fails whatever the values", location))  # Unless there is a verdict.
            with unwatched(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                try:
                    if options.get("check_device", True) and self.recorder.marks.strays(pair):
                        raise Unsupported("its sides are on two devices, which torch refuses")
                    verdict = decided(asserted(*pair, options, self.provenance), self.options)
                except Unsupported as error:
                    verdict = unknown(error.reason, error.location)
            self._verdicts[-1] = verdict if _place(verdict.location) else replace(verdict, location=location)
            if verdict.faults:
                raise AssertionError("\n".join(_refutation(verdict)))

    def standing(self, outcomes: Collection[str] = ()) -> Standing | None:
        """Of the running test, whose phases have had these outcomes so far."""
        stops = self.recorder.stops
        if not (self.uses_kernels or stops):
            return None
        for verdict in (verdict for verdict in self._verdicts if verdict.faults and "failed" in outcomes):
            return Standing("refuted", verdict.faults[0].message, _place(verdict.faults[0].location))
        for verdict in (verdict for verdict in self._verdicts if verdict.result != "PASSED" and self.uses_kernels):
            return Standing("not proved", verdict.reason or "it catches a refutation", _place(verdict.location))
        for what, location in stops:
            return Standing("not proved", f"needs a GPU: {what}", _place(location))
        if {*outcomes} - {"passed"}:
            return Standing("not proved", "the test fails or is skipped further on")
        return Standing("proved")

    def finish(self, test: str, outcomes: Collection[str]) -> None:
        if standing := self.standing(outcomes):
            self.standings[test] = standing
        self.recorder.stops.clear()
        self.provenance.end_test()
        self._verdicts, self.uses_kernels = [], False


def _refutation(verdict: Verdict) -> Iterator[str]:
    yield "formalera: the comparison does not hold for all values of the test's random inputs"
    result = result_of("", "", None, replace(verdict, domain=""), 0.0)
    for finding in result.findings:
        yield from (line.plain for line in explanation("", record_of(result, finding._fault)))
