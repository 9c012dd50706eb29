"""torch raises if a gather or a scatter has an index out of range, even where no output has that element."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from formalera.domains.terms import FALSE, ONE, TRUE, ZERO, Term, TermOp, all_of, any_of, select, within_box
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.core import BINDERS, unbind
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.terms.polynomials import monomials
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.torch_steps import run_compute
from formalera.engine.ir.obligations import Undecided
from formalera.engine.ir.plan import Compute

_SCATTERS = re.compile(r"aten\._?(scatter(_add)?|index_(put|put_impl|add|copy))_?")
_GATHERS = re.compile(r"aten\.(gather|index|index_select|embedding)")


def _strays(step: Compute, term: Term) -> Iterator[Term]:
    """For each set of points that write an element: that one of them has a place outside the target."""
    if term.op in BINDERS or term.op is TermOp.SELECT:
        variables, hits, _ = unbind(term, frozenset(step.indices)) if term.op in BINDERS else ((), term.args[0], TRUE)
        tests = [part for part in conjuncts(hits) if part.op is TermOp.ZERO and TermOp.READ in part.ops]
        points = all_of(part for part in conjuncts(hits) if part not in tests)
        for gap in (test.args[0] for test in tests):
            for index, size in zip(step.indices, step.target.sizes, strict=True):
                # A dimension of size 1 has the index 0, which leaves no variable in the equation.
                sign = monomials(gap).get(index, int(size is ONE and monomials(gap).keys().isdisjoint(step.indices)))
                if sign in (1, -1):
                    place = gap if size is ONE else index - gap * sign
                    yield exists(variables, points & ~within_box([place], [size]))
    for arg in term.args if term.op not in BINDERS and TermOp.READ in term.ops else ():
        yield from _strays(step, arg)


def _raises(step: Compute, formula: Term) -> Term:
    if _GATHERS.fullmatch(step.name):  # Its formula chooses the element if the indices are in range.
        return ~formula.args[0] if formula.op is TermOp.SELECT else FALSE
    return any_of(_strays(step, formula)) if _SCATTERS.fullmatch(step.name) else FALSE


def check_indices(before: Analysis, step: Compute) -> Iterator[Undecided | str]:
    if step.formula is None or (raises := _raises(step, step.formula)) is FALSE:
        return
    probe = replace(step, formula=select(raises, ONE, ZERO))
    write = run_compute(probe, before.facts, before.memory, len(before.stages))[-1]
    stray = before.facts.assume(write.where).simplify(write.value)
    if stray in (ZERO, FALSE):
        return
    undeclared = {tensor.name for tensor in before.signature.tensors if not (tensor.contents or tensor.dtype.is_float)}
    if TermOp.UNKNOWN not in stray.ops and (read := tensors_read(stray)) and read <= undeclared:
        yield f"{', '.join(sorted(read))} has only indices that {step.name} accepts"
    else:
        yield Undecided(f"{step.name} raises for an index out of range, and that was not ruled out", step.location)
