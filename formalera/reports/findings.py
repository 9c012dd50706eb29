"""Gives each finding the id that it had in earlier runs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from formalera.reports.results import Report, Result, with_ids
from formalera.runtime.store import Record, Store, StoreError


def keep_findings(results: Sequence[Result], directory: Path) -> tuple[Report, list[str]]:
    """The report, with an id for each finding unless the store cannot be used, and why it cannot."""
    records, repeats = [], Counter[tuple[str | None, ...]]()
    for result in results:
        for fault in result._verdict.faults:
            # The suspect's text stands in for its line, which moves whenever the file is edited.
            suspect = (fault.location.file, "".join(fault.location.text.split())) if fault.location else ()
            parts = (result._source, result.kernel, result.spec, fault.kind, fault.message, *suspect)
            repeats[parts] += 1
            record = Record(result.kernel, result.spec, result.domain, result.configs.total, fault)
            records.append((json.dumps([*parts, repeats[parts]]), record))
    try:
        ids = iter(Store(directory).keep(records))
    except StoreError as error:
        return Report(results=tuple(results)), [str(error)]
    return Report(results=tuple(with_ids(result, ids) for result in results)), []
