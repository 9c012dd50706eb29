"""Gives each finding the id that it had in earlier runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from formalera.engine.ir.verdict import Fault
from formalera.reports.results import Report, Result, with_ids
from formalera.runtime.identity import key_of, lasting, numbered
from formalera.runtime.store import Record, Store, StoreError


def keep_findings(results: Sequence[Result], directory: Path) -> tuple[Report, list[str]]:
    """The report, with an id for each finding unless the store cannot be used, and why it cannot."""
    found = [(result, fault) for result in results for fault in result._verdict.faults]
    identities = numbered(identity_of(*pair) for pair in found)
    records = [(identity, record_of(*pair)) for identity, pair in zip(identities, found, strict=True)]
    try:
        ids = iter(Store(directory).keep(records))
    except StoreError as error:
        return Report(results=tuple(results)), [str(error)]
    return Report(results=tuple(with_ids(result, ids) for result in results)), []


def record_of(result: Result, fault: Fault) -> Record:
    return Record(result.kernel, result.spec, result.domain, result.configs.total, fault)


def identity_of(result: Result, fault: Fault) -> tuple[str | None, ...]:
    """The suspect's text stands in for its line, which moves whenever the file is edited."""
    suspect = (fault.location.file, "".join(fault.location.text.split())) if fault.location else ()
    return result._source, result.kernel, result.spec, *lasting(*key_of(fault)), *suspect
