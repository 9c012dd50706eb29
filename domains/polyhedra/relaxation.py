"""Conditions as isl sets.

Every monomial and every condition that isl cannot read becomes a dimension of its own, tied to its
arguments by a definition. The set holds every true point and perhaps more, so emptiness is a proof.
All dimensions are isl parameters, which isl aligns by name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from math import inf
from typing import TypeVar

import islpy as isl

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.interval import EVERYTHING, Interval
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, const, equal, substitute
from formalera.domains.terms.core import bound_variables, is_size, node, subterms
from formalera.domains.terms.integers import floordiv, mod
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import factors, from_factors, monomials
from formalera.domains.theories.axioms import about_one, about_two
from formalera.domains.theories.distinct import location_holds
from formalera.domains.theories.offsets import segment_holds, segment_instances

T = TypeVar("T")
PARAM = isl.dim_type.param
_CONTEXT = isl.DEFAULT_CONTEXT
_RELATIONS = {  # Each as `sign * form - margin` that is 0, or at least 0.
    "= 0": (isl.Constraint.alloc_equality, 1, 0),
    ">= 0": (isl.Constraint.alloc_inequality, 1, 0),
    "<= 0": (isl.Constraint.alloc_inequality, -1, 0),
    "> 0": (isl.Constraint.alloc_inequality, 1, 1),
    "< 0": (isl.Constraint.alloc_inequality, -1, 1),
}


def name(dimension: Term) -> str:
    """Unique while the term lives. Whatever holds a set also holds the terms of its dimensions."""
    return f"t{id(dimension)}"


def linear_text(coefficients: Mapping[Term, Number]) -> str:
    return " + ".join(f"{c}" if m is ONE else f"{c}*{name(m)}" for m, c in coefficients.items() if c) or "0"


def parse(text: str, dimensions: Iterable[Term]) -> isl.Set:
    return isl.Set(f"[{', '.join(map(name, dimensions))}] -> {{ : {text} }}")


def within_budget(query: Callable[[], T]) -> T | None:
    """The answer of an isl query, or None if it takes too many operations."""
    check_deadline()
    _CONTEXT.reset_operations()
    _CONTEXT.set_max_operations(LIMITS.isl_operations)
    try:
        return query()
    except isl.Error:
        return None
    finally:
        _CONTEXT.set_max_operations(0)


@dataclass(frozen=True, slots=True)
class Relaxation:
    """A union of convex pieces, none known to be empty."""

    pieces: tuple[isl.Set, ...]
    dimensions: tuple[Term, ...] = ()
    complete: bool = True  # Whether no constraint was left out.

    def restricted(self, condition: Term) -> Relaxation:
        """The part where `condition` holds, with the definitions of the dimensions that it adds."""
        dimensions, parts = dict.fromkeys(self.dimensions), list(conjuncts(condition))
        constraints = []
        for part in parts:  # Grows as it is read.
            constraints.append(_encode(part))
            pending = list(constraints[-1].dimensions)
            for dimension in pending:
                if dimension not in dimensions:
                    if dimension.op is TermOp.BOUNDED:
                        axioms = about_one(dimension), *(about_two(other, dimension) for other in dimensions)
                        parts.extend(part for axiom in axioms for part in conjuncts(axiom))
                    dimensions[dimension] = None
                    parts.extend(conjuncts(definition(dimension)))
                    pending.extend(cofactors(dimension))
        return _intersect(Relaxation(self.pieces, tuple(dimensions), self.complete), constraints)


UNIVERSE = Relaxation((parse("", ()),))


def _intersect(start: Relaxation, constraints: Iterable[Relaxation]) -> Relaxation:
    def prune(pieces: Iterable[isl.Set]) -> list[isl.Set]:
        return [piece for piece in pieces if not within_budget(piece.is_empty)]

    pieces, complete, pruned = list(start.pieces), start.complete, True
    for constraint in sorted(constraints, key=lambda c: len(c.pieces)):
        branches = len(constraint.pieces) > 1
        if branches and not pruned:
            pieces, pruned = prune(pieces), True
        if len(pieces) * len(constraint.pieces) > LIMITS.disjuncts:
            complete = False
            continue
        pieces = [a.intersect(b) for a in pieces for b in constraint.pieces]
        complete &= constraint.complete
        pieces, pruned = (prune(pieces), True) if branches else (pieces, False)
    return Relaxation(tuple(pieces if pruned else prune(pieces)), start.dimensions, complete)


def _value(number: Number) -> isl.Val | int:
    return number if type(number) is int and abs(number) < 1 << 62 else isl.Val(str(number))


def _constraint(coefficients: Mapping[Term, Number], *relations: str) -> Relaxation:
    """Built by calls, which is four times as fast as parsing."""
    dimensions = tuple(m for m in coefficients if m is not ONE)
    space = isl.Space.params_alloc(_CONTEXT, len(dimensions))
    for position, dimension in enumerate(dimensions):
        space = space.set_dim_name(PARAM, position, name(dimension))
    pieces = []
    for allocate, sign, margin in map(_RELATIONS.__getitem__, relations):
        constraint = allocate(isl.LocalSpace.from_space(space))
        for position, dimension in enumerate(dimensions):
            constraint = constraint.set_coefficient_val(PARAM, position, _value(sign * coefficients[dimension]))
        constraint = constraint.set_constant_val(_value(sign * coefficients.get(ONE, 0) - margin))
        pieces.append(isl.Set.from_basic_set(isl.BasicSet.from_constraint(constraint)))
    return Relaxation(tuple(pieces), dimensions)


@lru_cache(maxsize=1 << 13)
def _encode(condition: Term) -> Relaxation:
    """The condition alone, without definitions."""
    inner = condition.args[0] if condition.args else condition
    match condition.op:
        case TermOp.TRUE | TermOp.FALSE:
            return UNIVERSE if condition is TRUE else Relaxation(())
        case TermOp.NONNEGATIVE:
            return _constraint(monomials(inner), ">= 0")
        case TermOp.ZERO:
            return _constraint(monomials(inner), "= 0")
        case TermOp.NOT if inner.op is TermOp.ZERO:
            return _constraint(monomials(inner.args[0]), "> 0", "< 0")
        case TermOp.REMAINDER:  # Spelt out here, since polynomial arithmetic would cancel it to 0 = 0.
            n, d = inner.args
            return _constraint({**monomials(d * node(TermOp.FLOORDIV, Sort.INT, (n, d)) - n), inner: 1}, "= 0")
        case TermOp.AND | TermOp.OR:
            parts = [_encode(part) for part in condition.args]
            dimensions = tuple({d: None for part in parts for d in part.dimensions})
            if condition.op is TermOp.AND:
                return _intersect(Relaxation(UNIVERSE.pieces, dimensions), parts)
            pieces = tuple(piece for part in parts for piece in part.pieces)
            return Relaxation(pieces, dimensions, all(part.complete for part in parts))
        case TermOp.EXISTS:  # It stands under no negation, so a witness may be named.
            return _encode(_instance(condition)[1])
        case TermOp.NOT if inner.op is TermOp.EXISTS:
            return _no_instance(inner)
        case TermOp.NOT:
            return _constraint({inner: 1}, "<= 0")
    return _constraint({condition: 1}, "> 0")


def _instance(exists: Term) -> tuple[frozenset[Term], Term]:
    witnesses = {v: node(TermOp.VAR, Sort.INT, data=f"?{id(exists)}{v.data}") for v in bound_variables(exists)}
    # The name is safe only while `exists` lives, so the instance holds on to it.
    holder = node(TermOp.HOLDER, Sort.BOOL, (exists,))
    return frozenset(witnesses.values()), substitute(exists.args[0], witnesses) & holder


def _no_instance(exists: Term) -> Relaxation:
    witnesses, body = _instance(exists)
    holder = node(TermOp.HOLDER, Sort.BOOL, (exists,))
    body = all_of(part for part in conjuncts(body) if part is not holder)
    # The other dimensions are defined where the complement is used. Their definitions would only multiply it.
    outer = tuple(d for d in _encode(body).dimensions if d.free.isdisjoint(witnesses))
    inside = Relaxation(UNIVERSE.pieces, outer).restricted(body)
    hidden = [d for d in inside.dimensions if d.free & witnesses]
    absent = _constraint({holder: 1}, "<= 0")
    outside = None
    if inside.complete and all(map(is_exact, hidden)):
        projection = eliminate(inside, hidden)
        outside = within_budget(lambda: tuple(map(isl.Set.from_basic_set, projection.complement().get_basic_sets())))
    if outside is not None:
        rest = Relaxation(outside, tuple(d for d in inside.dimensions if d not in hidden))
    else:  # What holds at no point does not hold at a chosen one.
        lemmas = [segment_holds(segment) & ~instance for segment, instance in segment_instances(exists)]
        origin = ~substitute(exists.args[0], dict.fromkeys(bound_variables(exists), ZERO))
        some = _encode(all_of(lemmas) if lemmas else origin)
        rest = Relaxation(some.pieces, some.dimensions, complete=False)
    return _intersect(Relaxation(absent.pieces, (holder, *rest.dimensions)), [rest])


def eliminate(relaxation: Relaxation, hidden: Iterable[Term]) -> isl.Set:
    """The exact projection of the integer points along the `hidden` dimensions."""
    nothing = isl.Set("{ : false }")
    result = reduce(isl.Set.union, relaxation.pieces, nothing)
    for dimension in hidden:
        position = result.find_dim_by_name(PARAM, name(dimension))
        if position >= 0:
            result = result.project_out(PARAM, position, 1)
    return result


def is_exact(dimension: Term) -> bool:
    """Whether its definition admits only its true value, given the values of its arguments."""
    if dimension.op in (TermOp.FLOORDIV, TermOp.MOD, TermOp.TRUNCDIV, TermOp.TRUNCMOD):
        divisor = dimension.args[1]
        return divisor.op is TermOp.CONST and divisor.data > 0
    return dimension.op in (TermOp.VAR, TermOp.MIN, TermOp.MAX, TermOp.SELECT)


def cofactors(dimension: Term) -> list[Term]:
    """For a product, each atom and what is left without it."""
    if dimension.op is not TermOp.MONOMIAL:
        return []
    exponents = factors(dimension)
    return [part for atom, e in exponents.items() for part in (atom, from_factors({**exponents, atom: e - 1}))]


@lru_cache(maxsize=1 << 12)
def definition(atom: Term) -> Term:
    """What is true of `atom` whatever its arguments are."""
    match atom.op, atom.args:
        case TermOp.FLOORDIV, (n, d):
            # a // b // d is a // (b * d).
            nested = n.op is TermOp.FLOORDIV and n.args[1].op is TermOp.CONST and n.args[1].data > 0
            flat = equal(atom, floordiv(n.args[0], n.args[1] * d)) if nested else TRUE
            return (d <= 0) | ((d * atom <= n) & (n < d * atom + d) & flat)
        case TermOp.MOD, _:
            return node(TermOp.REMAINDER, Sort.BOOL, (atom,))
        case TermOp.TRUNCDIV, (n, d):
            return (d <= 0) | ((n >= 0) & equal(atom, floordiv(n, d))) | ((n < 0) & equal(atom, -floordiv(-n, d)))
        case TermOp.TRUNCMOD, (n, d):
            return (d <= 0) | ((n >= 0) & equal(atom, mod(n, d))) | ((n < 0) & equal(atom, -mod(-n, d)))
        case TermOp.MIN, (a, b):
            return (equal(atom, a) & (a <= b)) | (equal(atom, b) & (b < a))
        case TermOp.MAX, (a, b):
            return (equal(atom, a) & (a >= b)) | (equal(atom, b) & (b > a))
        case TermOp.SELECT, (condition, a, b):
            return (condition & equal(atom, a)) | (~condition & equal(atom, b))
        case TermOp.BOUNDED, (_, least, greatest, *_):
            lemmas = map(definition, subterms(atom, TermOp.SEGMENT, TermOp.LOCATED))
            # A position in a segment has this range only where the segment has an element.
            may_be_empty = atom.data is None and (TermOp.READ in greatest.ops or not all(map(is_size, greatest.free)))
            within = (least <= atom) & (atom <= greatest)
            return (within | (greatest < least) if may_be_empty else within) & all_of(lemmas)
        case TermOp.LOCATED, _:
            return location_holds(atom)
        case TermOp.SEGMENT, _:
            return segment_holds(atom)
        case TermOp.WRAP, (value,):
            least, greatest = map(const, atom.data)
            # Its exact value, modulo 2^32, makes a lattice that isl can take minutes to search.
            outside = (value < least) | (value > greatest)
            held = (least <= atom) & (atom <= greatest) & (equal(atom, value) | outside)
            if atom.data[0]:
                return held
            # A negative number cast to unsigned, as in a range test, is off by one modulus.
            return held & (equal(atom, value + greatest + 1) | (value >= 0) | (value < -greatest - 1))
        case TermOp.BITWISE, (a, b):
            greatest = (atom <= a) & (atom <= b) if atom.data == "and" else atom <= a + b
            return (a < 0) | (b < 0) | ((atom >= 0) & greatest)
    return TRUE


def extremes(piece: isl.Set, dimension: Term) -> Interval:
    """The range of a dimension on a piece. An end is infinite where it is unbounded or too costly."""

    def optimise() -> Interval:
        objective = _objective(name(dimension))
        lo, hi = piece.min_val(objective), piece.max_val(objective)
        return Interval(lo.to_python() if lo.is_int() else -inf, hi.to_python() if hi.is_int() else inf)

    return within_budget(optimise) or EVERYTHING


@lru_cache(maxsize=1 << 10)
def _objective(dimension: str) -> isl.Aff:
    return isl.Aff(f"[{dimension}] -> {{ [({dimension})] }}")
