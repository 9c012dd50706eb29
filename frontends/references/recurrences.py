"""Turns the variables that a loop carries into scans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import networkx

from formalera.domains.terms import ONE, Term, TermOp, all_of, const, equal, reals, scans, select, substitute, var
from formalera.domains.terms.core import rewritten, subterms
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials
from formalera.frontends.pytorch.aten.arrays import Formula, indices_for, tabulate


class NeedsUnrolling(BaseException):
    """The passes of a loop are not alike, so it has to be unrolled."""


@dataclass(frozen=True, slots=True)
class LoopVariable:
    initial: Formula
    step: Formula  # Over the counter, and reads of the carried variables by name.


def placeholder(name: str, like: Formula) -> Formula:
    if not like.dtype.is_float:
        raise NeedsUnrolling
    return tabulate(like.sizes, like.dtype, lambda at: reals.read(name, at))


def resolved(term: Term, known: Mapping[str, Formula]) -> Term:
    return rewritten(term, TermOp.READ, lambda read: known[read.name][read.args] if read.name in known else read)


def solved(carried: Mapping[str, LoopVariable], counter: Term) -> dict[str, Formula]:
    """What each variable holds after `counter` passes."""
    uses = networkx.DiGraph()
    uses.add_nodes_from(carried)
    for name, variable in carried.items():
        uses.add_edges_from((read.name, name) for read in _reads(variable.step.element, carried))
    groups, known = networkx.condensation(uses), dict[str, Formula]()
    for number in networkx.topological_sort(groups):
        names = sorted(groups.nodes[number]["members"])
        steps = [resolved(carried[name].step.element, known) for name in names]
        initials = [carried[name].initial for name in names]
        filled = _filled(names[0], initials[0], steps[0], counter) if len(names) == 1 else None
        known.update({names[0]: filled} if filled else _scanned(names, initials, steps, counter))
    return known


def _reads(term: Term, names: Sequence[str] | Mapping[str, object]) -> list[Term]:
    return [read for read in subterms(term, TermOp.READ) if read.name in names]


def _filled(name: str, initial: Formula, step: Term, counter: Term) -> Formula | None:
    """A variable that ignores its past, or of which each pass overwrites a slice of its own, needs no scan."""
    if not _reads(step, [name]):
        latest = substitute(step, {counter: counter - 1})
        return Formula(initial.sizes, initial.dtype, select(counter >= 1, latest, initial.element))
    keeps_the_rest = step.op is TermOp.SELECT and step.args[2] is placeholder(name, initial).element
    if not keeps_the_rest or _reads(step.args[1], [name]):
        return None
    for part in conjuncts(step.args[0]):
        sign = monomials(part.args[0]).get(counter) if part.op is TermOp.ZERO else None
        if sign in (1, -1) and counter not in (writer := counter - part.args[0] * sign).free:
            where, value = (substitute(term, {counter: writer}) for term in step.args[:2])
            written = all_of([where, writer >= 0, writer < counter])
            return Formula(initial.sizes, initial.dtype, select(written, value, initial.element))
    return None


def _scanned(
    names: Sequence[str], initials: Sequence[Formula], steps: Sequence[Term], counter: Term
) -> dict[str, Formula]:
    sizes, indices = initials[0].sizes, indices_for(initials[0].rank)
    if any(initial.sizes != sizes for initial in initials):
        raise NeedsUnrolling
    reads = [read for step in steps for read in _reads(step, names)]
    mixing = [d for d, i in enumerate(indices) if sizes[d] is not ONE and any(read.args[d] is not i for read in reads)]
    which = [var("@which")] if len(names) > 1 else []

    def place(name: str, at: Sequence[Term]) -> list[Term]:
        return [*[const(names.index(name))] * len(which), *(at[d] for d in mixing)]

    def joined(terms: Sequence[Term]) -> Term:
        return terms[0] if len(terms) == 1 else select(equal(which[0], len(terms) - 1), terms[-1], joined(terms[:-1]))

    def earlier(read: Term) -> Term:
        return scans.previous(counter, place(read.name, read.args)) if read.name in names else read

    scan = scans.scan(
        counter,
        [*which, *(indices[d] for d in mixing)],
        [*[const(len(names))] * len(which), *(sizes[d] for d in mixing)],
        joined([initial.element for initial in initials]),
        joined([rewritten(step, TermOp.READ, earlier) for step in steps]),
    )
    return {
        name: Formula(sizes, initial.dtype, scans.state(scan, counter, place(name, indices)))
        for name, initial in zip(names, initials, strict=True)
    }
