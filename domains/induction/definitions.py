"""Replaces the unknown values of systems by their closed forms. A system is solved when first needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from formalera.domains.induction import folds, proof
from formalera.domains.induction.cells import Cell, cells_of
from formalera.domains.induction.data import Data
from formalera.domains.induction.guess import Guess
from formalera.domains.induction.matching import Match, atom_of, unfolded
from formalera.domains.induction.ranking import best_so_far
from formalera.domains.induction.system import ClosedForm, Iterations, System, Variable
from formalera.domains.normal.cases import has_bound_variable
from formalera.domains.normal.equality import Comparison
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.literals import Literals
from formalera.domains.normal.positions import with_keys
from formalera.domains.normal.powers import TooLarge
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, all_of, any_of, reals, select, substitute, var
from formalera.domains.terms.core import bound_variables, subterms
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

    def matched(self, facts: Facts, term: Term, formula: Term) -> tuple[Term, Term]:
        """Both sides, with one atom for a loop and the scan that it is proved to be."""
        scans = [scan for scan in subterms(formula, "scan") if not has_bound_variable(scan)]
        are_equal, counts = partial(_are_equal, self._normal.afresh()), set[tuple[Term, Term]]()
        found: dict[object, tuple[Term, tuple[int, ...]] | None] = {}

        def loop(unknown: Term) -> Term | None:
            if unknown.data not in self._named or unknown.sort is not Sort.REAL:
                return None
            system, variable = self._named[unknown.data]
            match = Match(system, variable, unknown, facts, are_equal)
            if match.key not in found:
                pairs = match.candidates(scans) if system.kind == "loop" else ()
                found[match.key] = next((pair for pair in pairs if match.holds(*pair, self.resolved)), None)
            if (pair := found[match.key]) is None:
                return None
            counts.add((pair[0], match.count))
            return match.value(*pair, match.count, unknown.args[len(unknown.args) - len(variable.lanes) :])

        def state(t: Term) -> Term | None:
            scan, *place = t.args
            ahead = (scan, place[0] - 1) in counts and facts.proves(place[0] >= 1)
            return (unfolded if ahead else atom_of)(scan, place) if scan in scans else None

        return filled(term, loop), filled(formula, state, "state")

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
        return _by_induction(system, variable, cells, entry, normal)


def _by_induction(
    system: System, variable: Variable | None, cells: Sequence[Cell], entry: Facts, normal: Normaliser
) -> ClosedForm | None:
    """The proof assumes next to nothing, which keeps it quick. The full facts then rule out its open cases.

    With no `variable` to stand for what is left open, the form must be exact.
    """
    data = Data(system, cells)
    target, running = data.cells[0], entry.assume(system.everything.contains(system.counter))
    bounds = (c for c in entry.conditions if len(c.free) == 1 and c.free <= data.free and c.ops <= _PLAIN)
    facts = Facts.of(all_of(bounds) & (system.counter >= 0))
    guess = Guess(system, data.cells, facts, normal, may_divide=variable is not None)
    forms = guess.run()

    def possible(given: Facts, cases: Iterable[Term]) -> Term:
        shown = (all_of(c for c in conjuncts(data.shown(case)) if "opaque" not in c.ops) for case in cases)
        return any_of(case for case in shown if not given.assume(case).is_empty())

    def closed(unfounded: Term, unproved: Term, done: Iterations) -> Term:
        values = proof.holding(forms, folds.over(system.counter, done), partial(proof.whatever, system, done))
        if variable is None:
            return data.shown(values[target.state])
        unknown = reals.unknown(variable.running, Sort.REAL, (*system.scope, done.count, *variable.lanes))
        lost = unfounded | folds.somewhere(system.counter, done, unproved)
        return select(lost, unknown, data.shown(values[target.state]))

    if forms[target] is None and not (target.next.op == "greatest" and any(forms.values())):
        return None
    if system.kind != "loop":
        return partial(closed, FALSE, FALSE) if proof.holds_on_every_tree(system, forms, facts, normal) else None
    unproved = possible(running, proof.open_steps(system, forms, facts, normal))
    if unproved is not FALSE and target.initial is not ZERO:
        guess.idle = ZERO
        unproved = possible(running, proof.open_steps(system, forms, facts, normal))
    unfounded = possible(entry, proof.open_starts(system, forms, facts, normal))
    useless = TRUE in (unproved, unfounded) if variable else (unproved | unfounded) is not FALSE
    return None if useless else partial(closed, unfounded, unproved)


def _without_scans(formula: Term, normal: Normaliser, facts: Facts) -> Term:
    """Gives each scan of one scalar its closed form, if it has one that is defined wherever the steps are."""

    def closed(state: Term) -> Term | None:
        scan, count, *indices = state.args
        if indices:
            return None
        counter, atom = var(f"%scan{scan.height}"), reals.opaque(f"state{scan.height}")
        initial, step = substitute(scan.args[1], {bound_variables(scan)[0]: counter}).args
        step = filled(step, lambda t: atom if t.args[0] is counter else None, "previous")
        cell = Cell(atom, atom, filled(initial, closed, "state"), filled(step, closed, "state"))
        steps = Iterations(count, lambda j: (j >= 0) & (j < count))
        form = _by_induction(System("loop", facts, (), counter, steps, ()), None, [cell], facts, normal.afresh())
        return form(steps) if form and "previous" not in cell.next.ops else None

    return filled(formula, closed, "state")


def compared(facts: Facts, systems: Iterable[System], term: Term, formula: Term) -> tuple[Term, Comparison]:
    """`term` with the closed forms that were found for it, and the comparison of that with a formula."""
    normal = Normaliser(Literals(formula), facts, formula)
    definitions, are_equal = Definitions(systems, normal), partial(_are_equal, normal.afresh())
    solved, formula = facts.simplify(definitions.resolved(facts.simplify(term))), _without_scans(formula, normal, facts)
    if "scan" in formula.ops:
        solved, formula = definitions.matched(facts, solved, formula)
    keyed = (with_keys(facts, side, are_equal) for side in (solved, formula))
    return solved, Comparison(facts, next(keyed), next(keyed), normal)


def _are_equal(normal: Normaliser, facts: Facts, term: Term, formula: Term) -> bool:
    return not Comparison(facts, term, formula, normal).open_cases()
