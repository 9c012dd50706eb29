"""Points of a condition, and its projection on some of its variables. Both feed reports, never proofs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import inf

import islpy as isl

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra.conjunction import has_large_constant
from formalera.domains.polyhedra.facts import Facts
from formalera.domains.polyhedra.relaxation import PARAM, eliminate, is_exact, name, within_budget
from formalera.domains.terms import Term, TermOp, all_of, any_of, const, equal, substitute, var
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import ordered, replace, rewritten, subterms
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.lookups import as_sum
from formalera.domains.terms.polynomials import add_up
from formalera.domains.theories.distinct import location_holds
from formalera.domains.theories.offsets import as_count, segment_holds

_SEARCHES = (TermOp.SEGMENT, TermOp.LOCATED)


def _next_choice(condition: Term, variables: Sequence[Term]) -> Term | None:
    """The variables in order, then the others, then loaded integers whose address is by now known."""
    for variable in (*variables, *ordered(condition.free)):
        if variable in condition.free:
            return variable
    return next((atom for atom in subterms(condition, TermOp.BOUNDED) if not atom.free), None)


def _is_dead_end(facts: Facts) -> bool:
    """Scaling a long product by large bounds is too slow to repeat. Intervals find nearly the same least sizes."""
    products = (p for part in facts.conditions if has_large_constant(part) for p in subterms(part, TermOp.MONOMIAL))
    return facts.is_evidently_empty() if any(sum(p.data) > 2 for p in products) else facts.is_empty()


def _bisect(facts: Facts, choice: Term, least: int, greatest: int) -> int:
    """The first bound that cannot be refuted."""
    while least < greatest:
        middle = min((least + greatest) // 2, 8 * abs(least) + 8)
        least, greatest = (middle + 1, greatest) if _is_dead_end(facts.assume(choice <= middle)) else (least, middle)
    return least


def _is_false(closed: Term) -> bool:
    """For what isl only approximates, such as a quantifier over a product."""
    try:
        return not evaluate(closed, {})
    except NotEvaluable:
        return False


def _complete(condition: Term, variables: Sequence[Term], failures: int) -> tuple[dict[Term, int] | None, int]:
    """A point if one was found, and how many dead ends that took, of the `failures` allowed."""
    facts = Facts.of(condition)
    pinned = {v: int(facts.box.bounds(v).lo) for v in facts.pinned}
    choice, spent = _next_choice(condition, variables), 0
    if pinned:
        rest, spent = _complete(substitute(condition, {v: const(n) for v, n in pinned.items()}), variables, failures)
        return None if rest is None else pinned | rest, spent
    if _is_dead_end(facts):
        return None, 0
    if choice is None:
        return None if facts.is_empty() or _is_false(condition) else {}, 0
    span, attempts = facts.bounds(choice), 0
    while not span.is_empty and spent < failures:
        value = int(min(0, span.hi) if span.lo == -inf else span.lo)
        if attempts == 2:
            value = _bisect(facts, choice, value, int(min(span.hi, 1 << 62)))
        # A choice gets only a share of the budget, so that one dead branch cannot use it all.
        rest, used = _complete(replace(condition, {choice: const(value)}), variables, (failures - spent) // 3 + 3)
        if rest is not None:
            return {choice: value, **rest}, spent + used
        spent, attempts = spent + used + 1, attempts + 1
        # After a run of dead ends, take longer strides: a larger witness is better than none.
        facts = facts.assume(choice >= max(value + 1, int(min(value + 2 ** max(0, attempts - 8), span.hi))))
        span = facts.bounds(choice)
    return None, spent


def _slices(condition: Term, variables: Sequence[Term]) -> Iterator[Term]:
    """The condition; then, if it multiplies variables, the edges of their box, along which isl is exact."""
    yield condition
    if TermOp.MONOMIAL not in condition.ops or (facts := Facts.of(condition)).is_evidently_empty():
        return
    spans = {v: facts.box.bounds(v) for v in variables if v in condition.free}
    for end in "lo", "hi":
        for free in spans if len(spans) > 1 else ():
            ends = {v: getattr(span, end) for v, span in spans.items() if v is not free}
            if all(abs(n) < inf for n in ends.values()):
                yield condition & all_of(equal(v, int(n)) for v, n in ends.items())


def _with_searches_named(condition: Term) -> Term:
    """Each becomes one more variable to choose. Under a binder, it is spelt out."""
    while found := [t for t in subterms(condition, *_SEARCHES) if not has_bound_variable(t)]:
        term = found[0]
        known = segment_holds(term) if term.op is TermOp.SEGMENT else location_holds(term) & (term >= 0)
        condition = replace(condition & known, {term: var(f"?found{term.key}")})
    return rewritten(rewritten(condition, TermOp.SEGMENT, as_count), TermOp.LOCATED, as_sum)


def smallest_point(condition: Term, variables: Sequence[Term]) -> dict[Term, int] | None:
    """The lexicographically least values that satisfy `condition`; None if none was found.

    Where a product defeats the search, they are the least only along one edge of their box.
    The point also has the other variables, and a value for each loaded integer that matters.
    Conditions on floats are taken to be satisfiable.
    """
    condition = condition if condition.ops.isdisjoint(_SEARCHES) else _with_searches_named(condition)
    points = (_complete(part, variables, LIMITS.dead_ends)[0] for part in _slices(condition, variables))
    point = next((found for found in points if found is not None), None)
    return None if point is None else dict.fromkeys(variables, 0) | point


def _affine(aff: isl.Aff | isl.Constraint, terms: Mapping[str, Term]) -> Term:
    """The numerator of an isl expression, as a term."""
    scale = aff.get_denominator_val() if isinstance(aff, isl.Aff) else isl.Val(1)
    parts = [const((aff.get_constant_val() * scale).to_python())]
    for kind in (PARAM, isl.dim_type.div):
        for position in range(aff.get_local_space().dim(kind)):
            c = (aff.get_coefficient_val(kind, position) * scale).to_python()
            if c and kind == PARAM:
                parts.append(terms[str(aff.get_local_space().get_dim_name(kind, position))] * c)
            elif c:
                ratio = aff.get_div(position)
                parts.append(_affine(ratio, terms) // ratio.get_denominator_val().to_python() * c)
    return add_up(parts)


def project(condition: Term, variables: Sequence[Term]) -> Term | None:
    """Exactly the values of `variables` at which `condition` has a point; None if isl cannot tell."""
    relaxation = Facts.of(condition).relaxation
    plain = (d for d in relaxation.dimensions if d.op in (TermOp.VAR, TermOp.MONOMIAL))
    terms = {name(d): d for d in plain if d.free <= set(variables)}
    hidden = [d for d in relaxation.dimensions if name(d) not in terms]
    nested = any(inner is not t for t in subterms(condition, TermOp.EXISTS) for inner in subterms(t, TermOp.EXISTS))
    if nested or not relaxation.complete or not all(is_exact(d) or d.op is TermOp.HOLDER for d in hidden):
        return None

    def read_back() -> Iterator[Term]:
        for piece in eliminate(relaxation, hidden).compute_divs().coalesce().get_basic_sets():
            forms = [(_affine(c, terms), c.is_equality()) for c in piece.get_constraints()]
            yield all_of(equal(form, 0) if is_zero else form >= 0 for form, is_zero in forms)

    return within_budget(lambda: any_of([*read_back()]))
