"""Generated inputs are representable, finite, and keep the caller's promises."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formalera.domains.core.dtypes import BF16, DTYPES, F16, F32, I8, I32, I64
from formalera.domains.terms import TRUE, const, var
from formalera.engine.ir.signature import Buffer, Contents, Signature
from formalera.engine.ir.verdict import Recipe
from formalera.engine.refute.replay import PATTERNS, Inputs, Pattern, constant_pattern

N = var("N")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def inputs_of(dtype, n, contents=None, pattern=PATTERNS[0], overrides=()):
    signature = Signature((Buffer("x", dtype, (N,), contents=contents),), (N,), TRUE)
    return Inputs(signature, {N: n}, pattern, {("x", (i,)): v for i, v in dict(overrides).items()})


def whole(inputs):
    return inputs.read("x", [np.arange(inputs.sizes[N])])


def between(least, greatest, **promises):
    return Contents(const(least), const(greatest), **promises)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_pattern_is_finite_and_representable(dtype):
    for pattern in PATTERNS:
        inputs = inputs_of(dtype, 500, pattern=pattern)
        values = whole(inputs)
        assert inputs.legal and values.shape == (500,)
        assert inputs.read("x", [np.asarray(7)]) == values[7]
        if dtype.is_float:
            assert np.isfinite(values).all() and (dtype.round(values) == values).all()
        else:
            assert dtype.limits[0] <= int(values.min()) and int(values.max()) <= dtype.limits[1]


def test_the_first_pattern_is_standard_normal_and_independent_of_the_sizes():
    signature = Signature((Buffer("x", F32, (N, N)), Buffer("y", F32, (N, N))), (N,), TRUE)
    small, large = (Inputs(signature, {N: n}, PATTERNS[0]) for n in (200, 200_000))
    grid = np.indices((200, 200))
    x, y = small.read("x", grid), small.read("y", grid)
    assert (large.read("x", grid) == x).all()
    assert abs(x.mean()) < 0.03 and abs(x.std() - 1) < 0.03
    for other in (y, x.T, np.roll(x, 1, 0), np.roll(x, 1, 1)):
        assert abs((x * other).mean()) < 0.03


@pytest.mark.parametrize("dtype", [BF16, F16, I8, I64], ids=str)
def test_a_declared_range_is_kept_and_its_ends_are_reached(dtype):
    seen = np.concatenate([whole(inputs_of(dtype, 100, between(-3, 101), pattern)) for pattern in PATTERNS])
    assert (seen.min(), seen.max()) == (-3, 101)


@seeded
@given(st.sampled_from(PATTERNS), st.integers(1, 20), st.integers(0, 40), st.booleans(), st.data())
def test_offsets_start_rise_and_end(pattern, n, top, distinct, data):
    overrides = data.draw(st.dictionaries(st.integers(0, n - 1), st.integers(0, top), max_size=2))
    inputs = inputs_of(I32, n, between(0, top, offsets=True, distinct=distinct), pattern, overrides)
    if not overrides:
        assert inputs.legal == (top == 0 if n == 1 else top >= distinct * (n - 1))
    if inputs.legal:
        values = whole(inputs)
        assert values[0] == 0 and values[-1] == top and (np.diff(values) >= distinct).all()
        assert all(values[i] == v for i, v in overrides.items())


@seeded
@given(st.sampled_from(PATTERNS), st.integers(1, 12), st.integers(1, 14) | st.just(2**62), st.data())
def test_distinct_elements_stay_distinct_around_overrides(pattern, n, span, data):
    overrides = data.draw(st.dictionaries(st.integers(0, n - 1), st.integers(-1, span - 2), max_size=4))
    inputs = inputs_of(I64, n, between(-1, span - 2, distinct=True), pattern, overrides)
    assert inputs.legal == (n <= span and len(set(overrides.values())) == len(overrides))
    if inputs.legal:
        values = whole(inputs).tolist()
        assert len(set(values)) == n and min(values) >= -1 and max(values) <= span - 2
        assert all(values[i] == v for i, v in overrides.items())


def test_overrides_are_rounded_and_checked():
    assert whole(inputs_of(BF16, 3, pattern=constant_pattern(2), overrides={1: 1.001})).tolist() == [2, 1, 2]
    assert not inputs_of(F16, 3, overrides={1: 1e9}).legal
    assert not inputs_of(F32, 3, overrides={1: float("nan")}).legal
    assert not inputs_of(F32, 3, between(0, 1), overrides={1: 2.0}).legal
    assert not inputs_of(I8, 3, overrides={1: 128}).legal
    assert not inputs_of(I32, 3, between(0, -1)).legal


@pytest.mark.parametrize("recipe", [None, Recipe(mean=3, alternates=True), Recipe(period=16, alternates=True)])
def test_an_element_is_the_same_whether_it_is_listed_drawn_alone_or_drawn_among_many(recipe):
    pattern = Pattern("any", recipes=(recipe,))
    small, large = (inputs_of(F32, n, pattern=pattern) for n in (100, 50_000))
    at = np.array([0, 17, 99, 49_999])
    assert (whole(small) == whole(large)[:100]).all()
    with np.errstate(over="ignore"):
        assert (large.tensors["x"]._drawn([at]) == whole(large)[at]).all()
