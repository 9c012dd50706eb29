"""The tensors that a function returns: written, defined, of the right type, and equal to the spec."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from formalera.domains.core.dtypes import F64
from formalera.domains.core.primitives import Location
from formalera.domains.induction import compared
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.asymptotes import asymptotes
from formalera.domains.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Sort,
    Term,
    TermOp,
    any_of,
    equal,
    reals,
    select,
    substitute,
    var,
    within_box,
)
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.printing import show
from formalera.domains.values.definedness import divides_by_zero, taint
from formalera.engine.checks.suspicion import Suspicion, Undecided, unless_impossible, unmodelled_in
from formalera.engine.interpret.memory import NEVER_WRITTEN, Memory
from formalera.engine.ir.plan import View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.ir.verdict import Code
from formalera.engine.refute.witnesses import blame as parting
from formalera.engine.refute.witnesses import confirm
from formalera.engine.refute.witnesses.calls import ConcreteCall, SeenFault
from formalera.engine.refute.witnesses.elements import Element


def wrong_value(
    element: Element, formula: Term, suspect: Location | None, condition: Term, doubt: Undecided
) -> Suspicion:
    witness = partial(confirm.wrong_value, element, formula)
    suspicion = Suspicion(Code.WRONG_VALUE, f"wrong value of {element.name}", suspect, condition, witness, doubt, True)
    return replace(suspicion, indices=element.indices, locate=partial(parting.from_spec, element, formula))


Blame = tuple[Code, str, Location | None, Callable[[ConcreteCall], SeenFault | None]]


def never_written(element: Element, suspect: Location | None) -> Blame:
    witness = partial(confirm.undefined_output, element, True)
    return Code.UNWRITTEN_OUTPUT, f"part of {element.name} is never written", suspect, witness


def undefined(
    element: Element, suspect: Location | None, what: str = "a value is undefined", code: Code = Code.UNDEFINED_VALUE
) -> Blame:
    witness = partial(confirm.undefined_output, element, False)
    return code, f"{what}, and that reaches {element.name}", suspect, witness


class OutputElement:
    """One returned tensor, at a generic element."""

    def __init__(self, facts: Facts, memory: Memory, view: View, name: str, suspect: Location | None) -> None:
        self.sizes, self.view, self.name, self.suspect = facts, view, name, suspect
        self.dtype, self.systems = memory.buffers[view.buffer].dtype, memory.systems
        declared = ((name, t.contents) for name, t in memory.buffers.items() if t.dtype.is_float)
        self.ranges = {name: max(abs(evaluate(end, {})) for end in (c.least, c.greatest)) for name, c in declared if c}
        self.indices = tuple(var(f"${name}.{dim}") for dim in range(len(view.sizes)))
        self.facts = facts.assume(within_box(self.indices, view.sizes))
        value = memory.read_view(self.facts, view, self.indices)
        self.value = select(value, ONE, ZERO) if value.sort is Sort.BOOL else value
        self.rules = memory.registry.trusted_rules
        self.element = Element(name, view, self.indices)

    def _thresholds(self) -> tuple[float, ...]:
        """The constants that the kernel compares or pads with, and values on both sides of each."""
        sides = (side for t in subterms(self.value, TermOp.COMPARE, TermOp.REAL_MAX, TermOp.SELECT) for side in t.args)
        found = {
            float(evaluate(side, {})) for side in sides if side.op in (TermOp.CONST, TermOp.LITERAL) and side is not ONE
        }
        return tuple(c * scale for c in sorted(found - {0.0})[:8] for scale in (1, 1.02, 0.98, 2, -1, -2))

    def _blame(self, cause: reals.Cause) -> Blame:
        if cause is NEVER_WRITTEN:
            return never_written(self.element, self.suspect)
        if cause.kind == reals.LEFT_OVER:
            witness = partial(confirm.spoilt_by_trials, self.element, cause.serial[0])
            return Code.AUTOTUNE_LEFTOVERS, cause.reason, cause.location, witness
        what = cause.reason if cause.kind in (reals.UNINITIALISED, reals.UNDEFINED) else "a value is undefined"
        code = Code.UNINITIALISED_READ if cause.kind == reals.UNINITIALISED else Code.UNDEFINED_VALUE
        return undefined(self.element, cause.location, what, code)

    def check_defined(self, *, divisions: bool = False) -> Iterator[Suspicion]:
        if divisions and (bad := self.facts.simplify(divides_by_zero(self.value))) is not FALSE:
            blame = undefined(self.element, self.suspect, "an integer is divided by zero", Code.DIVISION_BY_ZERO)
            yield from unless_impossible(self.facts, bad, *blame)
        for cause in dict.fromkeys(t.data for t in subterms(self.value, TermOp.UNKNOWN)):
            bad = self.facts.simplify(taint(self.value, cause))
            if bad is not FALSE and not self.facts.proves(~bad):
                code, message, location, witness = self._blame(cause)
                lost = cause.kind in (reals.UNMODELLED, reals.UNTRACKED)
                reason = cause.reason if lost else f"could neither rule out nor reproduce: {message}"
                doubt, condition = unmodelled_in(bad) or Undecided(reason, location), self.facts.condition & bad
                yield Suspicion(code, message, location, condition, witness, doubt, thresholds=self._thresholds())

    def check_type(self, output: SpecOutput) -> Iterator[Suspicion]:
        if self.dtype != output.dtype:
            witness = partial(confirm.observed, TRUE, f"{self.name} is {self.dtype}, not {output.dtype}", ())
            yield from unless_impossible(
                self.sizes, TRUE, Code.WRONG_OUTPUT_TYPE, f"wrong dtype of {self.name}", self.suspect, witness
            )
        same_rank = len(output.sizes) == len(self.view.sizes)
        differs = (
            any_of(~equal(a, b) for a, b in zip(output.sizes, self.view.sizes, strict=True)) if same_rank else TRUE
        )
        expected = ", ".join(map(show, output.sizes))
        witness = partial(
            confirm.observed, differs, f"{self.name} should have the shape ({expected}) and has", self.view.sizes
        )
        yield from unless_impossible(
            self.sizes, differs, Code.WRONG_OUTPUT_TYPE, f"wrong shape of {self.name}", self.suspect, witness
        )

    def check_value(self, output: SpecOutput) -> Iterator[Suspicion | str]:
        """Yields the assumptions of its proof too."""
        renamed = dict(zip(output.indices, self.indices, strict=True))
        formula, evaluated = (substitute(term, renamed) for term in (output.formula, output.evaluated))
        written = () if self.dtype == F64 else asymptotes(formula)
        solved, comparison = compared(self.facts, self.systems, self.value, formula, self.rules, written)
        vanished = bool(self.ranges) and comparison.holds_after_underflow(self.ranges)
        for case in [] if vanished else comparison.open_cases():
            value = Facts.of(case.condition).simplify(solved)
            doubt = unmodelled_in(value) or Undecided(
                f"{self.name} was neither proved equal to the spec nor seen to differ: {case.reason}",
                self.suspect,
            )
            suspicion = wrong_value(self.element, evaluated, self.suspect, case.condition, doubt)
            yield replace(suspicion, thresholds=self._thresholds(), hint=case.hint)
        yield from comparison.assumptions()
