"""Reductions over some of a system's steps. Closed forms are built from them.

A *span* gives the value of any fold over one set of steps. For the proof, the set is named and no more:
then each fold is an atom, with just the sign and the emptiness that its steps imply.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from formalera.domains.induction.system import Iterations
from formalera.domains.normal.definedness import extended
from formalera.domains.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Sort,
    Term,
    all_of,
    any_of,
    equal,
    integers,
    reals,
    scans,
    select,
    substitute,
)
from formalera.domains.terms.core import fresh, unbind
from formalera.domains.terms.logic import exists, truth


@dataclass(frozen=True, slots=True)
class Fold:
    """v = max(v, term), or v = scale * v + term, at each step."""

    kind: Literal["max", "sum"]
    term: Term
    present: Term  # Where this is false, `term` is -inf or 0.
    spoilt: Term  # Where this is false, `term` and `scale` are otherwise finite.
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
        case "const":
            return truth(term.data != 0)
        case "select" if term.args[0].ops.isdisjoint({"compare"}):
            return select(term.args[0], support(term.args[1]), support(term.args[2]))
        case "add" | "negative" | "rounded":
            return any_of(map(support, term.args))
        case "multiply":
            return all_of(map(support, term.args))
        case "exp":
            return ~extended(term.args[0]).minus
        case "sum":
            variables, where, body = unbind(term)
            return exists(variables, where & support(body))
    return TRUE


def _part(value: Term, present: Term, scale: Term, spoilt: Term) -> Part:
    return Part(select(spoilt, reals.NAN, value), present, scale if scale is ONE else select(spoilt, reals.NAN, scale))


def one_step(fold: Fold) -> Part:
    return _part(fold.term, fold.present, fold.scale, fold.spoilt)


def _somewhere(counter: Term, steps: Iterations, condition: Term) -> Term:
    (j,) = fresh(1, condition.free | steps.count.free)
    return exists([j], steps.contains(j) & substitute(condition, {counter: j}))


def over(counter: Term, steps: Iterations) -> Span:
    """With a scale, each term is multiplied by the scales of the steps after it."""

    def span(fold: Fold) -> Part:
        j, i = fresh(2, fold.term.free | fold.scale.free | steps.count.free)
        term, scale = substitute(fold.term, {counter: j}), substitute(fold.scale, {counter: i})
        value = (reals.most if fold.kind == "max" else reals.total)(
            [j], steps.contains(j), reals.multiply(term, scans.product([i], steps.contains(i) & (i > j), scale))
        )
        present, spoilt = (_somewhere(counter, steps, condition) for condition in (fold.present, fold.spoilt))
        return _part(ZERO if term is ZERO else value, present, scans.product([i], steps.contains(i), scale), spoilt)

    return span


def _named(name: str, somewhere: Callable[[Term], Term]) -> Span:
    """Covers every set of steps on which `somewhere` says whether a condition holds at one of them."""
    numbers: dict[object, int] = {}

    def atom(key: object, sort: Sort = Sort.REAL) -> Term:
        return reals.opaque(f"{name}{numbers.setdefault(key, len(numbers))}", (), sort)

    def span(fold: Fold) -> Part:
        value = {
            "any": atom(fold),
            "positive": reals.exp(atom(fold)),
            "count": integers.maximum(atom(fold, Sort.INT), 1),
        }
        present, scale = somewhere(fold.present), ONE if fold.scale is ONE else atom(fold.scale)
        return _part(select(present, value[fold.least], _NEUTRAL[fold.kind]), present, scale, somewhere(fold.spoilt))

    return span


def prefix(counter: Term, steps: Iterations) -> Span:
    return _named("prefix", lambda condition: _somewhere(counter, steps, condition))


def any_set(name: str, standard: Callable[[Term], Term]) -> Span:
    """Any set but the empty one. `standard` gives one spelling to equivalent conditions on a step."""
    flags: dict[Term, Term] = {TRUE: TRUE, FALSE: FALSE}

    def somewhere(condition: Term) -> Term:
        return flags.setdefault(standard(condition), equal(reals.opaque(f"{name}?{len(flags)}", (), Sort.INT), 0))

    return _named(name, somewhere)


def joined(first: Span, then: Span) -> Span:
    def span(fold: Fold) -> Part:
        a, b = first(fold), then(fold)
        value = reals.maximum(a.value, b.value) if fold.kind == "max" else reals.add(scaled(a.value, b.scale), b.value)
        return Part(value, a.present | b.present, reals.multiply(a.scale, b.scale))

    return span


def scaled(value: Term, scale: Term) -> Term:
    """The product, for a finite scale."""
    return ZERO if value is ZERO else reals.multiply(value, scale)
