"""Summarises a loop: its body runs a few times on a generic iteration, whatever the trip count."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from formalera.domains.core.primitives import Block, Branch, Call, Carried, Loop, Op, Primitive, Register, While, ops_in
from formalera.domains.floats.loops import Companion
from formalera.domains.induction import ClosedForm, Iterations, System, Variable, fused
from formalera.domains.terms import ZERO, Cause, Sort, Term, TermOp, integers, reals, substitute, var
from formalera.domains.terms.core import BINDERS, rebuild, replace, subterms
from formalera.domains.terms.logic import FALSE, TRUE, all_of, any_of, conjuncts, equal, exists
from formalera.domains.terms.polynomials import divide, monomials
from formalera.domains.values.definedness import improper
from formalera.domains.values.symbolic import in_tile, lane_variables, lanes, sort_of
from formalera.engine.interpret.bisection import bisects
from formalera.engine.interpret.events import UNCHECKED, Control, Event, MemoryAccess, Promise
from formalera.engine.interpret.recurrences import Recurrence, closed_form, without_guard
from formalera.engine.ir.errors import Unsupported

if TYPE_CHECKING:
    from formalera.engine.interpret.symbolic import SymbolicRun


def _arithmetic_for(carried: Sequence[Carried], body: Block) -> Iterator[tuple[Carried, Block]]:
    """The integers whose next value needs only plain arithmetic at the top of the body, with that arithmetic."""
    definitions = {s.result: s for s in body if isinstance(s, Op) and s.result is not None}
    inner = set(_defined_in_regions(body))
    for variable in carried:
        needed: list[Register] = [variable.next]
        for register in needed:  # Grows as it is read.
            if register in definitions:
                needed += [r for r in definitions[register].operands if r not in needed]
        ops = tuple(op for register, op in definitions.items() if register in needed)
        plain = inner.isdisjoint(needed) and all(op.primitive not in (Primitive.LOAD, Primitive.ATOMIC) for op in ops)
        if plain and variable.current.dtype.is_integer:
            yield variable, ops


def _defined_in_regions(body: Block) -> Iterator[Register]:
    for statement in body:
        match statement:
            case Branch():
                yield from (merge.result for merge in statement.merges)
            case Loop() | While():
                yield from (variable.final for variable in statement.carried)
            case Call():
                yield from statement.results


def _terms_of(event: Event) -> tuple[Term, ...]:
    match event:
        case MemoryAccess():
            return (event.where, event.offset, event.value, event.lemma)
        case Control():
            return (event.where, event.term)
        case Promise():
            return (event.where, event.claim)
        case System():
            return tuple(term for variable in event.variables for term in (variable.initial, variable.next))
    return (event.site.path,)


class Summary:
    """Solves the carried variables in the order of their dependencies: pointers first, then the rest."""

    def __init__(self, run: SymbolicRun, loop: Loop | While) -> None:
        self.run, self.loop = run, loop
        self.body = loop.body if isinstance(loop, Loop) else loop.test + loop.body
        self.counter = var(f"@loop{run.order[loop]}")
        self.solved: dict[Carried, ClosedForm] = {}
        self.tainted: dict[Carried, Term] = {}  # For each variable that has no closed form.

    def cause(self, variable: Carried, *, final: bool = False) -> Cause:
        reason = f"no closed form was found for `{variable.name}`, which this loop carries"
        register = variable.final if final else variable.current
        return Cause(reals.UNMODELLED, reason, self.loop.location, (self.run.stage, register.number))

    def final_value(self, variable: Carried, everything: Iterations) -> Term:
        if variable not in self.tainted:
            return self.value_after(variable, everything)
        indices = (*self.run.scope, *lanes(variable.final.shape))
        return self.run.unknown(self.cause(variable, final=True), variable.current, indices, self.tainted[variable])

    def system(self, everything: Iterations, steps: Mapping[Carried, Term]) -> System:
        """What is left unsolved here is solved if an output needs it, when the spec can say what literals mean."""
        variables = []
        for v, step in steps.items():
            tile = sort_of(v.current), lanes(v.current.shape), in_tile(v.current.shape)
            causes = self.cause(v), self.cause(v, final=True)
            variables.append(Variable(*tile, *causes, self.run.values[v.initial], step, self.solved.get(v)))
        return System("loop", self.run.facts, self.run.scope, self.counter, everything, tuple(variables))

    def nested(self, system: System, carried: Sequence[Carried], events: Sequence[Event]) -> list[System]:
        """This loop's system, then one for each loop in it that carries its state. A later one overrides an earlier."""
        systems = [system]
        for loop in (statement for statement in self.body if isinstance(statement, Loop)):
            finals = {(c.initial, c.final): Summary(self.run, loop).cause(c, final=True) for c in loop.carried}
            own = [s for s in events if isinstance(s, System) and s.counter is Summary(self.run, loop).counter]
            inner = {variable.final: variable for s in own[-1:] for variable in s.variables}
            pairs = ((v, finals.get((c.current, c.next))) for v, c in zip(system.variables, carried, strict=True))
            passes = {variable: inner[final] for variable, final in pairs if final in inner}
            systems += [nest] if own and (nest := fused(system, own[-1], passes)) else []
        return systems

    def value_after(self, variable: Carried, done: Iterations) -> Term:
        if variable in self.solved:
            return self.solved[variable](done)
        register, outer = variable.current, tuple(v for v in self.run.scope if v is not self.counter)
        indices = (*outer, done.count, *lanes(register.shape))
        if variable in self.tainted:
            return self.run.unknown(self.cause(variable), register, indices, self.tainted[variable])
        # Its taint is a placeholder too, so that every value computed from it mentions it.
        tainted = ~equal(reals.unknown(self.cause(variable), Sort.INT, indices), 0)
        return self.run.unknown(self.cause(variable), register, indices, tainted, bounded=False)

    def enter(self) -> None:
        so_far = Iterations.first(self.counter)
        for variable in self.loop.carried:
            self.run.values[variable.current] = self.value_after(variable, so_far)

    def solve(self, candidates: Sequence[Carried]) -> bool:
        """Whether some candidate, which depends on no unsolved variable but itself, now has a closed form."""
        values, unsolved = self.run.values, self.unsolved()
        solved = tuple(
            (Companion(lane_variables(v.current.shape), values[v.initial], values[v.current], values[v.next]), form)
            for v, form in self.solved.items()
            if v.current.dtype.is_float
        )
        for variable in candidates:
            others = {self.cause(other) for other in unsolved if other is not variable}
            step = values[variable.next]
            if not any(t.data in others for t in subterms(step, TermOp.UNKNOWN)):
                register = variable.current
                parts = (values[variable.initial], values[register], step, self.counter, self.cause(variable))
                facts = self.run.facts.assume(in_tile(register.shape))
                recurrence = Recurrence(sort_of(register), *parts, facts, lane_variables(register.shape), solved)
                if (form := closed_form(recurrence)) is not None:
                    self.solved[variable] = form
        return len(self.unsolved()) < len(unsolved)

    def drop_guards(self) -> None:
        """A running maximum that is kept from -inf becomes a plain one, in every variable's step."""
        values = self.run.values
        for v in (v for v in self.loop.carried if v.current.dtype.is_float):
            for lanes_there, step in self._as_seen(v):
                current, initial = (substitute(values[r], lanes_there) for r in (v.current, v.initial))
                if (plain := without_guard(step, current, initial, self.counter)) is not step:
                    values.update({w.next: replace(values[w.next], {step: plain}) for w in self.loop.carried})

    def _as_seen(self, variable: Carried) -> list[tuple[dict[Term, Term], Term]]:
        """Its step, in each way that it may be broadcast over another variable."""
        step = self.run.values[variable.next]
        if step.op is not TermOp.SELECT or step.args[0].op is not TermOp.COMPARE:
            return []
        own = Companion(lane_variables(variable.current.shape), step, step, step)
        ways = (names for w in self.loop.carried for names in own.placements(lane_variables(w.current.shape)))
        return [(names, substitute(step, names)) for names in ways]

    def unsolved(self) -> list[Carried]:
        return [variable for variable in self.loop.carried if variable not in self.solved]

    def solve_counters(self) -> None:
        """A cheap first round, so that the body's addresses are already affine when it runs."""
        self.enter()
        slices = dict(_arithmetic_for(self.loop.carried, self.body))
        needed = {op for ops in slices.values() for op in ops}
        self.run.block(tuple(statement for statement in self.body if statement in needed))
        self.solve(list(slices))

    def leave_unsolved(self, everything: Iterations) -> None:
        """By induction, an unsolved variable is tainted only if a taint enters some unsolved variable."""
        values, unsolved = self.run.values, self.unsolved()
        causes = {self.cause(variable): values[variable.current] for variable in unsolved}
        uses = [t for v in unsolved for t in subterms(values[v.next], TermOp.UNKNOWN) if t.data in causes]
        own_lane = all(t in set(subterms(causes[t.data], TermOp.UNKNOWN)) for t in uses)
        j = var(f"{self.counter.data}.any")
        entering = []
        for variable in unsolved:
            whole = improper(values[variable.next])  # Its binders rename the lanes, so `uses` need not occur in it.
            own = (t for t in subterms(whole, TermOp.UNKNOWN) if t.data in causes and t.args[0] is FALSE)
            fresh_taint = replace(whole, dict.fromkeys(own, ZERO))
            shape, later = variable.current.shape, substitute(fresh_taint, {self.counter: j})
            enters = improper(values[variable.initial]) | exists([j], everything.contains(j) & later)
            alike = own_lane and all(other.current.shape == shape for other in unsolved)
            entering.append(enters if alike else exists(lane_variables(shape), in_tile(shape) & enters))
        self.tainted = dict.fromkeys(unsolved, any_of(entering))

    def summarise(self, everything: Iterations) -> None:
        """Leaves the events of a generic iteration in the run, and the final values."""
        run, start, steps = self.run, len(self.run.events), dict[Carried, Term]()
        with run.inside(everything.contains(self.counter), self.counter):
            if isinstance(self.loop, Loop) and run.path is not FALSE:  # It may evidently have no trips.
                self.solve_counters()
            while not run.facts.is_empty():
                placeholders = {self.cause(variable) for variable in self.unsolved() if variable not in self.tainted}
                del run.events[start:]
                self.enter()
                run.block(self.body)
                self.drop_guards()
                steps = steps or {variable: run.values[variable.next] for variable in self.unsolved()}
                if not placeholders:
                    break
                if not self.solve(self.unsolved()):
                    self.leave_unsolved(everything)
                terms = (term for event in run.events[start:] for term in _terms_of(event))
                seen = (t for term in terms for t in subterms(term, TermOp.UNKNOWN))
                if len(self.unsolved()) == len(self.tainted) and not any(t.data in placeholders for t in seen):
                    break
            else:
                run.values.update({variable.final: run.values[variable.initial] for variable in self.loop.carried})
                return
        if self.tainted:
            run.events += self.nested(self.system(everything, steps), list(steps), run.events[start:])
        run.values.update({variable.final: self.final_value(variable, everything) for variable in self.loop.carried})


def counted_loop(run: SymbolicRun, loop: Loop) -> None:
    start, stop, step = (run.control(loop, "loop bound", register) for register in (loop.start, loop.stop, loop.step))
    direction = -1 if loop.descending else 1
    stride, span = step * direction, (stop - start) * direction
    run.oblige(loop, "bad-step", "a loop step that is not positive", TRUE, stride > 0)
    if not run.facts.proves(stride > 0):  # The obligation covers a step that is not positive.
        stride = integers.maximum(stride, 1)
    count = run.facts.simplify(integers.maximum(integers.ceildiv(span, stride), 0))
    everything, summary = Iterations(count, lambda j: (j >= 0) & (j * stride < span)), Summary(run, loop)
    index = run.values[loop.index] = start + summary.counter * stride * direction
    least, greatest = loop.index.dtype.limits
    fits = index - stride >= least if loop.descending else index + stride <= greatest
    run.oblige(loop, "overflow", "the loop counter overflows", everything.contains(summary.counter), fits)
    summary.summarise(everything)


def _without_checked_wraps(term: Term) -> Term:
    """The safety check of a loop's bound rules these out. It does not look into an index, a float or a reduction."""
    if TermOp.WRAP not in term.ops or term.op in UNCHECKED | BINDERS:
        return term
    args = [*map(_without_checked_wraps, term.args)]
    return args[0] if term.op is TermOp.WRAP else rebuild(term, args)


def _without_cap(test: Term) -> Term:
    """min(a, b) < c is a < c or b < c. The latter is false if b is c."""
    for cap, weight in monomials(test.args[0]).items() if test.op is TermOp.NONNEGATIVE else ():
        if cap.op is TermOp.MIN and weight < 0:
            return any_of(test.args[0] + (arm - cap) * weight >= 0 for arm in cap.args)
    return test


def while_loop(run: SymbolicRun, loop: While) -> None:
    """A `while` whose condition is `room - stride * counter >= 0` is a counted loop."""
    summary, start = Summary(run, loop), len(run.events)
    with run.inside(summary.counter >= 0, summary.counter):
        summary.solve_counters()
        summary.enter()
        run.block(loop.test)
    condition = run.values[loop.condition]
    tests = [*conjuncts(_without_checked_wraps(condition))]
    if len(tests) > 1:  # One that holds in every trip, as `first <= tile` does, never ends the loop.
        trips = run.facts.assume(summary.counter >= 0)
        tests = [test for test in map(trips.simplify, tests) if not trips.proves(test)]
    ideal = _without_cap(all_of(tests))
    slope, room = divide(ideal.args[0], summary.counter) if ideal.op is TermOp.NONNEGATIVE else (ZERO, ZERO)
    stride, touches_memory = -slope, len(run.events) > start
    if ops_in(loop.test, Primitive.ATOMIC):
        reason = "only a lock around additions to memory, with `tl.debug_barrier()` before it is freed, is"
        raise Unsupported(f"this wait on an atomic is not modelled: {reason}", loop.location)
    if touches_memory or summary.counter in stride.free | room.free or not run.facts.proves(stride > 0):
        del run.events[start:]
        if bisects(run, loop):
            return
        raise Unsupported("this `while` does not count steadily toward a bound", loop.location)
    count = run.facts.simplify(integers.maximum(room // stride + 1, 0))
    tested = (summary.counter >= 0) & (equal(summary.counter, 0) | (stride * (summary.counter - 1) <= room))
    run.events.append(Control(run.site(loop), "loop bound", run.path & tested, condition))
    summary.summarise(Iterations(count, lambda j: (j >= 0) & (j * stride <= room)))
