"""Products of variables, by one lemma: the product of two nonnegative linear forms is nonnegative.

Take an atom p, and the terms m for which m * p is a dimension. Project the set onto p, and onto those
m. A face of one projection times a face of the other is again linear in existing dimensions. So
row < M gives row * N <= M * N - N, and q * N < M * N gives q < M, since the opposite would scale to a
contradiction. Two atoms that scale the same terms are also projected together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import combinations

import islpy as isl

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra.relaxation import PARAM, Relaxation, linear_text, name, parse, within_budget
from formalera.domains.terms import ONE, Term, TermOp
from formalera.domains.terms.polynomials import factors, from_factors, monomial_product

_Form = dict[Term, int]  # A nonnegative linear form.
_Pairing = tuple[tuple[Term, ...], tuple[Term, ...]]  # Each left term times each right one is a dimension.
_Choice = Callable[[_Form], _Form | None]  # Which faces to multiply.
_FEW_CONSTRAINTS = 16
_SMALL = 256  # isl slows down on large coefficients, and only overflow needs them.


@dataclass(slots=True)
class _Budget:
    """What one query may still spend on large eliminations, in pairs of constraints."""

    left: int = 30_000


@lru_cache(maxsize=256)
def _pairings(dimensions: tuple[Term, ...]) -> tuple[list[_Pairing], list[_Pairing]]:
    """Those of one atom, and those of two. Atoms that scale more terms come first: the sizes and strides."""
    table: dict[Term, list[Term]] = defaultdict(list)
    for product in reversed(dimensions):  # The claim's own come first.
        exponents = factors(product) if product.op is TermOp.MONOMIAL else {}
        for atom, exponent in exponents.items():
            table[atom].append(from_factors({**exponents, atom: exponent - 1}))
    single = sorted((((atom,), tuple(scaled)) for atom, scaled in table.items()), key=lambda pair: -len(pair[1]))
    shared = (((p, q), tuple(m for m in table[p] if m in table[q])) for p, q in combinations(table, 2))
    return list(single), [(atoms, scaled) for atoms, scaled in shared if len(scaled) > 1]


def _eliminated(projection: isl.BasicSet, position: int, budget: _Budget) -> isl.BasicSet:
    """Elimination pairs up the constraints on a dimension, and isl's own budget does not see it. Dropping is free."""
    check_deadline()
    if projection.n_constraint() > _FEW_CONSTRAINTS:
        without = projection.drop_constraints_involving_dims(PARAM, position, 1)
        involved = projection.n_constraint() - without.n_constraint()
        if involved > _FEW_CONSTRAINTS:
            budget.left -= involved**2
            projection = projection if involved <= LIMITS.projected_constraints and budget.left > 0 else without
    return projection.remove_dims(PARAM, position, 1)


def _faces(piece: isl.Set, kept: Sequence[Term], budget: _Budget) -> list[_Form]:
    """The forms that bound the rational projection of `piece` on the `kept` dimensions."""
    names: dict[object, Term] = {name(m): m for m in kept}
    found: list[_Form] = []

    def eliminate() -> None:
        projection = piece.remove_divs().simple_hull()  # A piece is convex already.
        for position in reversed(range(projection.dim(PARAM))):
            if projection.get_dim_name(PARAM, position) not in names:
                projection = _eliminated(projection, position, budget)
        for constraint in projection.remove_divs().remove_redundancies().get_constraints():
            form = {names.get(key, ONE): c.to_python() for key, c in constraint.get_coefficients_by_name().items()}
            found.extend([form, {m: -c for m, c in form.items()}] if constraint.is_equality() else [form])

    within_budget(eliminate)
    return found


def _relative(form: _Form) -> _Form | None:
    """Leaves out constant upper bounds too: most proofs hold for sizes of any magnitude."""
    return None if len(form) == 2 and form.get(ONE, 0) > 1 else _small(form)


def _small(form: _Form) -> _Form | None:
    """The form itself or a weaker one, with a small constant. A large lower bound still gives the sign."""
    constant = form.get(ONE, 0)
    return None if constant > _SMALL else form if constant >= -_SMALL else {**form, ONE: -1}


def _floors(form: _Form) -> _Form | None:
    """Like `_small`, but it keeps a quotient's lower bound: row // N >= 264 must give row >= 264 * N."""
    of_quotient = all(m is ONE or m.op is TermOp.FLOORDIV for m in form)
    return form if of_quotient and -LIMITS.lemma_coefficient <= form.get(ONE, 0) < 0 else _small(form)


def _lemmas(piece: isl.Set, pairing: _Pairing, choose: _Choice, budget: _Budget) -> Iterator[_Form]:
    def usable(kept: Sequence[Term]) -> list[_Form]:
        return list(filter(None, map(choose, _faces(piece, kept, budget))))

    left = [form for form in usable(pairing[0]) if all(atom in form for atom in pairing[0])]
    for b in usable(pairing[1]) if left else ():
        for a in left:
            lemma: _Form = defaultdict(int)
            for m, c in a.items():
                for n, d in b.items():
                    lemma[monomial_product(m, n)] += c * d
            if choose in (_small, dict) or max(map(abs, lemma.values())) <= LIMITS.lemma_coefficient:
                yield lemma


def _tighten(
    piece: isl.Set, pairings: Sequence[_Pairing], rounds: int, choose: _Choice, budget: _Budget
) -> isl.Set | None:
    """A tighter piece, or None if it has no true point."""
    for _ in range(rounds):
        before = piece
        for pairing in pairings:
            if budget.left <= 0:
                return piece
            lemmas = list(_lemmas(piece, pairing, choose, budget))
            used = {m: None for lemma in lemmas for m in lemma if m is not ONE}
            piece = piece.intersect(parse(" and ".join(f"{linear_text(lemma)} >= 0" for lemma in lemmas), used))
            if within_budget(piece.is_empty):
                return None
        if within_budget(partial(before.is_subset, piece)):
            break
    return piece


def refutes(relaxation: Relaxation, *, large: bool) -> bool:
    """Whether the relaxation is proved to have no true point. `large` also scales by large bounds."""
    single, double = _pairings(relaxation.dimensions)
    degree = max((int(sum(factors(d).values())) for d in relaxation.dimensions), default=1)

    stages: list[tuple[list[_Pairing], _Choice]] = [(single, _relative), (double, _relative), (single, _floors)]
    if large:
        stages = [(single, _small), (single, dict)]
    elif any(d.op is TermOp.WRAP for d in relaxation.dimensions):  # Its limits would meet the bounds on the sizes.
        del stages[1:]
    budget = _Budget()

    def refuted(piece: isl.Set | None) -> bool:
        for pairings, choose in stages:
            piece = None if piece is None else _tighten(piece, pairings, degree, choose, budget)
        return piece is None

    return all(map(refuted, relaxation.pieces))
