"""Products of variables, by one lemma: a linear fact stays true when scaled by something nonnegative.

Take an atom p with lo <= p <= hi, and the terms m for which m * p is a dimension. Project the set
onto those m. Each face sum(c * m) + k >= 0 of the shadow, times p - lo or hi - p, is again linear in
existing dimensions. So row < M gives row * N <= M * N - N, and q * N < M * N gives q < M, since the
opposite would scale to a contradiction.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import islpy as isl

from formalera.domains.polyhedra.relaxation import PARAM, Relaxation, linear_text, name, parse, within_budget
from formalera.domains.terms import ONE, Term
from formalera.domains.terms.core import Number
from formalera.domains.terms.polynomials import factors, from_factors

_Multiples = dict[Term, Term]  # m -> m * p


def _radices(dimensions: Sequence[Term]) -> dict[Term, _Multiples]:
    """The atoms that scale more terms come first: those are the sizes and strides."""
    table: dict[Term, _Multiples] = defaultdict(dict)
    for product in dimensions:
        if product.op == "product":
            exponents = factors(product)
            for atom, exponent in exponents.items():
                table[atom][from_factors({**exponents, atom: exponent - 1})] = product
    return dict(sorted(table.items(), key=lambda item: -len(item[1])))


def _faces(piece: isl.Set, kept: Sequence[Term]) -> Iterator[dict[Term, Number]]:
    """The nonnegative linear forms that bound the shadow of `piece` on the `kept` dimensions."""
    names: dict[str | int, Term] = {name(m): m for m in kept}
    shadow = piece.remove_divs().simple_hull()  # A piece is convex already.
    for position in reversed(range(shadow.dim(PARAM))):
        if shadow.get_dim_name(PARAM, position) not in names:
            shadow = shadow.remove_dims(PARAM, position, 1)
    for constraint in shadow.remove_divs().remove_redundancies().get_constraints():
        form = {names.get(key, ONE): c.to_python() for key, c in constraint.get_coefficients_by_name().items()}
        yield form
        if constraint.is_equality():
            yield {m: -c for m, c in form.items()}


def _rational_range(piece: isl.Set, radix: Term) -> tuple[int | None, int | None]:
    """Bounds on a dimension by elimination, which is far cheaper than integer optimisation."""
    ends: dict[bool, int] = {}

    def eliminate() -> bool:
        for face in _faces(piece, [radix]):
            if c := int(face.get(radix, 0)):
                k = int(face.get(ONE, 0))
                ends[c > 0] = -(k // c) if c > 0 else k // -c
        return True

    within_budget(eliminate)
    return ends.get(True), ends.get(False)


def _scaled(piece: isl.Set, radix: Term, multiples: Mapping[Term, Term]) -> isl.Set:
    least, greatest = _rational_range(piece, radix)
    lemmas = []

    def derive() -> bool:
        for face in _faces(piece, list(multiples)):
            for sign, end in ((1, least), (-1, greatest)):  # face * sign * (radix - end) >= 0
                if end is not None:
                    lemma: dict[Term, Number] = defaultdict(int)
                    for m, c in face.items():
                        lemma[radix if m is ONE else multiples[m]] += sign * c
                        lemma[m] -= sign * c * end
                    lemmas.append(f"{linear_text(lemma)} >= 0")
        return True

    within_budget(derive)
    return piece.intersect(parse(" and ".join(lemmas), dict.fromkeys([radix, *multiples, *multiples.values()])))


def _tighten(piece: isl.Set, dimensions: Sequence[Term]) -> isl.Set | None:
    """A tighter piece, or None if it has no true point."""
    radices = _radices(dimensions)
    degree = max(int(sum(factors(d).values())) for d in dimensions)
    for _ in range(degree):
        before = piece
        for radix, multiples in radices.items():
            piece = _scaled(piece, radix, multiples)
            if within_budget(piece.is_empty):
                return None
        if within_budget(partial(before.is_subset, piece)):
            break
    return piece


def _has_true_point(piece: isl.Set, dimensions: Sequence[Term]) -> bool:
    """Whether some point gives each product its real value: then no lemma could empty the piece.

    Fixes one atom after another at its least value. Only saves time; no proof depends on it.
    """
    radices = _radices(dimensions)
    open_products = {product for multiples in radices.values() for product in multiples.values()}
    for radix, multiples in radices.items():
        if open_products.isdisjoint(multiples.values()):
            continue
        value = _rational_range(piece, radix)[0]
        if value is None:
            return False
        exact = [f"{name(radix)} = {value}", *(f"{name(p)} = {value}*{name(m)}" for m, p in multiples.items())]
        piece = piece.intersect(parse(" and ".join(exact), dict.fromkeys([radix, *multiples, *multiples.values()])))
        open_products -= set(multiples.values())
        if within_budget(piece.is_empty):
            return False
    return True


def is_linear(relaxation: Relaxation) -> bool:
    return all(dimension.op != "product" for dimension in relaxation.dimensions)


def refutes(relaxation: Relaxation) -> bool:
    """Whether the relaxation is proved to have no true point."""
    pieces, dimensions = relaxation.pieces, relaxation.dimensions
    if is_linear(relaxation):
        return not pieces
    return all(not _has_true_point(p, dimensions) and _tighten(p, dimensions) is None for p in pieces)


def tightened(relaxation: Relaxation) -> Relaxation:
    if is_linear(relaxation):
        return relaxation
    pieces = (_tighten(piece, relaxation.dimensions) for piece in relaxation.pieces)
    return Relaxation(tuple(p for p in pieces if p is not None), relaxation.dimensions, relaxation.complete)
