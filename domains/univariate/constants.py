"""A number that the kernel computes from floats, and the reference in Python, as in `1 - decay`."""

from __future__ import annotations

from collections.abc import Iterator

from formalera.domains.terms import Sort, Term, TermOp, reals
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.univariate.shapes import Arguments

_FURTHEST = 2.0**-12  # Relatively. Past this, the difference has cancelled too much of the literals.


def _constants(root: Term, arguments: Arguments) -> Iterator[Term]:
    """Outermost first."""
    return (t for t in reversed([*subterms(root)]) if not arguments(t) and t.sort is not Sort.BOOL)


def spec_constants(kernel: Term, spec: Term, arguments: Arguments) -> dict[Term, tuple[Term, float]]:
    """For a sum of the kernel's literals, the spec's constant that their rounding explains, and the relative gap."""
    sums = [t for t in _constants(kernel, arguments) if {TermOp.ADD, TermOp.LITERAL} <= t.ops and arguments.is_value(t)]
    known = [*_constants(spec, arguments)] if sums else []
    values = [(float(evaluate(term, {})), term) for term in known]
    values += [(1 / value, reals.power(term, -1)) for value, term in values if value]
    found: dict[Term, tuple[Term, float]] = {}
    for term in (term for term in sums if term not in known):
        held = {x: float(x.literal.dtype.round(x.literal.written)) for x in subterms(term, TermOp.LITERAL)}
        value = float(evaluate(term, held))
        moved = (evaluate(term, held | {x: c * (1 + x.literal.dtype.roundoff)}) for x, c in held.items())
        last = abs(value) * max(x.literal.dtype.roundoff for x in held)  # The rounding of the result.
        explained = last + sum(abs(other - value) for other in moved)
        near = [(abs(value / c - 1), other) for c, other in values if c and abs(value - c) <= explained]
        if near and explained <= 4 * _FURTHEST * abs(value):
            gap, other = min(near, key=lambda pair: pair[0])
            found |= {term: (other, gap)} if gap <= _FURTHEST else {}
    return found
