"""Lemmas about the elements of a vector whose contents are declared `distinct` or `offsets`."""

from __future__ import annotations

from collections.abc import Iterator

from formalera.domains.terms import TRUE, Sort, Term, equal, substitute, within_box
from formalera.domains.terms.core import node, unbind
from formalera.domains.terms.logic import conjuncts, exists
from formalera.domains.terms.polynomials import monomials, separate


def relation(a: Term, b: Term) -> Term:
    """What the declaration says about two elements."""
    if not (a.op == b.op == "within" and a.data and a.args[0].data == b.args[0].data):
        return TRUE
    (i,), (j,) = a.args[0].args, b.args[0].args
    same = equal(i, j) & equal(a, b)
    if a.data == "offsets":  # Past its ends, think of the vector as constant.
        return same | ((i < j) & (a <= b)) | ((i > j) & (a >= b))
    return same | (~equal(i, j) & (~equal(a, b) | ~within_box([i, j], [a.args[3]] * 2)))


def partition_instances(quantified: Term) -> Iterator[tuple[Term, Term]]:
    """Offsets cut their range into segments, so each position in it has a segment that holds it.

    For `exists b: offsets[b] <= t and ...`, yields what is true of that segment, and the body at it.
    """
    variables, where, _ = unbind(quantified)
    for part in conjuncts(where):
        for start, c in monomials(part.args[0]).items() if part.op == "nonnegative" else ():
            if start.op == "within" and start.data == "offsets" and c == -1 and start.args[0].args[0] in variables:
                (b,), (least, greatest, length) = start.args[0].args, start.args[1:]
                t = separate(part.args[0], frozenset(variables))[1]
                segment = node("segment", Sort.INT, (t,), start.args[0].data)
                first, end = (substitute(start, {b: index}) for index in (segment, segment + 1))
                holds = within_box([segment], [length - 1]) & (first <= t) & (t < end)
                body = exists([v for v in variables if v is not b], substitute(where, {b: segment}))
                yield (t < least) | (t >= greatest) | (length < 2) | holds, body
