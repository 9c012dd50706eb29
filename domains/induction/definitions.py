"""Replaces the unknown values of systems by their closed forms. A system is solved when first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from formalera.domains import proof_log
from formalera.domains.induction.cells import cells_of
from formalera.domains.induction.matching import Match, atom_of, unfolded
from formalera.domains.induction.ranking import best_so_far
from formalera.domains.induction.solving import by_induction, without_scans
from formalera.domains.induction.system import ClosedForm, System, Variable
from formalera.domains.normal.equality.comparison import Comparison, LemmaProver
from formalera.domains.normal.equality.short_segments import with_argmaxes_named, with_short_segments_unrolled
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import positions
from formalera.domains.rules.orders import Choices, Orders
from formalera.domains.rules.powers import TooLarge
from formalera.domains.rules.rewriter import Rewriter
from formalera.domains.rules.rule import Rule
from formalera.domains.terms import ZERO, Sort, Term, TermOp, substitute
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import subterms
from formalera.domains.terms.rounding import filled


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
        scans = [scan for scan in subterms(formula, TermOp.SCAN) if not has_bound_variable(scan)]
        lemmas, counts = self._normal.new(LemmaProver), set[tuple[Term, Term]]()
        found: dict[object, tuple[Term, tuple[int, ...]] | None] = {}

        def loop(unknown: Term) -> Term | None:
            if unknown.data not in self._named or unknown.sort is not Sort.REAL:
                return None
            system, variable = self._named[unknown.data]
            match = Match(system, variable, unknown, facts, lemmas.equal)
            if match.key not in found:
                pairs = match.candidates(scans) if system.kind == "loop" else ()
                found[match.key] = next((pair for pair in pairs if match.holds(*pair, self.resolved)), None)
            if (pair := found[match.key]) is None:
                return None
            counts.add((pair[0], match.count))
            value = match.value(*pair, match.count, unknown.args[len(unknown.args) - len(variable.lanes) :])
            return proof_log.step("loop is the spec's scan", facts.conditions, unknown, value)

        def state(t: Term) -> Term | None:
            scan, *place = t.args
            place[0] = facts.simplify(place[0])
            ahead = (scan, place[0] - 1) in counts and facts.proves(place[0] >= 1)
            return (unfolded if ahead else atom_of)(scan, place) if scan in scans else None

        return filled(term, loop), filled(formula, state, TermOp.STATE)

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
        place = {name: index for name, index in zip(names, unknown.args[1:], strict=True) if name.op is TermOp.VAR}
        value = substitute(form(system.so_far if running else system.everything), place)
        return proof_log.step("closed form by induction", system.facts.conditions, unknown, value)

    def _solve(self, system: System, variable: Variable) -> ClosedForm | None:
        cells = cells_of(system, variable, self.resolved)
        if cells is None:
            return None
        normal, entry = self._normal.new(LemmaProver), system.facts.assume(variable.tile)
        if any(cell.state.sort is Sort.INT for cell in cells):
            facts = entry.assume(system.everything.contains(system.counter))
            return best_so_far(system, cells, facts, normal)
        return by_induction(system, variable, cells, entry, normal)


def compared(
    facts: Facts,
    systems: Iterable[System],
    term: Term,
    formula: Term,
    loaded: Sequence[Rule] = (),
    reread: Callable[[Term], Term] = lambda term: term,
    choices: Choices | None = None,
    ranges: Mapping[str, float] | None = None,
) -> tuple[Term, Comparison]:
    """`term` with the closed forms that were found for it, and the comparison of that with a formula.

    `loaded` has the user's trusted rules. `reread` rewrites the term once it has its closed forms.
    `choices` and `ranges` are for `Orders`.
    """
    rewriter = Rewriter(loaded)
    # A normaliser of its own, so that no literal is reported as read for an arm that stays.
    term = Normaliser(ZERO, facts, rewriter).rewritten(loaded, facts, term)
    normal = Normaliser(formula, facts, rewriter)
    definitions, lemmas = Definitions(systems, normal), normal.new(LemmaProver)
    solved, formula = facts.simplify(definitions.resolved(facts.simplify(term))), without_scans(formula, normal, facts)
    if TermOp.SCAN in formula.ops:
        solved, formula = definitions.matched(facts, solved, formula)
    solved = reread(solved)
    term = solved
    if TermOp.PLACE in formula.ops:
        orders = Orders(facts, lemmas, {} if choices is None else choices, ranges or {})
        formula, term = orders.of_spec(formula), orders.of_kernel(term)
        if (with_top := orders.of_kernel(term, "first")) is not term:
            formula, term = orders.of_kernel(formula, "first"), with_top
    if (short := with_short_segments_unrolled(facts, term)) is not term:
        term = short
        if not (plain := Comparison(facts, *with_argmaxes_named(term, formula), normal)).open_cases():
            return solved, plain
    if positions.indexing(term) and not any(TermOp.COMPARE in read.ops for read in subterms(formula, TermOp.READ)):
        term = positions.anywhere(lemmas.rewritten(positions.PICKING, facts, term, positions.INDEXING))
    return solved, Comparison(facts, lemmas.with_keys(facts, term), lemmas.with_keys(facts, formula), normal)
