"""Guesses the closed form of a cell and proves it, as far as it holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from formalera.domains.induction import folds, proof
from formalera.domains.induction.cells import Cell
from formalera.domains.induction.data import HiddenInputs
from formalera.domains.induction.guess import Guess
from formalera.domains.induction.system import ClosedForm, Iterations, System, Variable
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ZERO, Sort, Term, TermOp, reals, substitute, var
from formalera.domains.terms.core import bound_variables
from formalera.domains.terms.logic import FALSE, TRUE, all_of, any_of, conjuncts, select
from formalera.domains.terms.rounding import filled

_LINEAR = frozenset({TermOp.NONNEGATIVE, TermOp.ZERO, TermOp.POLYNOMIAL, TermOp.VAR, TermOp.CONST})


def by_induction(
    system: System, variable: Variable | None, cells: Sequence[Cell], entry: Facts, normal: Normaliser
) -> ClosedForm | None:
    """The proof assumes only simple bounds, which keeps it quick. The full facts then rule out its open cases.

    Where a case stays open, the form gives the unknown value of `variable`. Without one, no case may stay open.
    """
    trips = entry.box.bounds(system.everything.count)
    form = _under(TRUE, system, variable, cells, entry, normal)
    if form is None and system.kind == "loop" and 0 < trips.lo == trips.hi:
        # A mask that holds in every trip then goes.
        return _under(system.counter < int(trips.hi), system, variable, cells, entry, normal)
    return form


def _under(
    given: Term, system: System, variable: Variable | None, cells: Sequence[Cell], entry: Facts, normal: Normaliser
) -> ClosedForm | None:
    running = entry.assume(system.everything.contains(system.counter))
    data = HiddenInputs(system, cells, lambda path, test: normal.normalise_tiled(running.assume(path), test))
    target = data.cells[0]
    bounds = (c for c in entry.conditions if len(c.free) == 1 and c.free <= data.free and c.ops <= _LINEAR)
    facts = Facts.of(all_of(bounds) & (system.counter >= 0) & given)
    guess = Guess(system, data.cells, facts, normal, may_divide=variable is not None)
    forms = guess.run()

    def possible(given: Facts, cases: Iterable[Term]) -> Term:
        restored = (all_of(c for c in conjuncts(data.restored(case)) if TermOp.OPAQUE not in c.ops) for case in cases)
        return any_of(case for case in restored if not given.assume(case).is_empty())

    def closed(open_base: Term, open_step: Term, done: Iterations) -> Term:
        values = proof.values_after(forms, folds.over(system.counter, done), partial(proof.opaque_value, system, done))
        if variable is None:
            return data.restored(values[target.state])
        unknown = reals.unknown(variable.running, Sort.REAL, (*system.scope, done.count, *variable.lanes))
        lost = open_base | folds.somewhere(system.counter, done, open_step)
        return select(lost, unknown, data.restored(values[target.state]))

    is_shift = variable is not None and target.next.op is TermOp.REAL_MAX and any(forms.values())  # It may cancel.
    if (forms[target] is None and not is_shift) or (variable is None and not all(forms.values())):
        return None
    if system.kind != "loop":
        return partial(closed, FALSE, FALSE) if proof.holds_on_every_tree(system, forms, facts, normal) else None
    open_step = possible(running, proof.open_steps(system, forms, facts, normal))
    if open_step is not FALSE and target.initial is not ZERO:
        guess.idle = ZERO
        open_step = possible(running, proof.open_steps(system, forms, facts, normal))
    open_base = possible(entry, proof.open_starts(system, forms, facts, normal))
    useless = TRUE in (open_step, open_base) if variable else (open_step | open_base) is not FALSE
    return None if useless else partial(closed, open_base, open_step)


def without_scans(formula: Term, normal: Normaliser, facts: Facts) -> Term:
    """Gives each scan of one scalar its closed form, if it has one that is defined wherever the steps are."""

    def closed(state: Term) -> Term | None:
        scan, count, *indices = state.args
        if indices:
            return None
        counter, atom = var(f"%scan{scan.height}"), reals.opaque(f"state{scan.height}")
        initial, step = substitute(scan.args[1], {bound_variables(scan)[0]: counter}).args
        step = filled(step, lambda t: atom if t.args[0] is counter else None, TermOp.PREVIOUS)
        cell = Cell(atom, atom, filled(initial, closed, TermOp.STATE), filled(step, closed, TermOp.STATE))
        if TermOp.PREVIOUS in cell.next.ops:
            return None
        system = System("loop", facts, (), counter, steps := Iterations.first(count), ())
        form = by_induction(system, None, [cell], facts, normal.new(Normaliser))
        # A form says NaN where it claims nothing. In a spec, that would excuse the kernel.
        return form(steps) if form and TermOp.NAN not in form(steps).ops else None

    return filled(formula, closed, TermOp.STATE)
