"""Closed forms of loop-carried variables.

A recurrence gives `next` in terms of `current`, a placeholder for the variable at the start of
iteration `counter`. Each solver in SOLVERS knows one kind, and answers None for the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from math import inf

from formalera.domains.floats.loops import (
    Companion,
    as_in_factor,
    linear_step,
    own_roundings,
    repeated,
    started,
    telescoping,
    where_active,
)
from formalera.domains.floats.recurrences.compensation import is_loss
from formalera.domains.induction import ClosedForm, Iterations
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Cause,
    Sort,
    Term,
    TermOp,
    equal,
    integers,
    reals,
    select,
    substitute,
)
from formalera.domains.terms.cases import is_masked
from formalera.domains.terms.core import fresh, replace, subterms
from formalera.domains.terms.logic import all_of, exists, truth
from formalera.domains.terms.polynomials import atoms


@dataclass(frozen=True, slots=True)
class Recurrence:
    sort: Sort
    initial: Term
    current: Term
    next: Term
    counter: Term
    cause: Cause  # Of the placeholder, in any lane.
    facts: Facts  # What holds in each iteration and lane.
    lanes: tuple[Term, ...] = ()
    solved: tuple[tuple[Companion, ClosedForm], ...] = ()  # The loop's other floats that have a closed form.

    def is_in(self, term: Term) -> bool:
        return any(t.data == self.cause for t in subterms(term, TermOp.UNKNOWN))

    def folded(self, fold: Callable[..., Term], increment: Term, iterations: Iterations) -> Term:
        (j,) = fresh(1, increment.free | iterations.count.free)
        return fold([j], iterations.contains(j), substitute(increment, {self.counter: j}))


def _increment(r: Recurrence, step: Term, current: Term, op: TermOp, neutral: Term) -> Term | None:
    """b, if `step` is op(current, b), perhaps in parts and under conditions, and b is free of the state."""
    if step is current:
        return neutral
    flipped = current.op is TermOp.NEGATIVE
    is_negated = flipped and step.op is TermOp.NEGATIVE and step.args[0].op in (TermOp.SELECT, TermOp.ROUNDED)
    if step.op is TermOp.ROUNDED or is_negated:
        inner = step if step.op is TermOp.ROUNDED else step.args[0]
        args = [a if a.sort is Sort.BOOL or inner is step else reals.negative(a) for a in inner.args]
        return _increment(r, select(*args) if inner.op is TermOp.SELECT else args[0], current, op, neutral)
    if step.op is TermOp.SELECT and step.args[0] is equal(r.counter, 0) and not r.is_in(step.args[1]):
        # The first iteration starts afresh, which is the same as adding to a neutral initial value.
        later = _increment(r, step.args[2], current, op, neutral) if r.initial is neutral and not flipped else None
        return None if later is None else select(step.args[0], step.args[1], later)
    if step.op is TermOp.SELECT and not r.is_in(step.args[0]):
        a, b = (_increment(r, arm, current, op, neutral) for arm in step.args[1:])
        return None if a is None or b is None else select(step.args[0], a, b)
    if step.op is op and len(step.args) == 2:
        for state, addend in (step.args, step.args[::-1]):
            if not r.is_in(addend) and (rest := _increment(r, state, current, op, neutral)) is not None:
                return addend if rest is neutral else _COMBINE[op](rest, addend)
    return None


_COMBINE: dict[TermOp, Callable[[Term, Term], Term]] = {
    TermOp.ADD: reals.add,
    TermOp.REAL_MAX: reals.maximum,
    TermOp.MAX: integers.maximum,
    TermOp.MIN: integers.minimum,
}


def _change(step: Term, current: Term) -> Term:
    if step.op is TermOp.SELECT and step is not current:
        return select(step.args[0], *(_change(arm, current) for arm in step.args[1:]))
    return step - current


def integer_sum(r: Recurrence) -> ClosedForm | None:
    """v += b. With b the same in every iteration, as for pointers, v is affine in the counter."""
    if r.sort is not Sort.INT or r.is_in(increment := _change(r.next, r.current)):
        return None
    if r.counter not in increment.free:
        return lambda done: r.initial + done.count * increment
    return lambda done: r.initial + r.folded(partial(reals.total, sort=Sort.INT), increment, done)


def integer_extreme(r: Recurrence) -> ClosedForm | None:
    """v = max(v, b(k)), or min. The placeholder stands for the machine value, and has its limits."""
    if r.sort is not Sort.INT or r.current.op is not TermOp.BOUNDED:
        return None
    least, greatest = r.current.args[1:]
    start = integers.wrap(r.initial, (least.data, greatest.data))
    for op, neutral, fold in (TermOp.MAX, least, reals.max_over), (TermOp.MIN, greatest, reals.min_over):
        b = _increment(r, r.next, r.current, op, neutral)
        if b is not None and r.facts.proves((b >= least) & (b <= greatest)):  # Else a step's cast may wrap it.
            over = partial(r.folded, partial(fold, sort=Sort.INT), b)
            return lambda done: select(done.count > 0, _COMBINE[op](start, over(done)), start)
    return None


def capped_sum(r: Recurrence) -> ClosedForm | None:
    """v = min(v + b, c), as for the end of a block. That is read off with no wraps, and then proved with them."""
    if r.sort is not Sort.INT or r.current.op is not TermOp.BOUNDED or TermOp.MIN not in r.next.ops:
        return None
    before = Facts.of(all_of(fact for fact in r.facts.conditions if r.counter not in fact.free))  # It may not run.
    step, (least, greatest) = integers.unwrapped(r.next), r.current.args[1:]
    for cap in (atom for atom in atoms(step) if atom.op is TermOp.MIN):
        for moved, c in permutations(replace(step, {cap: arm}) for arm in cap.args):
            b = moved - r.current
            if not any(r.is_in(t) or r.counter in t.free for t in (b, c)) and before.proves(r.initial <= c):
                now, then = (integers.minimum(r.initial + k * b, c) for k in (r.counter, r.counter + 1))
                if r.facts.proves((now >= least) & (now <= greatest) & equal(replace(r.next, {r.current: now}), then)):
                    return lambda done: substitute(now, {r.counter: done.count})
    return None


def real_sum(r: Recurrence) -> ClosedForm | None:
    """a = a + b(k)."""
    increment = _increment(r, r.next, r.current, TermOp.ADD, ZERO) if r.sort is Sort.REAL else None
    return None if increment is None else lambda done: reals.add(r.initial, r.folded(reals.total, increment, done))


def real_extreme(r: Recurrence) -> ClosedForm | None:
    """a = max(a, b(k)); or min, which is the maximum of the negatives."""
    for sign in (lambda t: t, reals.negative) if r.sort is Sort.REAL else ():
        b = _increment(r, sign(r.next), sign(r.current), TermOp.REAL_MAX, reals.MINUS_INFINITY)
        if b is not None:
            return lambda done: sign(reals.maximum(sign(r.initial), r.folded(reals.max_over, b, done)))
    return None


def without_guard(step: Term, current: Term, initial: Term, counter: Term) -> Term:
    """m = max(m, b), or a number c if that is -inf. After one step m is not -inf, so only the first can take c."""
    if step.op is not TermOp.SELECT or (test := step.args[0]).op is not TermOp.COMPARE:
        return step
    (relation, on_machine), none = test.comparison, reals.MINUS_INFINITY
    top, c = step.args[1:] if relation == "<" else step.args[:0:-1]
    is_guard = (relation, *test.args) in (("<", none, top), ("==", none, top), ("==", top, none))
    if not (is_guard and top.op is TermOp.REAL_MAX and current in top.args and c.op in (TermOp.CONST, TermOp.LITERAL)):
        return step
    b = reals.maximum(*(arg for arg in top.args if arg is not current))
    is_empty = reals.compare("==", reals.maximum(initial, b), none, on_machine=on_machine)
    return reals.maximum(current, reals.maximum(b, select(equal(counter, 0), select(is_empty, c, none), none)))


def last_value(r: Recurrence) -> ClosedForm | None:
    """v = b(k), as when an iteration prefetches for the next."""
    if r.is_in(r.next):
        return None
    # The prologue may be iteration -1 of a pipeline. The range of a reduction was found for the others only.
    ranged = any(r.counter in t.free and t.args[0].op is not TermOp.READ for t in subterms(r.next, TermOp.BOUNDED))
    if not ranged and substitute(r.next, {r.counter: -ONE}) is r.initial:
        return lambda done: substitute(r.next, {r.counter: done.count - 1})
    return lambda done: select(equal(done.count, 0), r.initial, substitute(r.next, {r.counter: done.count - 1}))


def _overwritten(r: Recurrence, step: Term) -> tuple[Term, set[Term]]:
    """When the step does not keep the variable, and what it may then put there."""
    if step is r.current:
        return FALSE, set()
    if step.op is not TermOp.SELECT or r.is_in(step.args[0]):
        return TRUE, {step}
    (a, first), (b, second) = (_overwritten(r, arm) for arm in step.args[1:])
    return select(step.args[0], a, b), first | second


def latch(r: Recurrence) -> ClosedForm | None:
    """v = b if c(k) else v, for one b: a flag that is set once something is found."""
    if r.sort is Sort.BOOL:  # v | c(k), or v & ~c(k).
        stays, rises = (replace(r.next, {r.current: truth(was), ~r.current: truth(not was)}) for was in (True, False))
        sets, values = (rises, {TRUE}) if stays is TRUE else (~stays, {FALSE}) if rises is FALSE else (TRUE, set())
    else:
        sets, values = _overwritten(r, r.next)
    if len(values) != 1 or r.counter in (value := values.pop()).free or r.is_in(value) or r.is_in(sets):
        return None
    if r.sort is not Sort.BOOL and not sets.ops.isdisjoint((TermOp.COMPARE, TermOp.FLOAT)):  # Induction has those.
        return None
    return lambda done: select(r.folded(lambda js, where, c: exists(js, where & c), sets, done), value, r.initial)


def rounded_sum(r: Recurrence) -> ClosedForm | None:
    """s = a * s + b(k) in floats, where a is 1 or telescopes."""
    step = linear_step(r.next, r.current, r.is_in) if r.sort is Sort.REAL and TermOp.FLOAT in r.next.ops else None
    trips = r.facts.bounds(r.counter).hi + 1 if step else inf
    if step is None or trips == inf:
        return None
    step, initial = started(step, r.initial, r.facts, r.counter)
    companions = [companion for companion, _ in r.solved]
    if any(is_loss(step.addend, where_active(other.next, step.active)) for other in companions):
        return None  # Its terms cancel, which only `gathered_losses` knows.
    if is_masked(step.factor) and r.facts.proves(step.factor.args[0]):  # An inner loop that always has a trip.
        step = step._replace(factor=step.factor.args[1])
    moving = [] if step.factor is ONE else telescoping(step, companions, r.lanes, r.counter)
    if step.factor is not ONE and not moving:
        return None

    def weighted(value: Term, starts: Iterable[Term], done: Iterations) -> Term:
        """`value` times the factors from where the companions are `starts`, up to the end."""
        ends = {v.after: substitute(r.solved[v.position][1](done), v.lanes) for v in moving}
        weight = replace(step.factor, {v.before: start for v, start in zip(moving, starts, strict=True)} | ends)
        return ZERO if value is ZERO else reals.multiply(value, weight)

    def form(done: Iterations) -> Term:
        (j,) = fresh(1, r.next.free | r.initial.free | done.count.free)
        # The end is put in after the counter is renamed, since it may be the counter itself.
        ends = {v.after: reals.opaque(f"{r.counter.name} end {v.position}") for v in moving}
        weight = replace(step.factor, {v.before: as_in_factor(v, step.factor) for v in moving} | ends)
        body = substitute(select(step.active, reals.multiply(step.addend, weight), ZERO), {r.counter: j})
        finals = {ends[v.after]: substitute(r.solved[v.position][1](done), v.lanes) for v in moving}
        total = reals.total([j], done.contains(j), replace(body, finals))
        first = weighted(initial, (substitute(r.solved[v.position][0].initial, v.lanes) for v in moving), done)
        first = select(done.count > 0, first, r.initial) if moving or initial is not r.initial else first
        roundings = (*step.roundings, *own_roundings(step.factor, moving))
        return repeated(reals.add(first, total), roundings, int(trips))

    return form


SOLVERS = (integer_sum, integer_extreme, capped_sum, real_sum, real_extreme, last_value, latch, rounded_sum)


def closed_form(recurrence: Recurrence) -> ClosedForm | None:
    return next(filter(None, (solver(recurrence) for solver in SOLVERS)), None)
