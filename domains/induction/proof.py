"""Proves guessed forms by induction: over the iterations of a loop, or over the trees of a combiner."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from formalera.domains.induction import folds
from formalera.domains.induction.cells import Cell
from formalera.domains.induction.guess import Form, Held
from formalera.domains.induction.system import Iterations, System
from formalera.domains.normal.definedness import extended
from formalera.domains.normal.equality import Comparison
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Term, all_of, any_of, equal, reals, select
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.rounding import filled

Forms = Mapping[Cell, Form | None]
_NO_STEPS = Iterations(ZERO, lambda j: FALSE)


def holding(forms: Forms, span: folds.Span, free: Callable[[Cell], Term]) -> dict[Term, Term]:
    """The value of each state atom after a span. `free` gives those that have no form."""
    held: dict[Term, Held] = {}
    for cell, form in forms.items():
        held[cell.state] = form(span, held) if form else Held(free(cell), ~extended(free(cell)).minus)
    return {atom: h.value for atom, h in held.items()}


def whatever(system: System, steps: Iterations, cell: Cell) -> Term:
    """The true value of a cell with no form, if every step leaves it finite."""
    value = reals.opaque(f"{cell.state.data} after", (*system.scope, steps.count, *cell.state.args), cell.state.sort)
    return select(equal(steps.count, 0), cell.initial, value)


def _stepped(cell: Cell, values: Mapping[Term, Term]) -> Term:
    return filled(cell.next, values.get, "opaque")


def _open(facts: Facts, normal: Normaliser, term: Term, formula: Term) -> Iterator[Term]:
    """Conditions that cover every point at which the two were not proved equal."""
    for case in Comparison(facts, term, formula, normal).open_cases() if term is not formula else ():
        yield all_of(c for c in conjuncts(case.condition) if c not in facts.conditions and "opaque" not in c.ops)


def unproved_iterations(system: System, forms: Forms, entry: Facts, facts: Facts, normal: Normaliser) -> Term:
    """The forms hold until an iteration meets this condition. TRUE if they do not even hold at first."""
    first = holding(forms, folds.over(system.counter, _NO_STEPS), lambda cell: cell.initial)
    if any(True for cell in forms for _ in _open(entry, normal, cell.initial, first[cell.state])):
        return TRUE
    prefix = folds.prefix(system.counter, system.so_far)
    before = holding(forms, prefix, partial(whatever, system, system.so_far))
    after = holding(forms, folds.joined(prefix, folds.one_step), lambda cell: _stepped(cell, before))
    claims = (
        (_stepped(cell, before), after[cell.state]) if form else (reals.multiply(ZERO, after[cell.state]), ZERO)
        for cell, form in forms.items()
    )
    return any_of(case for term, formula in claims for case in _open(facts, normal, term, formula))


def holds_on_every_tree(forms: Forms, facts: Facts, normal: Normaliser) -> bool:
    """The forms give each leaf, and combining their values on any two sets gives their value on the union."""
    if not all(forms.values()):
        return False
    spellings = [TRUE, FALSE]

    def standard(condition: Term) -> Term:
        same = (c for c in spellings if facts.assume(c).proves(condition) and facts.assume(condition).proves(c))
        if (known := next(same, None)) is None:
            spellings.append(condition)
        return condition if known is None else known

    first, second = folds.any_set("first", standard), folds.any_set("second", standard)
    spans = (folds.one_step, first, second, folds.joined(first, second))
    leaf, left, right, both = (holding(forms, span, lambda cell: reals.NAN) for span in spans)
    operands = left | {cell.right: right[cell.state] for cell in forms}
    claims = [(cell.initial, leaf[cell.state]) for cell in forms]
    claims += [(_stepped(cell, operands), both[cell.state]) for cell in forms]
    return not any(True for term, formula in claims for _ in _open(facts, normal, term, formula))
