"""Lemmas about the elements of a vector whose contents are declared `distinct` or `offsets`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from formalera.domains.terms import TRUE, ZERO, Sort, Term, TermOp, equal, substitute, within_box
from formalera.domains.terms.core import node, subterms, unbind
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.terms.polynomials import monomials, separate


def relation(a: Term, b: Term) -> Term:
    """What the declaration says about two elements."""
    if not (a.op is b.op is TermOp.BOUNDED and a.data and a.args[0].data == b.args[0].data):
        return TRUE
    (i,), (j,) = a.args[0].args, b.args[0].args
    same = equal(i, j) & equal(a, b)
    if a.data == "offsets":  # Past its ends, think of the vector as constant.
        return same | ((i < j) & (a <= b)) | ((i > j) & (a >= b))
    return same | (~equal(i, j) & (~equal(a, b) | ~within_box([i, j], [a.args[3]] * 2)))


def partition_instances(quantified: Term) -> Iterator[tuple[Term, Term]]:
    """For `exists b: offsets[b] <= t and ...`: the segment that holds t, and the body at it."""
    variables, where, _ = unbind(quantified)
    for part in conjuncts(where):
        for start, c in monomials(part.args[0]).items() if part.op is TermOp.NONNEGATIVE else ():
            if (
                start.op is TermOp.BOUNDED
                and start.data == "offsets"
                and c == -1
                and start.args[0].args[0] in variables
            ):
                (b,) = start.args[0].args
                segment = segment_of(start, separate(part.args[0], frozenset(variables))[1])
                yield segment, exists([v for v in variables if v is not b], substitute(where, {b: segment}))


def segment_of(start: Term, position: Term) -> Term:
    """The segment that holds a position, for the offsets of which `start` is an element."""
    return node(TermOp.SEGMENT, Sort.INT, (position, _element(start, ZERO)))


def _element(start: Term, index: Term) -> Term:
    read, *declared = start.args
    return node(TermOp.BOUNDED, Sort.INT, (node(TermOp.READ, Sort.INT, (index,), read.data), *declared), start.data)


def segment_holds(segment: Term) -> Term:
    """Offsets cut their range into segments, so each position in it has a segment that holds it."""
    t, start = segment.args
    least, greatest, length = start.args[1:]
    holds = within_box([segment], [length - 1]) & (_element(start, segment) <= t) & (t < _element(start, segment + 1))
    return (t < least) | (t >= greatest) | (length < 2) | holds


def segments(
    proves: Callable[[Term], bool], variables: Sequence[Term], where: Term, positions: Sequence[Term]
) -> dict[Term, Term]:
    """The variables that are proved to number the segment of one of the `positions`, which determines them."""
    found: dict[Term, Term] = {}
    for start in subterms(where, TermOp.BOUNDED):
        if start.data == "offsets" and (b := start.args[0].args[0]) in variables:
            inside = within_box([b], [start.args[3] - 1])
            held = (t for t in positions if proves(inside & (start <= t) & (t < _element(start, b + 1))))
            found.update((b, segment_of(start, t)) for t in islice(held, 1))
    return found
