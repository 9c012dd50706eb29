"""Finds the functions that are marked `@formalera.chains`, and proves each from the verdicts on its kernels."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from formalera.api import run
from formalera.api.importer import Importer
from formalera.api.tasks import RunState, SourceUnit, TaskResult, unknown, warm_up
from formalera.engine.chains.calls import Contract, contracts_of
from formalera.engine.chains.proof import judge_chain
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.registry import BUILT_IN_ONLY
from formalera.engine.ir.verdict import Verdict
from formalera.frontends.host.chains import ChainCall, trace_chain
from formalera.frontends.standins.base.recording import line_at
from formalera.reports import bounds
from formalera.reports.findings import keep_findings
from formalera.reports.results import Result, result_of
from formalera.runtime.errors import UsageError
from formalera.runtime.pool import Pool, Progress
from formalera.runtime.workers import Fork
from formalera.specs import UnknownSpec
from formalera.specs.catalogue import library
from formalera.specs.catalogue.chains import ModelPart
from formalera.specs.notation.errors import SpecError
from formalera.targets.marks import ChainMark, chain_marks_of, marks_of
from formalera.targets.options import Options
from formalera.targets.sources import Function

_STEPS_PER_TIMEOUT = 256  # Of the model's program. Tracing a chain takes time for each.
_Found = list[tuple[str, ChainMark]]


@dataclass(frozen=True, slots=True)
class _Outcome:
    verdict: Verdict
    caches: bool = False
    keeps_state: bool = False
    splits: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ChainRow:
    result: Result
    mark: ChainMark | None  # None for a file that could not be imported.
    caches: bool  # Whether it takes a cache.
    keeps_state: bool  # In Python, outside that.
    splits: Mapping[str, bool]  # For one that decodes: by node, whether that is proved to continue a shorter run.

    def continues(self, first: ChainRow) -> bool:
        """Whether this decodes from the cache that `first` fills."""
        if not (self.mark and self.mark.decodes and first.mark and first.caches and not first.mark.decodes):
            return False
        ours, theirs = (
            (row.result._source, m.layers, m.numbered, m.grows) for row, m in ((self, self.mark), (first, first.mark))
        )
        return ours == theirs


def check_chains(
    name: str, files: Sequence[Path], kernels: Sequence[Result], options: Options, progress: Progress | None
) -> tuple[list[ChainRow], list[str]]:
    """The rows, and what went wrong with the store. `kernels` are the results for the nodes of this model."""
    shares = math.ceil(sum(1 for _ in library.model_named(name).steps()) / _STEPS_PER_TIMEOUT)
    options = replace(options, timeout=options.timeout and options.timeout * shares)
    importer, contracts = Importer(options.device_name), [*_contracts(kernels)]
    state = RunState([SourceUnit(file, None, options, BUILT_IN_ONLY, importer) for file in files], True, False)
    rows, jobs = list[ChainRow](), list[tuple[int, str, ChainMark]]()

    def row(number: int, function: str, mark: ChainMark | None, answer: TaskResult[_Outcome]) -> ChainRow:
        outcome = _Outcome(answer.value) if isinstance(answer.value, Verdict) else answer.value
        assert isinstance(outcome, _Outcome)
        verdict, place = run.located(outcome.verdict, str), run.place_of(files[number])
        spec = f"{name}:{mark.covers}" if mark else None
        result = replace(
            result_of(place, function, spec, verdict, answer.seconds, Claim(reals=True)), domain=verdict.domain
        )
        return ChainRow(result, mark, outcome.caches, outcome.keeps_state, outcome.splits)

    warm_up()
    with Pool(Fork(state), run.workers_for(options), progress) as pool:
        found = pool.map([run.task_for(state, _find, n, 0.0, name) for n in range(len(files))], "importing")
        for number, place in enumerate(map(run.place_of, files)):
            answer = run.received(found[number], state.units[number], place)
            if isinstance(answer.value, list):
                jobs += [(number, function, mark) for function, mark in answer.value]
            else:
                rows.append(row(number, place, None, answer))
        tasks = [run.task_for(state, _decide, number, 0.0, name, *job, contracts) for number, *job in jobs]
        for (number, function, mark), decided in zip(jobs, pool.map(tasks, "chaining"), strict=True):
            rows.append(row(number, function, mark, run.received(decided, state.units[number], function)))
    report, problems = keep_findings([row.result for row in rows], Path.cwd())
    return [replace(row, result=result) for row, result in zip(rows, report.results, strict=True)], problems


def _contracts(kernels: Sequence[Result]) -> Iterator[Contract]:
    for result in (result for result in kernels if result.level == "PROVED"):
        near = [f"{result.kernel}: {bounds.within(b.tolerance)}" for b in result.bounds[:1] if b.tolerance]
        for trace, signature, _ in result._judged:
            yield from contracts_of(trace, signature, library.load(str(result.spec)), [*result.assumptions, *near])


def _find(unit: SourceUnit, result: TaskResult[_Found], name: str) -> _Found:
    """Those that are marked for another model, or in another file, are left alone."""
    assert isinstance(unit.source, Path)
    module, model = unit.importer.module(unit.source), library.model_named(name)

    def is_ours(mark: ChainMark) -> bool:
        try:
            named = library.beside(f"{mark.model}:", Path(mark.file).parent).removesuffix(":")
            return mark.file == module.__file__ and library.model_named(named) is model
        except UnknownSpec as error:
            raise UsageError(str(error)) from None

    members = vars(module).items()
    return [(function, mark) for function, value in members for mark in chain_marks_of(value) if is_ours(mark)]


def _decide(
    unit: SourceUnit,
    result: TaskResult[_Outcome],
    name: str,
    attribute: str,
    mark: ChainMark,
    contracts: list[Contract],
) -> _Outcome:
    assert isinstance(unit.source, Path)
    load = partial(unit.importer.function, unit.source, attribute)
    code = getattr(inspect.unwrap(function := load()), "__code__", None)
    home, specs = code and line_at(code.co_filename, code.co_firstlineno), {c.spec.id: None for c in contracts}
    try:
        part = ModelPart(library.model_named(name), mark.layers, mark.numbered)
        takes = _parameters(function, [*part.inputs], mark)
        outcome = _Outcome(unknown(""), "cache" in takes, splits=part.splits() if mark.decodes else {})
        claim = part.claim([*specs], caches=outcome.caches, decodes=mark.decodes, grows=mark.grows, last=mark.last)
    except SpecError as error:
        raise UsageError(str(error)) from None
    except Unsupported as error:
        return replace(outcome, verdict=unknown(error.reason, home))
    call = ChainCall([*part.inputs], [*claim.cache], [*claim.weights], [*claim.kept], {"layers": mark.layers}, takes)
    trace, keeps_state = trace_chain(
        load, unit.importer.afresh, call, claim.signature, unit.importer.device, _is_kernel
    )
    return replace(outcome, verdict=judge_chain(trace, claim, contracts, home), keeps_state=keeps_state)


def _is_kernel(value: object) -> bool:
    return any(mark.spec for mark in marks_of(value))


def _parameters(function: Function, inputs: Sequence[str], mark: ChainMark) -> frozenset[str]:
    """Those that it is given, by name."""
    others = ["weights", "cache", "seen", *(["layers"] if mark.layers else [])]
    for name in (name for name in inputs if name in others):
        raise UsageError(f"the model's input `{name}` has a name that a chain uses for something else")
    formals = inspect.signature(function).parameters.values()
    takes = {p.name for p in formals if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)} & {*inputs, *others}
    needed = (p.name for p in formals if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    for name in (name for name in needed if name not in takes):
        raise UsageError(f"nothing supplies `{name}`; a chain is given, by name: {', '.join([*inputs, *others])}")
    for name in (name for name in [*inputs, *["cache"] * mark.decodes] if name not in takes):
        raise UsageError(f"it needs a parameter `{name}`")
    return frozenset(takes)
