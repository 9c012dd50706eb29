"""A large sum of products is contracted, masks and all, and gives what its terms add up to."""

import numpy as np
import pytest

from formalera.domains.terms import equal, reals, var, within_box
from formalera.domains.terms import evaluate as evaluation

i, j, c, k = map(var, ("@i", "@j", "'0", "'1"))
AT = (i + 1 - k) // 2
PADDED = reals.total(
    [c, k],
    within_box([c, k], [4, 3]) & equal((i + 1 - k) % 2, 0) & within_box([AT], [5]) & (j >= c),
    reals.multiply(reals.read("x", [c, AT]), reals.read("w", [c, j, k])),
)


@pytest.mark.parametrize("outside", [7.0, np.inf])
def test_a_masked_contraction_is_the_plain_sum(outside, monkeypatch):
    generator = np.random.default_rng(0)
    x, w = np.pad(generator.normal(size=(4, 5)), [(0, 0), (0, 2)], constant_values=outside), generator.random((4, 6, 3))

    def value():
        points = dict(zip((i, j), np.indices((10, 6), sparse=True), strict=True))
        return evaluation.evaluate(PADDED, points, lambda name, at: {"x": x, "w": w}[name][tuple(at)])

    plain = value()
    monkeypatch.setattr(evaluation, "_MANY", 0)
    assert plain.all() and np.isfinite(plain).all() and np.allclose(value(), plain)
