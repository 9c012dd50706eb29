"""The range of an index as a formula in the sizes. Bounds are guessed from the index and its mask, then proved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isfinite

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, Term, TermOp, const
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import add_up, factors, monomials, multiply_out

UP, DOWN = 1, -1
_GUESSED_FROM = 4  # Uses of one index. A guess is then proved for all of them.


@dataclass(frozen=True, slots=True)
class Use:
    """An index, at the points where it is used in one region and config."""

    facts: Facts
    where: Term
    index: Term


def _is_formula(term: Term, sizes: frozenset[Term]) -> bool:
    return term.free <= sizes and term.ops.isdisjoint({TermOp.READ, TermOp.UNKNOWN})


def _stated(use: Use, term: Term, side: int, sizes: frozenset[Term]) -> Iterator[Term]:
    """Bounds that the grid, a loop or a mask puts on this very term."""
    for part in conjuncts(use.where):
        if part.op is TermOp.NONNEGATIVE and _is_formula(bound := term + part.args[0] * side, sizes):
            yield bound


def _numeric(use: Use, term: Term, side: int) -> Term | None:
    is_linear = TermOp.MONOMIAL not in term.ops  # Otherwise isl is slow, and seldom does better than intervals.
    span = use.facts.bounds(term) if is_linear else use.facts.box.bounds(term)
    end = span.hi if side == UP else span.lo
    return const(int(end)) if isfinite(end) else None


def _guess(use: Use, term: Term, side: int, sizes: frozenset[Term]) -> Term | None:
    """The term with each variable at an end of its range, as if every factor were positive."""
    if _is_formula(term, sizes):
        return term
    if stated := sorted(_stated(use, term, side, sizes), key=lambda bound: not bound.free):
        return stated[0]
    match term.op:
        case TermOp.BOUNDED:
            return _guess(use, term.args[2 if side == UP else 1], side, sizes)
        case TermOp.MOD if _is_formula(term.args[1], sizes):
            return term.args[1] - 1 if side == UP else const(0)
        case TermOp.FLOORDIV if _is_formula(term.args[1], sizes):
            dividend = _guess(use, term.args[0], side, sizes)
            return None if dividend is None else dividend // term.args[1]
        case TermOp.POLYNOMIAL | TermOp.MONOMIAL:
            parts = []
            for monomial, c in monomials(term).items():
                atoms = [atom for atom, n in factors(monomial).items() for _ in range(int(n)) if atom is not ONE]
                ends = [_guess(use, atom, side if c > 0 else -side, sizes) for atom in atoms]
                if any(end is None for end in ends):
                    return None
                parts.append(multiply_out(end for end in ends if end is not None) * c)
            return add_up(parts)
    return _numeric(use, term, side)


def _tightest(
    domain: Facts, uses: Sequence[Use], side: int, best: Term | None, guesses: Sequence[Term | None]
) -> Term | None:
    for guess in dict.fromkeys(domain.simplify(guess) for guess in guesses if guess is not None):
        if best is not None and (
            domain.proves((guess - best) * side >= 0) or not domain.proves((best - guess) * side >= 0)
        ):
            continue
        if all(use.facts.proves((guess - use.index) * side >= 0) for use in uses):
            best = guess
    return best


def _may_be_a_number(domain: Facts, use: Use, side: int, best: Term) -> bool:
    """Whether a constant may be tighter. To ask that is far cheaper than to find the constant."""
    span = domain.bounds(best * side)
    return isfinite(span.lo) and use.facts.proves(use.index * side <= int(span.lo) - (span.lo == span.hi))


def bound(domain: Facts, uses: Sequence[Use], side: int, known: Term | None) -> Term | None:
    """The tightest bound found that holds for every use. `known` is one that is proved already."""
    sample = [*uses[: _GUESSED_FROM - 1], *uses[_GUESSED_FROM - 1 :][-1:]]
    best = _tightest(domain, uses, side, known, [_guess(use, use.index, side, domain.free) for use in sample])
    if best is None or any(_may_be_a_number(domain, use, side, best) for use in sample[:1]):
        best = _tightest(domain, uses, side, best, [_numeric(use, use.index, side) for use in sample])
    if best is None:
        ends = [_numeric(use, use.index, side) for use in uses]
        if all(end is not None for end in ends):
            return const(side * max(side * end.data for end in ends if end is not None))
    return best
