"""Replaces the unknown values of systems by their closed forms. A system is solved when first needed."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from formalera.domains.induction import folds, proof
from formalera.domains.induction.cells import cells_of
from formalera.domains.induction.data import Data
from formalera.domains.induction.guess import Guess
from formalera.domains.induction.ranking import best_so_far
from formalera.domains.induction.system import ClosedForm, Iterations, System, Variable
from formalera.domains.normal.equality import Comparison
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.literals import Literals
from formalera.domains.normal.positions import with_keys
from formalera.domains.normal.powers import TooLarge
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, all_of, any_of, reals, select, substitute
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.rounding import filled

_PLAIN = frozenset({"nonnegative", "zero", "poly", "var", "const"})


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
        if any(cell.state.sort is Sort.INT for cell in cells):
            facts = entry.assume(system.everything.contains(system.counter))
            return best_so_far(system, cells, facts, partial(_are_equal, normal))
        return _by_induction(system, variable, Data(system.counter, cells), entry, normal)


def _by_induction(
    system: System, variable: Variable, data: Data, entry: Facts, normal: Normaliser
) -> ClosedForm | None:
    """The proof assumes next to nothing, which keeps it quick. The full facts then rule out its open cases."""
    target, running = data.cells[0], entry.assume(system.everything.contains(system.counter))
    bounds = (c for c in entry.conditions if len(c.free) == 1 and c.free <= data.free and c.ops <= _PLAIN)
    facts = Facts.of(all_of(bounds) & (system.counter >= 0))
    guess = Guess(system, data.cells, facts, normal)
    forms = guess.run()

    def possible(given: Facts, cases: Iterable[Term]) -> Term:
        shown = (all_of(c for c in conjuncts(data.shown(case)) if "opaque" not in c.ops) for case in cases)
        return any_of(case for case in shown if not given.assume(case).is_empty())

    def closed(unfounded: Term, unproved: Term, done: Iterations) -> Term:
        values = proof.holding(forms, folds.over(system.counter, done), partial(proof.whatever, system, done))
        unknown = reals.unknown(variable.running, Sort.REAL, (*system.scope, done.count, *variable.lanes))
        lost = unfounded | folds.somewhere(system.counter, done, unproved)
        return select(lost, unknown, data.shown(values[target.state]))

    if forms[target] is None:
        return None
    if system.kind != "loop":
        return partial(closed, FALSE, FALSE) if proof.holds_on_every_tree(system, forms, facts, normal) else None
    unproved = possible(running, proof.open_steps(system, forms, facts, normal))
    if unproved is not FALSE and target.initial is not ZERO:
        guess.idle = ZERO
        unproved = possible(running, proof.open_steps(system, forms, facts, normal))
    unfounded = possible(entry, proof.open_starts(system, forms, facts, normal))
    return None if TRUE in (unproved, unfounded) else partial(closed, unfounded, unproved)


def compared(facts: Facts, systems: Iterable[System], term: Term, formula: Term) -> tuple[Term, Comparison]:
    """`term` with the closed forms that were found for it, and the comparison of that with a formula."""
    normal = Normaliser(Literals(formula), facts, formula)
    solved = facts.simplify(Definitions(systems, normal).resolved(facts.simplify(term)))
    keyed = (with_keys(facts, side, partial(_are_equal, normal.afresh())) for side in (solved, formula))
    return solved, Comparison(facts, next(keyed), next(keyed), normal)


def _are_equal(normal: Normaliser, facts: Facts, term: Term, formula: Term) -> bool:
    return not Comparison(facts, term, formula, normal).open_cases()
