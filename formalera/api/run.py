"""One run of `analyze` or `verify`: every usage error first, then every verdict, then the store."""

from __future__ import annotations

import functools
import inspect
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from formalera import frontends
from formalera.api.tasks import (
    InternalError,
    Judged,
    RunState,
    TaskResult,
    attempt,
    decide,
    find,
    out_of_time,
    unknown,
    warm_up,
)
from formalera.domains.core.primitives import Location
from formalera.domains.terms.printing import show
from formalera.engine.ir import serial
from formalera.engine.ir.verdict import Harness, Invocation, Verdict
from formalera.reports.results import Report, assemble
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Lost, Pool, Progress, Task
from formalera.runtime.store import Record, Store, StoreError
from formalera.targets.jobs import Job
from formalera.targets.plugins import PluginSource, registries
from formalera.targets.requests import Module, Options, Request, Script, Source

_DEFAULT_DEVICE = "h100"
_MOST_WORKERS = 8  # By default. Each imports the user's libraries for itself.

_Task = Task[RunState, TaskResult[Any]]
Map = Callable[[list[_Task], str], Sequence[TaskResult[Any] | Lost]]


@dataclass(frozen=True, slots=True)
class _Row:
    kernel: str
    spec: str | None
    source: int  # Into RunState.sources.
    work: Job | Verdict  # What is to be decided, until it is.
    seconds: float
    invocation: Invocation | None = None
    options: Options | None = None
    judged: tuple[Judged, ...] = ()
    reference: str | None = None  # Its file.


def run(
    requests: Sequence[Request],
    *,
    verifying: bool,
    timeout: float | None,
    jobs: int | None,
    cached: bool,
    progress: Progress | None = None,
    thorough: bool = False,
    wanted: Callable[[str | None], bool] = lambda spec: True,
    domains: Sequence[PluginSource] = (),
    trust: Sequence[str] = (),
    installed_domains: bool = True,
    dump: bool = False,
    proof: bool = False,
    keep: bool = False,
) -> tuple[Report, list[str]]:
    """The report, and what to warn of. A function is left out unless what it is compared with is `wanted`."""
    sources = [source for request in requests for source in request.sources]
    devices = [(request.options.device or _DEFAULT_DEVICE).lower() for request in requests for _ in request.sources]
    for device in (device for device in devices if device not in frontends.DEVICES):
        raise UsageError(f"there is no device {device!r}; the devices are {', '.join(frontends.DEVICES)}")
    references = [request.options.reference.source for request in requests if request.options.reference]
    # A target that we import stays out of this process: it was imported for a stand-in device.
    forked = timeout is not None or (jobs or 1) > 1 or not all(map(callable, [*sources, *references]))
    tables = [request.domains for request in requests for _ in request.sources]
    loaded = registries(domains, tables, trust, installed=installed_domains)
    context = RunState(
        sources, devices, loaded, Store(Path.cwd()), cached, verifying, timeout, forked, thorough, dump, proof, keep
    )
    warm_up()
    with Pool(context, jobs or min(_cores(), _MOST_WORKERS), progress) as pool:
        each: Map = pool.map if forked else lambda tasks, _: [task.function(context, *task.args) for task in tasks]
        rows = [r for r in _find_rows(requests, context, each) if isinstance(r.work, Verdict) or wanted(r.spec)]
        rows, warnings = _decide_rows(rows, context, each)
    return _report(rows, context, warnings)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _task(context: RunState, step: Callable[..., Any], number: int, seconds: float | None, *args: object) -> _Task:
    # Loading a file puts its folder on the path, where it could shadow a module that another target names.
    # A library remembers what the device answered as it was imported, and a script may change anything.
    source = context.sources[number]
    place = source.near if isinstance(source, Module) else number if isinstance(source, Script) else None
    return Task(attempt, (step, number, seconds, *args), seconds, (place, context.devices[number]))


def _received(answer: TaskResult[Any] | Lost, context: RunState, target: str) -> TaskResult[Any]:
    if isinstance(answer, Lost):
        died = unknown(f"the process that was checking it {answer.death}")
        return TaskResult(died if answer.death else out_of_time(context.timeout), answer.seconds)
    if isinstance(answer.value, UsageError):
        raise UsageError(f"{target}: {answer.value}")
    if isinstance(answer.value, InternalError):
        raise answer.value
    return answer


def _find_rows(requests: Sequence[Request], context: RunState, each: Map) -> list[_Row]:
    owners = [request for request in requests for _ in request.sources]
    tasks = [_task(context, find, n, context.timeout, r.attribute, r.options) for n, r in enumerate(owners)]
    answers = enumerate(each(tasks, "importing"))
    rows = []
    for request in requests:
        label = f"[{request.name}]" if request.name else request.text
        found = []
        for source, (number, answer) in zip(request.sources, answers, strict=False):
            outcome = _received(answer, context, label if len(request.sources) == 1 else _place(source, context))
            if isinstance(outcome.value, Verdict):
                name = request.attribute or (request.text if callable(source) else _place(source, context))
                compared = request.options.reference.text if request.options.reference else request.options.spec
                found.append(_Row(name, compared, number, outcome.value, outcome.seconds))
                continue
            assert isinstance(outcome.value, list)
            for position, job in enumerate(outcome.value):
                spent = 0.0 if position else outcome.seconds  # A file's import counts once.
                found.append(_Row(job.attribute or request.text, job.compared_with, number, job, spent))
        if not found:
            raise UsageError(
                f"{label}: no function is marked @formalera.implements or @formalera.shapes; "
                "mark one, or name it as file.py::function"
            )
        if context.verifying and all(isinstance(row.work, Job) and row.spec is None for row in found):
            raise UsageError(
                f"{label}: verify needs a spec: give --spec ID or --reference FILE, "
                "or mark the function with @formalera.implements. "
                "`formalera spec list` shows the ids; `formalera analyze` needs none"
            )
        if request.name is not None:
            several = len({row.kernel for row in found}) > 1
            found = [replace(row, kernel=f"{request.name}::{row.kernel}" if several else request.name) for row in found]
        if request.options.reference and isinstance(file := request.options.reference.source, Path):
            found = [replace(row, reference=str(file)) for row in found]
        rows += found
    return rows


def _decide_rows(rows: list[_Row], context: RunState, each: Map) -> tuple[list[_Row], list[str]]:
    def left(row: _Row) -> float | None:
        return None if context.timeout is None else max(context.timeout - row.seconds, 0.0)

    tasks = [_task(context, decide, row.source, left(row), row.work) for row in rows if isinstance(row.work, Job)]
    answers = iter(each(tasks, "checking"))
    decided, warnings = [], list[str]()
    for row in rows:
        if isinstance(row.work, Job):
            outcome = _received(next(answers), context, row.kernel)
            assert isinstance(outcome.value, Verdict)
            sizes = show(row.work.call.signature.domain) if row.work.call.signature.sizes else ""
            verdict = replace(
                outcome.value,
                domain=", ".join(filter(None, (sizes and (outcome.value.domain or sizes), row.work.mode))),
            )
            invocation = _invocation(context.sources[row.source], row.work) if verdict.faults else None
            kept = row.work.options if context.keep else None
            row = replace(row, options=kept, judged=outcome.judged)
            row = replace(row, work=verdict, seconds=row.seconds + outcome.seconds, invocation=invocation)
            warnings += outcome.warnings
        decided.append(row)
    return decided, warnings


def _whereabouts(source: Source, attribute: str | None) -> tuple[str, str | None, str] | None:
    """The path, module and attribute by which a script finds it."""
    file, module = None, None
    if isinstance(source, Module):
        file, module = str(source.near), source.name
    elif isinstance(source, Path):
        file = str(source)
    elif inspect.isfunction(source) or inspect.isclass(source):
        home = source.__globals__ if inspect.isfunction(source) else getattr(inspect.getmodule(source), "__dict__", {})
        file, attribute = home.get("__file__") if home.get(source.__name__) is source else None, source.__name__
    return None if file is None or attribute is None else (os.path.abspath(file), module, attribute)


def _invocation(source: Source, job: Job) -> Invocation | None:
    """None if a script could not make the same call."""
    options, target = job.options, _whereabouts(source, job.attribute)
    referent, usual = options.reference, "Model" if job.mode else "reference"
    reference = _whereabouts(referent.source, referent.attribute or usual) if referent else None
    if target is None or (job.is_class and reference is None):
        return None
    harness = Harness(not options.eval, options.copy_weights, job.is_class) if job.mode and reference else None
    outputs = tuple(output.name for output in job.spec.outputs) if job.spec else ()
    invocation = Invocation(
        *target, job.call.signature, job.call.keywords, outputs, options.backward, reference, harness
    )
    try:
        serial.dumps(invocation)
    except serial.FormatError:
        return None
    return invocation


def _located(verdict: Verdict, context: RunState) -> Verdict:
    """With every file named from the working directory."""
    near = functools.cache(lambda file: _relative(file, context))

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
        undecided=None if reason is None else (reason, where and nearby(where)),
    )


def _report(rows: list[_Row], context: RunState, warnings: list[str]) -> tuple[Report, list[str]]:
    findings, judged = [], []
    repeats = Counter[tuple[str | None, ...]]()
    for row in rows:
        assert isinstance(row.work, Verdict)
        verdict, source = _located(row.work, context), _place(context.sources[row.source], context)
        judged.append((source, row.kernel, row.spec, verdict, row.seconds))
        for fault in (replace(fault, invocation=row.invocation) for fault in verdict.faults):
            # The suspect's text stands in for its line, which moves whenever the file is edited.
            suspect = (fault.location.file, "".join(fault.location.text.split())) if fault.location else ()
            parts = (source, row.kernel, row.spec, fault.kind, fault.message)
            repeats[*parts, *suspect] += 1
            identity = json.dumps([*parts, *suspect, repeats[*parts, *suspect]])
            findings.append((identity, Record(row.kernel, row.spec, verdict.domain, verdict.configs_total, fault)))
    ids: Sequence[str | None]
    try:
        ids = context.store.keep(findings)
    except StoreError as error:
        ids, warnings = [None] * len(findings), [*warnings, str(error)]
    pairs = zip(assemble(judged, ids).results, rows, strict=True)
    results = []
    for result, row in pairs:
        module = context.sources[row.source]
        file = _relative(str(module.file), context) if isinstance(module, Module) else None
        results.append(replace(result, _file=file, _reference=row.reference, _options=row.options, _judged=row.judged))
    return Report(results=tuple(results)), list(dict.fromkeys(warnings))


def _place(source: Source, context: RunState) -> str:
    if isinstance(source, Module):
        return source.name
    if isinstance(source, Path | Script):
        return _relative(str(source if isinstance(source, Path) else source.path), context)
    code = getattr(source, "__code__", None)
    return _relative(code.co_filename, context) if code else ""


def _relative(file: str, context: RunState) -> str:
    """From the working directory, if it lies under it."""
    for path in Path(os.path.normpath(file)), Path(os.path.realpath(file)):
        if path.is_relative_to(context.store.directory):
            return str(path.relative_to(context.store.directory))
    return os.path.normpath(file)
