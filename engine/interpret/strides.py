"""Whether a Plan depends on a stride of a dimension of size 1.

Nearly every kernel is passed one, and multiplies it by an index that is 0 on each active lane. Showing that takes
only the arithmetic of the addresses, which is far cheaper than a second proof.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from formalera.domains.core.dtypes import I32
from formalera.domains.core.graphs import reachable, successors
from formalera.domains.core.primitives import (
    Block,
    Branch,
    Call,
    Location,
    Loop,
    Op,
    Primitive,
    Register,
    Return,
    Statement,
    While,
    ops_in,
    pointee_of,
    statements,
)
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Cause, Sort, Term, TermOp, integers, reals, var
from formalera.domains.terms.core import BINDERS, ordered
from formalera.domains.terms.logic import FALSE, TRUE, all_of, any_of, equal, select
from formalera.domains.terms.polynomials import add_up, factors, from_factors, monomials
from formalera.domains.values.symbolic import exact, in_tile, lanes
from formalera.engine.interpret.events import Control, Promise
from formalera.engine.interpret.memory import KnownWrite, Memory, coordinates, generic_element, within_dtype
from formalera.engine.interpret.symbolic import Grid, SymbolicRun
from formalera.engine.interpret.torch_steps import run_compute
from formalera.engine.ir.dataflow import waits_for
from formalera.engine.ir.errors import Split, Unsupported
from formalera.engine.ir.plan import Argument, Compute, KernelLaunch, Plan, Variant, View
from formalera.engine.ir.rewriting import terms_in
from formalera.engine.ir.signature import Signature
from formalera.engine.lowering import lower

_ACCESSES = (Primitive.LOAD, Primitive.STORE, Primitive.ATOMIC)
_NONE: frozenset[Term] = frozenset()
Taints = Mapping[Register, frozenset[Term]]  # The strides that each register is computed from.


@dataclass
class Dependence:
    """The Plan is the same whatever the other strides are, but for what its kernels rule out."""

    facts: Facts
    free: Mapping[Term, Term]  # The variable for each stride, and the sizes at which it may take any value.
    strides: set[Term] = field(default_factory=set)
    aligning: set[Term] = field(default_factory=set)  # These may change a layout, and so which thread has a lane.
    ruled_out: dict[Location, None] = field(default_factory=dict)  # By a promise, or a variable too narrow for it.


def dependence(plan: Plan, signature: Signature, facts: Facts, free: Mapping[Term, Term]) -> Dependence:
    found = Dependence(facts, free)
    buffers = {tensor.name: within_dtype(facts, tensor) for tensor in (*signature.tensors, *plan.buffers)}
    memory = Memory(buffers, frozenset(tensor.name for tensor in signature.tensors) - signature.mutable)
    launches = [step for step in plan.steps if isinstance(step, KernelLaunch)]
    keys = [launch.key for launch in launches if launch.key]  # A key decides only which launches share a config.
    torch_steps = [step for step in plan.steps if not isinstance(step, KernelLaunch)]
    others = torch_steps, plan.buffers, plan.outputs, plan.observed
    _outside_kernels((others, keys if len(keys) > 1 else ()), found)
    for stage, step in enumerate(plan.steps):
        if not isinstance(step, KernelLaunch):
            memory = _after(step, facts, memory, stage)
            continue
        # Configs that differ only in their options run the same arithmetic.
        for variant in {repr((v.grid, v.arguments)): v for v in step.variants}.values():
            _outside_kernels(variant.grid, found)
            _LaunchDependence(plan, step, variant, found).follow(memory)
        memory = replace(memory, layers={})  # The launch may have changed them.
    return found


def _after(step: Compute, facts: Facts, memory: Memory, stage: int) -> Memory:
    """The layers are those of the tables of integers that torch has made, in one step each, from integer inputs."""
    name, tensors = step.target.buffer, [memory.buffers[view.buffer] for view in (step.target, *step.sources)]
    layers = {other: own for other, own in memory.layers.items() if other != name}
    are_known = all(t.name in memory.inputs or t.name in layers for t in tensors[1:])
    if step.formula is not None and are_known and all(t.dtype.is_integer for t in tensors):
        write = run_compute(step, facts, memory, stage)[-1]
        known = KnownWrite(facts, write, tensors[0], generic_element(tensors[0]), (stage,))
        layers |= {name: (known,)} if known.where is TRUE else {}
    return replace(memory, layers=layers)


def _outside_kernels(value: object, found: Dependence) -> None:
    def moving(view: View) -> object:
        pairs = zip(view.sizes, view.strides, strict=True)
        strides = [s for n, s in pairs if not s.free.isdisjoint(found.free) and not found.facts.proves(n <= 1)]
        return view.offset, view.sizes, strides

    found.strides.update(v for term in terms_in(value, moving) for v in term.free if v in found.free)


class _LaunchDependence:
    """One launch. Each argument that is computed from the strides becomes a variable of its own."""

    def __init__(self, plan: Plan, launch: KernelLaunch, variant: Variant, found: Dependence) -> None:
        self._launch, self._facts, self._free, self._found = launch, found.facts, found.free, found
        self._sources: dict[Term, frozenset[Term]] = {}
        self._variant = replace(variant, arguments=tuple(map(self._renamed, variant.arguments)))
        # As a runtime value, a constexpr shows in the program wherever it is used.
        kernel = plan.kernels[launch.kernel]
        parameters = tuple(
            replace(p, constexpr=False, specialised=False) if p.constexpr and a in self._sources else p
            for p, a in zip(kernel.parameters, self._variant.arguments, strict=True)
        )
        self._plan = replace(plan, kernels={**plan.kernels, launch.kernel: replace(kernel, parameters=parameters)})

    def _renamed(self, argument: Argument) -> Argument:
        if isinstance(argument, tuple):
            return tuple(map(self._renamed, argument))
        if isinstance(argument, Term) and argument.sort is Sort.INT and not argument.free.isdisjoint(self._free):
            self._sources[name := var(f"?{len(self._sources)}")] = argument.free.intersection(self._free)
            return name
        _outside_kernels(argument, self._found)
        return argument

    def _depends_on(self, names: frozenset[Term]) -> None:
        self._found.strides.update(stride for name in names for stride in self._sources[name])

    def follow(self, memory: Memory) -> None:
        names = frozenset(self._sources)
        pending = [self._facts.assume(all_of((name >= 0) & (name <= I32.limits[1]) for name in names))] if names else []
        while pending:
            facts = pending.pop()
            try:
                program = lower(self._plan, self._launch, self._variant, memory.buffers, facts).program
                self._follow(program, facts, memory)
            except Split as split:
                sides = [facts.assume(side) for side in (~split.condition, split.condition)]
                if facts in sides or not names.isdisjoint(split.condition.free):
                    return self._depends_on(names)
                pending += [side for side in sides if not side.is_empty()]
            except Unsupported:
                return self._depends_on(names)

    def _follow(self, program: Block, facts: Facts, memory: Memory) -> None:
        taints = _taints(program, frozenset(self._sources))
        for register in _with_effect(program):
            self._depends_on(taints.get(register, _NONE))
        self._found.ruled_out.update(dict.fromkeys(_too_narrow(program, taints)))
        uses = [s for s in ops_in(program) if _is_use(s) and s.operands[0] in taints]
        for op in uses if _may_rest_on_layouts(program) else ():  # A stride's alignment can change a layout.
            self._found.aligning.update(stride for name in taints[op.operands[0]] for stride in self._sources[name])
        written = {pointee_of(op).buffer for op in ops_in(program, Primitive.STORE, Primitive.ATOMIC)}
        memory = replace(memory, layers={name: own for name, own in memory.layers.items() if name not in written})
        run = _Addresses(_sliced(program, uses), self._variant.grid, facts, memory, taints, frozenset(uses))
        run.block(run.program)
        for event in run.events:
            if isinstance(event, Control | Promise) and event.site.statement in run.uses:
                term = event.term if isinstance(event, Control) else event.claim
                for name in ordered(term.free.intersection(self._sources)):
                    there = facts.assume(event.where & any_of(self._free[s] for s in self._sources[name]))
                    if _ignores(there, term, name):
                        continue
                    if isinstance(event, Control):
                        self._depends_on(frozenset({name}))
                    elif not there.proves(term):
                        self._found.ruled_out[event.site.location] = None


def _is_use(op: Op) -> bool:
    """An access or a promise: its first operand may be computed from a stride without depending on it."""
    return op.primitive in _ACCESSES or op.primitive is Primitive.PROMISE


def _may_rest_on_layouts(program: Block) -> bool:
    """Whether a lane may be both loaded and stored, in an order that neither a barrier nor its value fixes."""
    ops = ops_in(program)
    tiles = [op for op in ops if op.primitive in (Primitive.LOAD, Primitive.STORE) and op.operands[0].shape]
    for first, second in combinations(tiles, 2):
        alike = (first.attribute.buffer, first.operands[0].shape) == (second.attribute.buffer, second.operands[0].shape)
        by_threads = not (first.attribute.tma and second.attribute.tma)  # The copy engine has no layouts.
        if alike and by_threads and first.primitive is not second.primitive:
            is_fenced = any(op.primitive is Primitive.BARRIER for op in ops[ops.index(first) : ops.index(second)])
            if not (is_fenced or (first.primitive is Primitive.LOAD and waits_for(program, second, first))):
                return True
    return False


def _flows(block: Block, results: Sequence[Register] = ()) -> Iterator[tuple[Register, Register]]:
    """(source, target) for each way that a value is passed on, other than through memory or control."""
    for statement in block:
        match statement:
            case Op(result=result) if result is not None and statement.primitive not in _ACCESSES:
                yield from ((operand, result) for operand in statement.operands)
            case Return():
                yield from zip(statement.values, results, strict=False)
            case Call():
                yield from _flows(statement.body, statement.results)
            case Branch():
                yield from _flows(statement.then + statement.otherwise, results)
                yield from ((source, m.result) for m in statement.merges for source in (m.then, m.otherwise))
            case Loop() | While():
                yield from _flows(statement.body + (statement.test if isinstance(statement, While) else ()), results)
                for v in statement.carried:
                    yield from ((v.initial, v.current), (v.next, v.current), (v.current, v.final))


def _taints(program: Block, names: frozenset[Term]) -> Taints:
    scalars, flows = ops_in(program, Primitive.SCALAR), successors(_flows(program))
    taints: dict[Register, frozenset[Term]] = {}
    for name in names:
        for register in reachable((op.out for op in scalars if name in op.attribute.free), flows):
            taints[register] = taints.get(register, _NONE) | {name}
    return taints


def _control(statement: Statement) -> tuple[Register, ...]:
    match statement:
        case Branch() | While():
            return (statement.condition,)
        case Loop():
            return statement.start, statement.stop, statement.step
    return ()


def _with_effect(program: Block) -> Iterator[Register]:
    """The registers that have an effect, other than as an address or a promise."""
    for statement in statements(program):
        yield from _control(statement)
        yield from statement.operands[1:] if isinstance(statement, Op) and _is_use(statement) else ()


def _too_narrow(program: Block, taints: Taints) -> Iterator[Location]:
    """From 2**31 a stride is an int64, and Triton refuses a variable whose type then differs between two paths."""
    for statement in statements(program):
        pairs = [(v.initial, v.next) for v in statement.carried] if isinstance(statement, Loop | While) else []
        pairs += [(m.then, m.otherwise) for m in statement.merges] if isinstance(statement, Branch) else []
        if any(a.dtype == I32 and taints.get(a) != taints.get(b) for a, b in pairs):
            yield statement.location


def _sliced(program: Block, uses: Sequence[Op]) -> Block:
    """Only what the addresses and masks of `uses` need."""
    roots = [register for op in uses for register in op.operands[:2]]
    for statement in statements(program):
        roots += statement.values if isinstance(statement, Return) else _control(statement)
    loads = ops_in(program, Primitive.LOAD)
    indices = ((s.result, operand) for s in loads if s.result and s.result.dtype.is_integer for operand in s.operands)
    needed = reachable(roots, successors([*((target, source) for source, target in _flows(program)), *indices]))

    def kept(block: Block) -> Iterator[Statement]:
        for s in block:
            match s:
                case Op() if s.result not in needed and s not in uses:
                    pass
                case Branch():
                    merges = tuple(merge for merge in s.merges if merge.result in needed)
                    yield replace(s, then=(*kept(s.then),), otherwise=(*kept(s.otherwise),), merges=merges)
                case Loop() | While():
                    loop = replace(s, body=(*kept(s.body),), carried=tuple(v for v in s.carried if v.current in needed))
                    yield replace(loop, test=(*kept(loop.test),)) if isinstance(loop, While) else loop
                case Call():
                    yield replace(s, body=(*kept(s.body),))
                case _:
                    yield s

    return tuple(kept(program))


class _Addresses(SymbolicRun):
    """Records the addresses of `uses` as computed. Of memory, it knows only integers that no kernel writes."""

    def __init__(
        self, program: Block, grid: Grid, facts: Facts, memory: Memory, taints: Taints, uses: frozenset[Statement]
    ) -> None:
        super().__init__(program, grid, facts, memory, 0, frozenset())
        self.uses, self._taints, self._swizzled = uses, taints, set[Register]()
        self._is_clipped = all(pointee_of(op).tma for op in ops_in(program, *_ACCESSES) if op in uses)

    def unknown(
        self, cause: Cause, register: Register, indices: Sequence[Term], tainted: Term, *, bounded: bool = True
    ) -> Term:
        """A value that is not known may depend on any stride that reaches it."""
        indices = (*indices, *ordered(self._taints.get(register, _NONE)))
        return super().unknown(cause, register, indices, tainted, bounded=bounded)

    def _swizzles(self, op: Op) -> bool:
        """Whether it is `base + n % d`, with a `d` that varies between programs. That is slow to reason about."""
        if op.primitive in (Primitive.QUOTIENT, Primitive.REMAINDER):
            return not self.values[op.operands[1]].free.isdisjoint(self.programs)
        return op.primitive is Primitive.ADD and not op.out.shape and not self._swizzled.isdisjoint(op.operands)

    def op(self, op: Op) -> None:
        if self._is_clipped and self._swizzles(op):  # A descriptor bounds any offset on both sides.
            self._swizzled.add(op.out)
        if op.primitive is Primitive.COMBINE or op.result in self._swizzled:
            self.values[op.out] = self.unmodelled(op, ())
        else:
            super().op(op)

    def access(self, op: Op) -> None:
        result = op.result
        is_index = result is not None and result.dtype.is_integer and op.primitive is Primitive.LOAD
        if result is not None:
            cause = Cause(reals.UNMODELLED, "loaded", op.location, (result.number,))
            self.values[result] = self.unknown(cause, result, self.scope + lanes(result.shape), FALSE)
        if op not in self.uses and not is_index:
            return
        offset, mask = op.operands[:2]
        tile = in_tile(offset.shape)
        active = self.facts.assume(tile).simplify(self.values[mask])
        address = exact(self, offset, self.values[offset])
        self.events.append(Control(self.site(op), "address", self.path & tile & active, address))
        tensor = self.memory.buffers[op.attribute.buffer] if is_index else None
        is_declared = tensor and tensor.contents and tensor.name in self.memory.inputs
        if result and tensor and (is_declared or tensor.name in self.memory.layers):
            if offset not in self._taints and mask not in self._taints:
                inside = self.facts.assume(tile & active)
                value = self.memory.read(tensor.name, coordinates(inside, tensor, inside.simplify(address)))
            elif tensor.contents and is_declared:
                value = integers.within(self.values[result].args[0], tensor.contents.least, tensor.contents.greatest)
            else:
                return
            other = self.values.get(op.operands[-1]) if len(op.operands) > 2 else None  # Absent if nothing needs it.
            self.values[result] = select(active, value, self.values[result] if other is None else other)


def _ignores(facts: Facts, term: Term, stride: Term) -> bool:
    """Whether the term has the same value for every value of the stride."""
    if stride not in term.free:
        return True
    if term is stride or term.op in BINDERS:
        return False
    if term.op is TermOp.SELECT and stride not in term.args[0].free:
        condition, then, otherwise = term.args
        return _ignores(facts.assume(condition), then, stride) and _ignores(facts.assume(~condition), otherwise, stride)
    if term.op not in (TermOp.POLYNOMIAL, TermOp.MONOMIAL) or term.sort is not Sort.INT:
        return all(_ignores(facts, part, stride) for part in term.args)
    weights: dict[tuple[Term, ...], list[Term]] = defaultdict(list)
    for monomial, c in monomials(term).items():
        moving = {atom: n for atom, n in factors(monomial).items() if stride in atom.free}
        weight = from_factors({**factors(monomial), **dict.fromkeys(moving, 0)}) * c
        weights[from_factors(moving), *moving].append(weight)
    return all(
        all(_ignores(facts, atom, stride) for atom in atoms) or facts.proves(equal(facts.simplify(add_up(parts)), 0))
        for (_, *atoms), parts in weights.items()
    )
