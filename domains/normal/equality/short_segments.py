"""A segment of offsets that are only a few apart is short, so `exists` over it is a few tests.

That is how speculative decoding stops at the first token that its draft missed.
"""

from __future__ import annotations

from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp, any_of, reals, substitute, var
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import is_size, rebuild, replace, rewritten, subterms, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.theories.offsets import Offsets

_ROW = var("?row")


def with_short_segments_unrolled(facts: Facts, term: Term) -> Term:
    def unrolled(somewhere: Term) -> Term:
        steps = (t.data.longest for t in subterms(somewhere, TermOp.BOUNDED) if isinstance(t.data, Offsets))
        most = next((step.integer for step in steps if step is not None and step.op is TermOp.CONST), 0)
        (variable, *others), where, _ = unbind(somewhere, facts.free)
        if others or not 0 < most <= LIMITS.short_prefix:
            return somewhere
        for first in (variable - part.args[0] for part in conjuncts(where) if part.op is TermOp.NONNEGATIVE):
            if variable not in first.free and facts.assume(where).proves(variable < first + most):
                return any_of(substitute(where, {variable: first + place}) for place in range(most))
        return somewhere

    return rewritten(term, TermOp.EXISTS, unrolled) if TermOp.BOUNDED in term.ops else term


def with_argmaxes_named(term: Term, formula: Term) -> tuple[Term, Term]:
    """The argmax of an input's row is some integer for each row. What holds for every such table holds for that one."""
    names: dict[Term, str] = {}

    def named(most: Term) -> Term:
        reads = [read for read in subterms(most, TermOp.READ) if read.sort is Sort.REAL]
        rows = {index for read in reads for index in read.args if not has_bound_variable(index)}
        floats = (part for part in subterms(most, *most.ops) if part.sort is Sort.REAL)
        is_plain = TermOp.UNKNOWN not in most.ops and all(t.op in (TermOp.READ, TermOp.MAX_OVER) for t in floats)
        if most.sort is not Sort.INT or len(rows) != 1 or not is_plain:
            return most
        (row,) = rows
        of_any = replace(most, {read: rebuild(read, [_ROW if i is row else i for i in read.args]) for read in reads})
        # Nothing here is rounded, so the machine compares as the reals do.
        of_any = rewritten(of_any, TermOp.COMPARE, lambda test: reals.compare(test.comparison.relation, *test.args))
        if not all(map(is_size, of_any.free - {_ROW})):
            return most
        return reals.read(names.setdefault(of_any, f"?argmax{len(names)}"), [row], Sort.INT)

    return rewritten(term, TermOp.MAX_OVER, named), rewritten(formula, TermOp.MAX_OVER, named)
