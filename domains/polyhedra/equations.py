"""Equations as substitutions. isl knows that x == y, but to it x * N and y * N are two unrelated dimensions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from formalera.domains.terms import Term, TermOp, all_of, substitute
from formalera.domains.terms.core import is_size, ordered, replace, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials


def _solved(equation: Term, is_wanted: Callable[[Term], bool]) -> tuple[Term, Term] | None:
    """A wanted atom of the equation, and its value, which is free of it."""
    gap = equation.args[0]
    for atom, c in monomials(gap).items():
        if abs(c) == 1 and is_wanted(atom) and atom not in subterms(value := atom - gap * c, atom.op):
            return atom, value
    return None


def defined_sizes(known: Mapping[Term, Term], conditions: Iterable[Term]) -> Mapping[Term, Term]:
    """Adds each size that is a formula of others, such as C == (T + 63) // 64. No formula has a defined size."""
    for condition in conditions:
        if condition.op is TermOp.ZERO and len(condition.free) > 1 and all(map(is_size, condition.free)):
            equation = substitute(condition, known)
            if equation.op is TermOp.ZERO and (solved := _solved(equation, is_size)):
                new = dict([solved])
                known = {size: substitute(value, new) for size, value in known.items()} | new
    return known


def with_equal_factors_merged(condition: Term) -> Term:
    """An equivalent condition, in which no atom that a linear equation determines is a factor."""
    pending, used = list(conjuncts(condition)), list[Term]()
    while True:
        scaled = {atom for part in pending for product in subterms(part, TermOp.MONOMIAL) for atom in product.args}
        equations = (p for p in ordered(pending) if p.op is TermOp.ZERO)
        linear = (p for p in equations if all(m.op is not TermOp.MONOMIAL for m in monomials(p.args[0])))
        found = next(((p, solved) for p in linear if (solved := _solved(p, scaled.__contains__))), None)
        if found is None:
            return all_of([*used, *pending])
        equation, (atom, value) = found
        used.append(equation)
        pending = [replace(part, {atom: value}) for part in pending if part is not equation]
