"""Proves guessed forms by induction: over the iterations of a loop, or over the trees of a combiner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from formalera.domains.induction import folds
from formalera.domains.induction.cells import Cell
from formalera.domains.induction.guess import CellValue, Form
from formalera.domains.induction.system import Iterations, System
from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, ZERO, Term, TermOp, all_of, equal, reals, select
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.rounding import filled, inexact
from formalera.domains.values.definedness import extended

Forms = Mapping[Cell, Form | None]
_NO_STEPS = Iterations(ZERO, lambda j: FALSE)


def values_after(forms: Forms, span: folds.Span, free: Callable[[Cell], Term]) -> dict[Term, Term]:
    """The value of each state atom after a span. `free` gives those that have no form."""
    held: dict[Term, CellValue] = {}
    for cell, form in forms.items():
        held[cell.state] = form(span, held) if form else CellValue(free(cell), ~extended(free(cell)).minus)
    return {atom: inexact(h.value) for atom, h in held.items()}


def opaque_value(system: System, steps: Iterations, cell: Cell) -> Term:
    """The true value of a cell with no form, if every step leaves it finite."""
    value = reals.opaque(f"{cell.state.data} after", (*system.scope, steps.count, *cell.state.args), cell.state.sort)
    return select(equal(steps.count, 0), cell.initial, value)


def _stepped(cell: Cell, values: Mapping[Term, Term]) -> Term:
    return filled(cell.next, values.get, TermOp.OPAQUE, (v for value in values.values() for v in value.free))


def _open(facts: Facts, normal: Normaliser, claims: Iterable[tuple[Term, Term]]) -> Iterator[Term]:
    """Conditions that cover every point at which a term was not proved equal to its formula."""
    for term, formula in claims:
        for case in Comparison(facts, term, formula, normal, lemma=True).open_cases() if term is not formula else ():
            yield all_of(c for c in conjuncts(case.condition) if c not in facts.conditions)


def open_starts(system: System, forms: Forms, facts: Facts, normal: Normaliser) -> Iterator[Term]:
    """Where the forms may not give the initial values."""
    first = values_after(forms, folds.over(system.counter, _NO_STEPS), lambda cell: cell.initial)
    return _open(facts, normal, ((cell.initial, first[cell.state]) for cell in forms))


def open_steps(system: System, forms: Forms, facts: Facts, normal: Normaliser) -> Iterator[Term]:
    """The iterations that may not keep the forms true. A cell with no form must stay finite."""
    prefix = folds.NamedSpan("prefix", facts, may_be_empty=True)
    before = values_after(forms, prefix, partial(opaque_value, system, system.so_far))
    after = values_after(forms, folds.joined(prefix, folds.one_step), lambda cell: _stepped(cell, before))
    claims = (
        (_stepped(cell, before), after[cell.state]) if form else (reals.multiply(ZERO, after[cell.state]), ZERO)
        for cell, form in forms.items()
    )
    meanings = {v <= 0: folds.somewhere(system.counter, system.so_far, c) for v, c in prefix.flags.items()}
    meanings |= {~flag: ~meaning for flag, meaning in meanings.items()}
    for case in _open(facts.assume(prefix.related), normal, claims):
        yield all_of(meanings.get(c, c) for c in conjuncts(case) if c in meanings or c.free.isdisjoint(prefix.flags))


def holds_on_every_tree(system: System, forms: Forms, facts: Facts, normal: Normaliser) -> bool:
    """The forms give each leaf, and combining their values on any two sets gives their value on the union."""
    if not all(forms.values()):
        return False
    first, second = (folds.NamedSpan(name, facts, may_be_empty=False) for name in ("first", "second"))
    spans = (folds.one_step, first, second, folds.joined(first, second))
    leaf, left, right, both = (values_after(forms, span, lambda cell: reals.NAN) for span in spans)
    if system.kind == "any order" and first.depends_on_order:
        return False
    operands = left | {cell.right: right[cell.state] for cell in forms}
    claims = [(cell.initial, leaf[cell.state]) for cell in forms]
    claims += [(_stepped(cell, operands), both[cell.state]) for cell in forms]
    return next(_open(facts.assume(first.related & second.related), normal, claims), None) is None
