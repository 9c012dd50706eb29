"""A report as SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import hashlib
import json
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from functools import cache, reduce
from importlib import metadata
from itertools import starmap
from pathlib import Path
from typing import Any
from urllib.parse import quote

from formalera.domains.core.primitives import Location
from formalera.engine.ir.verdict import Code, ErrorStep
from formalera.reports.bounds import error_text
from formalera.reports.findings import identity_of
from formalera.reports.help import HELP
from formalera.reports.results import Finding, Report, Result, sizes_text
from formalera.runtime.identity import numbered

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "%SRCROOT%"
_UNKNOWN = "UNKNOWN"
_RULES = {**HELP, _UNKNOWN: "The message gives the reason. Nothing is known to be wrong, and nothing is proved."}
_HASHED = 100  # Characters, from the start of a line.


def document(report: Report) -> str:
    run = {
        "tool": {"driver": {"name": "Formalera", **_version(), "rules": [*map(_rule, _RULES)]}},
        "originalUriBaseIds": {_ROOT: {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "results": list(_results(report)),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: str) -> dict[str, Any]:
    """GitHub requires all three texts."""
    name = {"text": "Neither proved nor refuted" if rule == _UNKNOWN else f"{Code(rule).kind} [{rule}]"}
    return {"id": rule, "shortDescription": name, "fullDescription": name, "help": {"text": _RULES[rule]}}


def _version() -> dict[str, str]:
    try:
        return {"version": metadata.version("formalera")}
    except metadata.PackageNotFoundError:
        return {}


def _results(report: Report) -> Iterator[dict[str, Any]]:
    """One for each finding and each UNKNOWN function."""
    alerts = [(r, f) for r in report.results for f in (*r.findings, *[None] * (r.result == "UNKNOWN"))]
    hashes = cache(line_hashes)
    for (result, finding), identity in zip(alerts, numbered(starmap(_key, alerts)), strict=True):
        rule = finding.code if finding else _UNKNOWN
        file, line = _place(result, (finding._fault if finding else result._verdict).location)
        digest = hashlib.sha256(identity.encode()).hexdigest()
        hashed = hashes(file).get(line, f"{digest[:16]}:1")
        text = _message(result, finding) if finding else f"{result.kernel} is undecided: {result.reason}"
        alert = {
            "ruleId": rule,
            "ruleIndex": [*_RULES].index(rule),
            "level": "error" if finding else "warning",
            "message": {"text": _escaped(text)},
            "locations": [_location(file, line, result.kernel)],
            "partialFingerprints": {"formalera/v2": digest, "primaryLocationLineHash": hashed},
            "suppressions": [],  # All results must have it, or none.
        }
        if finding:
            alert["properties"] = {name: getattr(finding, name) for name in ("id", "kind", "sizes", "only_when")}
        if finding and (bound := finding._fault.bound) and bound.steps:
            alert["codeFlows"] = [{"threadFlows": [{"locations": [_flow_step(result, step) for step in bound.steps]}]}]
        if finding and finding.accepted:  # GitHub ignores suppressions, so only the level keeps a check from failing.
            alert |= {"level": "note", "suppressions": [{"kind": "external", "status": "accepted"}]}
        yield alert


def _flow_step(result: Result, step: ErrorStep) -> dict[str, Any]:
    text = f"Error in roundings: {error_text(step)} ({step.format})" + (f"; {step.note}" if step.note else "")
    place = _location(*_place(result, step.location), result.kernel)
    return {"location": {**place, "message": {"text": _escaped(text)}}}


def _key(result: Result, finding: Finding | None) -> tuple[object, ...]:
    return identity_of(result, finding._fault) if finding else (result._source, result.kernel, result.spec)


def _message(result: Result, finding: Finding) -> str:
    lines = [f"{result.kernel}: {finding.message}."]
    for witness in finding._fault.witnesses[:1]:
        lines.append(f"At {sizes_text(witness) or 'the given sizes'}: {witness.shows}.")
    if finding.only_when:
        lines.append(f"Absent only when: {finding.only_when}.")
    return " ".join(lines)


def _escaped(text: str) -> str:
    """In a SARIF message, `[text](target)` is a link and `{0}` is a placeholder."""
    return text.replace("](", "]\\(").replace("{", "{{").replace("}", "}}")


def _place(result: Result, location: Location | None) -> tuple[str, int]:
    """GitHub rejects the whole log if a result has no file, so the target's own stands in."""
    if location and os.path.isfile(location.file):  # Generated code has none.
        return location.file, max(location.line, 1)
    return result._file or result._source, 1


def _location(file: str, line: int, kernel: str) -> dict[str, Any]:
    relative = {"uri": quote(os.fsencode(file)), "uriBaseId": _ROOT}
    artifact = {"uri": Path(file).as_uri()} if os.path.isabs(file) else relative
    return {
        "physicalLocation": {"artifactLocation": artifact, "region": {"startLine": line}},
        "logicalLocations": [{"name": kernel, "kind": "function"}],
    }


def line_hashes(file: str) -> dict[int, str]:
    """The only fingerprint that GitHub reads. It is the one that its upload action computes, so alerts carry over."""
    try:
        text = re.sub("[ \t]", "", Path(file).read_text("utf-8", "replace"))
    except OSError:
        return {}
    units = array("H", f"{text}\uffff".encode("utf-16"))[1:] + array("H", [0] * _HASHED)
    starts = [0, *(at + 1 for at, unit in enumerate(units) if unit == ord("\n"))]
    seen, hashes = Counter[int](), {}
    for line, start in enumerate(starts, 1):
        value = reduce(lambda total, unit: (37 * total + unit) % 2**64, units[start : start + _HASHED], 0)
        seen[value] += 1
        hashes[line] = f"{value:x}:{seen[value]}"
    return hashes
