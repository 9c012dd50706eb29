"""Runs `for t in range(n)`, or a loop through the rows of a tensor, for every n at once.

The body runs with a symbolic t, once for each path through its tests. When a pass changes a tensor, that becomes a
placeholder and the passes start again, so that together they give one step of a recurrence. Whatever does not fit
raises NeedsUnrolling.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, equal, substitute, var
from formalera.domains.terms.core import subterms
from formalera.frontends.pytorch.aten.arrays import Formula
from formalera.frontends.references.contents import ValueList
from formalera.frontends.references.iterables import Rows, identity_of
from formalera.frontends.references.merging import every_path, merged
from formalera.frontends.references.recurrences import LoopVariable, NeedsUnrolling, placeholder, resolved, solved
from formalera.frontends.references.series import Series
from formalera.frontends.references.syntax import LoopBody, body_at
from formalera.frontends.references.tallies import Tallies
from formalera.frontends.references.values import SharedMemory, TensorValue, Values, may_alias, stand_in
from formalera.frontends.standins.base.recording import Recording, is_users, users_frames
from formalera.frontends.standins.environment.objects import fingerprint_with_globals
from formalera.frontends.standins.python import SUBSTITUTE_IDS
from formalera.frontends.standins.sizes.guards import Guards
from formalera.frontends.standins.sizes.paths import DataPath
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, holds, number_for, pinned, term_of
from formalera.frontends.standins.tensors.memory import key_of

_IMMUTABLE = (torch.Tensor, torch.dtype, torch.device, ModuleType, int, float, str, type(None), ValueList, *SYMBOLIC)
_STALE = "a tensor from an earlier pass of a loop is not modelled"
_EXAMPLE = 5  # Of a counter. It decides nothing, but Python computes with it.


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return callable(value) or isinstance(value, _IMMUTABLE)


def escapes(term: Term) -> bool:
    """Whether the term still refers to a counter or a placeholder."""
    return any(part.name.startswith("@t") for part in (*subterms(term, TermOp.READ), *term.free))


class Loops:
    def __init__(
        self, recording: Recording, values: Values, guards: Guards, *, even_short: bool = False, patient: bool = False
    ) -> None:
        self._recording, self._values, self._guards, self._even_short = recording, values, guards, even_short
        self._loops: list[_SymbolicLoop] = []
        self.left_short = False  # Whether it has left a loop to Python only because that is short.
        # Unless it is patient, it gives up where a short loop inside a long one seems to double the paths at each pass.
        self._patient, self.is_crowded = patient, False

    @property
    def count(self) -> int:
        return len(self._loops)

    def is_short(self, trips: Term) -> bool:
        """Whether so many passes are simply run."""
        is_few = not trips.free and trips.number <= LIMITS.reference_trips
        self.left_short |= is_few and trips.number > 1
        return is_few and (trips.number <= 1 or not self._even_short)

    def check_finished(self) -> None:
        """No exception may have left a loop. A comprehension's list has an entry for each path, so it must have been
        taken for what it is.
        """
        if not all(loop.is_finished and (loop.is_joined or not loop.body.is_comprehension) for loop in self._loops):
            raise NeedsUnrolling

    def series_of(self, tensors: Sequence[torch.Tensor]) -> Series | None:
        """If the list is what a comprehension made."""
        return next(filter(None, (loop.series_of(tensors) for loop in reversed(self._loops))), None)

    def __call__(self, *bounds: Any) -> Iterator[Any] | None:
        """Stands for `range`. None leaves the loop to Python."""
        if not 1 <= len(bounds) <= 3 or not all(type(bound) in (int, torch.SymInt) for bound in bounds):
            return None
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if not (step := pinned(step)):
            return None
        trips = (term_of(stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
        return self._passes(next(users_frames()), trips, lambda n: start + step * n, is_call=True)

    def through(self, rows: Rows) -> Iterator[Any] | None:
        """For an `__iter__`, which a loop of the user's may have called."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        is_direct = frame and is_users(frame.f_globals)
        return self._passes(frame, term_of(rows.length), rows.at, is_call=False) if frame and is_direct else None

    def _passes(self, frame: FrameType, trips: Term, at: Callable[[Any], Any], is_call: bool) -> Iterator[Any] | None:
        if self.is_short(trips):
            return None
        body, visible = body_at(frame, is_call=is_call), {**frame.f_globals, **frame.f_locals}
        if body is None or not all(_is_immutable(visible.get(name)) for name in body.others) or not holds(trips >= 1):
            return None
        counter = var(f"@t{len(self._guards.meanings)}")
        self._guards.items[counter], self._guards.meanings[counter] = _EXAMPLE, counter
        self._loops.append(loop := _SymbolicLoop(frame, body, self._values, self._guards, counter, trips))
        return self._as_tracer(loop.passes(), lambda: at(number_for(counter)))

    def _as_tracer(self, passes: Iterator[DataPath], item: Callable[[], Any]) -> Iterator[Any]:
        """The work between the passes is the tracer's own."""
        while True:
            with self._recording.running(host_code=False), torch._C._DisableTorchDispatch():
                path = next(passes, None)
            if path is None:
                return
            yield item()
            if self.left_short and not self._patient and 1 << len(path.tests) > LIMITS.value_paths:
                self.is_crowded = True
                raise NeedsUnrolling


class _Pass(NamedTuple):
    path: DataPath
    steps: dict[str, Formula]  # What each placeholder has become.
    appended: dict[str, tuple[TensorValue, Formula]]  # By the list.
    made: frozenset[int]  # The keys of its tensors.


@dataclass
class _SymbolicLoop:
    frame: FrameType
    body: LoopBody
    values: Values
    guards: Guards
    counter: Term
    trips: Term
    initial: dict[str, Formula] = field(default_factory=dict)  # Of what it changes, by the placeholder's name.
    cells: dict[str, SharedMemory] = field(default_factory=dict)  # Those of them that it writes.
    done: list[_Pass] = field(default_factory=list)
    known: dict[str, Formula] = field(default_factory=dict)  # What is carried, after `counter` passes.
    tallies: Tallies = field(init=False)
    appends_carried: bool = False  # Whether a list gets a tensor that the pass before it made.
    is_finished: bool = False
    is_joined: bool = False

    def passes(self) -> Iterator[DataPath]:
        values, guards, outer = self.values, self.guards, self.guards.path
        assert outer is not None
        facts = outer.facts.assume((self.counter >= 0) & (self.counter < guards.meant(self.trips)))
        older, python_state = values.contents(), self._python_state()
        self.tallies = Tallies(self.frame, self.body.carried, self.counter)
        entering = {key: values.of(tensor) for key, tensor in self._carried().items()}
        entered = {key: value.read() for key, value in entering.items()}
        paths, before = every_path(guards, facts), older
        while path := next(paths, None):
            self._start(older)
            before, bound, held, reshaped = values.contents(), self._carried(), values.keys(), len(values.reshaped)
            lengths = {name: len(self.frame.f_locals[name]) for name in self.body.collecting}
            yield path
            if self._python_state() != python_state or not before.keys().isdisjoint(values.reshaped[reshaped:]):
                raise NeedsUnrolling
            appended = self._taken_back(lengths)
            self.appends_carried |= any(x.cell in before and x.cell not in older for x, _ in appended.values())
            if self._notes_changes(older, before, bound, entered) | self.tallies.notes_changes(path):
                paths, self.done = every_path(guards, facts), []
            else:
                self.done.append(_Pass(path, self._steps(), appended, values.keys() - held))
        guards.path = outer
        # Such a name shares the memory that is written in the first pass, and in no other.
        if any(entering[key].cell in self.cells.values() for key in self._rebound()):
            raise NeedsUnrolling
        self._solve(facts)
        self._finish(before, entering)
        self.tallies.set_after(self.trips)
        self.is_finished = True

    def _start(self, older: Mapping[SharedMemory, Formula | str]) -> None:
        """Makes the state that of any pass."""
        self.tallies.set_after(self.counter)
        for cell in () if self.body.is_comprehension else self.values.contents().keys() - older.keys():
            cell.contents = _STALE
        for key, cell in self.cells.items():
            cell.contents = placeholder(key, self.initial[key])
        for key, tensor in self._rebound().items():
            self.values.hold(tensor, TensorValue(SharedMemory(placeholder(key, self.initial[key]))))

    def _python_state(self) -> list[Any]:
        """Of all that the body can reach, and which tensors that holds, since a pass may put others in their place."""
        visible = {**self.frame.f_globals, **self.frame.f_locals}
        # A helper's module gets the substitutes for `float` and the like when the helper first runs.
        return fingerprint_with_globals([visible.get(name) for name in self.body.others], identity_of, SUBSTITUTE_IDS)

    def _carried(self) -> dict[str, torch.Tensor]:
        names = (name for name in self.body.carried if name not in self.tallies.initial)
        found = {f"{self.counter}:{name}": self.frame.f_locals.get(name) for name in names}
        tensors = {key: value for key, value in found.items() if isinstance(value, torch.Tensor) and value.is_meta}
        if len(tensors) < len(found):
            raise NeedsUnrolling
        return tensors

    def _rebound(self) -> dict[str, torch.Tensor]:
        return {key: tensor for key, tensor in self._carried().items() if key in self.initial}

    def _taken_back(self, lengths: Mapping[str, int]) -> dict[str, tuple[TensorValue, Formula]]:
        """Takes what a pass has appended out of the lists."""
        appended = {}
        for name, length in lengths.items():
            entries = self.frame.f_locals[name]
            if len(entries) > length + 1 or not all(isinstance(entry, torch.Tensor) for entry in entries[length:]):
                raise NeedsUnrolling
            if len(entries) > length:
                appended[name] = (value := self.values.of(entries.pop())), value.read()
        return appended

    def _notes_changes(
        self,
        older: Mapping[SharedMemory, Formula | str],
        before: Mapping[SharedMemory, Formula | str],
        bound: Mapping[str, torch.Tensor],
        entered: Mapping[str, Formula],
    ) -> bool:
        """Whether the pass is the first to write some cell, or to bind some name to a new tensor."""
        rebound = {key: self.values.of(tensor) for key, tensor in self._carried().items() if tensor is not bound[key]}
        written = [cell for cell, old in before.items() if cell.contents is not old and cell not in self.cells.values()]
        shares_memory = len({*before, *(value.cell for value in rebound.values())}) < len(before) + len(rebound)
        if shares_memory or not older.keys() >= {*written} or (written and self.body.is_comprehension):
            raise NeedsUnrolling
        if not all(self._alike(value.read(), entered[key]) for key, value in rebound.items()):
            raise NeedsUnrolling
        known = len(self.initial)
        for cell in written:
            key = f"{self.counter}.{len(self.cells)}"
            self.cells[key], self.initial[key] = cell, TensorValue(SharedMemory(older[cell])).read()
        self.initial |= {key: entered[key] for key in rebound}
        return len(self.initial) > known

    def _alike(self, a: Formula, b: Formula) -> bool:
        if (a.dtype, a.rank) != (b.dtype, b.rank):
            return False
        tests = map(equal, a.sizes, b.sizes)
        return all(test.free.isdisjoint(self.guards.meanings) and holds(test) for test in tests)

    def _steps(self) -> dict[str, Formula]:
        steps = {key: self.values.of(tensor).read() for key, tensor in self._rebound().items()}
        return steps | {key: TensorValue(cell).read() for key, cell in self.cells.items()}

    def _solve(self, facts: Facts) -> None:
        guards, variables = self.guards, {}
        for key, initial in self.initial.items():
            step = merged(guards, [(done.path, done.steps[key]) for done in self.done], initial.sizes)
            sizes = tuple(map(guards.meant, initial.sizes))
            variables[key] = LoopVariable(Formula(sizes, initial.dtype, guards.meant(initial.element)), step)
        known, has_scan = solved(variables, self.counter, facts)
        self.known = {key: replace(x, sizes=self.initial[key].sizes) for key, x in known.items()}
        # Written out, such a loop is easier to prove things about than its scan is.
        branches_on_counter = len(self.done) > 1 and not guards.reads_data
        if has_scan and (branches_on_counter or (not self.trips.free and self.trips.number <= LIMITS.reference_trips)):
            raise NeedsUnrolling

    def _finish(self, before: Mapping[SharedMemory, Formula | str], entering: Mapping[str, TensorValue]) -> None:
        """Makes the state that after the last pass."""
        values, has_one_path = self.values, len(self.done) == 1
        if self.body.lasting and not has_one_path:
            raise NeedsUnrolling
        for cell in () if self.body.is_comprehension else values.contents().keys() - before.keys():
            is_known = has_one_path and isinstance(cell.contents, Formula)
            cell.contents = self._at(TensorValue(cell).read(), self.trips - 1) if is_known else _STALE
        for key, cell in self.cells.items():
            cell.contents = self._at(self.known[key], self.trips)
        finals = []
        for key, tensor in self._rebound().items():
            finals.append(final := SharedMemory(self._at(self.known[key], self.trips)))
            may_alias(values.of(tensor).cell, final, *([] if has_one_path else [entering[key].cell]))
            values.hold(tensor, TensorValue(final))
        for name in self.body.collecting:
            if sources := [done.appended[name][0].cell for done in self.done if name in done.appended]:
                if not set(self.cells.values()).isdisjoint(sources):
                    raise NeedsUnrolling
                sources += [entering[key].cell for key in self._rebound() if self.appends_carried]
                may_alias(*sources, *([] if has_one_path else finals), cell := SharedMemory(_STALE))
                cell.series = self._series(name).joined
                self.frame.f_locals[name].append(values.hold(stand_in((), torch.float32), TensorValue(cell)))

    def _resolved(self, term: Term) -> Term:
        return resolved(self.guards.meant(term), self.known)

    def _at(self, x: Formula, number: Term) -> Formula:
        return replace(x, element=substitute(self._resolved(x.element), {self.counter: self.guards.meant(number)}))

    def _series(self, name: str) -> Series:
        entries = [(done.path, done.appended[name][1] if name in done.appended else None) for done in self.done]
        path, x = entries[0]
        if len(entries) == 1 and (key := next((key for key, step in self.done[0].steps.items() if step is x), None)):
            entries = [(path, self._at(self.known[key], self.counter + 1))]
        return Series(self.counter, self.trips, entries, self._resolved)

    def series_of(self, tensors: Sequence[torch.Tensor]) -> Series | None:
        keys = [*map(key_of, tensors)] if self.body.is_comprehension else []
        if all(done.made.isdisjoint(keys) for done in self.done):
            return None
        pairs = [*zip(self.done, tensors, strict=False)]
        if len(tensors) != len(self.done) or not all(key_of(tensor) in done.made for done, tensor in pairs):
            raise NeedsUnrolling
        self.is_joined = True
        entries = [(done.path, self.values.of(tensor).read()) for done, tensor in pairs]
        return Series(self.counter, self.trips, entries, self._resolved)
