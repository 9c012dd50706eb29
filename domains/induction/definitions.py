"""Replaces the unknown values of systems by their closed forms. A system is solved when first needed."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from formalera.domains.induction import folds, proof
from formalera.domains.induction.cells import Cell, cells_of
from formalera.domains.induction.guess import Guess
from formalera.domains.induction.ranking import best_so_far
from formalera.domains.induction.system import ClosedForm, Iterations, System, Variable
from formalera.domains.normal.equality import Comparison
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.literals import Literals
from formalera.domains.normal.positions import with_keys
from formalera.domains.normal.powers import TooLarge
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, ZERO, Sort, Term, reals, select, substitute
from formalera.domains.terms.core import fresh
from formalera.domains.terms.logic import exists
from formalera.domains.terms.rounding import filled


class Definitions:
    def __init__(self, systems: Iterable[System], normal: Normaliser) -> None:
        self._normal = normal
        self._named = {cause: (s, v) for s in systems for v in s.variables for cause in (v.running, v.final)}
        self._solved: dict[Variable, ClosedForm | None] = {}

    def resolved(self, term: Term) -> Term:
        """A term that is equal to `term` wherever it is itself defined."""
        return filled(term, self._value) if self._named else term

    def _value(self, unknown: Term) -> Term | None:
        if unknown.data not in self._named:
            return None
        system, variable = self._named[unknown.data]
        if unknown.sort is not variable.sort:
            return None
        if variable not in self._solved:
            self._solved[variable] = None  # So a system that is defined in terms of itself stays unknown.
            with suppress(TooLarge):
                self._solved[variable] = self._solve(system, variable)
        if (form := self._solved[variable]) is None:
            return None
        running = unknown.data == variable.running
        names = (*system.scope, *([system.counter] if running else []), *variable.lanes)
        place = {name: index for name, index in zip(names, unknown.args[1:], strict=True) if name.op == "var"}
        return substitute(form(system.so_far if running else system.everything), place)

    def _solve(self, system: System, variable: Variable) -> ClosedForm | None:
        cells = cells_of(system, variable, self.resolved)
        if cells is None:
            return None
        normal, entry = self._normal.afresh(), system.facts.assume(variable.tile)
        facts = entry.assume(system.everything.contains(system.counter))
        if any(cell.state.sort is Sort.INT for cell in cells):
            return best_so_far(system, cells, facts, partial(_are_equal, normal))
        guess = Guess(system, cells, facts, normal)
        forms = guess.run()
        if forms[cells[0]] is None:
            return None
        if system.kind != "loop":
            proved = proof.holds_on_every_tree(forms, facts, normal)
            return partial(_closed, system, variable, cells[0], forms, FALSE) if proved else None
        unproved = proof.unproved_iterations(system, forms, entry, facts, normal)
        if unproved is not FALSE and cells[0].initial is not ZERO:
            guess.idle = ZERO
            unproved = proof.unproved_iterations(system, forms, entry, facts, normal)
        return None if facts.proves(unproved) else partial(_closed, system, variable, cells[0], forms, unproved)


def _closed(
    system: System, variable: Variable, cell: Cell, forms: proof.Forms, unproved: Term, done: Iterations
) -> Term:
    values = proof.holding(forms, folds.over(system.counter, done), partial(proof.whatever, system, done))
    (j,) = fresh(1, unproved.free)
    lost = exists([j], done.contains(j) & substitute(unproved, {system.counter: j}))
    unknown = reals.unknown(variable.running, Sort.REAL, (*system.scope, done.count, *variable.lanes))
    return select(lost, unknown, values[cell.state])


def compared(facts: Facts, systems: Iterable[System], term: Term, formula: Term) -> tuple[Term, Comparison]:
    """`term` with the closed forms that were found for it, and the comparison of that with a formula."""
    normal = Normaliser(Literals(formula), facts, formula)
    solved = facts.simplify(Definitions(systems, normal).resolved(facts.simplify(term)))
    keyed = (with_keys(facts, side, partial(_are_equal, normal.afresh())) for side in (solved, formula))
    return solved, Comparison(facts, next(keyed), next(keyed), normal)


def _are_equal(normal: Normaliser, facts: Facts, term: Term, formula: Term) -> bool:
    return not Comparison(facts, term, formula, normal).open_cases()
