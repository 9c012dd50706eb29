"""Theories of tensors that the wrapper computes. Each ties a tensor to the formula that it stands for.

A formula is a term over INDEX and the sizes. It is part of the theory, and so of every element's term.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from formalera.domains.terms import ONE, Term, TermOp, all_of, equal, substitute, var, within_box
from formalera.domains.terms.core import subterms
from formalera.domains.theories.distinct import Distinct
from formalera.domains.theories.offsets import Offsets
from formalera.domains.theories.theory import TensorElement, Theory

INDEX = var("@inferred")


def at(formula: Term, index: Term) -> Term:
    return substitute(formula, {INDEX: index})


def _sought(index: Term) -> Iterator[Term]:
    """The values whose places the index is made of. An axiom is of use at those: isl knows no congruence."""
    return (search.args[0] for search in subterms(index, TermOp.LOCATED) if search.free <= index.free)


@dataclass(frozen=True)
class Sums(Offsets):
    """Element i is the sum of the first i steps, none of which is negative."""

    step: Term = ONE

    def each(self, a: TensorElement) -> Term:
        (i,) = a.indices
        return super().each(a) & ((a.value + at(self.step, i) <= a.greatest) | (i < 0) | (i >= a.sizes[0] - 1))

    def pair(self, a: TensorElement, b: TensorElement) -> Term:
        (i,), (j,) = a.indices, b.indices
        after = a.value + at(self.step, i)
        is_exact = ((j > i + 1) & (after <= b.value)) | (equal(j, i + 1) & equal(after, b.value))
        return super().pair(a, b) & ((i > j) | (i < 0) | (i >= a.sizes[0] - 1) | is_exact)


@dataclass(frozen=True)
class Pairing(Distinct):
    """A permutation. Where it has a value v below `count` at the index i, of_value(v) == of_index(i)."""

    count: Term = ONE
    of_value: Term = INDEX
    of_index: Term = INDEX

    def each(self, a: TensorElement) -> Term:
        (i,) = a.indices
        value = i.args[0] if i.op is TermOp.LOCATED else a.value
        holds = equal(at(self.of_value, value), at(self.of_index, i))
        return holds | (value >= self.count) | ~equal(a.value, value)


@dataclass(frozen=True)
class Written(Theory):
    """It has value(i) at the index place(i), for each i below `count`."""

    count: Term = ONE
    place: Term = INDEX
    value: Term = INDEX

    def holds(self, contents: object, least: int, greatest: int) -> bool:
        raise NotImplementedError("no input has this theory")

    def each(self, a: TensorElement) -> Term:
        def written(i: Term) -> Term:
            is_there = within_box([i], [self.count]) & equal(at(self.place, i), a.indices[0])
            return equal(a.value, at(self.value, i)) | ~is_there

        return all_of(map(written, _sought(a.indices[0])))


@lru_cache(maxsize=1 << 12)
def has_axioms(term: Term) -> bool:
    """Whether it reads such a tensor."""
    is_own = term.op is TermOp.BOUNDED and isinstance(term.data, Sums | Pairing | Written)
    return is_own or (TermOp.BOUNDED in term.ops and any(map(has_axioms, term.args)))
