"""Proposes a closed form for each cell, in terms of folds and of the cells solved before it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from formalera.domains.induction.cells import Cell
from formalera.domains.induction.folds import Fold, Span, scaled, support
from formalera.domains.induction.invariants import Invariant, Invariants, atoms_in
from formalera.domains.induction.system import System
from formalera.domains.normal.form import Normaliser
from formalera.domains.normal.to_term import to_term
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.guards import GUARDS
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, const, equal, reals, select
from formalera.domains.terms.cases import case_conditions, has_bound_variable, is_integer_only
from formalera.domains.terms.core import replace, subterms, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import factors, from_factors, monomials
from formalera.domains.values.definedness import extended
from formalera.domains.values.signs import is_positive


@dataclass(frozen=True, slots=True)
class CellValue:
    """What a cell holds after some steps."""

    value: Term
    live: Term = TRUE  # Whether it can serve as a weight: it is not 0, or its exponential is not.


Form = Callable[[Span, Mapping[Term, CellValue]], CellValue]  # From the values of the cells solved before it.


class Guess:
    """For a combiner, the first operand is the state, and nothing comes before the first step."""

    def __init__(
        self, system: System, cells: Sequence[Cell], facts: Facts, normal: Normaliser, *, may_divide: bool
    ) -> None:
        self.may_divide = may_divide
        self.system, self.cells, self.facts, self.normal = system, cells, facts, normal
        self.is_loop = system.kind == "loop"
        # The first iteration may be a special case, so the guess is made from the later ones.
        singled_out = any(equal(system.counter, 0) in subterms(cell.next, TermOp.ZERO) for cell in cells)
        self._later = facts.assume(system.counter >= 1) if singled_out else facts
        self.state = {cell.state: cell for cell in cells}
        self.forms: dict[Cell, Form | None] = {}  # In the order solved. None: it is just some finite value.
        self.idle: Term | None = None  # What to try for a cell with no weight yet, if not its initial value.

    def run(self) -> dict[Cell, Form | None]:
        while pending := [cell for cell in reversed(self.cells) if cell not in self.forms]:
            rules = (self._extreme, self._constant, self._additive, self._linear)
            attempts = ((cell, rule(cell)) for rule in rules for cell in pending)
            # With no form for any, one may still cancel out of the others: most likely a shift.
            shift = min(pending, key=lambda cell: cell.next.op is not TermOp.REAL_MAX)
            cell, form = next((pair for pair in attempts if pair[1]), (shift, None))
            self.forms[cell] = form
        return self.forms

    def _tiled(self, facts: Facts, term: Term) -> Term:
        return self.normal.normalise_tiled(facts, extended(term).real)

    def _guarded(self, term: Term) -> Term:
        return self.normal.rewritten(GUARDS, self.facts, term)

    def _of_step(self, term: Term) -> Term:
        """A combiner's second operand is the step's element."""
        return term if self.is_loop else replace(term, {cell.right: cell.initial for cell in self.cells})

    def _condition(self, condition: Term) -> Term:
        return self.normal.normalise_tiled(self.facts, condition)

    def _fold(self, term: Term, scale: Term = ONE) -> Fold:
        present = self._condition(support(term))
        present = present if is_integer_only(present) else TRUE
        nonfinite = self._condition(extended(reals.multiply(ZERO, reals.add(term, scale))).undefined)
        inside = self.facts.assume(present)
        value = self._tiled(inside, term)
        if scale is not ONE or not is_positive(inside, value):
            return Fold("sum", term, present, nonfinite, scale)
        return Fold("sum", term, present, nonfinite, least="count" if _is_whole(value) else "positive")

    def _extreme(self, cell: Cell) -> Form | None:
        """v = max(v, b), or the same of the negatives."""
        for sign in (lambda t: t, reals.negative):
            if _takes_greater(sign(cell.next), sign(cell.state)):
                b = sign(self._of_step(replace(cell.next, {cell.state: sign(reals.MINUS_INFINITY)})))
                if not atoms_in(b, self.state):
                    start, e = sign(cell.initial) if self.is_loop else reals.MINUS_INFINITY, extended(b)
                    fold = Fold("max", b, self._condition(~e.minus), self._condition(e.undefined | e.plus))
                    return lambda span, held: CellValue(
                        sign(reals.maximum(start, span(fold).value)), ~extended(start).minus | span(fold).present
                    )
        return None

    @cached_property
    def _steps(self) -> dict[Term, Term]:
        """In a row that is not padding. The other rows' masks would only hide how the state moves."""
        masked = (t for c in self.cells for t in subterms(c.next, TermOp.SELECT) if t.args[2] is reals.MINUS_INFINITY)
        parts = (part for t in masked for part in conjuncts(t.args[0]) if part.op is TermOp.NONNEGATIVE)
        fixed = (part for part in parts if self.system.counter not in part.free and not has_bound_variable(part))
        live = self._later.assume(all_of(filter(is_integer_only, fixed)))
        facts = self._later if live.is_empty() else live
        return {c.state: self._step(facts, extended(self._guarded(c.next)).real) for c in self.cells}

    def _step(self, facts: Facts, term: Term, depth: int = 2) -> Term:
        """A normal form. A mask on a whole sum keeps the state inside that sum, so it is taken by cases."""
        form = self.normal.normalise(facts, term)
        masked = (t for total in subterms(form, TermOp.SUM_OVER) for t in subterms(total, TermOp.SELECT))
        masks = (c for t in masked if atoms_in(t, self.state) for c in case_conditions(t.args[0]))
        split = next((c for c in masks if facts.decide(c) is None), None) if depth else None
        if split is None:
            return form
        return select(split, *(self._step(facts.assume(side), term, depth - 1) for side in (split, ~split)))

    @cached_property
    def _invariants(self) -> Invariants:
        return Invariants(self._steps, self.system.counter)

    def _constant(self, cell: Cell) -> Form | None:
        """v stays at its initial constant, as the correction of a compensated sum does over the reals."""
        same = self._steps[cell.state] is cell.initial and cell.initial.op is TermOp.CONST
        return (lambda span, held: CellValue(cell.initial)) if same else None

    def _additive(self, cell: Cell) -> Form | None:
        """weight * v + rest grows by a term that is free of the state."""
        invariant = self._invariants.find(cell.state, [solved.state for solved in self.forms])
        if invariant is None or cell.state.sort is not Sort.REAL:
            return None
        if not self.may_divide and invariant.weight * invariant.feature is not cell.state:
            return None
        whole = to_term(invariant.whole)
        first = replace(whole, {c.state: c.initial for c in self.cells})
        start = to_term(self._tiled(self.facts, first)) if self.is_loop else ZERO
        change = reals.subtract(replace(whole, {c.state: c.next for c in self.cells}), whole) if self.is_loop else first
        fold = self._fold(to_term(self._stateless(self._later, change)))
        return lambda span, held: self._solved(cell, invariant, start, fold, span, held)

    def _stateless(self, facts: Facts, change: Term, depth: int = 3) -> Term:
        """The change of an invariant. The state may cancel only case by case, or only as a fraction."""
        normal = self._tiled(facts, self._guarded(change))
        split = next((c for c in case_conditions(normal) if facts.decide(c) is None), None)
        if not atoms_in(normal, self.state):
            return normal
        if split is None or not depth:
            return self._tiled(facts, replace(to_term(normal), dict.fromkeys(self.state, ZERO)))
        a, b = (self._stateless(facts.assume(side), change, depth - 1) for side in (split, ~split))
        for arm, other, side in (a, b, ~split), (b, a, split):
            if self.normal.normalise_tiled(facts.assume(side), arm) is other:
                return arm
        return select(split, a, b)

    def _solved(
        self, cell: Cell, i: Invariant, start: Term, fold: Fold, span: Span, held: Mapping[Term, CellValue]
    ) -> CellValue:
        values, part = {atom: h.value for atom, h in held.items()}, span(fold)
        weight, rest = (replace(to_term(t), values) for t in (i.weight, -i.rest))
        value = reals.divide(reals.add(reals.add(start, part.value), rest), weight)
        weighted = all_of(held[atom].live for atom in atoms_in(i.weight, self.state))
        live = weighted & (support(start) | part.present)
        if i.feature is not cell.state:
            rate = from_factors({**factors(i.feature.args[0]), cell.state: 0})
            return CellValue(select(live, reals.divide(reals.log(value), to_term(rate)), reals.MINUS_INFINITY), live)
        idle = cell.initial if self.is_loop else ZERO
        if self.idle is not None:
            idle = select(span(self._fold(ONE)).present, self.idle, idle)
        return CellValue(select(weighted, value, idle), live)

    def _linear(self, cell: Cell) -> Form | None:
        """v = a * v + b. A combiner's b is 0 for a product, which then starts from 1."""
        if atoms_in(self._steps[cell.state], self.state) != {cell.state} or cell.state.sort is not Sort.REAL:
            return None
        step = to_term(self._tiled(self.facts, cell.next))
        b, one, two = (self._tiled(self.facts, replace(step, {cell.state: const(n)})) for n in range(3))
        a = one - b
        if self.system.kind == "any order" and b is not ZERO:
            return None
        if TermOp.SELECT not in step.ops and two - one is not a:
            return None
        fold = self._fold(self._of_step(to_term(b)), self._of_step(to_term(a)))
        start = cell.initial if self.is_loop else ONE if b is ZERO else ZERO
        return lambda span, held: CellValue(reals.add(scaled(start, span(fold).scale), span(fold).value))


def _takes_greater(step: Term, state: Term) -> bool:
    if step.op is TermOp.NEGATIVE and step.args[0].op is TermOp.SELECT:
        return all(_takes_greater(reals.negative(arm), state) for arm in step.args[0].args[1:])
    if step.op in (TermOp.SELECT, TermOp.REAL_MAX, TermOp.ROUNDED):
        arms = (_takes_greater(arg, state) for arg in step.args if arg.sort is not Sort.BOOL)
        return all(arms) if step.op is TermOp.SELECT else any(arms)
    return step is state


def _is_whole(normal: Term) -> bool:
    if normal.op is TermOp.SUM_OVER:
        return _is_whole(unbind(normal)[2])
    if normal.op in (TermOp.POLYNOMIAL, TermOp.SELECT):
        whole = normal.op is TermOp.SELECT or all(c.denominator == 1 for c in monomials(normal).values())
        return whole and all(_is_whole(arg) for arg in normal.args if arg.sort is not Sort.BOOL)
    return normal.sort is Sort.INT
