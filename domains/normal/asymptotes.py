"""A branch that swaps a function for its asymptote, as in `where(x > 20, x, log(1 + exp(x)))`.

Far enough out the two differ by under 2^-24 of their value, so the branch only rounds the function to float32.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.literals import Literals
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Term, TermOp, reals
from formalera.domains.terms.core import replace, rewritten, subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.values.definedness import extended

ASYMPTOTE = "a function is swapped for its asymptote only where float32 cannot tell them apart"


@dataclass(frozen=True, slots=True)
class Tail:
    function: Callable[[Term], Term]
    asymptote: Callable[[Term], Term]  # It is not 0.
    start: float  # The tail runs from here, away from 0.


def _softplus(u: Term) -> Term:
    return reals.log(reals.add(ONE, reals.exp(u)))


def _sigmoid(u: Term) -> Term:
    return reals.power(reals.add(ONE, reals.exp(reals.negative(u))), -1)


TAILS = (
    Tail(_softplus, lambda u: u, 15),
    Tail(_softplus, reals.exp, -17),
    Tail(_sigmoid, lambda u: ONE, 17),
    Tail(_sigmoid, reals.exp, -17),
    Tail(reals.FUNCTIONS["tanh"], lambda u: ONE, 9),
    Tail(reals.FUNCTIONS["tanh"], lambda u: -ONE, -9),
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


def _is_tail(tail: Tail, tested: Term, near: Term, far: Term) -> bool:
    """Whether near = k * function(u) and far = k * asymptote(u), for some k.

    u is the very float that is tested. One that equals it only over the reals may lie on the other side.
    """
    u = reals.opaque("tested")
    near, far = (replace(arm, {tested: u}) for arm in (near, far))
    if (extended(far).undefined | extended(far).infinite) is not FALSE:
        return False
    gap = reals.subtract(reals.multiply(near, tail.asymptote(u)), reals.multiply(far, tail.function(u)))
    try:
        return powers.numerator(Normaliser(Literals(ZERO)).normalise(Facts.of(TRUE), extended(gap).real)) is ZERO
    except powers.TooLarge:
        return False


def without_asymptotes(term: Term, formula: Term) -> Term:
    """A threshold that the formula has too stays, since there the two branch alike."""
    if not {TermOp.COMPARE, TermOp.EXP} <= term.ops:
        return term
    shared = {found[1] for test in subterms(formula, TermOp.COMPARE) if (found := _threshold(test))}

    def smoothed(choice: Term) -> Term:
        found = _threshold(choice.args[0])
        if found is None or found[1] in shared:
            return choice
        u, c, holds_above = found
        far, near = choice.args[1:] if holds_above == (c > 0) else choice.args[:0:-1]
        beyond = (tail for tail in TAILS if c / tail.start >= 1)
        return near if any(_is_tail(tail, u, near, far) for tail in beyond) else choice

    return rewritten(term, TermOp.SELECT, smoothed) if any(map(_threshold, subterms(term, TermOp.COMPARE))) else term
