"""A file of accepted findings. An entry names its suspect by the statement's text, since lines move."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from formalera._errors import UsageError
from formalera._files import write
from formalera._results import Finding, Report, Result

VERSION = 1


class Entry(NamedTuple):
    source: str  # The target's file or module.
    kernel: str
    spec: str
    kind: str
    message: str
    statement: str

    @property
    def target(self) -> tuple[str, str, str]:
        return self.source, self.kernel, self.spec

    @property
    def key(self) -> Entry:
        """The same, however the statement is spaced."""
        return self._replace(statement="".join(self.statement.split()))


def _target(result: Result) -> tuple[str, str, str]:
    return result._source, result.kernel, result.spec or ""


def entry_for(result: Result, finding: Finding) -> Entry:
    suspect = finding._fault.location
    return Entry(*_target(result), finding.kind, finding.message, suspect.text if suspect else "")


def read(path: Path, *, may_be_absent: bool) -> list[Entry]:
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        if may_be_absent:
            return []
        raise UsageError(f"there is no baseline {path}; --update-baseline writes one") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a baseline: it is not valid JSON ({error})") from None
    match document:
        case {"formalera_baseline": version} if version != VERSION:
            raise UsageError(f"{path} is a baseline of version {version!r}, and this release reads version {VERSION}")
        case {"formalera_baseline": _, "accepted": list(items)}:
            return [_entry(item, f"{path}: entry {number}") for number, item in enumerate(items, 1)]
    raise UsageError(f"{path} is not a baseline: it needs the keys `formalera_baseline` and `accepted`")


def _entry(item: object, place: str) -> Entry:
    given = item if isinstance(item, dict) else {}
    for name in Entry._fields:
        if not isinstance(given.get(name), str):
            raise UsageError(f"{place} needs a string `{name}`")
    return Entry(*(given[name] for name in Entry._fields))


def update(path: Path, entries: list[Entry], report: Report) -> list[Entry]:
    """Accepts this run's findings. A target that it did not decide keeps the entries that it had."""
    decided = {_target(result) for result in report.results if result.result != "UNKNOWN"}
    found = [entry_for(result, finding) for result in report.results for finding in result.findings]
    accepted = sorted([*(entry for entry in entries if entry.target not in decided), *found])
    document = {"formalera_baseline": VERSION, "accepted": [entry._asdict() for entry in accepted]}
    write(path, json.dumps(document, indent=2) + "\n")
    return accepted


def apply(entries: list[Entry], report: Report) -> Report:
    """Each entry accepts one finding, so a second copy of an accepted statement is new."""
    unused = Counter(entry.key for entry in entries)
    results = []
    for result in report.results:
        findings = []
        for finding in result.findings:
            key = entry_for(result, finding).key
            findings.append(replace(finding, accepted=unused[key] > 0))
            unused[key] -= 1
        result = replace(result, findings=tuple(findings))
        if findings and all(finding.accepted for finding in findings):
            result = _without_failure(result)
        results.append(result)
    return Report(results=tuple(results))


def _without_failure(result: Result) -> Result:
    """Accepting a fault must not hide what was left undecided beside it."""
    if result._verdict.undecided is None:
        return replace(result, result="ACCEPTED")
    reason, location = result._verdict.undecided
    verdict = replace(result._verdict, location=location)
    return replace(result, result="UNKNOWN", reason=f"{location}: {reason}" if location else reason, _verdict=verdict)
