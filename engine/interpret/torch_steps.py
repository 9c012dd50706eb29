"""A torch operation between launches, as the accesses that it makes."""

from __future__ import annotations

from collections.abc import Sequence

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, ZERO, Cause, Sort, Term, TermOp, reals, substitute, var
from formalera.domains.terms.core import BINDERS, rebind, rebuild, unbind
from formalera.domains.terms.logic import any_of, equal, exists, select, within_box
from formalera.domains.terms.rounding import as_computed, expanded
from formalera.domains.values.definedness import improper
from formalera.engine.interpret.events import READ, STORE, MemoryAccess, Site
from formalera.engine.interpret.inference import Kind, inferred
from formalera.engine.interpret.memory import Memory, coordinates, offset_in, unknown_value
from formalera.engine.ir.plan import Compute, View


def whole_view(
    facts: Facts, memory: Memory, view: View, site: Site, kind: str = READ, value: Term = ZERO
) -> MemoryAccess:
    """An access to every element of a view."""
    indices = _indices(view)
    where = within_box(indices, view.sizes)
    inside = facts.assume(where)
    offset = inside.simplify(offset_in(view, indices))
    element = coordinates(inside, memory.buffers[view.buffer], offset)
    variables = tuple(index for index in indices if index is not ZERO)
    return MemoryAccess(site, kind, view.buffer, view.buffer, (), indices, variables, where, offset, element, value)


def _indices(view: View) -> tuple[Term, ...]:
    return tuple(ZERO if size is ONE else var(f"@view{dim}") for dim, size in enumerate(view.sizes))


def run_compute(
    step: Compute,
    facts: Facts,
    memory: Memory,
    stage: int,
    *,
    whole_functions: bool = False,
    kept: frozenset[Kind] | None = None,
) -> list[MemoryAccess]:
    """The reads, then the one write. With `whole_functions`, its value is as torch computes it in floats.

    Given the kinds of term that are `kept` as they are, the properties of an integer tensor are inferred.
    """
    site, indices, dtype = Site(None, step.location), _indices(step.target), memory.buffers[step.target.buffer].dtype
    blame = Cause(reals.UNINITIALISED, f"{step.name} reads uninitialised memory", step.location, (), step.name)

    def source(facts: Facts, view: View, at: Sequence[Term]) -> Term:
        return memory.read_view(facts, view, at, blame)

    def resolve(facts: Facts, term: Term) -> Term:
        if TermOp.READ not in term.ops:
            return term
        if term.op in BINDERS:
            variables, where, body = unbind(term, facts.free)
            return rebind(term, variables, resolve(facts, where), resolve(facts.assume(where), body))
        args = [resolve(facts, arg) for arg in term.args]
        if term.op is not TermOp.READ:
            return rebuild(term, args)
        value = source(facts, step.sources[int(term.data)], args)
        return select(value, ONE, ZERO) if value.sort is Sort.BOOL and term.sort is not Sort.BOOL else value

    reads = [whole_view(facts, memory, view, site) for view in step.sources]
    if step.formula is None:
        what = f"the torch operation {step.name} is" if step.arithmetic or step.sources else "random values are"
        cause = Cause(reals.UNMODELLED, f"{what} not modelled", step.location, (stage,))
        taints = (exists(r.variables, r.where & improper(memory.read(r.buffer, r.coordinates, blame))) for r in reads)
        value = unknown_value(cause, dtype, indices, any_of(taints))
    else:
        formula = as_computed(step.formula) if whole_functions else expanded(step.formula)
        formula = substitute(formula, dict(zip(step.indices, indices, strict=True)))
        value = resolve(facts.assume(within_box(indices, step.target.sizes)), formula)
        if kept is not None and dtype.is_integer:
            value = inferred(facts, stage, value, indices, step.target.sizes, kept)
        if dtype.kind == "bool" and value.sort is not Sort.BOOL:
            value = ~equal(value, 0)
    return [*reads, whole_view(facts, memory, step.target, site, STORE, value)]
