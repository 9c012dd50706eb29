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
from pathlib import Path
from typing import Any
from urllib.parse import quote

from formalera.domains.core.primitives import Location
from formalera.reports.baseline import entry_for
from formalera.reports.results import Finding, Report, Result, sizes_text

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "%SRCROOT%"
_RULES = {
    "UNSAFE": "An access out of bounds, an integer overflow, an illegal grid or an uninitialised value.",
    "RACE": "The result depends on the order of programs or lanes.",
    "COUNTEREXAMPLE": "A wrong value, or output left unwritten.",
    "PRECISION": "Rounding takes the result too far from the spec.",
    "CONTRACT": "The function changes an input, returns the wrong shape or dtype, does not compile, or raises.",
    "UNKNOWN": "The function was neither proved nor refuted.",
}
_HELP_IF_FOUND = "Run the check again, and then `formalera explain` with the finding's id, to see its smallest input."
_HELP_IF_UNKNOWN = "The message gives the reason. Nothing is known to be wrong, and nothing is proved."
_HASHED = 100  # Characters, from the start of a line.


def document(report: Report) -> str:
    run = {
        "tool": {"driver": {"name": "Formalera", **_version(), "rules": [_rule(kind) for kind in _RULES]}},
        "originalUriBaseIds": {_ROOT: {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "results": list(_results(report)),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(kind: str) -> dict[str, Any]:
    """GitHub requires all three texts."""
    described, helped = {"text": _RULES[kind]}, {"text": _HELP_IF_UNKNOWN if kind == "UNKNOWN" else _HELP_IF_FOUND}
    return {"id": kind, "shortDescription": described, "fullDescription": described, "help": helped}


def _version() -> dict[str, str]:
    try:
        return {"version": metadata.version("formalera")}
    except metadata.PackageNotFoundError:
        return {}


def _results(report: Report) -> Iterator[dict[str, Any]]:
    repeats, hashes = Counter[object](), cache(line_hashes)

    def described(
        rule: str, text: str, result: Result, location: Location | None, key: tuple[object, ...]
    ) -> dict[str, Any]:
        repeats[key] += 1
        file, line = _place(result, location)
        digest = hashlib.sha256(json.dumps([*key, repeats[key]]).encode()).hexdigest()
        hashed = hashes(file).get(line, f"{digest[:16]}:1")
        return {
            "ruleId": rule,
            "ruleIndex": [*_RULES].index(rule),
            "level": "warning" if rule == "UNKNOWN" else "error",
            "message": {"text": _escaped(text)},
            "locations": [_location(file, line, result.kernel)],
            "partialFingerprints": {"formalera/v1": digest, "primaryLocationLineHash": hashed},
            "suppressions": [],  # All results must have it, or none.
        }

    for result in report.results:
        for finding in result.findings:
            key = entry_for(result, finding).key
            found = described(finding.kind, _message(result, finding), result, finding._fault.location, key)
            if finding.accepted:  # GitHub ignores suppressions, so only the level keeps it from failing a check.
                found |= {"level": "note", "suppressions": [{"kind": "external", "status": "accepted"}]}
            yield {**found, "properties": {"id": finding.id, "sizes": finding.sizes, "only_when": finding.only_when}}
        if result.result == "UNKNOWN":
            text, target = (
                f"{result.kernel} is undecided: {result.reason}",
                (result._source, result.kernel, result.spec),
            )
            yield described("UNKNOWN", text, result, result._verdict.location, target)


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
