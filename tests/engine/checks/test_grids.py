"""The limits of a grid."""

from launching import analyzed


def test_an_empty_grid_may_have_long_axes():
    body = "tl.store(Y + tl.program_id(1), 1.0)"
    assert analyzed(body, grid="(0, 70000)").startswith("PROVED")
    assert "past the device's limit" in analyzed(body, where="N == 70000", grid="(1, 70000)")
