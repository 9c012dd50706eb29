"""What trusted domains imply, as a condition that joins the facts where a value steers the kernel.

Domains leave out undefined values: unwritten elements, and masked-off lanes with no `other`. A result either depends on
one, and then its term is tainted and nothing is implied of it, or it is the same whatever value stands in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from formalera.domains.core.errors import blaming
from formalera.domains.core.primitives import Register, Statement
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Sort, Term, TermOp, const, substitute, var
from formalera.domains.terms.core import replace
from formalera.domains.terms.polynomials import atoms
from formalera.domains.values.definedness import improper
from formalera.domains.values.domain import Domain, V
from formalera.domains.values.symbolic import lane_variable, lane_variables
from formalera.engine.interpret.product import Launch

VALUE = var("$value")  # What `implies` is asked about.


def implied(domain: Domain[V], value: V, facts: Facts) -> Term:
    """What the domain says of an integer, VALUE, that has this value."""
    condition: object = domain.implies(value, VALUE) if domain.implies else TRUE
    if not (isinstance(condition, Term) and condition.sort is Sort.BOOL):
        hint = "; compare terms with `equal(a, b)`, not `==` or `!=`" if isinstance(condition, bool) else ""
        raise TypeError(f"`implies` must return a condition, such as `term >= 0` or TRUE, not {condition!r}{hint}")
    if not condition.free <= facts.free | {VALUE}:
        raise TypeError(f"`implies` may speak only of its term and the sizes, not as in {condition!r}")
    return condition


@dataclass(frozen=True, slots=True)
class DomainLemmas:
    domains: Sequence[Domain[Any]]
    launch: Launch

    def about(
        self, statement: Statement, register: Register, mask: Register | None, term_of: Callable[[Register], Term]
    ) -> Iterator[Term]:
        """Of the register and the integers that it is computed from, in the lanes that the mask lets through."""
        lanes = [lane for lane in self.launch.structure.slice(register) if lane.register.dtype.is_integer]
        for domain in self.domains:
            if domain.implies is None:
                continue
            with blaming(domain.name):
                known = self.launch.at(domain, statement)
                known = known.given(mask) if mask else known
                conditions = [implied(domain, known.value(lane), self.launch.facts) for lane in lanes]
            for (source, axes), condition in zip(lanes, conditions, strict=True):
                moved = map(lane_variable, axes, (n for n in source.shape if n > 1))
                term = substitute(term_of(source), dict(zip(lane_variables(source.shape), moved, strict=True)))
                yield improper(term) | substitute(condition, {VALUE: term})  # An undefined value obeys no domain.


def with_known_values(facts: Facts, term: Term) -> Term:
    """Each loaded or unknown part that the facts leave one value becomes that value."""
    spans = {a: facts.bounds(a) for a in atoms(term) if not a.ops.isdisjoint((TermOp.READ, TermOp.UNKNOWN))}
    return replace(term, {atom: const(int(span.lo)) for atom, span in spans.items() if span.lo == span.hi})
