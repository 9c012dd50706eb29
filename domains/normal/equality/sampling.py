"""Values of a normal form at random points, with each reduction as an unknown of its own. They only guide a proof."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import BINDERS
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.polynomials import monomials
from formalera.domains.values.signs import NONNEGATIVE, signs

_SCALES = np.geomspace(0.1, 8, 24)


def _leaves(term: Term, seen: set[Term]) -> Iterator[Term]:
    if term not in seen:
        seen.add(term)
        if term.op in BINDERS or term.op in (TermOp.READ, TermOp.OPAQUE, TermOp.UNKNOWN, TermOp.VAR, TermOp.PREVIOUS):
            yield term
        else:
            yield from (leaf for arg in term.args for leaf in _leaves(arg, seen))


def fingerprint(term: Term, facts: Facts | None = None) -> Any:
    """With `facts`, an unknown that is never negative is not drawn so."""
    values = {}
    for leaf in _leaves(term, set()):
        drawn = np.random.default_rng(zlib.crc32(str(leaf.key).encode())).normal(size=len(_SCALES)) * _SCALES
        drawn = abs(drawn) if facts and leaf.sort is Sort.REAL and signs(facts, leaf) <= NONNEGATIVE else drawn
        values[leaf] = {Sort.REAL: drawn, Sort.INT: 1 + abs(drawn).astype(int), Sort.BOOL: drawn > 0}[leaf.sort]
    try:
        return np.broadcast_to(evaluate(term, values), _SCALES.shape)
    except (NotEvaluable, OverflowError):  # A huge weight on an integer does not fit numpy's.
        return np.full(_SCALES.shape, np.nan)


def is_seen_nonzero(facts: Facts, gap: Term, given: Term) -> bool:
    """Whether it is far from 0 at a point where `given` holds. Z3 knows no more of the unknowns, so it would fail."""
    parts = np.array([fingerprint(monomial, facts) * float(c) for monomial, c in monomials(gap).items()])
    with np.errstate(all="ignore"):
        size = abs(parts).sum(0)
        return bool(np.any((abs(parts.sum(0)) > 1e-3 * size) & (size > 1e-6) & (fingerprint(given, facts) == 1)))
