"""Products of variables, by one lemma: the product of two nonnegative linear forms is nonnegative.

Take an atom p, and the terms m for which m * p is a dimension. Project the set onto p, and onto those
m. A face of one projection times a face of the other is again linear in existing dimensions. So
row < M gives row * N <= M * N - N, and q * N < M * N gives q < M, since the opposite would scale to a
contradiction. Two atoms that scale the same terms are also projected together.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from math import inf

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
_NO_GROWTH = 4  # Eliminating a dimension from this many constraints leaves no more than there were.
_HUGE = re.compile(r"\d{20}")  # With coefficients past 64 bits, one elimination may take seconds.
_SMALL = 256  # isl slows down on large coefficients, and only overflow needs them.


@dataclass(slots=True)
class _Budget:
    """What one query may still spend on large eliminations, in pairs of constraints."""

    is_large: bool  # Whether it scales by large bounds.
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


def _projected(shadow: isl.BasicSet, kept: Iterable[Term], budget: _Budget, most: float = inf) -> isl.BasicSet:
    """Eliminates the other dimensions over the rationals, while one is in at `most` so many constraints.

    Elimination pairs up the constraints on a dimension, so the one with the fewest goes first. isl's own budget does
    not see that work. Dropping constraints is free.
    """
    wanted = set(map(name, kept))
    is_kept = [shadow.get_dim_name(PARAM, position) in wanted for position in range(shadow.dim(PARAM))]
    while positions := [position for position, stays in enumerate(is_kept) if not stays]:
        check_deadline()
        total, involved, position = shadow.n_constraint(), 0, positions[-1]
        if total > _FEW_CONSTRAINTS:
            involved = total + 1
            for other in reversed(positions):
                count = total - shadow.drop_constraints_involving_dims(PARAM, other, 1).n_constraint()
                involved, position = min((involved, position), (count, other))
                if count <= _NO_GROWTH:
                    break
        if involved > most:
            break
        if involved > _FEW_CONSTRAINTS:
            budget.left -= involved**2
            if involved > LIMITS.projected_constraints or budget.left <= 0:
                shadow = shadow.drop_constraints_involving_dims(PARAM, position, 1)
        if budget.is_large and _HUGE.search(str(shadow)):
            shadow = shadow.drop_constraints_involving_dims(PARAM, position, 1)
        shadow = shadow.remove_dims(PARAM, position, 1)
        del is_kept[position]
    return shadow


def _faces(shadow: isl.BasicSet, kept: Sequence[Term], budget: _Budget) -> list[_Form]:
    """The forms that bound the rational projection of `shadow` on the `kept` dimensions."""
    names: dict[object, Term] = {name(m): m for m in kept}
    found: list[_Form] = []

    def eliminate() -> None:
        for constraint in _projected(shadow, kept, budget).remove_divs().remove_redundancies().get_constraints():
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


def _met(a: isl.BasicSet, b: isl.BasicSet) -> isl.BasicSet:
    """Intersecting two `Set`s would search the result for an integer point, with no budget."""
    b = b.align_params(a.get_space())
    return a.align_params(b.get_space()).intersect(b)


class _Piece:
    """A convex set, as lemmas tighten it."""

    def __init__(self, points: isl.Set, scaled: Iterable[Term], budget: _Budget) -> None:
        self._points, self._budget = points.simple_hull(), budget
        # Lemmas have only the `scaled` dimensions, so the others are eliminated once for all.
        hull = points.remove_divs().simple_hull()
        shadow = within_budget(lambda: _projected(hull, scaled, budget, _FEW_CONSTRAINTS))
        self._shadow = hull if shadow is None else shadow
        self._faces: dict[tuple[Term, ...], list[_Form]] = {}  # Of the shadow as it is now.
        self._known: set[frozenset[tuple[Term, int]]] = set()

    def _usable(self, kept: tuple[Term, ...], choose: _Choice) -> list[_Form]:
        if kept not in self._faces:
            self._faces[kept] = _faces(self._shadow, kept, self._budget)
        return list(filter(None, map(choose, self._faces[kept])))

    def _new_lemmas(self, pairing: _Pairing, choose: _Choice) -> Iterator[_Form]:
        left = [form for form in self._usable(pairing[0], choose) if all(atom in form for atom in pairing[0])]
        for b in self._usable(pairing[1], choose) if left else ():
            for a in left:
                lemma: _Form = defaultdict(int)
                for m, c in a.items():
                    for n, d in b.items():
                        lemma[monomial_product(m, n)] += c * d
                is_small = choose in (_small, dict) or max(map(abs, lemma.values())) <= LIMITS.lemma_coefficient
                if is_small and (key := frozenset(lemma.items())) not in self._known:
                    self._known.add(key)
                    yield lemma

    def is_refuted(self, pairings: Sequence[_Pairing], rounds: int, choose: _Choice) -> bool:
        """Each lemma is tested over the rationals. The search for an integer point is far slower, and ends a round."""
        for _ in range(rounds):
            before = self._shadow
            for pairing in pairings:
                if self._budget.left <= 0:
                    return False
                if lemmas := list(self._new_lemmas(pairing, choose)):
                    used = {m: None for lemma in lemmas for m in lemma if m is not ONE}
                    cut = parse(" and ".join(f"{linear_text(lemma)} >= 0" for lemma in lemmas), used).simple_hull()
                    self._points, self._shadow = _met(self._points, cut), _met(self._shadow, cut).remove_redundancies()
                    self._faces.clear()
                    if self._shadow.plain_is_empty():
                        return True
            if before is self._shadow:
                break
            if within_budget(self._points.is_empty):
                return True
        return False


def refutes(relaxation: Relaxation, otherwise: Callable[[], bool], *, large: bool) -> bool:
    """Whether the relaxation is proved to have no true point. `large` also scales by large bounds.

    `otherwise` is another way to prove it. It is tried once the first stage has failed, as the rest are slower.
    """
    single, double = _pairings(relaxation.dimensions)
    degree = max((int(sum(factors(d).values())) for d in relaxation.dimensions), default=1)

    stages: list[tuple[list[_Pairing], _Choice]] = [(single, _relative), (double, _relative), (single, _floors)]
    if large:
        stages = [(single, _small), (single, dict)]
    elif any(d.op is TermOp.WRAP for d in relaxation.dimensions):  # Its limits would meet the bounds on the sizes.
        del stages[1:]
    budget = _Budget(large)

    scaled = [d for atoms, terms in single for d in (*atoms, *terms)]
    scaled += [d for d in relaxation.dimensions if d.op is TermOp.MONOMIAL]
    otherwise = cache(otherwise)
    for points in relaxation.pieces:
        piece = _Piece(points, scaled, budget)
        outcomes = (piece.is_refuted(pairings, degree, choose) for pairings, choose in stages)
        if not next(outcomes) and (otherwise() or not any(outcomes)):
            return otherwise()
    return True
