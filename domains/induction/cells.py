"""The scalars of a system that one lane of one variable depends on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from formalera.domains.core.limits import LIMITS
from formalera.domains.induction.system import System, Variable
from formalera.domains.terms import Sort, Term, TermOp, reals, substitute
from formalera.domains.terms.core import subterms
from formalera.domains.terms.rounding import filled


@dataclass(frozen=True, slots=True, eq=False)
class Cell:
    state: Term  # An atom for its value before a step,
    right: Term  # and one for a combiner's second operand.
    initial: Term
    next: Term  # Over those atoms, of any cell.


def at(variable: Variable, term: Term, lanes: tuple[Term, ...]) -> Term:
    return substitute(term, {old: new for old, new in zip(variable.lanes, lanes, strict=True) if old.op is TermOp.VAR})


def _atom(variable: Variable, side: str, lanes: tuple[Term, ...]) -> Term:
    sort = Sort.REAL if variable.sort is Sort.REAL else Sort.INT
    return reals.opaque(f"{side}{variable.running.serial}", lanes, sort)


def cells_of(system: System, target: Variable, resolve: Callable[[Term], Term]) -> list[Cell] | None:
    """The target's own cell comes first. None if a step mixes lanes, so that there is no end of cells."""
    named = {cause: v for v in system.variables for cause in (v.running, v.right) if cause}
    wanted, cells = [(target, target.lanes)], []

    def value_of(placeholder: Term) -> Term | None:
        if placeholder.data not in named:
            return None
        variable, lanes = named[placeholder.data], placeholder.args[len(system.scope) + 2 :]
        mixes = any(not lane.free <= set(target.lanes) for lane in lanes)
        accumulates = any(t.data == variable.running for t in subterms(variable.next, TermOp.UNKNOWN))
        is_inlined = mixes or variable.sort is Sort.INT or not accumulates
        if variable.known and variable.sort is not Sort.BOOL and is_inlined:
            return at(variable, variable.known(system.so_far), lanes)
        if mixes or variable.sort is Sort.BOOL:
            return None
        if (variable, lanes) not in wanted:
            wanted.append((variable, lanes))
        return _atom(variable, "state" if placeholder.data == variable.running else "right", lanes)

    for variable, lanes in wanted:  # Grows as it is read.
        step = filled(at(variable, variable.next, lanes), value_of)
        if len(wanted) > LIMITS.state_cells or any(t.data in named for t in subterms(step, TermOp.UNKNOWN)):
            return None
        atoms = (_atom(variable, side, lanes) for side in ("state", "right"))
        cells.append(Cell(next(atoms), next(atoms), resolve(at(variable, variable.initial, lanes)), resolve(step)))
    return cells
