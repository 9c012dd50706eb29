"""Runs `for t in range(n)` for every n at once.

The body runs twice, with a symbolic t. The first pass shows what it changes. Those tensors then become
placeholders, so the second pass gives one step of a recurrence. Whatever does not fit raises NeedsUnrolling.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import Term, TermOp, all_of, equal, substitute, var
from formalera.domains.terms.core import subterms
from formalera.frontends.pytorch.aten.arrays import Formula, tabulate
from formalera.frontends.references.recurrences import LoopVariable, NeedsUnrolling, placeholder, resolved, solved
from formalera.frontends.references.syntax import LoopBody, body_at
from formalera.frontends.references.values import SharedMemory, TensorValue, Values, may_alias, stand_in
from formalera.frontends.standins.base.recording import Recording, users_frames
from formalera.frontends.standins.environment.objects import fingerprint
from formalera.frontends.standins.sizes.guards import Guards
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, holds, number_for, pinned, term_of
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES

_IMMUTABLE = (torch.Tensor, torch.dtype, torch.device, ModuleType, int, float, str, type(None), *SYMBOLIC)
_STALE = "a tensor from an earlier pass of a loop is not modelled"


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return callable(value) or isinstance(value, _IMMUTABLE)


class Loops:
    def __init__(self, recording: Recording, values: Values, guards: Guards) -> None:
        self._recording, self._values, self._guards = recording, values, guards
        self._counters: list[Term] = []

    @property
    def count(self) -> int:
        return len(self._counters)

    def escapes(self, term: Term) -> bool:
        """Whether the term still refers to a counter or a placeholder."""
        names = (read.name for read in subterms(term, TermOp.READ))
        return not term.free.isdisjoint(self._counters) or any(name.startswith("@t") for name in names)

    def __call__(self, *bounds: Any) -> Iterator[Any] | None:
        """Stands for `range`. None leaves the loop to Python."""
        if not 1 <= len(bounds) <= 3 or not all(type(bound) in (int, torch.SymInt) for bound in bounds):
            return None
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        step = pinned(step)
        trips = (term_of(stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
        if not step or (not trips.free and trips.number <= LIMITS.reference_trips) or not holds(trips >= 1):
            return None
        frame = next(users_frames())
        body, visible = body_at(frame), {**frame.f_globals, **frame.f_locals}
        if body is None or not all(_is_immutable(visible.get(name)) for name in body.others):
            return None
        counter = var(f"@t{self.count}")
        self._counters.append(counter)
        loop = _SymbolicLoop(frame, body, self._values, counter, trips)
        return self._as_tracer(loop.passes(term_of(start) + step * counter, self._guards))

    def _as_tracer(self, indices: Iterator[Any]) -> Iterator[Any]:
        """The work between the passes is the tracer's own."""
        while True:
            with self._recording.running(host_code=False), torch._C._DisableTorchDispatch():
                index = next(indices, None)
            if index is None:
                return
            yield number_for(index)


@dataclass
class _SymbolicLoop:
    frame: FrameType
    body: LoopBody
    values: Values
    counter: Term
    trips: Term
    known: dict[str, Formula] = field(default_factory=dict)  # What is carried, after `counter` passes.

    def passes(self, index: Term, guards: Guards) -> Iterator[Term]:
        values, entering = self.values, self._carried()
        older, initial = values.contents(), {key: values.of(tensor).read() for key, tensor in entering.items()}
        before, python_state = (guards.domain, guards.example, guards.decided), self._python_state()
        guards.domain = guards.domain.assume((self.counter >= 0) & (self.counter < self.trips))
        guards.example, guards.decided = {**guards.example, self.counter: 0}, {}

        yield index
        written, rebound = self._changes(older, entering)
        cells = {f"{self.counter}.{number}": cell for number, cell in enumerate(written)}
        initial |= {key: TensorValue(SharedMemory(older[cell])).read() for key, cell in cells.items()}
        if not all(_alike(values.of(tensor).read(), initial[key]) for key, tensor in rebound.items()):
            raise NeedsUnrolling
        for cell in values.contents().keys() - older.keys():
            cell.contents = _STALE
        for key, cell in cells.items():
            cell.contents = placeholder(key, initial[key])
        for key, tensor in rebound.items():
            values.hold(tensor, TensorValue(SharedMemory(placeholder(key, initial[key]))))
        between, entering = values.contents(), self._carried()

        yield index
        written_again, last = self._changes(between, entering)
        if written_again != written or last.keys() != rebound.keys() or self._python_state() != python_state:
            raise NeedsUnrolling
        steps = {key: values.of(tensor).read() for key, tensor in last.items()}
        steps |= {key: TensorValue(cell).read() for key, cell in cells.items()}
        if not all(_alike(step, initial[key]) for key, step in steps.items()):
            raise NeedsUnrolling
        guards.domain, guards.example, guards.decided = before
        self.known = solved({key: LoopVariable(initial[key], step) for key, step in steps.items()}, self.counter)

        series = {name: self._series(self.frame.f_locals[name][-1], written, steps) for name in self.body.collecting}
        for cell in values.contents().keys() - between.keys():
            cell.contents = self._at(cell.contents, self.trips - 1) if isinstance(cell.contents, Formula) else _STALE
        for key, cell in cells.items():
            cell.contents = self._at(self.known[key], self.trips)
        for key, tensor in last.items():
            may_alias(values.of(tensor).cell, final := SharedMemory(self._at(self.known[key], self.trips)))
            values.hold(tensor, TensorValue(final))
        for name, array in series.items():
            marker = stand_in(array.sizes[1:], TORCH_DTYPES[array.dtype])
            may_alias(values.of(self.frame.f_locals[name][-1]).cell, appended := SharedMemory(_STALE, series=array))
            self.frame.f_locals[name][-2:] = [values.hold(marker, TensorValue(appended))]

    def _python_state(self) -> list[Any]:
        """Of the objects that the body uses, and of the globals of those that are functions."""
        visible = {**self.frame.f_globals, **self.frame.f_locals}
        used = [visible.get(name) for name in self.body.others]
        used += [f.__globals__.get(name) for f in used if isinstance(f, FunctionType) for name in f.__code__.co_names]
        return [fingerprint(value) for value in used]

    def _carried(self) -> dict[str, torch.Tensor]:
        found = {f"{self.counter}:{name}": self.frame.f_locals.get(name) for name in self.body.carried}
        tensors = {key: value for key, value in found.items() if isinstance(value, torch.Tensor) and value.is_meta}
        if len(tensors) < len(found):
            raise NeedsUnrolling
        return tensors

    def _changes(
        self, before: Mapping[SharedMemory, Formula | str], entering: Mapping[str, torch.Tensor]
    ) -> tuple[list[SharedMemory], dict[str, torch.Tensor]]:
        """The older cells that a pass wrote, and the names that it bound to new tensors, which share no memory."""
        rebound = {key: tensor for key, tensor in self._carried().items() if tensor is not entering[key]}
        if len({*before, *(self.values.of(tensor).cell for tensor in rebound.values())}) < len(before) + len(rebound):
            raise NeedsUnrolling
        return [cell for cell, old in before.items() if cell.contents is not old], rebound

    def _at(self, x: Formula, number: Term) -> Formula:
        return Formula(x.sizes, x.dtype, substitute(resolved(x.element, self.known), {self.counter: number}))

    def _series(self, item: Any, written: Sequence[SharedMemory], steps: Mapping[str, Formula]) -> Formula:
        if not isinstance(item, torch.Tensor) or self.values.of(item).cell in written:
            raise NeedsUnrolling
        x = self.values.of(item).read()
        key = next((key for key, step in steps.items() if step is x), None)
        x = self._at(x, self.counter) if key is None else self._at(self.known[key], self.counter + 1)
        return tabulate([self.trips, *x.sizes], x.dtype, lambda at: substitute(x[at[1:]], {self.counter: at[0]}))


def _alike(a: Formula, b: Formula) -> bool:
    return a.dtype == b.dtype and a.rank == b.rank and holds(all_of(map(equal, a.sizes, b.sizes)))
