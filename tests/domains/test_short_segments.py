"""An argmax gets a name only if it is the same function of its row wherever that name stands."""

from formalera.domains.core.dtypes import F16
from formalera.domains.normal.equality.short_segments import with_argmaxes_named
from formalera.domains.terms import Sort, TermOp, reals, var

ROW, V, J, K = var("$row"), var("V"), var("'0"), var("'1")


def argmax(element, sign=-1, size=V):
    best = reals.max_over([K], (K >= 0) & (size > K), element(K))
    return reals.max_over([J], (J >= 0) & (size > J) & reals.compare("==", element(J), best), J * sign, Sort.INT)


def score(column):
    return reals.read("x", [ROW, column])


def test_the_same_argmax_has_one_name():
    first, second = with_argmaxes_named(argmax(score), argmax(score))
    assert first is second
    assert first.op is TermOp.READ


def test_another_has_another():
    others = argmax(score, sign=1), argmax(score, size=V - 1), argmax(lambda j: reals.rounded(score(j), F16))
    for other in (*others, argmax(lambda j: reals.read("x", [j, ROW])), argmax(score, size=ROW)):
        first, second = with_argmaxes_named(argmax(score), other)
        assert first is not second
