"""The Python integers that a loop carries, as in `start += n`.

One pass suggests what each pass adds. The variable then starts every pass as the sum of that, which is right by
induction if every path adds the same.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from types import FrameType

import torch

from formalera.domains.terms import ZERO, Sort, Term, TermOp, equal, reals, substitute, var
from formalera.domains.terms.core import subterms
from formalera.domains.theories.offsets import bounds_in
from formalera.frontends.references.contents import variable_for
from formalera.frontends.references.recurrences import NeedsUnrolling
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.paths import DataPath
from formalera.frontends.standins.sizes.symbolic import number_for, term_of

_INTEGERS = (int, torch.SymInt)


class Tallies:
    def __init__(self, frame: FrameType, carried: Sequence[str], counter: Term) -> None:
        self._frame, self._counter, known = frame, counter, frame.f_locals
        self.initial = {name: term_of(known[name]) for name in carried if type(known.get(name)) in _INTEGERS}
        self._steps: dict[str, Term] = {}
        self._given: dict[str, Term] = {}

    def _added(self, step: Term, passes: Term) -> Term:
        t, earlier = self._counter, var("@earlier")
        if t not in step.free:
            return step * passes
        for start in (start for start in bounds_in(step) if substitute(start, {t: t + 1}) - start is step):
            return substitute(start, {t: passes}) - substitute(start, {t: ZERO})
        return reals.total([earlier], (earlier >= 0) & (earlier < passes), substitute(step, {t: earlier}), Sort.INT)

    def set_after(self, passes: Term) -> None:
        for name, initial in self.initial.items():
            added = self._added(self._steps.get(name, ZERO), active_guards().meant(passes))
            self._given[name] = initial + variable_for(added)
            self._frame.f_locals[name] = number_for(self._given[name])
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))

    def notes_changes(self, path: DataPath) -> bool:
        """Whether the pass is the first to change one."""
        known = len(self._steps)
        for name, given in self._given.items():
            if type(value := self._frame.f_locals.get(name)) not in _INTEGERS:
                raise NeedsUnrolling
            step = active_guards().meant(term_of(value) - given)
            if not path.decide(equal(step, self._steps.get(name, ZERO))):
                if name in self._steps or any(read.name.startswith("@") for read in subterms(step, TermOp.READ)):
                    raise NeedsUnrolling
                self._steps[name] = step
        return len(self._steps) > known
