"""The length of a sum decides whether its roundings may add up to too much."""

from formalera.domains.floats.products import points
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import equal, var, within_box

PLACE, TAP, OUTPUT = var("'0"), var("'1"), var("$output.0")
BOX = within_box([PLACE, TAP, OUTPUT], [2**20, 5, 2**22])


def test_taps_that_tie_a_place_count_once():
    assert points(Facts.of(BOX & equal(2 * PLACE + TAP, OUTPUT)), [PLACE, TAP]) == 5


def test_taps_that_only_bound_it_do_not():
    assert points(Facts.of(BOX & (2 * PLACE + TAP <= OUTPUT)), [PLACE, TAP]) == 5 * 2**20
