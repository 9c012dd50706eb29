"""The built-in theories keep the laws, and the suite catches one that does not."""

import numpy as np
import pytest

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, const, equal, integers, reals, var, within_box
from formalera.domains.theories import BUILT_IN
from formalera.domains.theories.axioms import element_under
from formalera.domains.theories.drawing import witness_contents
from formalera.extend import DrawRequest, Theory
from formalera.testing import check_theory

I, J, N = map(var, ("'i", "'j", "N"))  # noqa: E741


class Sorted(Theory):
    def holds(self, contents, least, greatest):
        return bool((np.diff(contents) >= 0).all())

    def pair(self, a, b):
        return (a.indices[0] > b.indices[0]) | (a.value <= b.value)

    def draw(self, request):
        return np.sort(super().draw(request))


class Causal(Theory):
    """Each element is at most its index."""

    def holds(self, contents, least, greatest):
        return bool((contents <= np.arange(len(contents))).all())

    def each(self, a):
        return a.value <= a.indices[0]

    def draw(self, request):
        return np.minimum(super().draw(request), np.arange(request.elements))


def changed(base, **methods):
    return type("Changed", (base,), methods)("changed", rank=1)


def element(theory, index):
    return element_under(theory, reals.read("x", [index], Sort.INT), const(0), const(99), N)


@pytest.mark.parametrize("theory", [*BUILT_IN.values(), Sorted("sorted", 1), Causal("causal", 1)], ids=str)
def test_a_true_theory_passes(theory):
    assert check_theory(theory) > 5


@pytest.mark.parametrize(
    ("theory", "message"),
    [
        (changed(Sorted, pair=lambda self, a, b: ~equal(a.value, b.value)), r"`pair` is false of \[0, 0\] in 0..0"),
        (changed(Causal, each=lambda self, a: a.value < a.indices[0]), r"`each` is false of \[0\] in 0..0 at \[0\]"),
        (changed(Sorted, possible=lambda self, sizes, *rest: sizes[0] <= 3), "`possible` is false"),
        (changed(Sorted, draw=lambda self, request: None), "`draw` gives no contents"),
        (changed(Sorted, draw=lambda self, request: np.full(request.sizes, 7)), "`draw` gives no contents"),
        (changed(Sorted, holds=lambda *_: False), "no tensor that was tried"),
    ],
)
def test_a_false_theory_is_caught(theory, message):
    with pytest.raises(AssertionError, match=message):
        check_theory(theory)


def test_axioms_apply_within_bounds_only():
    causal, rising = Causal("causal", 1), Sorted("sorted", 1)
    for claim in element(causal, I) <= I, (I > J) | (element(rising, I) <= element(rising, J)):
        assert Facts.of(within_box([I, J], [N, N])).proves(claim)
        assert not Facts.of(N >= 1).proves(claim)
    # With the range, the bare axiom would say that the index is never negative.
    assert not Facts.of(element(causal, I) >= 0).proves(I >= 0)


def test_a_proof_with_a_theory_leaves_nothing_for_one_without():
    facts, theory = Facts.of(within_box([I], [N])), Causal("causal", 1)
    assert facts.proves(element(theory, I) <= I)
    assert not facts.proves(element(changed(Sorted), I) <= I)
    assert not facts.proves(element(Sorted("causal", 1), I) <= I)
    assert not facts.proves(integers.within(reals.read("x", [I], Sort.INT), 0, 99) <= I)


def test_a_witness_satisfies_the_theory_and_the_pins_or_is_not_drawn():
    theory = Sorted("sorted", 1)
    drawn = witness_contents(theory, DrawRequest((4,), 0, 9, 0, {0: 3}))(np.arange(4))
    assert drawn[0] == 3 and theory.holds(drawn, 0, 9)
    assert witness_contents(theory, DrawRequest((4,), 0, 9, 0, {0: 3, 1: 2})) is None
    assert witness_contents(theory, DrawRequest((1 << 40,), 0, 9, 0, {})) is None
