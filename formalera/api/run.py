"""One run of `analyze` or `verify`: every usage error first, then every verdict, then the store."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from formalera import frontends
from formalera.api.importer import Importer
from formalera.api.steps import decide, find
from formalera.api.tasks import InternalError, RunState, SourceUnit, TaskResult, attempt, out_of_time, unknown, warm_up
from formalera.domains.core.primitives import Location
from formalera.domains.terms.printing import show
from formalera.engine.ir.verdict import Verdict
from formalera.reports.findings import keep_findings
from formalera.reports.repro.invocation import invocation_of
from formalera.reports.results import Report, Result, result_of
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost, Pool, Progress, Task
from formalera.runtime.workers import Fork
from formalera.targets.jobs import Job
from formalera.targets.options import Options
from formalera.targets.plugins import registries
from formalera.targets.requests import Request
from formalera.targets.sources import Module, Script, Source

_MOST_WORKERS = 8  # By default. Each imports the user's libraries for itself.

_Task = Task[RunState, TaskResult[Any]]
_Map = Callable[[list[_Task], str], Sequence[TaskResult[Any] | Lost]]


@dataclass(frozen=True, slots=True)
class _Row:
    kernel: str
    spec: str | None
    unit: int  # Into RunState.units.
    work: Job | Verdict  # A Verdict if the source could not be imported.
    seconds: float


def run(
    requests: Sequence[Request],
    options: Options,
    progress: Progress | None,
    wanted: Callable[[str | None], bool],
    *,
    keep: bool,
) -> tuple[Report, list[str]]:
    """The report, and what to warn of. A function is left out unless what it is compared with is `wanted`."""
    importers = {device: Importer(device) for device in frontends.DEVICES}
    for device in (r.options.device_name for r in requests if r.options.device_name not in importers):
        raise UsageError(f"there is no device {device!r}; the devices are {', '.join(frontends.DEVICES)}")
    units = [
        SourceUnit(source, r.target.attribute, r.options, registry, importers[r.options.device_name], r.suite)
        for r, registry in zip(requests, registries(options, [r.options for r in requests]), strict=True)
        for source in r.target.sources
    ]
    # A target that we import stays out of this process: it was imported for a stand-in device.
    sources = [*(u.source for u in units), *(u.options.reference.source for u in units if u.options.reference)]
    forked = options.timeout is not None or (options.jobs or 1) > 1 or not all(map(callable, sources))
    state, directory = RunState(units, forked, keep), Path.cwd()
    warm_up()
    with Pool(Fork(state), workers_for(options), progress) as pool:
        each: _Map = pool.map if forked else lambda tasks, _: [task.function(state, *task.args) for task in tasks]
        rows = [row for row in _find(requests, state, each) if isinstance(row.work, Verdict) or wanted(row.spec)]
        tasks = [task_for(state, decide, row.unit, row.seconds, row.work) for row in rows if isinstance(row.work, Job)]
        answers = iter(each(tasks, "checking"))
    judged, warnings = [], list[str]()
    for row in rows:
        answer = next(answers) if isinstance(row.work, Job) else TaskResult(row.work)
        outcome = received(answer, units[row.unit], row.kernel)
        judged.append(_result(row, units[row.unit], outcome, keep))
        warnings += outcome.warnings
    report, problems = keep_findings(judged, directory)
    return report, list(dict.fromkeys(warnings + problems))


def workers_for(options: Options) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return options.jobs or min(cores, _MOST_WORKERS)


def task_for(state: RunState, step: Callable[..., Any], number: int, spent: float, *args: object) -> _Task:
    source, _, options, _, importer, _ = state.units[number]
    seconds = None if options.timeout is None else max(options.timeout - spent, 0.0)
    # Loading a file puts its folder on the path, where it could shadow a module that another target names.
    # A library remembers what the device answered as it was imported, and a script may change anything.
    place = source.near if isinstance(source, Module) else number if isinstance(source, Script) else None
    return Task(attempt, (step, number, seconds, *args), seconds, (place, importer.device))


def received(answer: TaskResult[Any] | Lost, unit: SourceUnit, target: str) -> TaskResult[Any]:
    if isinstance(answer, Lost):
        died = unknown(f"the process that was checking it {answer.death}")
        return TaskResult(died if answer.death else out_of_time(unit.options.timeout), answer.seconds)
    if isinstance(answer.value, UsageError):
        raise UsageError(f"{target}: {answer.value}")
    if isinstance(answer.value, InternalError):
        raise answer.value
    return answer


def _find(requests: Sequence[Request], state: RunState, each: _Map) -> Iterator[_Row]:
    answers = enumerate(each([task_for(state, find, number, 0.0) for number in range(len(state.units))], "importing"))
    for (text, sources, attribute), options, name, suite in requests:
        label, found = f"[{name}]" if name else text, []
        name = name or (suite.name if suite else None)
        for source, (number, answer) in zip(sources, answers, strict=False):
            outcome = received(answer, state.units[number], label if len(sources) == 1 else place_of(source))
            if isinstance(outcome.value, Verdict):
                kernel = attribute or (text if callable(source) else place_of(source))
                compared = options.reference.text if options.reference else options.spec
                found.append(_Row(kernel, compared, number, outcome.value, outcome.seconds))
                continue
            assert isinstance(outcome.value, list)
            for position, job in enumerate(outcome.value):
                spent = 0.0 if position else outcome.seconds  # A file's import counts once.
                found.append(_Row(job.attribute or text, job.compared_with, number, job, spent))
        if not found:
            raise UsageError(
                f"{label}: no function is marked @formalera.implements or @formalera.shapes; "
                "mark one, or name it as file.py::function"
            )
        if options.verifying and all(isinstance(row.work, Job) and row.spec is None for row in found):
            raise UsageError(
                f"{label}: verify needs a spec: give --spec ID or --reference FILE, "
                "or mark the function with @formalera.implements. "
                "`formalera spec list` shows the ids; `formalera analyze` needs none"
            )
        several = len({row.kernel for row in found}) > 1
        for row in found:
            yield row if name is None else replace(row, kernel=f"{name}::{row.kernel}" if several else name)


def _result(row: _Row, unit: SourceUnit, outcome: TaskResult[Verdict], keep: bool) -> Result:
    source, options, verdict = unit.source, unit.options, outcome.value
    assert isinstance(verdict, Verdict)
    if isinstance(job := row.work, Job):
        sizes = (verdict.domain or show(job.call.signature.domain)) if job.call.signature.sizes else ""
        invocation = invocation_of(source, job, options) if verdict.faults and not unit.suite else None
        faults = tuple(replace(fault, invocation=invocation) for fault in verdict.faults)
        verdict = replace(
            verdict,
            domain=", ".join(filter(None, (sizes, job.call.signature.promised, job.chosen, job.mode))),
            faults=faults,
        )
    reference = options.reference.source if options.reference and not unit.suite else None
    shown = unit.suite.shown if unit.suite else str
    place = _relative(shown(str(source))) if isinstance(source, Path) else place_of(source)
    asked = options.claim if options.verifying else None
    return replace(
        result_of(place, row.kernel, row.spec, located(verdict, shown), row.seconds + outcome.seconds, asked),
        _file=_relative(str(source.file)) if isinstance(source, Module) else None,
        _reference=str(reference) if isinstance(reference, Path) else None,
        _options=replace(options, args=job.args) if keep and isinstance(job, Job) else None,
        _judged=tuple(outcome.judged),
    )


def located(verdict: Verdict, shown: Callable[[str], str]) -> Verdict:
    """With every file named from the working directory."""
    near = functools.cache(lambda file: _relative(shown(file)))

    def nearby(location: Location) -> Location:
        return replace(location, file=near(location.file))

    reason, where = verdict.undecided or (None, None)
    return replace(
        verdict,
        location=verdict.location and nearby(verdict.location),
        faults=tuple(replace(fault, location=fault.location and nearby(fault.location)) for fault in verdict.faults),
        accesses=tuple(replace(row, location=nearby(row.location)) for row in verdict.accesses),
        remarks=tuple(replace(note, location=note.location and nearby(note.location)) for note in verdict.remarks),
        readings=tuple(replace(row, location=nearby(row.location)) for row in verdict.readings),
        bounds=tuple(
            replace(bound, steps=tuple(replace(step, location=nearby(step.location)) for step in bound.steps))
            for bound in verdict.bounds
        ),
        undecided=None if reason is None else (reason, where and nearby(where)),
    )


def place_of(source: Source) -> str:
    if isinstance(source, Module):
        return source.name
    if isinstance(source, Path | Script):
        return _relative(str(source if isinstance(source, Path) else source.path))
    code = getattr(source, "__code__", None)
    return _relative(code.co_filename) if code else ""


def _relative(file: str) -> str:
    """From the working directory, if it lies under it."""
    for path in Path(os.path.normpath(file)), Path(os.path.realpath(file)):
        if path.is_relative_to(Path.cwd()):
            return str(path.relative_to(Path.cwd()))
    return os.path.normpath(file)
