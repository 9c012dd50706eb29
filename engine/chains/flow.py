"""Follows the model's values through a chain's memory.

By induction over its calls: one that is given the very elements that the graph gives a node leaves that node's outputs.
Floats must be copies, bit for bit. No algebra is applied to them, so nothing between two kernels can round unseen.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.primitives import Location
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, all_of, equal, reals, substitute, var, within_box
from formalera.domains.terms.core import subterms
from formalera.engine.chains.calls import PlanInstance, ProvedCall
from formalera.engine.chains.claims import ChainClaim, ChainSlot, ModelValue, NodeUse, entire
from formalera.engine.checks.safety import check_bounds
from formalera.engine.interpret.events import STORE, Site
from formalera.engine.interpret.memory import KnownWrite, Memory, generic_element
from formalera.engine.interpret.torch_steps import run_compute, whole_view
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import Compute, View
from formalera.engine.ir.signature import Buffer

_SCRATCH = "a kernel's scratch memory"
_NOWHERE = Site(None, Location("", 0))


@dataclass(frozen=True, slots=True)
class FlowMismatch:
    """What was not proved. It may be harmless."""

    message: str
    location: Location | None
    where: Term  # Covers the sizes at which it may matter.
    notes: tuple[str, ...] = ()


def _indices(view: View) -> tuple[Term, ...]:
    return tuple(ZERO if size is ONE else var(f"$chain.{dim}") for dim, size in enumerate(view.sizes))


def _renamed(value: Term, old: Sequence[Term], new: Sequence[Term]) -> Term:
    return substitute(value, {a: b for a, b in zip(old, new, strict=True) if a is not ZERO})


@dataclass(frozen=True)
class _Store:
    facts: Facts
    tensor: Buffer
    view: View
    value: Term  # Over `_indices`.
    serial: int
    by_torch: Location | None

    @cached_property
    def layer(self) -> KnownWrite:
        memory = Memory({self.tensor.name: self.tensor}, frozenset())
        access = whole_view(self.facts, memory, self.view, _NOWHERE, STORE)
        access = replace(access, value=_renamed(self.value, _indices(self.view), access.lanes))
        return KnownWrite(self.facts, access, self.tensor, generic_element(self.tensor), (self.serial,))


def _differences(facts: Facts, found: Term, wanted: Term) -> Iterator[Term]:
    """The cases in which `found` is not proved to be the same element, or the same integer."""
    if found is wanted or facts.is_empty():
        return
    if found.op is TermOp.SELECT:
        condition, then, otherwise = found.args
        yield from _differences(facts.assume(condition), then, wanted)
        yield from _differences(facts.assume(~condition), otherwise, wanted)
        return
    a, b = (term.args[0] if term.op is TermOp.BOUNDED else term for term in (found, wanted))
    if a.op is b.op is TermOp.READ and a.name == b.name:
        same = all_of(map(equal, a.args, b.args))
    elif a.sort is b.sort is Sort.INT and (a.ops | b.ops).isdisjoint((TermOp.UNKNOWN, TermOp.READ)):
        same = equal(a, b)
    else:
        yield facts.condition
        return
    yield from () if facts.proves(same) else [facts.condition & ~same]


def _names(term: Term) -> list[str]:
    return [*dict.fromkeys(read.name for read in subterms(term, TermOp.READ))]


def _described(found: Term, wanted: ModelValue) -> str:
    others = [name for name in _names(found) if name != wanted.name]
    if TermOp.UNKNOWN in found.ops:
        return "memory that does not hold it"
    if not found.ops.isdisjoint((TermOp.ADD, TermOp.MULTIPLY, TermOp.ROUNDED)):
        return "something that torch has computed or rounded"
    if others:
        return " and ".join(others)
    if wanted.kind == "state":
        return "it as it is at another token" if _names(found) else "a constant"
    return "other elements of it" if _names(found) else "other numbers"


class ChainFlow:
    def __init__(self, claim: ChainClaim, facts: Facts, buffers: Mapping[str, Buffer]) -> None:
        self._claim, self._facts, self._buffers = claim, facts, buffers
        self._stores: dict[str, list[_Store]] = {}
        self._made: dict[str, Location] = {}  # The latest call that gave each value.
        self._readers: dict[tuple[str, str], list[NodeUse]] = {}
        self.used: list[PlanInstance] = []
        for spec, uses in claim.uses.items():
            for use in uses:
                for value in use.inputs:
                    self._readers.setdefault((spec, value.name), []).append(use)
        for slot in claim.given:
            if slot.value:
                view = slot.held(entire(slot.tensor))
                self._store(view, slot.value.element(_indices(view), slot.before))
        self._fixed = {slot.tensor.name for slot in (*claim.inputs, *claim.weights.values())}

    def mismatch(self, steps: Iterable[ProvedCall | Compute], outputs: Sequence[View]) -> FlowMismatch | None:
        """The first one. None is a proof."""
        for step in steps:
            check_deadline()
            written = [step.target] if isinstance(step, Compute) else step.instances[0].written
            for name in self._fixed.intersection(view.buffer for view in written):
                raise Unsupported(f"this writes to {name}, which a chain must leave as it is", step.location)
            if isinstance(step, Compute):
                self._compute(step)
            elif found := self._call(step):
                return found
        return next(filter(None, map(self._left, self._claim.wanted, outputs)), None)

    def _store(self, view: View, value: Term, by_torch: Location | None = None) -> None:
        stores = self._stores.setdefault(view.buffer, [])
        stores.append(_Store(self._facts, self._buffers[view.buffer], view, value, len(stores), by_torch))

    def _memory(self, read: Sequence[View], *written: View) -> Memory:
        names = [view.buffer for view in read]
        layers = {name: tuple(store.layer for store in self._stores[name]) for name in names if name in self._stores}
        return Memory({v.buffer: self._buffers[v.buffer] for v in (*read, *written)}, frozenset(), layers=layers)

    def _inside(self, view: View) -> Facts:
        return self._facts.assume(within_box(_indices(view), view.sizes))

    def _read(self, view: View) -> Term:
        if (stores := self._stores.get(view.buffer)) and stores[-1].view == view:
            return stores[-1].value
        inside = self._inside(view)
        return inside.simplify(self._memory([view]).read_view(inside, view, _indices(view)))

    def _compute(self, step: Compute) -> None:
        *reads, write = run_compute(step, self._facts, self._memory(step.sources, step.target), 0)
        for access in (*reads, write):
            if any(check_bounds(self._facts, 0, access, self._buffers[access.buffer])):
                raise Unsupported(f"this is not proved to stay inside {access.buffer}", step.location)
        value, dtype = _renamed(write.value, write.lanes, _indices(step.target)), self._buffers[write.buffer].dtype
        if dtype.is_float and not all(dtype.holds(self._buffers[read.buffer].dtype) for read in reads):
            value = reals.rounded(value, dtype)
        self._store(step.target, self._inside(step.target).simplify(value), step.location)

    def _wanted(self, value: ModelValue, view: View, before: Term) -> Term:
        """The latest tokens, as many as the view has."""
        start = before if value.axis is None else self._claim.length - view.sizes[value.axis]
        return value.element(_indices(view), ZERO if start is ZERO or self._facts.proves(start <= 0) else start)

    def _call(self, call: ProvedCall) -> FlowMismatch | None:
        """A call that fits no node is blamed as the nearest that has yet to run."""
        ranked = []
        for instance in call.instances:
            spec, found = instance.contract.spec.id, [*map(self._read, instance.inputs)]
            names = [*map(_names, found)]
            near = [use for own in names for name in own for use in self._readers.get((spec, name), ())]
            for use in dict.fromkeys(near or self._claim.uses.get(spec, ())):
                misses = sum(own not in ([], [value.name]) for own, value in zip(names, use.inputs, strict=True))
                has_run = all(value.name in self._made for value in use.outputs if value)
                ranked.append(((misses > 0, has_run, misses), instance, use, found))
        first = None
        for _, instance, use, found in sorted(ranked, key=lambda entry: entry[0]):
            if not (mismatch := self._unfit(instance, use, found, call.location)):
                self._run(instance, use, call.location)
                return None
            first = first or mismatch
        message = "this call is proved for no node of this part of the model"
        return first or FlowMismatch(message, call.location, self._facts.condition)

    def _unfit(self, instance: PlanInstance, use: NodeUse, found: Sequence[Term], at: Location) -> FlowMismatch | None:
        facts, sizes = self._facts, instance.sizes
        before = self._claim.length - sizes[use.window] if use.window is not None else ZERO
        whole = all_of(equal(sizes[size], wanted) for size, wanted in use.sizes.items())
        if not facts.proves(whole & (before >= 0)):
            message = f"{use.name} is not given just the tokens that it needs"
            return FlowMismatch(message, at, facts.condition & ~(whole & (before >= 0)))
        for tensor, view, value, term in zip(
            use.spec.signature.tensors, instance.inputs, use.inputs, found, strict=True
        ):
            wanted = self._wanted(value, view, before)
            if (where := next(_differences(self._inside(view), term, wanted), None)) is not None:
                needed = "zeros" if wanted is ZERO else value.name
                message = f"{use.name} needs {needed} as its `{tensor.name}`, and is given {_described(term, value)}"
                suspect = self._arranger(view, term, value)
                return FlowMismatch(message, suspect or at, where, (f"the call is at {at}",) if suspect else ())
            if tensor.contents and not tensor.dtype.is_float:
                least, greatest = (substitute(end, sizes) for end in (tensor.contents.least, tensor.contents.greatest))
                if not self._inside(view).proves((wanted >= least) & (wanted <= greatest)):
                    raise Unsupported(f"{value.name} is not proved to be in the range that {use.name} takes", at)
        return None

    def _arranger(self, view: View, found: Term, wanted: ModelValue) -> Location | None:
        """The torch step that last wrote there, unless the call was given another tensor altogether."""
        is_its_entry = any(
            slot.value is wanted and slot.tensor.name == view.buffer for slot in self._claim.kept.values()
        )
        stores, names = self._stores.get(view.buffer), _names(found)
        return stores[-1].by_torch if stores and (is_its_entry or wanted.name in names or not names) else None

    def _run(self, instance: PlanInstance, use: NodeUse, at: Location) -> None:
        outputs = [(view, value) for n, view in instance.outputs.items() if (value := use.outputs[n])]
        for view in (view for view in instance.written if all(view != output for output, _ in outputs)):
            self._store(view, reals.read(_SCRATCH, (), Sort.REAL if self._is_float(view) else Sort.INT))
        for view, value in outputs:
            self._store(view, self._wanted(value, view, self._claim.length if value.kind == "state" else ZERO))
            self._made[value.name] = at
        self.used.append(instance)

    def _is_float(self, view: View) -> bool:
        return self._buffers[view.buffer].dtype.is_float

    def _left(self, slot: ChainSlot, output: View) -> FlowMismatch | None:
        value, view = slot.value, slot.held(output)
        assert value is not None
        found = self._read(view)
        where = next(_differences(self._inside(view), found, value.element(_indices(view), slot.before)), None)
        if where is None:
            return None
        stores = self._stores.get(view.buffer)
        # The step that put it there; or the call whose output was dropped; or the one whose output came instead.
        lines = (stores[-1].by_torch if stores else None, *map(self._made.get, (value.name, *_names(found))))
        message = f"{slot.tensor.name} should end as {value.name}, and has {_described(found, value)}"
        return FlowMismatch(message, next(filter(None, lines), None), where)
