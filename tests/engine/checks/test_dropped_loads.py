"""A store is ordered after a load of its element only if the stored value needs that very load."""

import pytest
from launching import analyzed

from formalera import frontends
from formalera.frontends.backend.builds import Builds

# `j` is `i`, and the compiler cannot see that it is contiguous.
LANES = "i = tl.arange(0, 4096)\nj = i * tl.num_programs(1)\nx = tl.load(X + i)\nold = tl.load(Y + i)\n"


@pytest.mark.parametrize(
    "value",
    [
        "tl.where(i < 4096, tl.load(Y + 4096 + i), old)",
        "tl.load(Y + 4096 + i, mask=i < 4096, other=old)",
        "tl.where(i < 4096, x.to(tl.int32) >> i % 4, old)",
        "tl.where(i < 4096, x, old).to(tl.int32) >> i % 4",
    ],
)
def test_a_dropped_load_is_not_kept_by_another_element_or_by_an_unmodelled_value(value):
    assert "race on Y" in analyzed(LANES + f"tl.store(Y + j, {value})\ntl.store(Z + i, old)")


@pytest.mark.parametrize("value", ["old.to(tl.int32) >> i % 4", "tl.load(X + tl.where(old > 0, i, 0))"])
def test_a_load_is_kept_through_an_unmodelled_value_or_an_address(monkeypatch, value):
    monkeypatch.delenv("FORMALERA_COMPILE_ALL", raising=False)
    monkeypatch.setattr(frontends, "BUILDS", Builds(stages=pytest.fail))
    assert analyzed(LANES + f"tl.store(Y + j, {value})").startswith("PROVED")
