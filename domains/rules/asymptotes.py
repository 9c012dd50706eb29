"""A branch that swaps a function for its asymptote, as in `where(x > 20, x, log(1 + exp(x)))`.

Far enough out the two differ by under 2^-24 of their value, so the branch only rounds the function to float32.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from formalera.domains.polyhedra import Facts
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import FALSE, ONE, TRUE, Term, TermOp, reals
from formalera.domains.terms.core import replace, subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.values.definedness import extended

ASYMPTOTE = "a function is swapped for its asymptote only where float32 cannot tell them apart"


@dataclass(frozen=True, slots=True)
class Tail:
    name: str
    function: Callable[[Term], Term]
    asymptote: Callable[[Term], Term]  # It is not 0.
    start: float  # The tail runs from here, away from 0.


def _softplus(u: Term) -> Term:
    return reals.log(reals.add(ONE, reals.exp(u)))


def _sigmoid(u: Term) -> Term:
    return reals.power(reals.add(ONE, reals.exp(reals.negative(u))), -1)


TAILS = (
    Tail("softplus(u) is u", _softplus, lambda u: u, 15),
    Tail("softplus(u) is exp(u)", _softplus, reals.exp, -17),
    Tail("sigmoid(u) is 1", _sigmoid, lambda u: ONE, 17),
    Tail("sigmoid(u) is exp(u)", _sigmoid, reals.exp, -17),
    Tail("tanh(u) is 1", reals.FUNCTIONS["tanh"], lambda u: ONE, 9),
    Tail("tanh(u) is -1", reals.FUNCTIONS["tanh"], lambda u: -ONE, -9),
)


def _threshold(test: Term) -> tuple[Term, float, bool] | None:
    """(u, c, whether the test holds above c), if it orders some u against a number."""
    if test.op is TermOp.NOT:
        found = _threshold(test.args[0])
        return found and (found[0], found[1], not found[2])
    if test.op is TermOp.COMPARE and test.data[0] != "==":
        for side, number in enumerate(test.args):
            if number.op in (TermOp.CONST, TermOp.LITERAL):
                return test.args[1 - side], float(evaluate(number, {})), side == 0
    return None


def _near_arm(tail: Tail, shared: set[float], prover: Prover, facts: Facts, choice: Term) -> Term | None:
    """The arm k * function(u), if the one beyond the threshold is k * asymptote(u).

    u is the very float that is tested. One that equals it only over the reals may lie on the other side.
    """
    found = _threshold(choice.args[0])
    if found is None or found[1] in shared or found[1] / tail.start < 1:
        return None
    tested, c, holds_above = found
    u, arms = reals.opaque("tested"), choice.args[1:] if holds_above == (c > 0) else choice.args[:0:-1]
    far, near = (replace(arm, {tested: u}) for arm in arms)
    if (extended(far).undefined | extended(far).infinite) is not FALSE:
        return None
    sides = reals.multiply(near, tail.asymptote(u)), reals.multiply(far, tail.function(u))
    return arms[1] if prover.equal(Facts.of(TRUE), *sides) else None


def asymptotes(formula: Term) -> tuple[Rule, ...]:
    """The rules skip a threshold that the formula also tests, since both sides then branch alike."""
    shared = {found[1] for test in subterms(formula, TermOp.COMPARE) if (found := _threshold(test))}
    needs = frozenset({TermOp.COMPARE, TermOp.EXP})
    rule = partial(Rule, op=TermOp.SELECT, assumption=ASYMPTOTE, phase=Phase.WRITTEN, needs=needs)
    return tuple(rule(f"beyond {t.start}, {t.name}", rewrite=partial(_near_arm, t, shared)) for t in TAILS)
