"""Closed forms of a float that a loop carries as s = a * s + b, with the roundings that the loop really makes.

After n steps, s is s_0 * W_0 + sum(k; b_k * W_k+1), where W_k is the product of the factors a from step k on. Each term
has passed through the step's roundings at most n times. W has a closed form if a is 1, or if a telescopes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple

from formalera.domains.floats.terms import bare, over_the_reals
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.reductions.reindex import Reduction, without_pinned
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.powers import TooLarge
from formalera.domains.terms import ONE, TRUE, ZERO, Term, TermOp, reals, select, substitute
from formalera.domains.terms.cases import is_masked
from formalera.domains.terms.core import replace, subterms, unbind
from formalera.domains.terms.ops import FloatOperation


class LinearStep(NamedTuple):
    """factor * s + addend, where `active`. Elsewhere s stays."""

    factor: Term
    addend: Term
    roundings: tuple[FloatOperation, ...] = ()  # Those that s passes through.
    active: Term = TRUE


def linear_step(step: Term, state: Term, has_state: Callable[[Term], bool]) -> LinearStep | None:
    def part(term: Term) -> LinearStep | None:
        if term is state or not has_state(term):
            return LinearStep(ONE, ZERO) if term is state else LinearStep(ZERO, term)
        if term.op is TermOp.SELECT and not has_state(test := term.args[0]):
            a, b = part(term.args[1]), part(term.args[2])
            if a is None or b is None:
                return None
            factor, addend = select(test, a.factor, b.factor), select(test, a.addend, b.addend)
            return LinearStep(factor, addend, a.roundings + b.roundings)
        if term.op is TermOp.SUM_OVER and (only := _one_lane(term)) is not None:
            return part(only)
        if term.op not in (TermOp.FLOAT, TermOp.ADD, TermOp.MULTIPLY, TermOp.NEGATIVE):
            return None
        (carrier, *more), others = [t for t in term.args if has_state(t)], [t for t in term.args if not has_state(t)]
        if more or (inner := part(carrier)) is None:
            return None
        if term.op is TermOp.FLOAT:
            return inner._replace(roundings=(*inner.roundings, term.operation))
        if term.op is TermOp.ADD:
            return inner._replace(addend=reals.add(inner.addend, others[0]))
        by = others[0] if others else -ONE
        addend = ZERO if inner.addend is ZERO else reals.multiply(inner.addend, by)
        return inner._replace(factor=reals.multiply(inner.factor, by), addend=addend)

    active = TRUE
    while step.op is TermOp.SELECT and state in step.args[1:] and not has_state(test := step.args[0]):
        active, step = (active & test, step.args[1]) if step.args[2] is state else (active & ~test, step.args[2])
    found = part(step)
    return found and found._replace(active=active)


def started(step: LinearStep, initial: Term, facts: Facts, counter: Term) -> tuple[LinearStep, Term]:
    """With the value that the first step builds on. A step that starts afresh there is a later one, from 0."""
    if not any(counter in t.free for t in subterms(step.factor, TermOp.ZERO, TermOp.NONNEGATIVE)):
        return step, initial
    is_afresh = step.active is TRUE and facts.simplify(substitute(step.factor, {counter: ZERO})) is ZERO
    if (is_afresh or initial is ZERO) and facts.assume(counter >= 1).simplify(step.factor) is ONE:
        return step._replace(factor=ONE), ZERO
    return step, initial


def _one_lane(total: Term) -> Term | None:
    """The only term of a sum, if it has just one."""
    variables, where, body = unbind(total)
    while is_masked(body) and body.args[2] is ZERO:
        where, body = where & body.args[0], body.args[1]
    r = without_pinned(Reduction(variables, where, body))
    return None if r.variables else select(r.where, r.body, ZERO)


def where_active(step: Term, active: Term) -> Term:
    """A step without the choices that `active` settles."""
    while step.op is TermOp.SELECT and active in (active & step.args[0], active & ~step.args[0]):
        step = step.args[1 if active is active & step.args[0] else 2]
    return step


class Companion(NamedTuple):
    """Another variable of the loop, whose closed form is known."""

    lanes: tuple[Term, ...]
    initial: Term
    current: Term
    next: Term

    def placements(self, lanes: Sequence[Term]) -> Iterator[dict[Term, Term]]:
        """The ways to broadcast it over a tile with these lanes. A lane's name ends with its extent."""
        for chosen in permutations(lanes, len(self.lanes)):
            if all(a.name.split(":")[1] == b.name.split(":")[1] for a, b in zip(self.lanes, chosen, strict=True)):
                yield dict(zip(self.lanes, chosen, strict=True))


class Moving(NamedTuple):
    """A companion as a factor sees it, before and after an active step."""

    position: int
    lanes: dict[Term, Term]
    before: Term
    after: Term


def telescoping(
    step: LinearStep, companions: Sequence[Companion], lanes: Sequence[Term], counter: Term
) -> list[Moving]:
    """The companions v for which the factor is g(v) / g(v'), if there are such. Its product is then of that form too.

    What is under an exponential must only grow, so that no single factor overflows.
    """
    inside, found = set(subterms(step.factor)), list[Moving]()
    for position, other in enumerate(companions):
        for names in other.placements(lanes):
            moved = [substitute(term, names) for term in (other.current, other.next)]
            after = where_active(moved[1], step.active)
            stays = step.active is TRUE or where_active(moved[1], ~step.active) is moved[0]
            if stays and after in inside:
                found.append(Moving(position, names, moved[0], after))
                break

    def factor(start: str, end: str) -> Term:
        names = {v.before: reals.opaque(f"{start}{v.position}") for v in found}
        return replace(step.factor, names | {v.after: reals.opaque(f"{end}{v.position}") for v in found})

    first = factor("x", "y")
    exponents = {t.name[1:] for e in subterms(first, TermOp.EXP, TermOp.FUNCTION) for t in subterms(e, TermOp.OPAQUE)}
    grows = all(_is_maximum(v) for v in found if str(v.position) in exponents)
    if not found or not grows or counter in first.free or TermOp.READ in first.ops:
        return []
    normal = Normaliser(ZERO, facts := Facts.of(TRUE))
    with suppress(TooLarge):
        sides = reals.multiply(first, factor("y", "z")), factor("x", "z")
        return found if normal.equal(facts, *map(over_the_reals, sides)) else []
    return []


def _is_maximum(v: Moving) -> bool:
    parts = v.before.args if v.before.op is TermOp.REAL_MAX else (v.before,)
    after = bare(v.after)
    return (
        v.after is after and after.op is TermOp.REAL_MAX and (v.before in after.args or set(parts) <= set(after.args))
    )


def as_in_factor(v: Moving, factor: Term) -> Term:
    """Its value after a step. One that the step divides by is written as a divisor too, so that the two cancel."""
    inverse = reals.power(v.after, -1)
    return reals.power(inverse, -1) if inverse in subterms(factor, TermOp.POWER) else v.after


def own_roundings(factor: Term, moving: Sequence[Moving]) -> list[FloatOperation]:
    """Those that each step makes in computing its factor."""
    hidden = replace(factor, {term: reals.opaque("companion") for v in moving for term in (v.before, v.after)})
    return [term.operation for term in subterms(hidden, TermOp.FLOAT)]


def repeated(value: Term, roundings: Sequence[FloatOperation], times: int) -> Term:
    for operation in roundings:
        value = reals.computed(value, operation._replace(repeats=max(operation.repeats, 1) * times))
    return value
