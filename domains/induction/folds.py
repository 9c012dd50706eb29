"""Reductions over some of a system's steps. Closed forms are built from them.

A *span* gives the value of any fold over one set of steps. For the proof, the set is named and no more:
then each fold is an atom, with just the sign and the emptiness that its steps imply.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from formalera.domains.induction.system import Iterations
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, integers, reals, scans, substitute, var
from formalera.domains.terms.core import fresh, unbind
from formalera.domains.terms.logic import FALSE, TRUE, all_of, any_of, exists, select, truth
from formalera.domains.values.definedness import extended


@dataclass(frozen=True, slots=True)
class Fold:
    """v = max(v, term), or v = scale * v + term, at each step."""

    kind: Literal["max", "sum"]
    term: Term
    present: Term  # Where this is false, `term` is -inf or 0.
    nonfinite: Term  # Where this is false, `term` and `scale` are otherwise finite.
    scale: Term = ONE
    least: Literal["any", "positive", "count"] = "any"  # What a present term is, if the scale is 1.


@dataclass(frozen=True, slots=True)
class Part:
    """A fold over some steps, from -inf or 0."""

    value: Term
    present: Term  # At one of those steps.
    scale: Term = ONE


Span = Callable[[Fold], Part]
_NEUTRAL = {"max": reals.MINUS_INFINITY, "sum": ZERO}


def support(term: Term) -> Term:
    """A condition outside which a defined term is 0."""
    match term.op:
        case TermOp.CONST:
            return truth(term.data != 0)
        case TermOp.SELECT if term.args[0].ops.isdisjoint({TermOp.COMPARE}):
            return select(term.args[0], support(term.args[1]), support(term.args[2]))
        case TermOp.ADD | TermOp.NEGATIVE | TermOp.ROUNDED:
            return any_of(map(support, term.args))
        case TermOp.MULTIPLY:
            return all_of(map(support, term.args))
        case TermOp.EXP:
            return ~extended(term.args[0]).minus
        case TermOp.SUM_OVER:
            variables, where, body = unbind(term)
            return exists(variables, where & support(body))
    return TRUE


def _part(value: Term, present: Term, scale: Term, nonfinite: Term) -> Part:
    scale = scale if scale is ONE else select(nonfinite, reals.NAN, scale)
    return Part(select(nonfinite, reals.NAN, value), present, scale)


def one_step(fold: Fold) -> Part:
    return _part(fold.term, fold.present, fold.scale, fold.nonfinite)


def somewhere(counter: Term, steps: Iterations, condition: Term) -> Term:
    (j,) = fresh(1, condition.free | steps.count.free)
    return exists([j], steps.contains(j) & substitute(condition, {counter: j}))


def over(counter: Term, steps: Iterations) -> Span:
    """With a scale, each term is multiplied by the scales of the steps after it."""

    def span(fold: Fold) -> Part:
        j, i = fresh(2, fold.term.free | fold.scale.free | steps.count.free)
        term, scale = substitute(fold.term, {counter: j}), substitute(fold.scale, {counter: i})
        value = (reals.max_over if fold.kind == "max" else reals.total)(
            [j], steps.contains(j), reals.multiply(term, scans.product([i], steps.contains(i) & (i > j), scale))
        )
        present, nonfinite = (somewhere(counter, steps, condition) for condition in (fold.present, fold.nonfinite))
        return _part(ZERO if term is ZERO else value, present, scans.product([i], steps.contains(i), scale), nonfinite)

    return span


class NamedSpan:
    """A span that stands for any set of steps, or for any but the empty one.

    Each fold is an atom, and a flag says whether a condition holds at one of the steps.
    """

    def __init__(self, name: str, facts: Facts, *, may_be_empty: bool) -> None:
        self._name, self._facts = name, facts
        self._numbers: dict[object, int] = {}
        self._known = {FALSE: FALSE} if may_be_empty else {FALSE: FALSE, TRUE: TRUE}
        self.flags: dict[Term, Term] = {}  # The variable that is 0 if a condition holds somewhere, and 1 if not.
        self.related = TRUE  # What implications between the conditions say of the flags.

    def _flag(self, condition: Term) -> Term:
        if condition not in self._known:
            holds, known = self._facts.assume(condition), self._known.items()
            weaker = [flag for other, flag in known if holds.proves(other)]
            stronger = [flag for other, flag in known if self._facts.assume(other).proves(condition)]
            variable = var(f"%{self._name}{len(self._known)}")
            flag = self._known[condition] = next((f for f in weaker if f in stronger), variable <= 0)
            if variable in flag.free:
                self.flags[variable] = condition
                implied = [variable >= v for f in weaker for v in f.free]
                self.related &= all_of(implied + [variable <= v for f in stronger for v in f.free])
        return self._known[condition]

    def _atom(self, key: object, sort: Sort = Sort.REAL) -> Term:
        return reals.opaque(f"{self._name}{self._numbers.setdefault(key, len(self._numbers))}", (), sort)

    def __call__(self, fold: Fold) -> Part:
        atom, present = self._atom(fold, Sort.INT if fold.least == "count" else Sort.REAL), self._flag(fold.present)
        value = reals.exp(atom) if fold.least == "positive" else atom
        value = integers.maximum(value, 1) if fold.least == "count" else value
        scale = ONE if fold.scale is ONE else self._atom(fold.scale)
        return _part(select(present, value, _NEUTRAL[fold.kind]), present, scale, self._flag(fold.nonfinite))

    @property
    def depends_on_order(self) -> bool:
        return any(isinstance(f, Fold) and f.scale is not ONE and f.term is not ZERO for f in self._numbers)


def joined(first: Span, then: Span) -> Span:
    def span(fold: Fold) -> Part:
        a, b = first(fold), then(fold)
        value = reals.maximum(a.value, b.value) if fold.kind == "max" else reals.add(scaled(a.value, b.scale), b.value)
        return Part(value, a.present | b.present, reals.multiply(a.scale, b.scale))

    return span


def scaled(value: Term, scale: Term) -> Term:
    """The product, for a finite scale."""
    return ZERO if value is ZERO else reals.multiply(value, scale)
