"""Concrete points of the facts. One that breaks a claim saves a search for a proof that cannot exist.

Samples only ever end a query early with "not proved", so no proof depends on them.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, combinations, product, starmap
from math import inf
from typing import Any

import numpy as np

from formalera.domains.polyhedra.box import Box
from formalera.domains.polyhedra.instances import denies_an_element
from formalera.domains.terms import ONE, ZERO, Term, TermOp, all_of, substitute
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import bound_variables, is_size, rewritten, subterms, unbind
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.terms.polynomials import monomials
from formalera.domains.theories.axioms import about_one, about_two
from formalera.domains.theories.distinct import location_holds
from formalera.domains.theories.offsets import in_its_segment

_DRAWN = (TermOp.BOUNDED, TermOp.COMPARE, TermOp.SEGMENT, TermOp.LOCATED)  # They get values as variables do.
_FAR = 1 << 40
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
        condition = _without_quantifiers(condition) if TermOp.EXISTS in condition.ops and self.has_point else condition
        if TermOp.EXISTS in condition.ops or not self.has_point:
            return Samples(has_point=False)
        values = dict(self.values)
        try:
            reads = [a for a in subterms(condition, *_DRAWN) if a not in values and not has_bound_variable(a)]
            reads, axioms = _with_axioms(reads, [atom for atom in values if atom.op is TermOp.BOUNDED])
            condition, pending = condition & axioms, [*reads]
            # Sizes come before the indices that they bound: the engine's names sort last.
            for variable in sorted(condition.free - values.keys(), key=lambda v: (not is_size(v), v.data)):
                pending = _read(pending, condition, box, values)
                step = _step(variable, condition)
                drawn = _draw(variable.data, *_limits(variable, condition, box, values), high=variable in high)
                values[variable] = -(-drawn // step) * step
            _read(pending, condition, box, values)
            kept = np.flatnonzero(np.broadcast_to(evaluate(condition, values), _COUNT))
        except (NotEvaluable, OverflowError):
            return Samples(has_point=False)
        # The samples that are left are repeated, so that the next variables are drawn as often.
        repeated = np.resize(kept, _COUNT)
        return Samples({term: column[repeated] for term, column in values.items()}, bool(kept.size))


def _with_axioms(atoms: list[Term], known: list[Term]) -> tuple[list[Term], Term]:
    """Also the ends of each segment, which is taken to hold its position."""
    held = all_of(in_its_segment(atom) for atom in atoms if atom.op is TermOp.SEGMENT)
    held &= all_of(location_holds(atom) for atom in atoms if atom.op is TermOp.LOCATED)
    atoms = [*dict.fromkeys([*atoms, *(a for a in subterms(held, TermOp.BOUNDED) if a not in known)])]
    new = [atom for atom in atoms if atom.op is TermOp.BOUNDED]
    pairs = chain(combinations(new, 2), product(known, new))
    return sorted(atoms, key=_nesting), all_of([held, *map(about_one, new), *starmap(about_two, pairs)])


def _last(atom: Term) -> Term:
    if atom.op is TermOp.COMPARE:
        return ONE
    sizes = atom.args[1].args[3:]
    return sizes[0] - 2 if atom.op is TermOp.SEGMENT else sizes[atom.data.dim] - 1


def _nesting(atom: Term) -> int:
    return sum(1 for _ in subterms(atom, *_DRAWN))


def _read(atoms: Sequence[Term], condition: Term, box: Box, values: dict[Term, Any]) -> list[Term]:
    """Draws those whose indices are drawn, and gives the others."""
    for atom in atoms:
        if atom.free <= values.keys() and atom.op is TermOp.BOUNDED:
            least, greatest = _limits(atom, condition, box, values)
            low, high = (evaluate(end, values) for end in atom.args[1:3])
            least = np.clip(np.maximum(least, -_FAR), low, high)
            values[atom] = _draw(str(atom.key), least, np.minimum(np.minimum(greatest, high), _FAR))
        elif atom.free <= values.keys():
            values[atom] = _draw(str(atom.key), 0, evaluate(_last(atom), values))
    return [atom for atom in atoms if atom not in values]


@lru_cache(maxsize=1 << 10)
def _without_quantifiers(condition: Term) -> Term:
    """What the caller promises of every element is left out: `instances` asks again, with those that are named."""
    parts = (part for part in conjuncts(condition) if not (denies_an_element(part) and all(map(is_size, part.free))))
    plain = conjuncts(rewritten(all_of(parts), TermOp.EXISTS, _at_least_point))
    # What holds at the origin holds somewhere.
    return all_of(
        substitute(p.args[0], dict.fromkeys(bound_variables(p), ZERO)) if p.op is TermOp.EXISTS else p for p in plain
    )


def _at_least_point(somewhere: Term) -> Term:
    """If a variable has one lower bound, and is otherwise only bounded above, its least value is as good as any."""
    variables, where, _ = unbind(somewhere)
    for variable in variables:
        slopes = {
            part: monomials(part.args[0]).get(variable, 0) if part.op is TermOp.NONNEGATIVE else 0
            for part in conjuncts(where)
            if variable in part.free
        }
        is_linear = all(c and variable not in (part.args[0] - variable * c).free for part, c in slopes.items())
        lower = [part for part, c in slopes.items() if c > 0]
        if is_linear and len(lower) == 1 and slopes[lower[0]] == 1:
            where = substitute(where, {variable: variable - lower[0].args[0]})
    return exists(variables, where)


def _step(variable: Term, condition: Term) -> int:
    """What the variable must be a multiple of."""
    zeros = (part.args[0] for part in conjuncts(condition) if part.op is TermOp.ZERO)
    divisors = (r.args[1] for r in zeros if r.op is TermOp.MOD and r.args[0] is variable)
    return max((d.data for d in divisors if d.op is TermOp.CONST), default=1)


def _limits(variable: Term, condition: Term, box: Box, values: Mapping[Term, Any]) -> tuple[Any, Any]:
    """The bounds that the variables drawn so far put on the next one."""
    span = box.bounds(variable)
    least, greatest = (0 if span.lo == -inf else span.lo), min(span.hi, _FAR)
    for part in conjuncts(condition):
        c = monomials(part.args[0]).get(variable) if part.op in (TermOp.NONNEGATIVE, TermOp.ZERO) else None
        if c and (rest := part.args[0] - variable * c).free <= values.keys():
            if not all(atom in values for atom in subterms(rest, *_DRAWN)):
                continue
            for scale, offset in ((c, value := evaluate(rest, values)), (-c, -value))[: 1 + (part.op is TermOp.ZERO)]:
                least = np.maximum(least, -(offset // scale)) if scale > 0 else least
                greatest = np.minimum(greatest, offset // -scale) if scale < 0 else greatest
    return least, greatest
