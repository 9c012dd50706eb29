"""Finds polynomials of the state whose change in one step does not depend on the state.

With E = exp(m), `E*l` is one for a rescaled sum; `n*mean` and `m2 + n*mean^2` are for a running variance.
That is a linear condition on the coefficients, solved here at random points. The result is only a guess.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import Sort, Term, TermOp, reals
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.polynomials import add_up, factors, monomials, multiply_out

_SAMPLES = 256
_TOLERANCE = 1e-9


@dataclass(frozen=True, slots=True)
class Invariant:
    """weight * feature + rest. The feature is a state atom, or the exponential of a multiple of one."""

    feature: Term
    weight: Term
    rest: Term

    @property
    def whole(self) -> Term:
        return self.weight * self.feature + self.rest


def atoms_in(term: Term, state: Mapping[Term, Any]) -> set[Term]:
    return {atom for atom in subterms(term, TermOp.OPAQUE) if atom in state}


class _Point:
    """Normal forms at random values of the state, and of every atom that is free of it."""

    def __init__(self, state: Mapping[Term, Any], data: dict[Term, Any], random: np.random.Generator) -> None:
        self.state, self.data, self.random = state, data, random

    def __call__(self, term: Term) -> Any:
        if term in self.state:
            return self.state[term]
        match term.op:
            case TermOp.POLYNOMIAL:
                return sum(self(m) * float(c) for m, c in monomials(term).items())
            case TermOp.MONOMIAL:
                return math.prod(self(atom) ** float(e) for atom, e in factors(term).items())
            case TermOp.GROUP:
                return self(term.args[0])
            case TermOp.EXP | TermOp.LOG:
                return getattr(np, term.op)(self(term.args[0]))
            case TermOp.SELECT:
                return np.where(*map(self, term.args))
            case TermOp.CONST | TermOp.PI:
                return float(evaluate(term, {}))
            case TermOp.MAX_OVER if not term.data[0]:  # One value, or none.
                return np.where(self(term.args[0]), self(term.args[1]), 0)
            case TermOp.EXISTS:  # A tile with no live lane is left to the proof.
                return np.True_
            case TermOp.AND | TermOp.OR:  # By its parts, which other masks may share.
                return self._condition(term)
            case TermOp.NOT:
                return ~self(term.args[0])
            case TermOp.REAL_MAX:
                return reduce(np.maximum, map(self, term.args))
        if atoms_in(term, self.state):  # Nothing is known of it but that it moves with the state.
            return self._draw(term) if term.sort is not Sort.BOOL else self._condition(term)
        if term.sort is Sort.BOOL and ~term in self.data:
            return ~self.data[~term]
        if term not in self.data:
            self.data[term] = self._draw(term)
        return self.data[term]

    def _condition(self, term: Term) -> Any:
        if term.op is TermOp.COMPARE:
            return (np.equal if term.data[0] == "==" else np.less)(*map(self, term.args))
        joins = {TermOp.AND: np.all, TermOp.OR: np.any}
        parts = np.broadcast_arrays(*map(self, term.args)) if term.op in joins else ()
        return joins[term.op](parts, axis=0) if parts else self._draw(term)

    def _draw(self, term: Term) -> Any:
        uniform = self.random.random(_SAMPLES)
        return uniform < 0.7 if term.sort is Sort.BOOL else 1 + uniform


class Invariants:
    def __init__(self, steps: Mapping[Term, Term], counter: Term) -> None:
        """`steps` has the next value of each state atom, as a normal form."""
        exponentials = (t for step in steps.values() for t in subterms(step, TermOp.EXP))
        self.features = {atom: atom for atom in steps}
        for t in exponentials:
            own = [atom for atom, e in factors(t.args[0]).items() if atom in steps and e == 1]
            if len(own) == 1 and set(subterms(t, TermOp.OPAQUE)) == set(own) and counter not in t.free:
                self.features[t] = own[0]
        for atom, step in steps.items():  # A logarithm is carried: its exponential may be what adds up.
            if TermOp.LOG in step.ops and list(self.features.values()).count(atom) == 1:
                self.features[reals.exp(atom)] = atom
        random, data = np.random.default_rng(0), dict[Term, Any]()
        self._moves = []
        with np.errstate(all="ignore"):
            for _ in range(2):
                before = _Point({atom: 1 + random.random(_SAMPLES) for atom in steps}, data, random)
                after = _Point({atom: before(step) for atom, step in steps.items()}, data, random)
                self._moves.append({feature: (before(feature), after(feature)) for feature in self.features})

    def _column(self, monomial: Sequence[Term]) -> tuple[Any, float]:
        """How the change of a monomial differs between two states, and the size of what was subtracted."""
        values = [math.prod(move[f][side] for f in monomial) for move in self._moves for side in (0, 1)]
        column = np.broadcast_to(values[1] - values[0] - values[3] + values[2], _SAMPLES)
        return column, float(np.linalg.norm(np.broadcast_to(values[0] + values[1], _SAMPLES)))

    def _monomials(self, atoms: Sequence[Term], degree: int) -> Iterator[tuple[Term, ...]]:
        usable = [feature for feature, atom in self.features.items() if atom in atoms]
        return (m for n in range(degree + 1) for m in combinations_with_replacement(usable, n))

    def find(self, atom: Term, given: Sequence[Term]) -> Invariant | None:
        """The simplest invariant that determines `atom` from the `given` ones."""
        with np.errstate(all="ignore"):
            kept, basis = list[tuple[Term, ...]](), np.zeros((_SAMPLES, 0))
            for monomial in list(self._monomials(given, LIMITS.invariant_degree))[1:]:
                column, size = self._column(monomial)
                if np.isfinite(size) and _solve(basis, column, size) is None:
                    kept, basis = [*kept, monomial], np.column_stack([basis, column])
            for weight in self._monomials(given, LIMITS.invariant_degree - 1):
                for feature in (f for f, own in self.features.items() if own is atom and (f is atom or not weight)):
                    solution = _solve(basis, *self._column((*weight, feature)))
                    if solution is not None:
                        shares = (Fraction(float(-c)).limit_denominator(1000) for c in solution)
                        rest = add_up(multiply_out(m) * c for m, c in zip(kept, shares, strict=True))
                        return Invariant(feature, multiply_out(weight), rest)
        return None


def _solve(basis: Any, column: Any, size: float) -> Any:
    """The coefficients of `column` in the basis, if it lies in its span."""
    if not np.isfinite(column).all():
        return None
    solution = np.linalg.lstsq(basis, column, rcond=None)[0]
    return solution if np.linalg.norm(basis @ solution - column) <= _TOLERANCE * size else None
