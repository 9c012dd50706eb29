"""Pairs values of a Plan with values of its reference."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Term
from formalera.engine.cuts.flow import Held, Numbers, ValueFlow, layout, operands
from formalera.engine.cuts.hazards import Hazards
from formalera.engine.cuts.ranges import CutRanges
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.operators import elements, is_layer, plain_name
from formalera.engine.ir.plan import Compute, KernelLaunch, Plan, View
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import CUT


class Place(NamedTuple):
    """A tensor, as it is after so many steps."""

    view: View
    steps: int


class CutPoint(NamedTuple):
    """Both sides go on with the input `given` in place of what their steps left in these views."""

    given: Buffer
    ours: Place
    theirs: Place
    premises: tuple[tuple[Place, Place], ...]  # What must be proved equal first, ours and theirs.
    is_call: bool  # Whether torch makes the value on both sides. Otherwise the value itself is the premise.


def whole(tensor: Buffer, sizes: tuple[Term, ...] | None = None) -> View:
    """All of its memory, in order."""
    shaped = tensor if sizes is None else Buffer(tensor.name, tensor.dtype, sizes)
    return View(tensor.name, ZERO, shaped.sizes, shaped.strides)


class Matching:
    def __init__(self, plan: Plan, reference: Plan, signature: Signature, claim: Claim) -> None:
        numbers = Numbers(claim, plan.circumstances.may_narrow)
        self._plan, self._claim = plan, claim
        self._ours, self._theirs = ValueFlow(plan, signature, numbers), ValueFlow(reference, signature, numbers)
        self._steps = [step for step in reference.steps if isinstance(step, Compute)]
        self._layers: dict[int, list[tuple[int, list[int]]]] = {}  # By the call: each step, with its operands' numbers.
        for number, step in enumerate(self._steps):
            if is_layer(step.name):
                call = self._theirs.call(step)
                self._layers.setdefault(call, []).append((number, self._theirs.numbered(step)))
            self._theirs.add(step)
        results = [view.buffer for view in reference.outputs] + [tensor.name for tensor in signature.tensors]
        self._hazards = Hazards(reference, self._theirs, (self._theirs.held[name] for name in results))
        # Whether a weight that starts with other values matters is for a proof to find.
        for name in {start.name for start in plan.starts} & self._ours.held.keys():
            self._ours.held[name] = Held(self._ours.buffers[name], numbers.fresh(), frozenset({name}))
        self._ranges = CutRanges(Facts.of(signature.domain & reference.region), self._steps, self._theirs)
        self._matched: set[int] = set()
        self._operands: dict[Held, Held] = {}  # Ours for each of theirs, where a premise says that they are equal.
        self.calls = [*self._calls()]

    def _given(self, number: int, sizes: tuple[Term, ...], kind: str = "") -> Buffer:
        step, (made,) = self._steps[number], self._theirs.made[number]
        dtype = made.buffer.dtype
        contents = self._ranges.of(made) if dtype.is_float and not self._claim.reals else None
        return Buffer(f"{plain_name(step.name)}{kind}{CUT}{made.number}", dtype, sizes, contents=contents)

    def _calls(self) -> Iterator[CutPoint]:
        for position, step in enumerate(self._plan.steps):
            found = self._partner(step) if isinstance(step, Compute) and is_layer(step.name) else None
            if found and isinstance(step, Compute):
                number, wanted = found
                other = self._steps[number]
                pairs = zip(operands(step), operands(other), self._ours.numbered(step), wanted, strict=True)
                premises = tuple((Place(a, position), Place(b, number)) for a, b, m, n in pairs if m != n)
                places = Place(step.target, position + 1), Place(other.target, number + 1)
                self._matched.add(number)
                self._note_operands(step, number)
                yield CutPoint(self._given(number, step.target.sizes), *places, premises, is_call=True)
            self._ours.add(step, found[1] if found else None)

    def _note_operands(self, step: Compute, number: int) -> None:
        views = zip(operands(step), operands(self._steps[number]), strict=True)
        for (a, b), ours, theirs in zip(views, self._ours.operands(step), self._theirs.read[number], strict=True):
            is_alike = layout(a) == layout(b) and self._outline(ours) == self._outline(theirs)
            if is_alike and ours.number != theirs.number and ours.step is not None:
                self._operands[theirs] = ours

    def _partner(self, step: Compute) -> tuple[int, list[int]] | None:
        """The same call on the same operands, or else the first on operands that are made from the same inputs."""
        if step.formula is not None and not self._ours.buffers[step.target.buffer].dtype.is_float:
            return None  # A position has a range that only its formula shows.
        alike = self._layers.get(self._ours.call(step), [])
        alike = [(number, wanted) for number, wanted in alike if self._hazards.allows_cut(number)]
        own, inputs = self._ours.numbered(step), [value.inputs for value in self._ours.operands(step)]
        likely = (
            (number, wanted)
            for number, wanted in alike
            if number not in self._matched and inputs == [value.inputs for value in self._theirs.read[number]]
            if not self._hazards.needs_exact(number)
        )
        return next((pair for pair in alike if pair[1] == own), None) or next(likely, None)

    def between_kernels(self, *, early: bool = False) -> list[CutPoint]:
        """Where a kernel seems to leave in memory what one layer of the reference hands to the next.

        If `early`, it seems to leave a layer's own result, and a later kernel to apply the functions that follow.
        """
        shared, ours = {cut.ours.steps for cut in self.calls}, dict[Hashable, list[Held]]()
        layers = (
            position
            for position, step in enumerate(self._plan.steps)
            if isinstance(step, KernelLaunch) or (is_layer(step.name) and position + 1 not in shared)
        )
        read = (value for position in layers for value in self._ours.read[position] if self._is_whole_result(value))
        for value in sorted(dict.fromkeys(read), key=self._preference):
            if (value.step or 0) + 1 not in shared:
                ours.setdefault(self._outline(value), []).append(value)
        pairs: dict[Held, Held] = {}
        for outline, theirs in (self._made_by_layers() if early else self._handed_over()).items():
            computed = [value for value in ours.get(outline, ()) if self._preference(value)[0]]
            if len(computed) == len(theirs) or early:
                pairs.update(zip(theirs, computed, strict=False))
            elif outline in ours:
                pairs[theirs[-1]] = ours[outline][-1]
        return [self._between(own, value) for value, own in (pairs | self._forks()).items()]

    def _is_whole_result(self, value: Held) -> bool:
        """A kernel that also leaves sums of it has used what a cut would hide."""
        return value.step is not None and len(self._ours.made[value.step]) == 1

    def _preference(self, value: Held) -> tuple[bool, int]:
        """The last that is computed, since a copy after it may have another layout."""
        step = self._plan.steps[value.step or 0]
        return isinstance(step, KernelLaunch) or step.arithmetic, value.step or 0

    def _forks(self) -> dict[Held, Held]:
        """Operands of shared calls that also go past them, as a residual does. Uncut, each would hold all before it."""
        read = (value for number in self._hazards.live - self._matched for value in self._theirs.read[number])
        return {value: self._operands[value] for value in read if value in self._operands and self._may_cut(value)}

    def _may_cut(self, value: Held) -> bool:
        if value.step is None or not value.buffer.dtype.is_float:
            return False
        return self._hazards.allows_cut(value.step) and not self._hazards.needs_exact(value.step)

    def _handed_over(self) -> dict[Hashable, list[Held]]:
        """The operands of layers and reductions that kernels compute after a layer, by their outline."""
        found: list[Held] = []
        deep: set[int | None] = set()
        for number, step in enumerate(self._steps):
            if number in self._matched or number not in self._hazards.live:
                continue
            earlier = [value for value in self._theirs.made[number][0].sources if value.step in deep]
            deep.update([number] if earlier or is_layer(step.name) else [])
            found += earlier if is_layer(step.name) or (step.formula is not None and step.formula.height) else []
        return self._by_outline(found)

    def _made_by_layers(self) -> dict[Hashable, list[Held]]:
        """The result of the first layer of each outline that kernels compute."""
        numbers = (n for n in sorted(self._hazards.live - self._matched) if is_layer(self._steps[n].name))
        found = self._by_outline(self._theirs.made[number][0] for number in numbers)
        return {outline: values[:1] for outline, values in found.items()}

    def _by_outline(self, values: Iterable[Held]) -> dict[Hashable, list[Held]]:
        found: dict[Hashable, list[Held]] = {}
        for value in filter(self._may_cut, dict.fromkeys(values)):
            found.setdefault(self._outline(value), []).append(value)
        return found

    def _between(self, ours: Held, theirs: Held) -> CutPoint:
        assert ours.step is not None and theirs.step is not None
        sizes = theirs.buffer.sizes
        places = Place(whole(ours.buffer, sizes), ours.step + 1), Place(whole(theirs.buffer), theirs.step + 1)
        return CutPoint(self._given(theirs.step, sizes, " in memory"), *places, (places,), is_call=False)

    def _outline(self, value: Held) -> Hashable:
        return value.inputs, elements(value.buffer.sizes), self._ours.numbers.kind(value.buffer)
