"""A file of accepted findings. An entry names its suspect by the statement's text, since lines move."""

from __future__ import annotations

import json
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from formalera.reports.results import Finding, Report, Result
from formalera.runtime.errors import UsageError
from formalera.runtime.files import is_stream, write
from formalera.runtime.identity import key_from_message, key_of, lasting

VERSION = 1
# Without this, an entry's paths start at the working directory of the run that wrote it, which nothing records.
_ANCHOR = {"relative_to": "baseline"}
_FILE_OF_SPEC = re.compile(r".+?\.py(?=:|$)")
_REQUIRED = ("source", "kernel", "spec", "kind", "message", "statement")
_KEY = ("fault_code", "fault_subject")  # Release 0.1 wrote neither.

Item = Mapping[str, Any]  # An entry as the file has it, with any keys that the user added.


class BaselineTarget(NamedTuple):
    source: str  # Its file or module.
    kernel: str
    spec: str  # A spec's id or a reference, which may start with a file.

    def renamed(self, rename: Callable[[str], str]) -> BaselineTarget:
        spec = _FILE_OF_SPEC.sub(lambda file: rename(file[0]), self.spec, count=1)
        return BaselineTarget(rename(self.source), self.kernel, spec)

    def under(self, home: Path) -> BaselineTarget:
        """With an absolute path for each of its files that is there."""
        return self.renamed(lambda name: os.path.abspath(home / name) if os.path.isfile(home / name) else name)

    def real(self) -> BaselineTarget:
        return self.renamed(lambda name: os.path.realpath(name) if os.path.isabs(name) else name)


class Baseline(NamedTuple):
    folder: Path
    items: list[Item]
    others: Mapping[Any, Any]  # The document's other keys.

    def readings(self, item: Item) -> dict[BaselineTarget, set[BaselineTarget]]:
        """Each target that the entry may be about, with the names under which a result has it."""
        written, anchored = (
            BaselineTarget(item["source"], item["kernel"], item["spec"]),
            _ANCHOR.items() <= item.items(),
        )
        # Where its files are: the baseline may have been written from above, or be a copy from another revision.
        placed = [written.under(home) for home in (self.folder, *self.folder.parents, Path.cwd())]
        nearest, here = max(placed, key=lambda t: (os.path.isabs(t.source), os.path.isabs(t.spec))), placed[-1]
        if anchored:
            return {nearest: {nearest.real()}}
        targets = [nearest, here] if os.path.isabs(here.source) else [nearest]
        return {target: {target.real(), target.real()._replace(spec=written.spec)} for target in targets}

    def anchored(self, item: Item, target: BaselineTarget) -> Item:
        def relative(name: str) -> str:
            near = os.path.isabs(name) and os.path.commonpath([name, self.folder]) != os.sep
            return os.path.relpath(name, self.folder) if near or Path(name).is_relative_to(self.folder) else name

        return {**item, **target.renamed(relative)._asdict(), **_ANCHOR}


def _target(result: Result) -> BaselineTarget:
    spec = result.spec or ""
    if result._reference:  # As typed, it may start at the folder of a targets file.
        spec = result._reference + "".join(spec.partition("::")[1:])
    return BaselineTarget(result._source, result.kernel, os.path.expanduser(spec)).under(Path.cwd())


def _names(result: Result) -> set[BaselineTarget]:
    target = _target(result).real()
    return {target, target._replace(spec=result.spec or "")}


def _item(result: Result, finding: Finding) -> Item:
    """With paths from the working directory. The kind and the message are for a reader."""
    statement = finding._fault.location.text if finding._fault.location else ""
    values = result._source, result.kernel, result.spec or "", finding.kind, finding.message, statement
    return dict(zip((*_REQUIRED, *_KEY), (*values, *key_of(finding._fault)), strict=True))


def _is_same_fault(entry: Item, found: Item) -> bool:
    key = lasting(*(found[name] for name in _KEY))
    if _KEY[0] in entry:
        return lasting(*(str(entry.get(name)) for name in _KEY)) == key
    worded = entry["kind"], entry["message"]
    return worded == (found["kind"], found["message"]) or lasting(*key_from_message(*worded)) == key


def _place(item: Item) -> tuple[str, str]:
    """The same, however the statement is spaced."""
    return item["kernel"], "".join(item["statement"].split())


def _has_moved(entry: Item, finding: Finding) -> bool:
    """Release 0.1 found a loss of precision by other means, and may have blamed another statement of the same file."""
    if _KEY[0] in entry or entry["kind"] != "PRECISION" or finding.file is None:
        return False
    statement = _place(entry)[1]
    return bool(statement) and statement in "".join("".join(linecache.getlines(finding.file)).split())


def read(path: Path, *, may_be_absent: bool) -> Baseline:
    folder = Path.cwd() if is_stream(path) else Path(os.path.realpath(path)).parent
    try:
        if may_be_absent and (not os.path.exists(path) or is_stream(path) or not path.read_bytes().strip()):
            return Baseline(folder, [], {})
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UsageError(f"there is no baseline {path}; --update-baseline writes one") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a baseline: it is not valid JSON ({error})") from None
    match document:
        case {"formalera_baseline": version} if version != VERSION:
            raise UsageError(f"{path} is a baseline of version {version!r}, and this release reads version {VERSION}")
        case {"formalera_baseline": _, "accepted": list(items), **others}:
            return Baseline(folder, [_checked(item, f"{path}: entry {n}") for n, item in enumerate(items, 1)], others)
    raise UsageError(f"{path} is not a baseline: it needs the keys `formalera_baseline` and `accepted`")


def _checked(item: object, place: str) -> Item:
    given = item if isinstance(item, dict) else {}
    for name in _REQUIRED:
        if not isinstance(given.get(name), str):
            raise UsageError(f"{place} needs a string `{name}`")
    return given


def _matches(baseline: Baseline, report: Report) -> list[Item | None]:
    """For each finding, the entry that accepts it. An entry accepts one, so a second copy of its statement is new."""
    unused = defaultdict[str, dict[int, set[BaselineTarget]]](dict)
    for number, item in enumerate(baseline.items):
        unused[item["kernel"]][number] = set().union(*baseline.readings(item).values())
    matches: list[Item | None] = []
    for result in report.results:
        own, alike = _names(result), unused[result.kernel]
        for finding in result.findings:
            item = _item(result, finding)
            same = [n for n, names in alike.items() if names & own and _is_same_fault(baseline.items[n], item)]
            here = (n for n in same if _place(baseline.items[n]) == _place(item))
            found = next(chain(here, (n for n in same if _has_moved(baseline.items[n], finding))), None)
            matches.append(None if found is None else baseline.items[found])
            if found is not None:
                del alike[found]
    return matches


def update(path: Path, report: Report) -> Baseline:
    """Accepts this run's findings. A target that it did not decide keeps the entries that it had."""
    baseline = read(path, may_be_absent=True)  # Afresh, since another run may have added to it.
    decided = {name for result in report.results if result.result != "UNKNOWN" for name in _names(result)}
    items = []
    for item in baseline.items:
        readings = baseline.readings(item)
        left = [target for target, names in readings.items() if not names & decided]
        items += [item] if len(left) == len(readings) else [baseline.anchored(item, target) for target in left]
    found = ((result, finding) for result in report.results for finding in result.findings)
    for (result, finding), old in zip(found, _matches(baseline, report), strict=True):
        items.append(baseline.anchored({**(old or {}), **_item(result, finding)}, _target(result)))
    items.sort(key=itemgetter(*_REQUIRED))
    write(path, json.dumps({"formalera_baseline": VERSION, **baseline.others, "accepted": items}, indent=2) + "\n")
    return baseline._replace(items=items)


def apply(baseline: Baseline, report: Report) -> Report:
    matches, results = iter(_matches(baseline, report)), []
    for result in report.results:
        findings = tuple(replace(finding, accepted=next(matches) is not None) for finding in result.findings)
        result = replace(result, findings=findings)
        if findings and all(finding.accepted for finding in findings):
            result = _without_failure(result)
        results.append(result)
    return Report(results=tuple(results))


def _without_failure(result: Result) -> Result:
    """Accepting a fault must not hide what was left undecided or assumed beside it."""
    result = replace(result, assumptions=result._verdict.assumptions)
    if result._verdict.undecided is None:
        return replace(result, result="ACCEPTED")
    reason, location = result._verdict.undecided
    verdict = replace(result._verdict, location=location)
    return replace(result, result="UNKNOWN", reason=f"{location}: {reason}" if location else reason, _verdict=verdict)
