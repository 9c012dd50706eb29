"""The small problems that cuts leave. If each is proved, so is the Plan.

Let each new input hold what the reference has at its cut. By induction over the Plan's steps, the Plan has the same
there: the premises of a cut read only the inputs of earlier ones. So a wrong guess fails a proof, and nothing worse.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, reals, select, var, within_box
from formalera.domains.values.totality import UNDEFINED, signs
from formalera.engine.cuts.flow import Step, passed
from formalera.engine.cuts.matching import CutPoint, Place, whole
from formalera.engine.interpret.memory import KnownWrite, Memory, generic_element
from formalera.engine.interpret.torch_steps import run_compute
from formalera.engine.interpret.tuning import may_share_key
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.operators import DROPOUT, is_layer
from formalera.engine.ir.plan import Compute, KernelLaunch, Plan, Variant, View
from formalera.engine.ir.spec import ReferenceCalls, Spec, SpecOutput

ONE_SEED = "the call and the reference start from one state of the random generator"


class PlanPiece(NamedTuple):
    plan: Plan
    spec: Spec
    positions: tuple[int, ...]  # Of each of its steps in the whole Plan. A cut after a step has that step's.
    is_premise: bool = False


def _reading(cut: CutPoint, step: Step, view: View, sources: tuple[View, ...]) -> Compute:
    """A step that fills the view from the cut's input. Its other `sources` only show where the value came from."""
    indices, dtype = tuple(var(f"@{d}") for d in range(len(view.sizes))), cut.given.dtype
    sort = Sort.REAL if dtype.is_float else Sort.INT
    formula = reals.read(str(len(sources)), indices, sort)
    name, arithmetic = (step.name, True) if cut.is_call and isinstance(step, Compute) else ("aten.copy_", False)
    return Compute(name, view, (*sources, whole(cut.given)), indices, formula, step.location, arithmetic)


class _Side:
    """Steps, with the cuts in them."""

    def __init__(self, steps: Sequence[Step], cuts: Iterable[tuple[CutPoint, Place]]) -> None:
        self._steps = steps
        self._calls = {at.steps - 1: (cut, at.view) for cut, at in cuts if cut.is_call}
        self._after = {at.steps - 1: (cut, at.view) for cut, at in cuts if not cut.is_call}

    def all(self) -> Iterator[tuple[int, Step]]:
        for position, step in enumerate(self._steps):
            if position in self._calls and isinstance(step, Compute):
                yield position, _reading(self._calls[position][0], step, step.target, step.sources)
            else:
                yield position, step
            if position in self._after:
                cut, view = self._after[position]
                yield position, _reading(cut, step, view, (view,))

    def slice(self, buffers: Iterable[str], end: int, *, own: bool = False) -> list[tuple[int, Step]]:
        """Those of the first `end` that may bear on the buffers. With `own`, a cut after the last is left out."""
        needed, found = set(buffers), list[tuple[int, Step]]()
        for position in reversed(range(end)):
            step = self._steps[position]
            if position in self._after and not (own and position == end - 1):
                cut, view = self._after[position]
                found += [(position, _reading(cut, step, view, ()))] if view.buffer in needed else []
                needed.discard(view.buffer)
            if position in self._calls and isinstance(step, Compute):
                step = _reading(self._calls[position][0], step, step.target, ())
            if not needed.isdisjoint(passed(step) if isinstance(step, KernelLaunch) else [step.target.buffer]):
                found.append((position, step))
                needed.update(passed(step) if isinstance(step, KernelLaunch) else (v.buffer for v in step.sources))
        return found[::-1]


class Pieces:
    def __init__(self, plan: Plan, program: ReferenceCalls, spec: Spec, cuts: Sequence[CutPoint]) -> None:
        given = {cut.given.name: cut.given for cut in cuts}
        self._given, self._plan, self._reference, self._cuts = given, plan, program.plan, cuts
        self._spec = replace(spec, outputs=(), updates=(), programs=())
        steps = zip(program.plan.steps, program.formulas, strict=True)
        self._ours = _Side(plan.steps, [(cut, cut.ours) for cut in cuts])
        theirs = [replace(step, formula=formula) for step, formula in steps if isinstance(step, Compute)]
        self._theirs = _Side(theirs, [(cut, cut.theirs) for cut in cuts])
        self._facts = Facts.of(spec.signature.domain & program.plan.region)
        # As in any spec, a read is finite until `with_theories` says otherwise.
        inputs = [replace(t, contents=None) if t.infinities else t for t in (*spec.signature.tensors, *given.values())]
        buffers = {tensor.name: tensor for tensor in (*inputs, *program.plan.buffers)}
        self._memory = Memory(buffers, frozenset(tensor.name for tensor in inputs))

    def premises(self) -> Iterator[PlanPiece]:
        """No tolerance holds for these, since it would add up."""
        claim, seen = replace(self._spec.claim, tolerance=None), set[object]()
        circumstances = replace(self._plan.circumstances, may_fall_back=True)
        for cut in self._cuts:
            for ours, theirs in cut.premises:
                steps, wanted = (
                    side.slice([at.view.buffer], at.steps, own=not cut.is_call)
                    for side, at in ((self._ours, ours), (self._theirs, theirs))
                )
                key = ours.view, theirs.view, cut.is_call, *(tuple(n for n, _ in side) for side in (steps, wanted))
                if key not in seen:  # A call may have many results.
                    seen.add(key)
                    output = self._output(ours.view.buffer, theirs.view, wanted)
                    plan = replace(self._with(steps), outputs=(ours.view,), kept=frozenset())
                    spec = replace(self._spec, outputs=(output,), claim=claim)
                    yield PlanPiece(replace(plan, circumstances=circumstances), spec, tuple(n for n, _ in steps), True)

    def rest(self, proved: Mapping[int, Variant]) -> PlanPiece:
        """All the steps, so that who does the work is seen. A launch that is `proved` needs only that one config."""
        plan, reference, signature = self._plan, self._reference, self._spec.signature
        results = {view.buffer for view in plan.outputs} | plan.kept | signature.mutable
        results |= {step.target.buffer for step in plan.steps if isinstance(step, Compute) and step.raises}
        needed = {position for position, _ in self._ours.slice(results, len(plan.steps))}
        floats = {tensor.name for tensor in (*signature.tensors, *plan.buffers) if tensor.dtype.is_float}
        for position, step in enumerate(plan.steps):  # One that nothing needs may stray by what an earlier config left.
            read = passed(step) if isinstance(step, KernelLaunch) else {view.buffer for view in step.sources} - floats
            if read and position not in needed and position not in proved:
                needed.update(earlier for earlier, _ in self._ours.slice(read, position))
        launches = [step for step in plan.steps if isinstance(step, KernelLaunch)]

        def narrowed(position: int, step: Step) -> Step:
            if position in needed or position not in proved or not isinstance(step, KernelLaunch):
                return step
            is_tied = any(other is not step and may_share_key(step, other) for other in launches)
            return step if is_tied else replace(step, variants=(proved[position],), key=None)

        def result(name: str, view: View) -> SpecOutput:
            return self._output(name, view, self._theirs.slice([view.buffer], len(reference.steps)))

        names = ["output"] if len(reference.outputs) == 1 else [f"output{n}" for n in range(len(reference.outputs))]
        written = {step.target.buffer for step in reference.steps if isinstance(step, Compute)}
        updates = tuple(result(tensor.name, whole(tensor)) for tensor in signature.tensors if tensor.name in written)
        spec = replace(self._spec, outputs=tuple(map(result, names, reference.outputs)), updates=updates)
        steps = [(position, narrowed(position, step)) for position, step in self._ours.all()]
        draws = any(isinstance(step, Compute) and step.name == DROPOUT for step in plan.steps)
        plan = replace(self._with(steps), assumptions=(*plan.assumptions, *[ONE_SEED] * draws))
        return PlanPiece(plan, spec, tuple(position for position, _ in steps))

    def in_configs(self, chosen: Mapping[int, Variant]) -> PlanPiece:
        """All the steps, with nothing to prove of them. A launch that has no config `chosen` gets its first."""

        def narrowed(position: int, step: Step) -> Step:
            if isinstance(step, Compute):
                return step
            tied = (v for v in step.variants for other in chosen.values() if v.label == other.label)
            return replace(step, variants=(chosen.get(position) or next(tied, step.variants[0]),), key=None)

        steps = [(position, narrowed(position, step)) for position, step in self._ours.all()]
        return PlanPiece(self._with(steps), self._spec, tuple(position for position, _ in steps))

    def _with(self, numbered: Sequence[tuple[int, Step]]) -> Plan:
        plan, steps = self._plan, tuple(step for _, step in numbered)
        return replace(plan, buffers=(*plan.buffers, *self._given.values()), given=frozenset(self._given), steps=steps)

    def _output(self, name: str, view: View, numbered: Sequence[tuple[int, Step]]) -> SpecOutput:
        """What the reference's steps leave in a view. Raises Unsupported."""
        steps = [step for _, step in numbered if isinstance(step, Compute)]
        layers = [s for s in steps if is_layer(s.name) and not any(v.buffer in self._given for v in s.sources[-1:])]
        for step in (step for step in steps if step.formula is None):
            raise Unsupported(
                f"the reference's {step.name} is not modelled, and this makes no such call", step.location
            )
        if len(layers) > LIMITS.uncut_layers:
            reason = LIMITS.more_than("uncut_layers", "layers of the reference have no value in common with this")
            raise Unsupported(reason, layers[-1].location)
        indices = tuple(var(f"%{d}") for d in range(len(view.sizes)))
        formula, stable = (self._element(steps, view, indices, in_floats) for in_floats in (False, True))
        sizes = {var(size): value for size, value in self._reference.example.items()}
        if TermOp.UNKNOWN in formula.ops or signs(formula, sizes) == UNDEFINED:
            raise Unsupported(f"what the reference has for {name} may have no value")
        dtype = self._memory.buffers[view.buffer].dtype
        return SpecOutput(name, dtype, view.sizes, indices, formula, None if stable is formula else stable)

    def _element(self, steps: Sequence[Compute], view: View, indices: Sequence[Term], in_floats: bool) -> Term:
        facts, memory = self._facts, self._memory
        for number, step in enumerate(steps):
            write = run_compute(step, facts, memory, number, whole_functions=in_floats)[-1]
            tensor = memory.buffers[write.buffer]
            memory = memory.with_layer(KnownWrite(facts, write, tensor, generic_element(tensor), (number, 0)))
        inside = facts.assume(within_box(indices, view.sizes))
        value = inside.simplify(memory.read_view(inside, view, indices))
        return select(value, ONE, ZERO) if value.sort is Sort.BOOL else value
