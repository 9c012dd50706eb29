"""Concrete points of the facts. One that breaks a claim saves a search for a proof that cannot exist.

Samples only ever end a query early with "not proved", so no proof depends on them.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations, starmap
from math import inf
from typing import Any

import numpy as np

from formalera.domains.polyhedra.box import Box
from formalera.domains.terms import Term, TermOp, all_of
from formalera.domains.terms.core import is_size, subterms
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials
from formalera.domains.theories.axioms import about_one, about_two

_COUNT = 512
_SPANS = np.array([1, 2, 3, 4, 4, 8, 40, 70, 300, 5000])  # A variable lies this close to its least value.


@lru_cache(maxsize=256)
def _fractions(seed: str) -> Any:
    """For each sample, a span and a fraction of it."""
    generator = np.random.default_rng(zlib.crc32(seed.encode()))
    return generator.choice(_SPANS, _COUNT), generator.random(_COUNT)


def _draw(seed: str, least: Any, greatest: Any, *, high: bool = False) -> Any:
    span, fraction = _fractions(seed)
    steps = (fraction * np.minimum(span, np.maximum(greatest - least, 0) + 1)).astype(np.int64)
    if high:
        return np.minimum(greatest, least + (1 << 31)) - steps
    return np.where(fraction * 64 % 1 < 0.15, np.minimum(greatest, least + (1 << 20)) - steps, least + steps)


@dataclass(frozen=True, slots=True)
class Samples:
    values: Mapping[Term, Any] = field(default_factory=dict)
    has_point: bool = True  # If so, every sample satisfies the facts.

    def restricted(self, condition: Term, box: Box, high: frozenset[Term] = frozenset()) -> Samples:
        """New variables are drawn near their least values, and those in `high` near their greatest."""
        if TermOp.EXISTS in condition.ops or not self.has_point:
            return Samples(has_point=False)
        values = dict(self.values)
        try:
            # Sizes come before the indices that they bound: the engine's names sort last.
            for variable in sorted(condition.free - values.keys(), key=lambda v: (not is_size(v), v.data)):
                step = _step(variable, condition)
                drawn = _draw(variable.data, *_limits(variable, condition, box, values), high=variable in high)
                values[variable] = -(-drawn // step) * step
            for atom in subterms(condition, TermOp.BOUNDED, TermOp.COMPARE):
                if atom not in values and atom.free <= values.keys():
                    ends = (evaluate(end, values) for end in atom.args[1:3]) if atom.op is TermOp.BOUNDED else (0, 1)
                    values[atom] = _draw(str(atom.key), *ends)
            loaded = [atom for atom in values if atom.op is TermOp.BOUNDED]
            axioms = all_of([*map(about_one, loaded), *starmap(about_two, combinations(loaded, 2))])
            kept = np.flatnonzero(np.broadcast_to(evaluate(condition & axioms, values), _COUNT))
        except (NotEvaluable, OverflowError):
            return Samples(has_point=False)
        # The samples that are left are repeated, so that the next variables are drawn as often.
        repeated = np.resize(kept, _COUNT)
        return Samples({term: column[repeated] for term, column in values.items()}, bool(kept.size))


def _step(variable: Term, condition: Term) -> int:
    """What the variable must be a multiple of."""
    zeros = (part.args[0] for part in conjuncts(condition) if part.op is TermOp.ZERO)
    divisors = (r.args[1] for r in zeros if r.op is TermOp.MOD and r.args[0] is variable)
    return max((d.data for d in divisors if d.op is TermOp.CONST), default=1)


def _limits(variable: Term, condition: Term, box: Box, values: Mapping[Term, Any]) -> tuple[Any, Any]:
    """The bounds that the variables drawn so far put on the next one."""
    span = box.bounds(variable)
    least, greatest = (0 if span.lo == -inf else span.lo), min(span.hi, 1 << 40)
    for part in conjuncts(condition):
        c = monomials(part.args[0]).get(variable) if part.op in (TermOp.NONNEGATIVE, TermOp.ZERO) else None
        if c and (rest := part.args[0] - variable * c).free <= values.keys() and TermOp.BOUNDED not in rest.ops:
            for scale, offset in ((c, value := evaluate(rest, values)), (-c, -value))[: 1 + (part.op is TermOp.ZERO)]:
                least = np.maximum(least, -(offset // scale)) if scale > 0 else least
                greatest = np.minimum(greatest, offset // -scale) if scale < 0 else greatest
    return least, greatest
