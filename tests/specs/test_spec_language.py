"""The spec language: what its constructs mean, how they print, and what it refuses."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest

from formalera.domains.terms import const
from formalera.domains.terms.evaluate import evaluate
from formalera.specs.language import (
    F32,
    PI,
    Array,
    Definition,
    Index,
    Size,
    SpecError,
    Tensor,
    cos,
    equal,
    erf,
    exp,
    greatest,
    log,
    maximum,
    mean,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    total,
    where,
)

N = Size("N")
i, j = Index("i", N), Index("j", N)
x = Tensor("x", F32, N)
X = np.array([0.5, -2.0, 3.0, 1.25, -0.75])


def define(value, inputs=(x,), **options):
    y = Tensor("y", F32, N)
    y[i] = value
    return Definition(inputs, [y], **options)


def values_of(output):
    at = {N.term: len(X), **{index: np.arange(len(X)) for index in output.indices}}
    return evaluate(output.formula, at, lambda _, index: X.take(index[0], mode="clip"))


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        (1 - (x[i] - 2) / (3 * x[i]), "1 - (x[i] - 2) / (3 * x[i])", 1 - (X - 2) / (3 * X)),
        (-(x[i] ** 2) + (-x[i]) ** 3, "-x[i]^2 + (-x[i])^3", -(X**2) - X**3),
        (log(abs(x[i])) * exp(x[i]), "log(|x[i]|) * exp(x[i])", np.log(abs(X)) * np.exp(X)),
        (sqrt(x[i] + 3) - rsqrt(N), "sqrt(x[i] + 3) - rsqrt(N)", np.sqrt(X + 3) - 5**-0.5),
        (tanh(x[i]) + sigmoid(x[i]), "tanh(x[i]) + sigmoid(x[i])", np.tanh(X) + 1 / (1 + np.exp(-X))),
        (erf(x[i]), "erf(x[i])", [math.erf(u) for u in X]),
        (sin(x[i]) * cos(PI * i), "sin(x[i]) * cos(pi * i)", np.sin(X) * [1, -1, 1, -1, 1]),
        (minimum(maximum(x[i], 0), 1), "min(max(x[i], 0), 1)", X.clip(0, 1)),
        (i / 2, "i / 2", [0, 0.5, 1, 1.5, 2]),
        (x[i // 2] + x[i % 2], "x[i // 2] + x[i % 2]", X[[0, 0, 1, 1, 2]] + X[[0, 1, 0, 1, 0]]),
        (x[N - 1 - i], "x[N - 1 - i]", X[::-1]),
        (x[minimum(i + 1, N - 1)], "x[min(i + 1, N - 1)]", X[[1, 2, 3, 4, 4]]),
        (where(i >= 1, x[i - 1], 0), "where(i >= 1, x[i - 1], 0)", [0, *X[:-1]]),
        (where((x[i] > 0) & ~equal(i, 2), 1, 0), "where(x[i] > 0 and (not (i == 2)), 1, 0)", [1, 0, 0, 1, 0]),
        (where((x[i] < -1) | (x[i] >= 3), 1, 0), "where(x[i] < -1 or x[i] >= 3, 1, 0)", [0, 1, 1, 0, 0]),
        (total(j, x[j], only=j <= i), "sum(j < N, j <= i: x[j])", X.cumsum()),
        (total(j, x[i - j], only=j <= i), "sum(j < N, j <= i: x[i - j])", X.cumsum()),
        (greatest(j, x[j], only=j < i), "max(j < N, j < i: x[j])", [-math.inf, 0.5, 0.5, 3, 3]),
        (x[i] - mean(i, x[i]), "x[i] - mean(i < N: x[i])", X - X.mean()),
        (x[i] * mean((i, j), x[i] * x[j]), "x[i] * mean(i < N, j < N: x[i] * x[j])", X * X.mean() ** 2),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_meaning_and_text(value, text, expected):
    definition = define(value)
    assert definition.describe().endswith(f"y[i] = {text}")
    np.testing.assert_allclose(values_of(definition.spec("test").outputs[0]), expected, atol=1e-12)


def test_a_decimal_is_exact():
    assert const(Fraction(1, 10**6)) in (x[i] + 1e-6).term.args
    assert const(Fraction(44715, 10**6)) in (x[i] * 0.044715).term.args


def test_several_outputs_share_named_quantities():
    top, gap, y, z = Array("top"), Array("gap"), Tensor("y", F32, N), Tensor("z", F32)
    top[()] = greatest(j, x[j])
    gap[i] = top[()] - x[i]
    y[i] = gap[i] * gap[N - 1 - i]
    z[()] = total(j, y[j])
    definition = Definition([x], [y, z], given=[equal(N % 2, 1)])
    assert definition.describe().splitlines()[2:] == [
        "sizes    N >= 1, N % 2 == 1",
        "",
        "top = max(j < N: x[j])",
        "gap[i] = top - x[i]",
        "y[i] = gap[i] * gap[N - 1 - i]",
        "z = sum(j < N: y[j])",
    ]
    spec, expected = definition.spec("test"), (3 - X) * (3 - X[::-1])
    np.testing.assert_allclose(values_of(spec.outputs[0]), expected)
    assert values_of(spec.outputs[1]) == pytest.approx(expected.sum())
    assert [evaluate(spec.signature.domain, {N.term: n}) for n in (-1, 1, 2)] == [False, True, False]


def test_a_reduction_does_not_capture_the_index_of_a_read():
    prefix = Array("prefix")
    prefix[i] = total(j, x[j], only=j <= i)
    (output,) = define(total(j, prefix[j], only=j <= i)).spec("test").outputs
    np.testing.assert_allclose(values_of(output), X.cumsum().cumsum())


def assign(array, *equations):
    for indices, value in equations:
        array[indices] = value
    return array


def read_before_its_equation():
    early, late = Tensor("early", F32, N), Tensor("late", F32, N)
    early[i] = late[i]
    late[i] = x[i]
    Definition([x], [late, early])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: x[i, j], "`x[i, j]` has rank 2, but x[N] has rank 1"),
        (lambda: assign(Tensor("y", F32, N, N), (i, 0)), "`y[i]` has rank 1, but y[N, N] has rank 2"),
        (lambda: define(x[i] * x[j]), "the index j is free in `y[i] = x[i] * x[j]`"),
        (lambda: define(x[i + 1]), "`x[i + 1]` may lie outside x[N]"),
        (lambda: define(where(x[i] > 0, x[i - 1], 0)), "`x[i - 1]` may lie outside x[N]"),
        (lambda: define(total(Index("k", 4), x[Index("k", 4)])), "`x[k]` may lie outside x[N]"),
        (lambda: define(where(i < N - 1, total(i, x[i + 1]), 0)), "`x[i + 1]` may lie outside x[N]"),
        (lambda: x[i / 2], "`i / 2` is not an integer"),
        (lambda: x[i] // 2, "`//` needs integers"),
        (lambda: x[i] / 0, "divided by zero"),
        (lambda: x[i] ** N, "the exponent `N` is not a constant"),
        (lambda: x[i] * (1 / 3), "0.3333333333333333 is not a short decimal"),
        (lambda: x[i] * x, "`x` is not a number"),
        (lambda: x[i] * (i < 2), "`i < 2` is not a number"),
        (lambda: where(i == j, 1, 0), "`False` is not a condition"),
        (lambda: max(x[i], 0), "has no truth value"),
        (lambda: total(i + 1, x[i]), "expected plain indices"),
        (lambda: assign(Array("a"), ((i, i), 0)), "expected plain indices, each once"),
        (lambda: assign(Array("a"), (i, 0), (i, 1)), "a is defined twice"),
        (lambda: assign(y := Tensor("y", F32, N), (i, y[i])), "y[i] is defined by itself"),
        (lambda: assign(Tensor("y", F32, 4), (i, 0)), "i runs to N, but that dimension of y: f32[4] is 4"),
        (lambda: Array("a")[i], "`a[i]` is read before a is defined"),
        (read_before_its_equation, "`late[i]` is read, but late is neither an input nor defined before"),
        (lambda: define(Tensor("v", F32, N)[i]), "v is neither an input nor defined before"),
        (lambda: Definition([x], [Tensor("y", F32, N)]), "y is not an input and has no equation"),
        (lambda: define(x[i], inputs=[x, Tensor("x", F32, N)]), "two arrays are named x"),
        (lambda: i + Index("i", 4), "the name i has two meanings"),
        (lambda: Index("N", N) + 1, "the name N has two meanings"),
        (lambda: define(x[i] * Size("K")), "the size K is in the shape of no input"),
        (lambda: define(x[i], given=[N < 1]), "no sizes satisfy"),
        (lambda: Index("k", i), "the dimension `i` depends on more than the sizes"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        mistake()
