"""The section that ends a run of `pytest --formalera`. Its length does not grow with the number of tests."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from formalera.cli.recorded.proofs import Standing
from formalera.reports import terminal
from formalera.reports.results import Report, Result

_MOST_GROUPS = 10
_RESULTS = ("proved", "refuted", "not proved")
_CLAIM = (
    "for all values of its random inputs, at its shapes, a proved test compares sides that are equal over the reals"
)
_NUMBER = re.compile(r"(?<![\w:.])\d+(\.\d+)?")


def _grouped(entries: Iterable[tuple[str, str]], *, verbose: bool) -> Iterator[str]:
    """Each entry is a name and a reason. Reasons that differ only in their numbers count as one."""
    groups = defaultdict[str, list[tuple[str, str]]](list)
    for name, reason in entries:
        groups[_NUMBER.sub("", reason)].append((name, reason))
    ranked = sorted(groups.values(), key=lambda members: (-len(members), min(members)))
    for members in ranked if verbose else ranked[:_MOST_GROUPS]:
        name, reason = min(members)
        yield f"{len(members):5}  {reason}"
        yield from (f"       {name}" for name, _ in sorted(members)) if verbose else [f"       as in {name}"]
    if not verbose and (rest := ranked[_MOST_GROUPS:]):
        yield f"{sum(map(len, rest)):5}  for {len(rest)} other reasons, which -v lists"


def of_tests(standings: Mapping[str, Standing], *, reals: bool, verbose: bool) -> Iterator[str]:
    counts = Counter(standing.result for standing in standings.values())
    yield from ["tests: " + " · ".join(f"{counts[result]} {result}" for result in _RESULTS)] if counts else ()
    yield from [f"  {_CLAIM}{'' if reals else ', and as stable in floats'}"] if counts["proved"] else ()
    reasons = (
        (f"{test}, at {place}" if place else test, f"{result}: {reason}" if reason else result)
        for test, (result, reason, place) in standings.items()
        if verbose or result != "proved"
    )
    yield from _grouped(reasons, verbose=verbose)


def of_launches(report: Report, *, verbose: bool) -> Iterator[str]:
    if not report.results:
        yield "no launch was analysed"
    elif verbose:
        yield from (line.plain for line in terminal.report(report))
    else:
        yield f"launches: {terminal.summary(report)}"
        undecided = ((r.kernel, f"unknown: {r.reason}") for r in report.results if r.result == "UNKNOWN")
        yield from _grouped(undecided, verbose=False)
        yield from _faults(report.results)


def _faults(results: Iterable[Result]) -> Iterator[str]:
    """Each fault once, however many launches have it."""
    found = defaultdict[object, list[Result]](list)
    for result in results:
        if result.findings:
            found[tuple((finding.code, finding.file, finding.line) for finding in result.findings)].append(result)
    for first, *others in found.values():
        yield from (line.plain for line in terminal.details_of(first))
        yield from [f"  and likewise in {len(others)} more launches, which -v lists"] if others else ()
