"""Runs a launch in the symbolic domain, on a generic program, and records what it touches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from formalera.domains.core.budget import check_deadline, working_on
from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import (
    Block,
    Branch,
    Call,
    Loop,
    Op,
    Primitive,
    Register,
    Return,
    Statement,
    While,
    statements,
)
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import (
    FALSE,
    ONE,
    TRUE,
    Cause,
    Term,
    TermOp,
    all_of,
    any_of,
    integers,
    reals,
    select,
    within_box,
)
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.values.definedness import improper, taint
from formalera.domains.values.domain import Domain, V
from formalera.domains.values.symbolic import (
    PROGRAMS,
    SYMBOLIC,
    exact,
    in_tile,
    lane_variables,
    lanes,
    with_its_rounding,
)
from formalera.engine.interpret import combiners, events, loops, overlaps
from formalera.engine.interpret.events import READ, STORE, Barrier, Control, Event, MemoryAccess, Promise, Site
from formalera.engine.interpret.lemmas import DomainLemmas, with_known_values
from formalera.engine.interpret.memory import (
    KnownWrite,
    Memory,
    coordinates,
    generic_element,
    uninitialised,
    unknown_value,
)
from formalera.engine.interpret.positions import before_padding
from formalera.engine.interpret.product import Launch
from formalera.engine.ir.dataflow import is_used
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.signature import Buffer

Grid = tuple[Term, Term, Term]


class SymbolicRun:
    write_class = KnownWrite

    def __init__(
        self, program: Block, grid: Grid, sizes: Facts, memory: Memory, stage: int, stale: frozenset[Statement]
    ) -> None:
        self.program, self.grid, self.sizes, self.memory, self.stage = program, grid, sizes, memory, stage
        self.stale = stale  # Loads that may see a store of an earlier iteration.
        axes = [axis for axis in range(3) if grid[axis] is not ONE]
        self.programs = tuple(PROGRAMS[axis] for axis in axes)
        self.path = within_box(self.programs, [grid[axis] for axis in axes])
        self.facts = sizes.assume(self.path)
        self.counters: tuple[Term, ...] = ()
        self.found: tuple[Term, ...] = ()  # The results of searches so far. The path has the definition of each.
        self._definitions: dict[Term, Term] = {}
        self.ideal = False  # Whether addresses and masks are taken not to overflow.
        self.isolated = False  # Whether loads miss the launch's own writes.
        self.lemmas: DomainLemmas | None = None
        self.values: dict[Register, Term] = {}
        self.events: list[Event] = []
        self._returns: list[tuple[Term, Sequence[Term]]] = []  # Of the Call being run.
        self._launch = Launch(program, grid, sizes)
        self.order = {statement: order for order, statement in enumerate(statements(program))}

    def range_of(self, register: Register) -> Interval:
        return self._launch.range_of(register)

    def contents(self, domain: Domain[V], buffer: str) -> V:
        return self._launch.contents(domain, buffer)

    @property
    def scope(self) -> tuple[Term, ...]:
        return self.programs + self.found + self.counters

    def site(self, statement: Statement) -> Site:
        return Site(statement, statement.location, self.order[statement], self.path, self.counters)

    def assume(self, condition: Term) -> None:
        self.path, self.facts = self.path & condition, self.facts.assume(condition)

    def define(self, variable: Term, condition: Term) -> None:
        """Wherever the path holds, just one value of the variable must meet the condition."""
        self.found, self._definitions[variable] = (*self.found, variable), condition
        self.assume(condition)

    def _check_kept_inside(self, statement: Statement, registers: Iterable[Register]) -> None:
        """A search's result means nothing without its definition, which ends with the region that has the search."""
        gone = self._definitions.keys() - set(self.found)
        if gone and any(gone & term.free for term in (self.path, *(self.values.get(r, TRUE) for r in registers))):
            raise Unsupported("the result of a search leaves the branch or the loop that has it", statement.location)

    @contextmanager
    def inside(self, condition: Term, *counters: Term) -> Iterator[None]:
        outer = self.path, self.facts, self.counters, self.found
        self.assume(condition)
        self.counters += counters
        yield
        self.path, self.facts, self.counters, self.found = outer

    def unknown(
        self, cause: Cause, register: Register, indices: Sequence[Term], tainted: Term, *, bounded: bool = True
    ) -> Term:
        """A name for a value that is top in the symbolic domain, within what the intervals found."""
        value = unknown_value(cause, register.dtype, indices, tainted)
        if bounded and register.dtype.is_integer:
            span = self.range_of(register)
            return integers.within(value.args[0], int(span.lo), int(span.hi))
        return value

    def lemma(self, statement: Statement, register: Register, where: Term, mask: Register | None = None) -> Term:
        """What trusted domains add to the facts about a register."""
        if not self.lemmas:
            return TRUE
        facts = self.facts.assume(where)
        found = self.lemmas.about(statement, register, mask, lambda r: exact(self, r, self.values[r]))
        return all_of(part for lemma in found for part in conjuncts(facts.simplify(lemma)) if not facts.proves(part))

    def control(
        self, statement: Statement, role: str, register: Register, where: Term = TRUE, lemma: Term | None = None
    ) -> Term:
        """The exact value of a register that steers the kernel, simplified for `where`."""
        lemma = self.lemma(statement, register, where) if lemma is None else lemma
        where &= lemma
        term = self.facts.assume(where).simplify(exact(self, register, self.values[register]))
        if lemma is not TRUE and register.dtype.is_integer:
            term = with_known_values(self.facts.assume(where), term)
        self.events.append(Control(self.site(statement), role, self.path & where, term))
        return self.facts.assume(where).simplify(integers.unwrapped(term)) if self.ideal else term

    def oblige(
        self, statement: Statement, violation: str, message: str, where: Term, claim: Term, hint: str = ""
    ) -> None:
        self.events.append(Promise(self.site(statement), violation, message, self.path & where, claim, hint))

    def block(self, block: Block) -> None:
        """Afterwards the path is that of the programs that did not return."""
        for statement in block:
            if self.path is FALSE:
                return
            match statement:
                case Op():
                    self.op(statement)
                case Branch():
                    self.branch(statement)
                    self._check_kept_inside(statement, (merge.result for merge in statement.merges))
                case Loop() | While():
                    if isinstance(statement, Loop):
                        loops.counted_loop(self, statement)
                    else:
                        loops.while_loop(self, statement)
                    self._check_kept_inside(statement, (variable.next for variable in statement.carried))
                case Call():
                    self.call(statement)
                    self._check_kept_inside(statement, statement.results)
                case Return():
                    self._returns.append((self.path, [self.values[r] for r in statement.values]))
                    self.assume(FALSE)

    def _since(self, earlier: Term, path: Term) -> Term:
        return all_of(set(conjuncts(path)) - set(conjuncts(earlier)))

    def branch(self, branch: Branch) -> None:
        condition = self.control(branch, "branch", branch.condition)
        goes_on = []
        for side, arm in ((condition, branch.then), (~condition, branch.otherwise)):
            with self.inside(FALSE if self.facts.proves(~side) else side):
                entry = self.path
                self.block(arm)
                entry &= all_of(self._definitions.get(variable, TRUE) for variable in self.found)
                goes_on.append(FALSE if self.path is FALSE else self._since(entry, self.path))
        then, otherwise = goes_on
        if then is otherwise is FALSE:
            self.assume(FALSE)
            return
        for merge in branch.merges:
            a = self.values[merge.otherwise if then is FALSE else merge.then]
            b = self.values[merge.then if otherwise is FALSE else merge.otherwise]
            self.values[merge.result] = a if a is b else reals.choose(condition, a, b)
        survives = select(condition, then, otherwise)
        if not self.facts.proves(survives):
            self.assume(survives)

    def call(self, call: Call) -> None:
        outer, before, self._returns = self._returns, self.found, []
        with self.inside(TRUE):
            self.block(call.body)
            found = self.found[len(before) :]
        returns, self._returns = self._returns, outer
        if not returns:  # The facts here are contradictory.
            self.assume(FALSE)
            return
        for variable in found if len(returns) == 1 else ():
            self.define(variable, self._definitions[variable])
        for position, result in enumerate(call.results):
            value = returns[-1][1][position]
            for path, values in returns[:-1]:
                value = select(self._since(self.path, path), values[position], value)
            self.values[result] = value

    def op(self, op: Op) -> None:
        working_on(op.location)
        check_deadline()
        if op.primitive in (Primitive.LOAD, Primitive.STORE, Primitive.ATOMIC):
            self.access(op)
        elif op.primitive is Primitive.BARRIER:
            self.events.append(Barrier(self.site(op)))
        elif op.primitive is Primitive.PROMISE:
            tile, claim = in_tile(op.operands[0].shape), self.values[op.operands[0]]
            where = tile & self.lemma(op, op.operands[0], tile)
            message = f"a false promise to the compiler: {op.attribute}"
            self.oblige(op, "false-promise", message, where, claim, op.attribute)
        elif op.primitive is Primitive.COMBINE:
            combiners.combine(self, op)
        elif op.definition:
            self.block(op.definition)
        elif op.result is not None:
            value = SYMBOLIC.apply(self, op, [self.values[register] for register in op.operands])
            value = value if isinstance(value, Term) else self.unmodelled(op, op.operands)
            value = before_padding(self.sizes, self.facts, value) if op.primitive is Primitive.FOLD else value
            if op.primitive is Primitive.QUOTIENT and not op.result.shape and TermOp.READ in value.ops:
                value = self.facts.simplify(value)  # Once, and not again in each mask that has it.
            self.values[op.result] = with_its_rounding(op, value) if op.result.dtype in self.memory.meant else value

    def unmodelled(self, op: Op, inputs: Sequence[Register], reason: str = "") -> Term:
        """Any lane of an input may reach any lane of the result."""
        what = op.attribute if op.primitive is Primitive.OPAQUE else f"this {op.primitive.name.lower()}"
        reason = reason or f"the value of {what} is not modelled"
        kind = reals.UNTRACKED if op.primitive is Primitive.GATHER else reals.UNMODELLED  # Its index may be astray.
        cause = Cause(kind, reason, op.location, (self.stage, op.out.number))
        taints = ((r.shape, improper(self.values[r])) for r in inputs)
        tainted = any_of(exists(lane_variables(shape), in_tile(shape) & t) for shape, t in taints if t is not FALSE)
        return self.unknown(cause, op.out, self.scope + lanes(op.out.shape), tainted)

    def access(self, op: Op) -> None:
        offset_register, mask_register, *data = op.operands
        pointee, kind = op.attribute if op.primitive is Primitive.ATOMIC else (op.attribute, STORE)
        shape, tensor = offset_register.shape, self.memory.buffers[pointee.buffer]
        mask = self.control(op, "mask", mask_register, in_tile(shape))
        if pointee.tma:  # A descriptor's clipping is mostly idle. Its products of sizes would slow each later step.
            mask = all_of(part for part in conjuncts(mask) if not self.facts.assume(in_tile(shape)).proves(part))
        active = in_tile(shape) & mask
        lemma = self.lemma(op, offset_register, active, mask_register)
        offset = self.control(op, f"address in {pointee.parameter}", offset_register, active, lemma)
        element = coordinates(self.facts.assume(active & lemma), tensor, offset)
        given = exact(self, data[0], self.values[data[0]]) if data else None
        points = shape, lanes(shape), self.scope + lane_variables(shape), self.path & active
        site, value = self.site(op), ONE if given is None else given
        access = MemoryAccess(site, kind, tensor.name, pointee.parameter, *points, offset, element, value, lemma)
        if op.result is not None and op.primitive is Primitive.ATOMIC:
            self.values[op.result] = self.returned(op, access, mask)
        elif op.result is not None:
            access = replace(access, kind=READ, value=self.loaded(op, access))
            if given is None:
                reason = f"a masked-off lane of {pointee.parameter} has no `other`"
                cause = Cause(reals.UNDEFINED, reason, op.location, (self.stage, op.result.number), pointee.parameter)
                given = unknown_value(cause, tensor.dtype, self.scope + lanes(shape))
            self.values[op.result] = select(mask, access.value, given)
        self.events.append(access)

    def returned(self, op: Op, atomic: MemoryAccess, mask: Term) -> Term:
        """An atomic's result depends on timing. It is undefined if the element or anyone's operand is."""
        reason = "the value that an atomic returns depends on timing"
        if not is_used(self.program, op):
            return self.unmodelled(op, (), reason)
        serial, indices = (self.stage, op.out.number), self.scope + atomic.lanes
        given = exists(atomic.variables, atomic.where & improper(atomic.value))
        value = self.unknown(Cause(reals.UNMODELLED, reason, op.location, serial), op.out, indices, given)
        reason = f"a masked-off lane of an atomic on {atomic.name}"
        off = Cause(reals.UNDEFINED, reason, op.location, serial, atomic.name)
        old = self.loaded(op, atomic)
        return select(mask, select(taint(old), old, value), unknown_value(off, op.out.dtype, indices))

    def loaded(self, op: Op, load: MemoryAccess) -> Term:
        """Memory from before the launch, under this program's own earlier writes. Another program's would race."""
        tensor = self.memory.buffers[load.buffer]
        if op in self.stale:
            reason = "this load may read what an earlier iteration stored, which is not modelled"
            cause = Cause(reals.UNTRACKED, reason, op.location, (self.stage, self.order[op]))
            return unknown_value(cause, tensor.dtype, load.variables)
        value = self.memory.read(load.buffer, load.coordinates, uninitialised(load))
        accesses = () if self.isolated else (event for event in self.events if isinstance(event, MemoryAccess))
        for write in accesses:
            if write.kind != READ and not overlaps.lie_apart(self.sizes, write, load):
                twin = write.twin(same_program=True)
                earlier = replace(twin, where=twin.where & events.precedes(twin.site, load.site))
                if not self.sizes.assume(events.same_element(earlier, load)).is_empty():
                    facts, serial = self.sizes.assume(load.where), (self.stage, write.site.order, load.site.order)
                    piece = self.write_class(facts, earlier, tensor, generic_element(tensor), serial, self.scope)
                    value = piece.over(value, load.coordinates)
        return value


def may_write_first(sizes: Facts, late: MemoryAccess, early: MemoryAccess) -> bool:
    """Whether `late`, which is later in the text, may touch an element in an iteration before `early` does."""
    if late.buffer != early.buffer or late.site.order <= early.site.order or late.kind == READ:
        return False
    if not (late.site.counters and early.site.counters):
        return False
    twin = late.twin(same_program=True)
    before = events.precedes(twin.site, early.site)
    return before is not FALSE and not sizes.assume(before & events.same_element(twin, early)).is_empty()


def _stale_loads(sizes: Facts, accesses: Sequence[MemoryAccess]) -> set[Statement]:
    """Those that a write later in the text may come before, or that see a write which such a write may come before."""
    loads = [access for access in accesses if access.kind == READ]
    loaded = {load.buffer for load in loads}
    pairs = overlaps.in_loops(sizes, [access for access in accesses if access.buffer in loaded])
    last = {load.buffer: load.site.order for load in loads}
    seen = ((early, late) for early, late in pairs if early.site.order <= last[early.buffer])
    overtaken = {early for early, late in seen if may_write_first(sizes, late, early)}
    writes = [write for write in overtaken if write.kind != READ]

    def is_stale(load: MemoryAccess) -> bool:
        return load in overtaken or any(w.buffer == load.buffer and w.site.order < load.site.order for w in writes)

    return {load.site.statement for load in loads if load.site.statement and is_stale(load)}


def run_launch(
    program: Block,
    grid: Grid,
    sizes: Facts,
    memory: Memory,
    stage: int,
    *,
    ideal: bool = False,
    lemmas: DomainLemmas | None = None,
    kind: type[SymbolicRun] = SymbolicRun,
) -> list[Event]:
    """A load cannot see the stores after it in a loop, so it assumes that they miss it; then that is checked."""
    stale: frozenset[Statement] = frozenset()
    while True:
        run = kind(program, grid, sizes, memory, stage, stale)
        run.ideal, run.lemmas = ideal, lemmas
        run.block(program)
        accesses = [event for event in run.events if isinstance(event, MemoryAccess)]
        found = _stale_loads(sizes, accesses)
        if found <= stale:
            return run.events
        stale |= found


@lru_cache(maxsize=16)
def accesses_in_isolation(
    program: Block, grid: Grid, sizes: Facts, buffers: tuple[Buffer, ...]
) -> Mapping[Statement | None, MemoryAccess]:
    """With every buffer an input: the compiler too knows nothing of what earlier steps or stores wrote."""
    memory = Memory({tensor.name: tensor for tensor in buffers}, frozenset(tensor.name for tensor in buffers))
    run = SymbolicRun(program, grid, sizes, memory, 0, frozenset())
    run.isolated = True
    run.block(program)
    return {event.site.statement: event for event in run.events if isinstance(event, MemoryAccess)}
