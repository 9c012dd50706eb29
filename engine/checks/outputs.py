"""The tensors that a function returns: written, defined, of the right type, and equal to the spec."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.induction import compared
from formalera.domains.normal.equality.comparison import Comparison, OpenCase
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.orders import Choices
from formalera.domains.rules.sentinels import sentinels_in, without_sentinels
from formalera.domains.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Cause,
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
from formalera.domains.terms.cases import number_of
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.printing import show
from formalera.domains.values.definedness import divides_by_zero, taint
from formalera.engine.checks.approximations import aimed, approximated, assumption_of, has_cut_tail
from formalera.engine.checks.floats import input_of
from formalera.engine.checks.jumps import Jumps, input_ranges
from formalera.engine.checks.symptoms import AtSizes, ChangedByTrials, Element, UndefinedOutput, WrongValue
from formalera.engine.interpret.memory import NEVER_WRITTEN, Memory
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.obligations import Obligation, Undecided, unless_impossible, unmodelled_in
from formalera.engine.ir.plan import View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.ir.verdict import Code


def wrong_value(element: Element, formula: Term, suspect: Location | None, where: Term) -> Obligation:
    message, symptom = f"wrong value of {element.name}", WrongValue(element, formula)
    obligation = Obligation(Code.WRONG_VALUE, message, suspect, where, symptom, subject=element.name)
    return replace(obligation, about_values=True, indices=element.indices)


def never_written(element: Element, suspect: Location | None, where: Term) -> Obligation:
    message, symptom = f"part of {element.name} is never written", UndefinedOutput(element, unwritten=True)
    return Obligation(Code.UNWRITTEN_OUTPUT, message, suspect, where, symptom, subject=element.name)


def undefined(
    element: Element, suspect: Location | None, where: Term, what: str = "a value is undefined"
) -> Obligation:
    message, symptom = f"{what}, and that reaches {element.name}", UndefinedOutput(element, unwritten=False)
    return Obligation(Code.UNDEFINED_VALUE, message, suspect, where, symptom, subject=element.name)


def _stand_ins(term: Term) -> frozenset[float]:
    """The large numbers that stand where -inf might: in a choice, or times one."""
    users = (t for t in subterms(term, TermOp.SELECT, TermOp.MULTIPLY) if TermOp.SELECT in t.ops)
    numbers = (number_of(arg) for t in users if t.sort is Sort.REAL or t.op is TermOp.SELECT for arg in t.args[-2:])
    return frozenset(abs(n) for n in numbers if n is not None and 100 <= abs(n) < math.inf)


class OutputElement:
    """One returned tensor, at a generic element."""

    def __init__(self, facts: Facts, memory: Memory, view: View, name: str, suspect: Location | None) -> None:
        self.sizes, self.view, self.name, self.suspect = facts, view, name, suspect
        self.dtype, self.systems = memory.buffers[view.buffer].dtype, memory.systems
        self.indices = tuple(var(f"${name}.{dim}") for dim in range(len(view.sizes)))
        self.facts = facts.assume(within_box(self.indices, view.sizes))
        value = memory.read_view(self.facts, view, self.indices)
        self.value = select(value, ONE, ZERO) if value.sort is Sort.BOOL else value
        self.rules, self.buffers = memory.registry.trusted_rules, memory.buffers
        self.element = Element(name, view, self.indices)

    def _thresholds(self) -> tuple[float, ...]:
        """The constants that the kernel compares or pads with, and values on both sides of each."""
        sides = (side for t in subterms(self.value, TermOp.COMPARE, TermOp.REAL_MAX, TermOp.SELECT) for side in t.args)
        found = {
            float(evaluate(side, {})) for side in sides if side.op in (TermOp.CONST, TermOp.LITERAL) and side is not ONE
        }
        return tuple(c * scale for c in sorted(found - {0.0})[:8] for scale in (1, 1.02, 0.98, 2, -1, -2))

    def _caused_by(self, cause: Cause, where: Term) -> Obligation:
        if cause is NEVER_WRITTEN:
            return never_written(self.element, self.suspect, where)
        if cause.kind == reals.LEFT_OVER:
            symptom = ChangedByTrials(self.element, cause.serial[0])
            return Obligation(
                Code.AUTOTUNE_LEFTOVERS, cause.reason, cause.location, where, symptom, subject=cause.subject
            )
        if cause.kind not in (reals.UNINITIALISED, reals.UNDEFINED):  # It is not modelled.
            why = Undecided(cause.reason, cause.location)
            return replace(undefined(self.element, cause.location, where), why_open=why)
        code = Code.UNINITIALISED_READ if cause.kind == reals.UNINITIALISED else Code.UNDEFINED_VALUE
        subject = f"{cause.subject} {self.name}"
        return replace(undefined(self.element, cause.location, where, cause.reason), code=code, subject=subject)

    def check_defined(self, *, divisions: bool = False) -> Iterator[Obligation]:
        facts = self.facts
        if divisions and (bad := facts.simplify(divides_by_zero(self.value))) is not FALSE:
            message = f"an integer is divided by zero, and that reaches {self.name}"
            symptom = UndefinedOutput(self.element, unwritten=False)
            yield from unless_impossible(facts, bad, Code.DIVISION_BY_ZERO, message, self.suspect, symptom, self.name)
        causes = dict.fromkeys(t.data for t in subterms(self.value, TermOp.UNKNOWN))
        if len(causes) > LIMITS.separate_causes and facts.proves(~facts.simplify(taint(self.value))):
            return
        for cause in causes:
            bad = facts.simplify(taint(self.value, cause))
            if bad is not FALSE and not facts.proves(~bad):
                found = self._caused_by(cause, facts.condition & bad)
                yield replace(found, why_open=unmodelled_in(bad) or found.why_open, thresholds=self._thresholds())

    def check_type(self, output: SpecOutput) -> Iterator[Obligation]:
        name, sizes, code = self.name, self.view.sizes, Code.WRONG_OUTPUT_TYPE
        if self.dtype != output.dtype:
            message, symptom = f"wrong dtype of {name}", AtSizes(TRUE, f"{name} is {self.dtype}, not {output.dtype}")
            yield from unless_impossible(self.sizes, TRUE, code, message, self.suspect, symptom, f"dtype {name}")
        same_rank = len(output.sizes) == len(sizes)
        differs = any_of(~equal(a, b) for a, b in zip(output.sizes, sizes, strict=True)) if same_rank else TRUE
        expected = ", ".join(map(show, output.sizes))
        symptom = AtSizes(differs, f"{name} should have the shape ({expected}) and has", sizes)
        message = f"wrong shape of {name}"
        yield from unless_impossible(self.sizes, differs, code, message, self.suspect, symptom, f"shape {name}")

    def _ranges(self, claim: Claim) -> dict[str, float]:
        """In floats, an input with no declared range lies in the envelope."""
        floats = (t for t in self.buffers.values() if t.dtype.is_float and not t.infinities)
        return {t.name: input_of(t).span.largest for t in floats if t.contents or not claim.reals}

    def _holds_without_sentinels(self, comparison: Comparison, solved: Term, formula: Term, claim: Claim) -> bool:
        if sentinels_in(solved) <= sentinels_in(formula) or TermOp.PLACE in formula.ops:
            return False
        plain = without_sentinels(self.facts, solved, self._ranges(claim))
        return plain is not solved and not comparison.of(plain).open_cases()

    def _open_cases(self, comparison: Comparison, solved: Term, formula: Term, claim: Claim) -> list[OpenCase]:
        ranges, declared = self._ranges(claim), [t for t in self.buffers.values() if t.dtype.is_float and t.contents]
        comparison.note_nonnegative({t.name for t in declared if input_of(t).span.lo >= 0})
        may_vanish = ranges and TermOp.EXP in solved.ops and _stand_ins(solved) != _stand_ins(formula)
        if may_vanish and comparison.holds_after_underflow(ranges):
            return []
        cases = [] if self._holds_without_sentinels(comparison, solved, formula, claim) else comparison.open_cases()
        positive = {t.name for t in declared if input_of(t).span.lo > 0 and not t.infinities}
        return [] if cases and comparison.holds_if_positive(positive) else cases

    def check_value(self, output: SpecOutput, claim: Claim, choices: Choices) -> Iterator[Obligation | str]:
        """Yields the assumptions of its proof too. All the outputs of a call share their `choices`."""
        renamed = dict(zip(output.indices, self.indices, strict=True))
        formula, evaluated = (substitute(term, renamed) for term in (output.formula, output.evaluated))
        jumps = Jumps(self.facts, self.buffers, formula, in_floats=not claim.reals)
        formula = jumps.of_spec(formula)
        ranges = self._ranges(claim) if TermOp.PLACE in formula.ops else None
        compare = partial(compared, self.facts, self.systems, loaded=self.rules, choices=choices, ranges=ranges)
        solved, comparison = compare(self.value, formula, reread=jumps.of_kernel)
        rounded = (solved, formula) if jumps.matter_to(solved) and TermOp.UNKNOWN not in solved.ops else None
        symptom, written = WrongValue(self.element, evaluated, not claim.reals, rounded), comparison
        cases = None if has_cut_tail(solved, formula) else self._open_cases(comparison, solved, formula, claim)
        near = None if cases == [] else approximated(solved, formula, self.facts, self.buffers, self.dtype, claim)
        if near and near.pieces:
            cases, (solved, comparison) = None, compare(near.term, formula)
            yield assumption_of(near)
        cases = self._open_cases(comparison, solved, formula, claim) if cases is None else cases
        for case in cases or ([] if claim.reals else written.open_poles(input_ranges(self.buffers.values()))):
            value = Facts.of(case.condition).simplify(solved)
            why = unmodelled_in(value) or Undecided(
                f"{self.name} was neither proved equal to the spec nor seen to differ: {case.reason}",
                self.suspect,
            )
            obligation = replace(wrong_value(self.element, evaluated, self.suspect, case.condition), symptom=symptom)
            yield aimed(replace(obligation, why_open=why, thresholds=self._thresholds(), hint=case.hint), near)
        yield from comparison.assumptions()
