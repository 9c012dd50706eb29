"""A value and its position, carried together: a step keeps the pair with the greater value, or the lesser.

If ties always go to the lesser position, or always to the greater, that is a maximum of keys (see
`rules.positions`). Keeping the earlier of two counts as that, if positions only grow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from formalera.domains.induction.cells import Cell
from formalera.domains.induction.system import ClosedForm, Iterations, System
from formalera.domains.normal.equality.comparison import LemmaProver
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import positions
from formalera.domains.terms import TRUE, Sort, Term, TermOp, equal, integers, reals, substitute, var
from formalera.domains.terms.core import fresh, rebuild, replace, subterms
from formalera.domains.terms.logic import truth

_HOLDS = {"<": int.__lt__, "<=": int.__le__, "==": int.__eq__}
_CONNECTIVES = frozenset({TermOp.SELECT, TermOp.AND, TermOp.OR, TermOp.NOT, TermOp.NEGATIVE})
_Sign = Callable[[Term], Term]


@dataclass(frozen=True, slots=True)
class _Update:
    """Where `active`, the pair (`candidate`, `offered`) may replace the state."""

    value: Cell
    position: Cell
    candidate: Term
    active: Term
    offered: Term


def _decided(step: Term, held: Term, candidate: Term, order: int) -> Term:
    """`step`, given the sign of candidate - held. Neither is NaN, or else the closed form claims nothing."""
    ranks = {held: 0, candidate: order, reals.negative(held): 0, reals.negative(candidate): -order}
    signed = ({held, candidate}, {reals.negative(held), reals.negative(candidate)})

    def visit(t: Term) -> Term:
        if t in ranks or not (TermOp.COMPARE in t.ops or TermOp.REAL_MAX in t.ops) or t.op is TermOp.BOUNDED:
            return t
        if t.op in (TermOp.COMPARE, TermOp.REAL_MAX) and any(set(t.args) <= pair for pair in signed):
            a, b = t.args
            if t.op is TermOp.REAL_MAX:
                return max(a, b, key=ranks.__getitem__)
            return truth(_HOLDS[t.data[0]](ranks[a], ranks[b]))
        return rebuild(t, [visit(arg) for arg in t.args]) if t.op in _CONNECTIVES else t

    return visit(step)


def _offer(step: Term, held: Term) -> tuple[Term, Term]:
    """(c, b), where `step` may be select(c, b, held)."""
    if step.op is TermOp.SELECT and held in step.args[1:]:
        condition, a, b = step.args
        inner, offered = _offer(a if b is held else b, held)
        return (condition if b is held else ~condition) & inner, offered
    return TRUE, step


def _chooses_among(term: Term, options: Sequence[Term]) -> bool:
    return term in options or (term.op is TermOp.SELECT and all(_chooses_among(arm, options) for arm in term.args[1:]))


def _ties_go_to(system: System, c: _Update, tied: Term, facts: Facts) -> int | None:
    """-1 for the lesser position, 1 for the greater."""
    held, inside = c.position.state, facts.assume(c.active)
    if system.kind == "loop":
        j = var(f"{system.counter.data}.earlier")
        earlier = inside.assume(system.so_far.contains(j) & substitute(c.active, {system.counter: j}))
        empty = c.value.initial.op is TermOp.INFINITY
        for precedes in (Term.__le__, Term.__ge__):
            if earlier.proves(precedes(substitute(c.offered, {system.counter: j}), c.offered)) and (
                empty or inside.proves(precedes(c.position.initial, c.offered))
            ):
                inside = inside.assume(precedes(held, c.offered))
                break
    ends = {-1: integers.minimum(held, c.offered), 1: integers.maximum(held, c.offered)}
    return next((way for way, end in ends.items() if inside.proves(equal(tied, end))), None)


def _tie_rule(system: System, c: _Update, steps: dict[int, tuple[Term, Term]], facts: Facts) -> int | None:
    """How ties go, if `steps`, by whether the candidate is better, are those of such an update."""
    kept, inside, outside = (c.value.state, c.position.state), facts.assume(c.active), facts.assume(~c.active)
    (lost, tied, won) = (tuple(map(inside.simplify, steps[order])) for order in (-1, 0, 1))
    offer = (inside.simplify(c.candidate), inside.simplify(c.offered))
    idle = outside.is_empty() or all(tuple(map(outside.simplify, step)) == kept for step in steps.values())
    if idle and lost == kept and won == offer and _chooses_among(tied[0], (kept[0], offer[0])):
        return _ties_go_to(system, c, steps[0][1], facts)
    return None


def best_so_far(system: System, cells: Sequence[Cell], facts: Facts, lemmas: LemmaProver) -> ClosedForm | None:
    """The closed form of the first cell."""
    if sorted(cell.state.sort.value for cell in cells) != ["int", "real"]:
        return None
    position, value = sorted(cells, key=lambda cell: cell.state.sort.value)
    own = {position.state, position.right}
    value_step, position_step = (
        replace(step, {t: t.args[0] for t in subterms(step, TermOp.BOUNDED) if t.args[0] in own})
        for step in (value.next, position.next)
    )
    candidates = (t.args for t in subterms(position_step, TermOp.COMPARE) if value.state in t.args)
    candidate = next((side for sides in candidates for side in sides if side is not value.state), None)
    if candidate is None:
        return None
    decide = partial(_decided, held=value.state, candidate=candidate)
    for direction, sign in (1, lambda t: t), (-1, reals.negative):
        steps = {o * direction: (decide(value_step, order=o), decide(position_step, order=o)) for o in (-1, 0, 1)}
        update = _Update(value, position, candidate, *_offer(steps[1][1], position.state))
        offers = (update.candidate, update.active, update.offered)
        if {value.state, position.state}.isdisjoint(t for term in offers for t in subterms(term, TermOp.OPAQUE)):
            if system.kind != "loop" and offers != (value.right, TRUE, position.right):
                return None
            if TermOp.COMPARE not in update.active.ops and (way := _tie_rule(system, update, steps, facts)):
                offered = lemmas.with_keys(facts, update.offered if system.kind == "loop" else position.initial)
                return partial(_closed, system, update, offered, sign, way, cells[0] is position)
    return None


def _closed(
    system: System, c: _Update, offered: Term, sign: _Sign, way: int, of_position: bool, done: Iterations
) -> Term:
    candidate, start = sign(c.candidate), sign(c.value.initial)
    if system.kind != "loop":  # A combiner's elements are its "initial" values, and nothing comes before them.
        candidate, start = start, reals.MINUS_INFINITY
    ordered = (lambda t: t) if way > 0 else reals.negative

    def best(first: Term, each: Term) -> Term:
        (j,) = fresh(1, each.free | c.active.free | done.count.free)
        where, body = (substitute(t, {system.counter: j}) for t in (c.active, each))
        return reals.maximum(first, reals.max_over([j], done.contains(j) & where, body))

    greatest = best(start, candidate)
    if not of_position:
        return sign(greatest)
    first = start if start is reals.MINUS_INFINITY else positions.key(start, ordered(c.position.initial))
    place = (*system.scope, done.count, *c.position.state.args)
    anywhere = reals.opaque(f"{c.position.state.data} after", place, Sort.INT)
    return ordered(positions.position_from(best(first, positions.key(candidate, ordered(offered))), greatest, anywhere))
