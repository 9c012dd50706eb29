"""Evaluates a domain over terms, as `engine.interpret.fixpoint` does over programs."""

from __future__ import annotations

from typing import Any, Generic

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term
from formalera.domains.terms.core import unbind
from formalera.domains.values.domain import Domain, V


class TermValues(Generic[V]):
    """Call it for the value of a term, wherever the facts hold and the term is defined. An op with no entry is top.

    A transfer function gets this object, and evaluates the operands that it needs. `context` is the domain's own.
    """

    def __init__(self, domain: Domain[V], facts: Facts, context: Any = None) -> None:
        self.domain, self.facts, self.context = domain, facts, context
        self._done: dict[Term, V] = {}

    def __call__(self, term: Term) -> V:
        value = self._done.get(term)
        if value is None:
            table = self.domain.term_transfers
            value = table[None](self, term) if None in table else None
            if value is None and term.op in table:
                value = table[term.op](self, term)
            if len(self._done) > LIMITS.kept_values:
                self._done.clear()
            value = self._done[term] = self.domain.top if value is None else value
        return value

    def inside(self, reduction: Term) -> tuple[TermValues[V], tuple[Term, ...], Term, Term]:
        """(the values at the points of a reduction, its variables, its set, its body)."""
        variables, where, body = unbind(reduction, self.facts.free)
        return type(self)(self.domain, self.facts.assume(where), self.context), variables, where, body
