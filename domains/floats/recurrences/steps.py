"""What the rules for carried state share: the problem that they are given, and ways to read a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from formalera.domains.floats.terms import bare
from formalera.domains.induction import Iterations, System
from formalera.domains.induction.cells import Cell
from formalera.domains.normal.equality.comparison import LemmaProver
from formalera.domains.normal.to_term import to_term
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, TRUE, Term, TermOp, all_of, reals, substitute
from formalera.domains.terms.core import fresh, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.ops import FloatOperation


@dataclass(frozen=True)
class Update:
    """One lane of a variable, whose cell comes first, with the cells that it depends on."""

    system: System
    cells: Sequence[Cell]
    facts: Facts  # In a step.
    lemmas: LemmaProver

    @property
    def is_loop(self) -> bool:
        return self.system.kind == "loop"

    @cached_property
    def atoms(self) -> frozenset[Term]:
        return frozenset(atom for cell in self.cells for atom in (cell.state, cell.right))

    @cached_property
    def depth(self) -> int:
        """The most steps in a row. A combiner's tree may be a chain."""
        return int(min(self.facts.bounds(self.system.counter).hi + 1, 2**62))

    def state_in(self, term: Term) -> frozenset[Term]:
        return self.atoms.intersection(subterms(term, TermOp.OPAQUE))

    def has_state(self, term: Term) -> bool:
        return bool(self.state_in(term))

    def roundings(self, term: Term) -> list[FloatOperation]:
        """Those that the state passes through."""
        return [t.operation for t in subterms(term, TermOp.FLOAT) if self.has_state(t)]

    def stateless_parts(self, term: Term) -> Iterator[Term]:
        if not self.has_state(term):
            yield term
        elif term not in self.atoms:
            yield from (part for arg in term.args for part in self.stateless_parts(arg))

    def count(self, facts: Facts, variables: Sequence[Term], where: Term) -> Term:
        """Of a set's points. The last variables are the innermost, and their tiles merge first."""
        inner = frozenset(variables[-2:] if variables[2:] else ())
        if not inner:
            return to_term(self.lemmas.normalise(facts, reals.total(variables, where, ONE)))
        outside = all_of(part for part in conjuncts(where) if part.free.isdisjoint(inner))
        inside = all_of(part for part in conjuncts(where) if not part.free.isdisjoint(inner))
        each = self.count(facts.assume(outside), variables[-2:], inside)
        return to_term(self.lemmas.normalise(facts, reals.total(variables[:-2], outside, each)))

    def over(self, fold: Callable[..., Term], each: Term, done: Iterations, where: Term = TRUE) -> Term:
        (j,) = fresh(1, each.free | where.free | done.count.free)
        names = {self.system.counter: j}
        return fold([j], done.contains(j) & substitute(where, names), substitute(each, names))


def signed(term: Term) -> tuple[int, Term]:
    if term.op is not TermOp.NEGATIVE:
        return 1, term
    sign, inner = signed(term.args[0])
    return -sign, inner


def addends(term: Term) -> set[tuple[int, Term]]:
    """The signed operands of one rounded addition."""
    sign, total = signed(term)
    is_sum = total.op is TermOp.FLOAT and total.args[0].op is TermOp.ADD
    return {(sign * own, part) for own, part in map(signed, bare(total).args)} if is_sum else set()


def coarsest(roundings: Iterable[FloatOperation]) -> FloatOperation:
    return max(roundings, key=lambda operation: operation.dtype.roundoff * operation.accuracy.relative)
