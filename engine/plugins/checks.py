"""Runs the loaded checks, and puts what they yield in the engine's terms. One that raises leaves it undecided."""

from __future__ import annotations

import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from formalera.domains.core.errors import PluginError, blaming
from formalera.domains.core.primitives import Location, Register
from formalera.domains.terms import all_of
from formalera.domains.terms.printing import show
from formalera.domains.values.domain import Domain
from formalera.engine.checks.symptoms import Element, RejectedValue
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.product import Launch
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.obligations import Check, CheckResult, Obligation, Undecided
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.verdict import Code, Reading, Remark
from formalera.engine.plugins.dump import built_in_columns, readings
from formalera.engine.plugins.findings import Doubt, Note, Suspicion
from formalera.engine.plugins.subjects import Subject

Report = Callable[[Iterable[CheckResult | Reading]], object]
_NOT_THEIRS = (f"{Path(__file__).parents[2]}/", "<")
_LIBRARIES = tuple({f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")})


def raised_at(error: BaseException) -> Location | None:
    """The innermost line of the user's own code, or else of a library."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return Location(error.filename, error.lineno, (error.text or "").strip())
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THEIRS)]
    frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    return Location(frames[-1].filename, frames[-1].lineno or 0, frames[-1].line or "") if frames else None


def undecided_by(error: PluginError, registry: Registry) -> Undecided:
    if isinstance(cause := error.cause, Unsupported):
        return Undecided(f"{error.name}: {cause.reason}", cause.location, Code.PLUGIN)
    is_domain = any(domain.name == error.name for domain in registry.domains)
    return Undecided(f"the {'domain' if is_domain else 'plug-in'} {error}", raised_at(cause), Code.PLUGIN)


def check_loaded(analysis: Analysis, report: Report, *, dump: bool) -> None:
    registry = analysis.registry
    if not (registry.domains or registry.checks or dump):
        return

    @contextmanager
    def guard(name: str) -> Iterator[None]:
        try:
            with blaming(name):
                yield
        except PluginError as error:
            report([undecided_by(error, registry)])

    def run(check: Check[Subject]) -> None:
        for said in check.function(subject) or ():
            if isinstance(result := _translated(check.name, said, analysis, guard), Obligation):
                obligations.append(result)  # They are replayed outside the guard.
            else:
                report([result])

    def shown(domain: Domain[Any], launch: Launch, register: Register) -> str | None:
        with guard(domain.name):
            value = launch.value_of(domain, register)
            return None if domain.leq(domain.top, value) else str(domain.show(value))
        return None

    subject, obligations, solved = Subject(analysis), list[Obligation](), []
    for domain in registry.domains:
        with guard(domain.name):
            for launch in subject.launches:
                launch.values(domain)
            solved.append(domain)
            for function in domain.checks:
                run(Check(domain.name, function))
    for check in registry.checks:
        with guard(check.name):
            run(check)
    for stage, launch in subject._launches.items() if dump else ():
        columns = built_in_columns(launch)
        columns |= {domain.name: partial(shown, domain, launch) for domain in solved}
        line = analysis.stages[stage].step.location.line
        parts = f"launch at line {line}", analysis.label, show(analysis.facts.condition)
        report(readings(launch, "; ".join(part for part in parts if part not in ("", "true")), columns))
    report(obligations)


def _translated(name: str, said: object, analysis: Analysis, guard: Callable[[str], Any]) -> CheckResult:
    if isinstance(said, Note):
        return Remark(name, said.message, said.location)
    if isinstance(said, Doubt):
        return Undecided(f"{name}: {said.message}", said.location, Code.PLUGIN)
    if not isinstance(said, Suspicion):
        raise TypeError(f"a check may yield a Note, a Doubt or a Suspicion, not {said!r}")

    def is_wrong(value: float, expected: float | None) -> bool:
        with guard(name):
            return bool(said.wrong(value, expected))
        return False

    y, inputs = said.output, {(x.name, x.indices): value for x, value in said.inputs.items()}
    where = all_of([analysis.facts.condition, said.where, *(tensor.inside for tensor in (y, *said.inputs))])
    symptom = RejectedValue(Element(y.name, y._view, y.indices), y.expected, is_wrong, inputs)
    message, at = f"{name}: {said.message}", said.location or y.location
    return Obligation(Code.PLUGIN, message, at, where, symptom, about_values=True, indices=y.indices)
