"""Replaces the unknown values of a float run's systems by their stand-ins. A system is solved when first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from formalera.domains.floats.recurrences import compensation, folds, linear, positions, softmax
from formalera.domains.floats.recurrences.moments import Moments, Sample, moment
from formalera.domains.floats.recurrences.steps import Update
from formalera.domains.induction import ClosedForm, Iterations, System, Variable
from formalera.domains.induction.cells import cells_of
from formalera.domains.normal.equality.comparison import LemmaProver
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp, reals, substitute
from formalera.domains.terms.rounding import filled

_RULES = (
    folds.plain_fold,
    linear.linear_loop,
    linear.linear_scan,
    positions.ranked,
    compensation.kahan,
    compensation.gathered_losses,
    softmax.rescaled_fold,
    softmax.carried_logarithm,
)
_CHOICES = frozenset({TermOp.READ, TermOp.SELECT, TermOp.NEGATIVE, TermOp.REAL_MAX, TermOp.MAX_OVER, TermOp.INFINITY})


class StandIns:
    def __init__(self, systems: Iterable[System], normal: Normaliser) -> None:
        self.named = {cause: (s, v) for s in systems for v in s.variables for cause in (v.running, v.final, v.right)}
        self.lemmas = normal.new(LemmaProver)
        self._solved: dict[Variable, ClosedForm | None] = {}
        self._moments: dict[Variable, tuple[Moments, Callable[[Iterations], Sample]]] = {}

    def only_chooses(self, term: Term) -> bool:
        """Whether each float in it is an input, 0 or an infinity. Floats then do just what the reals do."""
        seen: set[Variable] = set()

        @cache
        def visit(t: Term) -> bool:
            if t.op is TermOp.UNKNOWN and t.cause in self.named:
                variable = self.named[t.cause][1]
                parts = () if variable in seen else (variable.initial, variable.next)
                seen.add(variable)
                return all(map(visit, (*parts, *t.args[1:])))
            if t.op is TermOp.UNKNOWN:
                return t.cause.kind in (reals.UNINITIALISED, reals.UNDEFINED)
            if t.sort is Sort.REAL and t.op not in _CHOICES:
                return False
            values = t.args[1:] if t.op in (TermOp.SELECT, TermOp.MAX_OVER) else t.args
            is_float = (t.sort is Sort.REAL and t.op is not TermOp.READ) or t.op is TermOp.COMPARE
            return not (is_float and any(v.op is TermOp.CONST and v.number for v in values)) and all(map(visit, t.args))

        return TermOp.FLOAT not in term.ops and visit(term)

    def resolved(self, term: Term) -> Term:
        return filled(term, self._value) if self.named else term

    def _place(self, unknown: Term) -> tuple[Iterations, dict[Term, Term]]:
        system, variable = self.named[unknown.cause]
        running = unknown.cause == variable.running
        names = (*system.scope, *([system.counter] if running else []), *variable.lanes)
        place = {name: index for name, index in zip(names, unknown.args[1:], strict=True) if name.op is TermOp.VAR}
        return system.so_far if running else system.everything, place

    def _form(self, unknown: Term) -> ClosedForm | None:
        if unknown.op is not TermOp.UNKNOWN or unknown.cause not in self.named:
            return None
        system, variable = self.named[unknown.cause]
        if unknown.sort is not variable.sort or unknown.cause == variable.right:
            return None
        if variable not in self._solved:
            self._solved[variable] = None  # So a system that is defined in terms of itself stays unknown.
            self._solved[variable] = variable.known or self._solve(system, variable)
        return self._solved[variable]

    def _value(self, unknown: Term) -> Term | None:
        if (form := self._form(unknown)) is None:
            return None
        done, place = self._place(unknown)
        value = form(done)
        return substitute(self.resolved(value) if self.named[unknown.cause][1].known else value, place)

    def _solve(self, system: System, variable: Variable) -> ClosedForm | None:
        if (cells := cells_of(system, variable, lambda term: term)) is None:
            return None
        entry = system.facts.assume(variable.tile)
        raw = Update(system, cells, entry.assume(system.everything.contains(system.counter)), self.lemmas)
        moments = Moments(raw, self._group, self.resolved)
        if groups := moments.groups():
            self._moments[variable] = moments, groups
            return lambda done: moment(raw, entry, groups(done), second=cells[0] is not moments.cells[0])
        own = [replace(cell, initial=self.resolved(cell.initial), next=self.resolved(cell.next)) for cell in cells]
        problem = replace(raw, cells=own)
        return next(filter(None, (rule(problem) for rule in _RULES)), None)

    def _group(self, facts: Facts, mean: Term, spread: Term | None) -> Sample | None:
        """The values of which these are the moments, by an earlier system."""
        found = []
        for order, unknown in enumerate([mean] if spread is None else [mean, spread]):
            if not self._form(unknown) or (variable := self.named[unknown.cause][1]) not in self._moments:
                return None
            (moments, groups), (done, place) = self._moments[variable], self._place(unknown)
            if moments.cells.index(moments.p.cells[0]) != order:
                return None
            taken = facts.free.union(place, *(index.free for index in place.values()))
            found.append(groups(done).renamed(taken).at(place))
        return found[-1] if found[0][:3] == found[-1][:3] else None
