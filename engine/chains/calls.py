"""Finds proved Plans within a chain's. A proof is about a Plan, so it holds wherever the same steps are made.

An instance gives each size of the proved Plan a term, within its region, and each of its buffers an aligned stretch of
one of the chain's. What it may write shares no buffer with anything else that it touches.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Sort, Term, TermOp, const, equal, substitute
from formalera.domains.terms.polynomials import monomials, multiply_out
from formalera.engine.chains.claims import entire
from formalera.engine.checks.contract import NO_ALIASING
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.placement import ALIGNMENT, is_unusual
from formalera.engine.ir.plan import Argument, Compute, Foreign, Function, KernelLaunch, Plan, Trace, View, identical
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import Spec

# Any other operator may take an integer tensor for indices, and stop the device at one that is out of range.
_TAKE_NO_INDICES = frozenset(
    f"aten.{name}" for name in ("copy_", "_to_copy", "clone", "cat", "stack", "repeat", "add", "add_", "sub", "mul")
)


@dataclass(frozen=True)
class _Program:
    plan: Plan
    _texts: dict[str, object] = field(default_factory=dict)

    def text_of(self, key: str) -> object:
        """Equal for two kernels only if they, and all that they name, are the same. A key is its trace's own."""
        if key in self._texts:
            return self._texts[key]
        reached, parts = [key], list[object]()

        def plain(value: Argument) -> object:
            if isinstance(value, Function):
                reached.extend({value.key}.difference(reached))
                return Function(str(reached.index(value.key)))
            if isinstance(value, Term | View):  # It would mean something else in each Plan.
                return id(self)
            return tuple(map(plain, value)) if isinstance(value, tuple) else value

        for kernel in map(self.plan.kernels.__getitem__, reached):  # The list grows as it is read.
            names = [(name, plain(value)) for name, value in kernel.globals.items()]
            parts.append((kernel.source, kernel.parameters, names, kernel.compile_time, kernel.noinline))
        return self._texts.setdefault(key, repr(parts))

    def kind_of(self, step: KernelLaunch | Compute) -> object:
        return self.text_of(step.kernel) if isinstance(step, KernelLaunch) else step.name


@dataclass(frozen=True, eq=False)
class Contract:
    """A Plan that is proved to compute a spec, and to leave its inputs alone."""

    spec: Spec
    plan: Plan
    assumptions: tuple[str, ...]

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in (*self.spec.signature.tensors, *self.plan.buffers)}

    @cached_property
    def program(self) -> _Program:
        return _Program(self.plan)


def contracts_of(trace: Trace, signature: Signature, spec: Spec, assumptions: Sequence[str]) -> list[Contract]:
    """Of a trace that is PROVED. There are none if the proof asks more of the caller than the spec's shapes say."""
    same_inputs = {*signature.tensors} == {*spec.signature.tensors} and {*signature.sizes} == {*spec.signature.sizes}
    if not same_inputs or signature.mutable or signature.predicates or NO_ALIASING in assumptions:
        return []
    plans = (plan for plan in trace.plans if plan.steps and not (plan.halt or is_unusual(plan)))
    plain = (plan for plan in plans if not (plan.circumstances.may_narrow or plan.observed or plan.given or plan.kept))
    return [Contract(spec, replace(plan, region=plan.region & signature.domain), (*assumptions,)) for plan in plain]


@dataclass(frozen=True, slots=True)
class PlanInstance:
    contract: Contract
    sizes: Mapping[Term, Term]
    places: Mapping[str, tuple[str, Term]]  # Of each of its buffers: the chain's buffer, and an offset in that.

    def placed(self, view: View) -> View:
        buffer, base = self.places[view.buffer]
        sizes, strides = (tuple(substitute(n, self.sizes) for n in part) for part in (view.sizes, view.strides))
        return View(buffer, base + substitute(view.offset, self.sizes), sizes, strides)

    @property
    def inputs(self) -> list[View]:
        """The memory that the kernels read as each, whatever strides the chain's tensor had."""
        return [self.placed(entire(tensor)) for tensor in self.contract.spec.signature.tensors]

    @property
    def written(self) -> list[View]:
        return [self.placed(entire(buffer)) for buffer in self.contract.plan.buffers if buffer.name in self.places]

    @property
    def outputs(self) -> dict[int, View]:
        """By position, without those that are views of an input."""
        own = {buffer.name for buffer in self.contract.plan.buffers}
        return {n: self.placed(view) for n, view in enumerate(self.contract.plan.outputs) if view.buffer in own}


@dataclass(frozen=True, slots=True)
class ProvedCall:
    """Some steps of the chain. Each of the instances is true of them."""

    instances: tuple[PlanInstance, ...]
    location: Location


def _meaning(step: Compute) -> Argument:
    """A copy goes by its call, since its formula is written more simply at some sizes than at others."""

    def laid_out(value: Argument) -> Argument:
        if isinstance(value, tuple):
            return tuple(map(laid_out, value))
        if isinstance(value, Foreign):  # It may be another object in each Plan.
            return id(step)
        return (value, value.sizes, value.strides) if isinstance(value, View) else value

    if step.call and step.formula is not None and not step.arithmetic:
        return laid_out((step.target, step.call.overload, step.call.result, *sorted(step.call.arguments.items())))
    return laid_out((step.target, step.indices, step.formula, step.options, step.raises, step.sources))


class _Matcher:
    """Lays a contract's steps over the chain's, and notes what must be equal. The contract's side comes first."""

    def __init__(self, contract: Contract, chain: _Program) -> None:
        self._contract, self._chain = contract, chain
        self._equal: dict[tuple[Term, Term], None] = {}
        self._hints: list[tuple[Term, Term]] = []  # They only suggest the sizes.
        self._views: list[tuple[View, View]] = []
        self._tuners: dict[Argument, Argument] = {}
        self._tuned: list[tuple[frozenset[str], frozenset[str]]] = []

    def step(self, ours: KernelLaunch | Compute, theirs: KernelLaunch | Compute) -> bool:
        if self._contract.program.kind_of(ours) != self._chain.kind_of(theirs):
            return False
        if isinstance(ours, KernelLaunch) and isinstance(theirs, KernelLaunch):
            return self._launch(ours, theirs)
        if not (isinstance(ours, Compute) and isinstance(theirs, Compute)):
            return False
        return self._value(_meaning(ours), _meaning(theirs))

    def _launch(self, ours: KernelLaunch, theirs: KernelLaunch) -> bool:
        if theirs.loose_key > ours.loose_key or theirs.allocator < ours.allocator:
            return False
        if ours.key and theirs.key and self._tuners.setdefault(ours.key[0], theirs.key[0]) != theirs.key[0]:
            return False
        self._tuned += [(ours.zeroed, theirs.zeroed), (ours.restored, theirs.restored)]
        a, b = (
            (
                s.uses_shared,
                s.key and s.key[1:],
                *((*sorted(v.options.items()), v.grid, v.arguments) for v in s.variants),
            )
            for s in (ours, theirs)
        )
        return self._value(a, b)

    def _value(self, ours: Argument, theirs: Argument) -> bool:
        if isinstance(ours, tuple) and isinstance(theirs, tuple):
            return len(ours) == len(theirs) and all(map(self._value, ours, theirs))
        if isinstance(ours, View) and isinstance(theirs, View):  # A kernel gets only the address.
            self._views.append((ours, theirs))
            self._hints += zip(ours.sizes, theirs.sizes, strict=False)
            return True
        if isinstance(ours, Function) and isinstance(theirs, Function):
            return self._contract.program.text_of(ours.key) == self._chain.text_of(theirs.key)
        a, b = (const(value) if type(value) is int else value for value in (ours, theirs))
        if isinstance(a, Term) and isinstance(b, Term) and (a.free or b.free):
            self._equal[a, b] = None
            return True
        return identical(a, b)

    def _sizes(self, facts: Facts) -> dict[Term, Term]:
        """A guess, which the equations check. Where a size occurs only as c * size, that gives it."""
        found: dict[Term, Term] = {}
        for ours, theirs in sorted((*self._hints, *self._equal), key=lambda pair: pair[0].op is not TermOp.VAR):
            if ours.sort is theirs.sort is Sort.INT and len(parts := monomials(ours)) == 1:
                ((size, factor),) = parts.items()
                if size in self._contract.spec.signature.sizes and size not in found:
                    found[size] = theirs if factor == 1 else facts.simplify(theirs // int(factor))
        return found

    def instance(self, facts: Facts, buffers: Mapping[str, Buffer]) -> PlanInstance | None:
        contract, sizes, places = self._contract, self._sizes(facts), dict[str, tuple[str, Term]]()

        def same(a: Term, b: Term) -> bool:
            if a is b or a.sort is not b.sort:
                return a is b
            return facts.proves(equal(a, b)) if a.sort is Sort.INT else facts.simplify(a) is facts.simplify(b)

        def fits(name: str) -> bool:
            ours, (buffer, base) = contract.buffers[name], places[name]
            end = base + substitute(multiply_out(ours.sizes), sizes)
            aligned = equal(base * max(ours.dtype.bits // 8, 1) % ALIGNMENT, 0)
            inside = (base >= 0) & (end <= multiply_out(buffers[buffer].sizes))
            return ours.dtype == buffers[buffer].dtype and facts.proves(aligned & inside)

        if len(sizes) < len(contract.spec.signature.sizes) or not facts.proves(substitute(contract.plan.region, sizes)):
            return None
        for ours, theirs in self._views:
            base = ZERO if ours.offset is theirs.offset is ZERO else theirs.offset - substitute(ours.offset, sizes)
            known = places.setdefault(ours.buffer, (theirs.buffer, base))
            if known[0] != theirs.buffer or not same(known[1], base):
                return None
        needed = {tensor.name for tensor in contract.spec.signature.tensors} | {v.buffer for v in contract.plan.outputs}
        hosts = [buffer for buffer, _ in places.values()]
        is_instance = (
            needed.union(*(ours for ours, _ in self._tuned)) <= places.keys()
            and all(map(fits, places))
            and all(hosts.count(places[own.name][0]) == 1 for own in contract.plan.buffers if own.name in places)
            and all({places[name][0] for name in ours} == theirs for ours, theirs in self._tuned)
            and all(same(substitute(ours, sizes), theirs) for ours, theirs in self._equal)
        )
        return PlanInstance(contract, sizes, places) if is_instance else None


def calls_in(
    plan: Plan, buffers: Mapping[str, Buffer], contracts: Sequence[Contract]
) -> Iterator[ProvedCall | Compute]:
    """Raises Unsupported at a step that is in no proved Plan, unless it is torch's and has a plain meaning."""
    facts, chain, by_first = Facts.of(plan.region), _Program(plan), dict[object, list[Contract]]()
    for contract in (c for c in contracts if (c.plan.triton, c.plan.target) == (plan.triton, plan.target)):
        by_first.setdefault(contract.program.kind_of(contract.plan.steps[0]), []).append(contract)

    def instances(start: int) -> Iterator[PlanInstance]:
        for contract in by_first.get(chain.kind_of(plan.steps[start]), ()):
            ours, matcher = contract.plan.steps, _Matcher(contract, chain)
            theirs = plan.steps[start : start + len(ours)]
            if len(theirs) == len(ours) and all(map(matcher.step, ours, theirs)):
                yield from filter(None, [matcher.instance(facts, buffers)])

    _check_tuners(plan, facts)
    position = 0
    while position < len(plan.steps):
        check_deadline()
        step, found = plan.steps[position], [*instances(position)]
        length = max((len(instance.contract.plan.steps) for instance in found), default=1)
        longest = tuple(instance for instance in found if len(instance.contract.plan.steps) == length)
        yield ProvedCall(longest, step.location) if found else _with_meaning(step, plan, buffers)
        position += length


def _check_tuners(plan: Plan, facts: Facts) -> None:
    """A tuner keeps its choice from call to call. Each was proved only for the configs that it does not prune."""

    def may_be_equal(a: Argument, b: Argument) -> bool:
        a, b = (const(value) if type(value) is int else value for value in (a, b))
        if isinstance(a, Term) and isinstance(b, Term):
            return not (a.sort is b.sort is Sort.INT and facts.proves(~equal(a, b)))
        return isinstance(a, Term) or isinstance(b, Term) or a == b

    earlier: dict[tuple[tuple[Argument, ...], frozenset[str]], None] = {}
    for launch in (step for step in plan.steps if isinstance(step, KernelLaunch)):
        if launch.key:
            labels = frozenset(variant.label for variant in launch.variants)
            if any(not own <= labels and all(map(may_be_equal, key, launch.key)) for key, own in earlier):
                reason = "the tuner keeps a config from an earlier launch that it would prune here"
                raise Unsupported(reason, launch.location)
            earlier[launch.key, labels] = None


def _with_meaning(step: KernelLaunch | Compute, plan: Plan, buffers: Mapping[str, Buffer]) -> Compute:
    if isinstance(step, KernelLaunch):
        sizes = ", ".join(f"{name}={size}" for name, size in plan.example.items())
        reason = (
            f"this launch of `{plan.kernels[step.kernel].name}`{sizes and f', as at {sizes},'} is none that is PROVED "
            "to implement a node: its kernel is not, or is called with other sizes, dtypes, alignment or settings"
        )
        raise Unsupported(reason, step.location)
    takes_integers = any(not buffers[source.buffer].dtype.is_float for source in step.sources)
    if step.formula is None or step.raises or (takes_integers and step.name not in _TAKE_NO_INDICES):
        raise Unsupported(f"{step.name} between the calls of a chain is not modelled", step.location)
    return step
