"""Hides what a step computes from its inputs alone, so that the proof sees only how the state moves.

What holds for every value of the names holds for the values that they stand for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from formalera.domains.induction.cells import Cell
from formalera.domains.induction.system import System
from formalera.domains.normal.to_term import to_term
from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Sort, Term, TermOp, all_of, reals, select, substitute, var
from formalera.domains.terms.cases import is_integer_only
from formalera.domains.terms.core import BINDERS, rebind, rebuild, subterms, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.rounding import filled
from formalera.domains.values.definedness import extended


@lru_cache(maxsize=1 << 10)
def _is_partial(term: Term) -> bool:
    """Whether it has the logarithm or the reciprocal of a sum of exponentials."""
    is_pole = term.op is TermOp.LOG or (term.op is TermOp.POWER and term.number < 0)
    return {TermOp.SUM_OVER, TermOp.EXP} <= term.ops and (is_pole or any(map(_is_partial, term.args)))


class HiddenInputs:
    def __init__(self, system: System, cells: Sequence[Cell], decide: Callable[[Term, Term], Term]) -> None:
        """`decide` gives the normal form of a condition, in any step in which another one holds."""
        self._decide, self._path = decide, TRUE
        self._counter = counter = system.counter
        self._loops = system.kind == "loop"
        self._state = {atom for cell in cells for atom in (cell.state, cell.right)}
        self._taken = frozenset().union(*(cell.next.free | cell.initial.free for cell in cells), [counter])
        self._names: dict[Term, str] = {}
        self._meanings: dict[str, tuple[tuple[Term, ...], Term]] = {}
        self._done: dict[tuple[Term, tuple[Term, ...], Term], Term] = {}
        self._count = reals.opaque(f"{counter.data} so far")  # As a value, the counter is state like any other.
        self._fixed: dict[Term, Term] = {}  # A variable for each integer atom that is the same in every step.
        self.cells = [replace(cell, initial=self._hidden(cell.initial), next=self._hidden(cell.next)) for cell in cells]
        if any(self._count in subterms(cell.next, TermOp.OPAQUE) for cell in self.cells):
            self.cells.append(Cell(self._count, self._count, ZERO, reals.add(self._count, ONE)))
        self.free = frozenset().union(*(cell.next.free | cell.initial.free for cell in self.cells))

    def restored(self, term: Term) -> Term:
        def meaning(name: Term) -> Term | None:
            if name.data not in self._meanings:
                return None
            parameters, value = self._meanings[name.data]
            return substitute(value, dict(zip(parameters, name.args, strict=True)))

        values = filled(term, meaning, TermOp.OPAQUE, self._taken)
        return substitute(values, {name: atom for atom, name in self._fixed.items()})

    def _plain(self, term: Term, bound: tuple[Term, ...]) -> Term:
        """A condition, with only sums and multiples of variables where it can be."""
        if term.op is TermOp.COMPARE:
            return rebuild(term, [self._hidden(arg, bound) for arg in term.args])
        if term.op in BINDERS and term.sort is Sort.BOOL:
            variables, where, body = unbind(term, self._taken.union(bound))
            return rebind(term, variables, self._plain(where, bound + variables), body)
        if term.op is TermOp.POLYNOMIAL or (term.sort is Sort.BOOL and term.op is not TermOp.READ):
            return rebuild(term, [self._plain(arg, bound) for arg in term.args])
        varies = TermOp.OPAQUE in term.ops or not term.free.isdisjoint((self._counter, *bound))
        if varies or term.op in (TermOp.VAR, TermOp.CONST):
            return term
        is_plain_integer = term.sort is Sort.INT and is_integer_only(term) and extended(term).undefined is FALSE
        return self._fixed.setdefault(term, var(f"%fixed{len(self._fixed)}")) if is_plain_integer else term

    def _name(self, term: Term, bound: tuple[Term, ...]) -> Term:
        arguments = [v for v in (self._counter, *bound) if v in term.free]
        parameters = tuple(var(f"%data{position}") for position in range(len(arguments)))
        value = substitute(term, dict(zip(arguments, parameters, strict=True)))
        name = self._names.setdefault(value, f"data{value.key}.{len(self._names)}")
        self._meanings[name] = parameters, value
        return reals.opaque(name, arguments)

    def _hidden(self, term: Term, bound: tuple[Term, ...] = ()) -> Term:
        """Names reads, maxima, and sums inside a reduction. An outermost sum stays, since it may be empty."""
        is_affine = term.sort is Sort.INT and term.ops <= {TermOp.POLYNOMIAL, TermOp.VAR, TermOp.CONST}
        if self._loops and is_affine and self._counter in term.free:
            return to_term(substitute(term, {self._counter: self._count}))
        if term.sort is not Sort.REAL:
            return self._plain(term, bound) if term.sort is Sort.BOOL else term
        if (key := (term, bound, self._path if _is_partial(term) else TRUE)) not in self._done:
            self._done[key] = self._hide(term, bound)
        return self._done[key]

    def _under(self, condition: Term, term: Term, bound: tuple[Term, ...]) -> Term:
        outer, self._path = self._path, self._path & all_of(filter(is_integer_only, conjuncts(condition)))
        hidden, self._path = self._hidden(term, bound), outer
        return hidden

    def _result(self, term: Term, bound: tuple[Term, ...]) -> Term | None:
        """A name for what another reduction has left, such as a part's mean, if masks alone say where it is finite."""
        if self._path is FALSE or not self._state.isdisjoint(subterms(term, TermOp.OPAQUE)):
            return None
        e = extended(term)
        bad, minus = (self._decide(self._path, condition) for condition in (e.undefined | e.plus, e.minus))
        if not (is_integer_only(bad) and is_integer_only(minus)):
            return None
        finite = select(self._plain(minus, bound), reals.MINUS_INFINITY, self._name(term, bound))
        return select(self._plain(bad, bound), reals.NAN, finite)

    def _hide(self, term: Term, bound: tuple[Term, ...]) -> Term:
        is_inner_sum = term.op is TermOp.SUM_OVER and not term.free.isdisjoint(bound)
        nameable = is_inner_sum or term.op in (TermOp.READ, TermOp.MAX_OVER)
        if nameable and TermOp.READ in term.ops and self._state.isdisjoint(subterms(term, TermOp.OPAQUE)):
            e = extended(term)
            if e.plus is e.undefined is FALSE and TermOp.COMPARE not in e.minus.ops:
                return select(self._plain(e.minus, bound), reals.MINUS_INFINITY, self._name(term, bound))
        if (
            term.op in (TermOp.ADD, TermOp.MULTIPLY)
            and _is_partial(term)
            and (name := self._result(term, bound)) is not None
        ):
            return name
        if term.op in BINDERS:
            variables, where, body = unbind(term, self._taken.union(bound))
            inner = bound + variables
            return rebind(term, variables, self._hidden(where, inner), self._under(where, body, inner))
        if term.op is TermOp.SELECT:
            test, then, otherwise = term.args
            is_guard = _is_partial(term) and TermOp.UNKNOWN in otherwise.ops and is_integer_only(test)
            if is_guard and self._decide(self._path, test) is TRUE:  # It reads only what was written.
                return self._hidden(then, bound)
            return select(
                self._hidden(test, bound), self._under(test, then, bound), self._under(~test, otherwise, bound)
            )
        if term.op in (TermOp.OPAQUE, TermOp.UNKNOWN):
            return term
        return rebuild(term, [self._hidden(a, bound) for a in term.args])
