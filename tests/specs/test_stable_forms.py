"""A spec is written over the reals, and is held in floats to the stable form of what it says."""

import numpy as np
import pytest

from formalera.domains.terms.evaluate import evaluate
from formalera.specs.language import (
    F32,
    Definition,
    Index,
    Tensor,
    exp,
    greatest,
    log,
    mean,
    sigmoid,
    tanh,
    total,
    where,
)

N = 4
X, V = np.array([0.5, -1.25, 2, 0.75]), np.array([1, -2, 3, 0.5])
x, v, i, j, k = Tensor("x", F32, N), Tensor("v", F32, N), Index("i", N), Index("j", N), Index("k", N)
whole = total(j, exp(x[j]))
NAIVE = {
    "softmax": exp(x[i]) / whole,
    "by a reciprocal": v[i] * (1 / whole) * exp(x[i]),
    "beside another exponential": exp(v[i]) * exp(x[i]) / whole,
    "the quotient in a sum": total(k, exp(x[k]) / whole * v[k]),
    "the numerator in a sum": total(k, exp(x[k]) * v[k]) / whole,
    "causal": total(k, exp(x[k]) * v[k], only=k <= i) / total(j, exp(x[j]), only=j <= i),
    "masked by a choice": where(i < 2, exp(x[i]), 0) / total(j, where(j < 2, exp(x[j]), 0)),
    "with a sink": exp(x[i]) / (whole + exp(v[0])),
    "with a guard": exp(x[i]) / (whole + 1e-6),
    "sigmoid": exp(x[i]) / (1 + exp(x[i])),
    "log-softmax": x[i] - log(whole),
    "log of a mean": log(mean(j, exp(x[j]))),
    "logaddexp": log(exp(x[i]) + exp(x[0])),
    "softplus": log(1 + exp(x[i])),
    "mish": x[i] * tanh(log(1 + exp(x[i]))),
}


def output_of(value):
    y = Tensor("y", F32, N)
    y[i] = value
    return Definition([x, v], [y]).spec("test").outputs[0]


def values(term, xs, real):
    return evaluate(term, {i.term: np.arange(N)}, lambda name, at: {"x": xs, "v": V}[name][at[0]], real)


@pytest.mark.parametrize("name", NAIVE)
@pytest.mark.parametrize("xs", [X, X + 200, X - 200, X * 100], ids=["plain", "high", "low", "wide"])
def test_the_stable_form_has_the_same_value_and_stays_in_range(name, xs):
    output = output_of(NAIVE[name])
    assert output.stable is not None
    wanted = values(output.formula, xs, np.float64)
    np.testing.assert_allclose(values(output.stable, xs, np.float64), wanted, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(values(output.stable, xs, np.float32), wanted, rtol=1e-4, atol=1e-4)


def test_the_log_of_nothing_but_masked_terms_is_minus_infinity():
    output = output_of(log(total(j, exp(where(j < i, x[j], -np.inf)))))
    assert values(output.stable, X + 200, np.float32)[:2].tolist() == [-np.inf, 200.5]


def test_what_is_stable_as_written_stays():
    top = greatest(k, x[k])
    for value in exp(x[i] - top) / total(j, exp(x[j] - top)), x[i] * sigmoid(x[i]), exp(x[i]) / total(j, x[j]):
        assert output_of(value).stable is None
