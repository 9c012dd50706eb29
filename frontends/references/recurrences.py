"""Solves the variables that a loop carries: by the pass that writes each element, or else as scans."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import networkx

from formalera.domains.core.dtypes import BOOL
from formalera.domains.polyhedra import Facts
from formalera.domains.polyhedra.inverses import without_located
from formalera.domains.terms import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Term,
    TermOp,
    all_of,
    const,
    equal,
    reals,
    scans,
    select,
    substitute,
    var,
    within_box,
)
from formalera.domains.terms.core import rewritten, subterms
from formalera.domains.terms.polynomials import divide, monomials
from formalera.domains.theories.offsets import bounds_in, segment_of
from formalera.frontends.pytorch.aten.arrays import Formula, indices_for, sort_of, tabulate


class NeedsUnrolling(BaseException):
    """The passes of a loop are not alike, so it has to be unrolled."""


@dataclass(frozen=True, slots=True)
class LoopVariable:
    initial: Formula
    step: Formula  # Over the counter, and reads of the carried variables by name.


def placeholder(name: str, like: Formula) -> Formula:
    if like.dtype == BOOL:
        raise NeedsUnrolling
    return tabulate(like.sizes, like.dtype, lambda at: reals.read(name, at, sort_of(like.dtype)))


def resolved(term: Term, known: Mapping[str, Formula]) -> Term:
    return rewritten(term, TermOp.READ, lambda read: known[read.name][read.args] if read.name in known else read)


def solved(carried: Mapping[str, LoopVariable], counter: Term, facts: Facts) -> tuple[dict[str, Formula], bool]:
    """What each variable holds after `counter` passes, and whether that takes a scan. The facts are those of a pass."""
    uses, has_scan = networkx.DiGraph(), False
    uses.add_nodes_from(carried)
    for name, variable in carried.items():
        uses.add_edges_from((read.name, name) for read in _reads(variable.step.element, carried))
    groups, known = networkx.condensation(uses), dict[str, Formula]()
    for number in networkx.topological_sort(groups):
        names = sorted(groups.nodes[number]["members"])
        steps = [resolved(carried[name].step.element, known) for name in names]
        initials = [carried[name].initial for name in names]
        alone = names[0], initials[0], steps[0], counter
        filled = (_filled(*alone, facts) or _routed(*alone)) if len(names) == 1 else None
        known.update({names[0]: filled} if filled else _scanned(names, initials, steps, counter))
        has_scan |= not filled
    return known, has_scan


def _reads(term: Term, names: Sequence[str] | Mapping[str, object]) -> list[Term]:
    return [read for read in subterms(term, TermOp.READ) if read.name in names]


def _filled(name: str, initial: Formula, step: Term, counter: Term, facts: Facts) -> Formula | None:
    """A variable that ignores its past, or each of whose elements only one pass writes, needs no scan."""
    if not _reads(step, [name]):
        latest = substitute(step, {counter: counter - 1})
        return Formula(initial.sizes, initial.dtype, select(counter >= 1, latest, initial.element))
    indices = indices_for(initial.rank)
    where, value = _write_in(step, placeholder(name, initial).element)
    if value is None or where is TRUE:
        return initial if value is None else None
    if not _is_plain(value, kept := placeholder(name, initial).element):
        where, value = _write_in(_with_own_element(step, kept, TRUE), kept)
        if value is None:
            return initial
    inside = facts.assume(within_box(indices, initial.sizes) & where)
    writer = next((pass_ for pass_ in _writers(where, counter) if inside.proves(equal(counter, pass_))), None)
    own = [*_reads(where, [name]), *_reads(value, [name])]
    if writer is None:
        return _scattered(name, initial, where, value, counter, facts.assume(within_box(indices, initial.sizes)))
    # A pass may read what no earlier one can have written: the elements that have it as their writer.
    others = (substitute(writer, dict(zip(indices, read.args, strict=True))) for read in own)
    if _reads(writer, [name]) or not all(other is writer or other is counter for other in others):
        return None
    where, value = (substitute(resolved(term, {name: initial}), {counter: writer}) for term in (where, value))
    written = all_of([where, writer >= 0, writer < counter])
    return Formula(initial.sizes, initial.dtype, select(written, value, initial.element))


def _is_plain(value: Term, kept: Term) -> bool:
    """Whether no arm of a choice is another element of the variable."""
    if value.op is TermOp.SELECT:
        return all(_is_plain(arm, kept) for arm in value.args[1:])
    return value is kept or value.op is not TermOp.READ or value.name != kept.name


def _with_own_element(step: Term, kept: Term, path: Term) -> Term:
    """`x[i][j] = v` writes the rest of row i back. Where that is the element's row, it reads the element itself."""
    if step.op is TermOp.SELECT:
        test, *arms = step.args
        return select(test, *(_with_own_element(a, kept, path & c) for a, c in zip(arms, (test, ~test), strict=True)))
    is_other = step.op is TermOp.READ and step.name == kept.name
    return kept if is_other and path & all_of(map(equal, step.args, kept.args)) is path else step


def _write_in(step: Term, kept: Term) -> tuple[Term, Term | None]:
    """Where a step does not simply keep the element, and what it makes of it there."""
    if step is kept or step.op is not TermOp.SELECT:
        return (FALSE, None) if step is kept else (TRUE, step)
    test, (first, then), (second, otherwise) = step.args[0], *(_write_in(arm, kept) for arm in step.args[1:])
    if then is None or otherwise is None:
        return (test & first) | (~test & second), otherwise if then is None else then
    return first if first is second else select(test, first, second), select(test, then, otherwise)


def _writers(where: Term, counter: Term) -> Iterator[Term]:
    """Guesses at the pass that writes an element: from `t == i`, `c * t <= i` or `offsets[t] <= i`."""
    for test in (*subterms(where, TermOp.ZERO), *subterms(where, TermOp.NONNEGATIVE)):
        gap = test.args[0]
        slope, rest = divide(gap, counter)
        if not test.height and counter not in slope.free | rest.free and slope is not ZERO:
            yield rest * -slope if slope in (ONE, -ONE) else rest // -slope
        for start in bounds_in(gap):
            shift = start.args[0].args[0] - counter
            if not test.height and counter not in shift.free | (gap + start).free:
                yield segment_of(start, gap + start) - shift


def _scattered(name: str, initial: Formula, where: Term, value: Term, counter: Term, facts: Facts) -> Formula | None:
    """If the passes write at distinct indices, and read at most what they are about to write."""
    writer, kept = var("@writer"), placeholder(name, initial).element
    where, value = (substitute(term, {counter: writer}) for term in (where, value))
    passes = substitute(all_of(part for part in facts.conditions if counter in part.free), {counter: writer})
    outer = Facts.of(all_of(part for part in facts.conditions if counter not in part.free))
    left, where, value = without_located(outer, [writer], outer.simplify(where & passes) & (writer < counter), value)
    if left or _reads(where, [name]):
        return None
    value = outer.assume(where).simplify(value)
    rows = [d for d, i in enumerate(kept.args) if i in where.free]
    if not all(read.args[d] is kept.args[d] for read in _reads(value, [name]) for d in rows):
        return None
    return Formula(initial.sizes, initial.dtype, select(where, resolved(value, {name: initial}), initial.element))


def _routed(name: str, initial: Formula, step: Term, counter: Term) -> Formula | None:
    """A sum to which each pass adds what an index tensor routes to it, as an expert does. Other sums stay scans, which
    a kernel's loop is compared with step by step.
    """
    kept = placeholder(name, initial).element
    where, value = _write_in(step, kept)
    if value is None or value.op is not TermOp.ADD or kept not in value.args:
        return None
    added, earlier = select(where, value.args[value.args[0] is kept], ZERO), var("@earlier")
    equations = (test for test in subterms(added, TermOp.ZERO) if counter in test.free)
    tests = (t for t in equations if any(m.op is TermOp.VAR and m.name.startswith("@t") for m in monomials(t.args[0])))
    if _reads(added, [name]) or not any(TermOp.READ in test.ops for test in tests):
        return None
    total = reals.total([earlier], (earlier >= 0) & (earlier < counter), substitute(added, {counter: earlier}))
    return Formula(initial.sizes, initial.dtype, reals.add(initial.element, total))


def _scanned(
    names: Sequence[str], initials: Sequence[Formula], steps: Sequence[Term], counter: Term
) -> dict[str, Formula]:
    sizes, indices = initials[0].sizes, indices_for(initials[0].rank)
    if any(initial.sizes != sizes or not initial.dtype.is_float for initial in initials):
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
