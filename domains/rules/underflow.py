"""A large negative number in place of -inf: its exponential is 0 in floats, if the declared ranges prove that."""

from __future__ import annotations

import math
from collections.abc import Mapping

from formalera.domains.polyhedra import Facts
from formalera.domains.rules.powers import is_vast
from formalera.domains.rules.rule import Phase, Prover, Rule
from formalera.domains.terms import ZERO, Term, TermOp
from formalera.domains.terms.cases import is_masked, number_of
from formalera.domains.terms.polynomials import factors, monomials
from formalera.domains.values.magnitudes import MAGNITUDES
from formalera.domains.values.term_values import TermValues

UNDERFLOW = "a large negative number stands for -inf: within the declared ranges, its weight underflows"
_GONE = 110  # exp(-110) is 0 in float32.


class Underflow:
    """Its `rules` drop exp(c) for a very negative constant c. That is right only if `is_justified` afterwards."""

    def __init__(self, ranges: Mapping[str, float]) -> None:
        """`ranges` bounds the magnitudes of the inputs that have a range."""
        self._ranges = ranges
        self._least_dropped, self._greatest_kept = math.inf, 0.0
        ops = (TermOp.EXP, TermOp.POWER)
        self.rules = tuple(Rule("a weight underflows", op, self._dropped, UNDERFLOW, Phase.NORMAL) for op in ops)

    @property
    def is_justified(self) -> bool:
        """Two weights exp(score - shift) are compared, so four kept exponents may offset a dropped one."""
        return math.isfinite(self._least_dropped) and self._least_dropped >= _GONE + 4 * self._greatest_kept

    def _dropped(self, prover: Prover, facts: Facts, form: Term) -> Term | None:
        if len(monomials(form)) != 1:
            return None
        magnitude, constant, moving = TermValues(MAGNITUDES, facts, self._ranges), 0.0, 0.0
        atoms = factors(*monomials(form)).items()
        for base, e in ((a.args[0], e) for a, e in atoms if a.op is TermOp.GROUP):  # As exp2 leaves them.
            constant += math.log(base.number) * e if base.op is TermOp.CONST and is_vast(base.number, e) else 0
        for m, e in ((a.args[0], e) for a, e in atoms if a.op is TermOp.EXP):
            if (value := number_of(m)) is not None:
                constant += value * e
            elif not any(map(is_masked, factors(m))):  # One with a mask comes by again, once for each side of it.
                moving += abs(float(e)) * magnitude(m)
        self._greatest_kept = max(self._greatest_kept, moving + (abs(constant) if constant > -_GONE else 0))
        if constant > -_GONE:
            return None
        self._least_dropped = min(self._least_dropped, -constant)
        return ZERO
