"""Sorting, as the point that has the k-th greatest key."""

from __future__ import annotations

from typing import Literal

from formalera.domains.terms.core import Term, bind, node, rebuild, rewritten, subterms
from formalera.domains.terms.integers import within
from formalera.domains.terms.logic import within_box
from formalera.domains.terms.ops import Sort, TermOp

# Which of several points with equal keys comes first:
#   first     the least;
#   free      any, but the same one throughout a call;
#   unsorted  as for "free", and the points that the call takes come in any order too;
#   unseen    it makes no difference, since only the key is read there.
Ties = Literal["first", "free", "unsorted", "unseen"]


def ranking(variable: Term, length: Term, key: Term) -> Term:
    return bind(TermOp.RANKING, key.sort, [variable], within_box([variable], [length]), key)


def place(ranked: Term, length: Term, k: Term, count: Term, ties: Ties) -> Term:
    """For 0 <= k < count <= length. It is undefined if a key is."""
    return within(node(TermOp.PLACE, Sort.INT, (ranked, k, count), ties), 0, length - 1)


def reshuffled(term: Term) -> Term | None:
    """With each point of an unsorted call in another place, if it has such a call."""

    def moved(at: Term) -> Term:
        ranked, k, count = at.args
        return rebuild(at, [ranked, (k + 1) % count, count]) if at.data == "unsorted" else at

    is_unsorted = any(at.data == "unsorted" for at in subterms(term, TermOp.PLACE))
    return rewritten(term, TermOp.PLACE, moved) if is_unsorted else None
