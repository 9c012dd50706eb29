"""The spec language: what its constructs mean, how they print, and what it refuses."""

import math
import re
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from spec_values import results

from formalera.domains.terms import const
from formalera.domains.terms.evaluate import evaluate
from formalera.specs.language import (
    F32,
    I32,
    PI,
    Array,
    Definition,
    Index,
    Model,
    Node,
    Size,
    SpecError,
    State,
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
    ranked,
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
        (ranked(j, x[j], i), "ranked(j < N: x[j])[i]", [2, 3, 0, 4, 1]),
        (x[ranked(j, -x[j], i)], "x[ranked(j < N: -x[j])[i]]", np.sort(X)),
        (ranked(j, maximum(x[j], 1), i), "ranked(j < N: max(x[j], 1))[i]", [2, 3, 0, 1, 4]),
        (ranked(i, x[i], 1) + ranked(j, x[j], N), "ranked(i < N: x[i])[1] + ranked(j < N: x[j])[N]", 3),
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


def stepped(step, first=0, name="h"):
    h = State(name, over=i)
    h[0] = first
    h[i + 1] = step(h)
    return h


def test_a_state_is_read_before_a_step_after_it_and_at_the_end():
    h, (before, after), last = (
        stepped(lambda h: h[i] / 2 + x[i], 8),
        (Tensor(n, F32, N) for n in "ab"),
        Tensor("c", F32),
    )
    before[i], after[i], last[()] = h[i], h[i + 1], h[N]
    definition = Definition([x], [before, after, last])
    assert definition.describe().splitlines()[4:6] == ["h[0] = 8", "h[i + 1] = h[i] / 2 + x[i]"]
    expected = list(accumulate(X, lambda h, u: h / 2 + u, initial=8))
    assert [y.tolist() for y in results(definition.spec("test"), X)] == [expected[:-1], expected[1:], expected[-1]]


def test_the_elements_of_a_state_may_mix():
    """Fibonacci numbers, as a pair that starts from an input. The two equations name their index differently."""
    a, b, seed, pair, y = (
        Index("a", 2),
        Index("b", 2),
        Tensor("seed", F32, 2),
        State("pair", over=i),
        Tensor("y", F32, N),
    )
    pair[0, b] = seed[b]
    pair[i + 1, a] = where(equal(a, 0), pair[i, 1], total(b, pair[i, b]))
    y[i] = total(a, pair[i, a] * a)
    assert results(Definition([x, seed], [y]).spec("test"), X, [0.0, 1.0])[0].tolist() == [1, 1, 2, 3, 5]


def test_a_state_may_read_another():
    inner = stepped(lambda h: h[i] + x[i], name="inner")
    outer = stepped(lambda h: h[i] + inner[i + 1] + inner[N], name="outer")
    (y,) = results(define(outer[i + 1]).spec("test"), X)
    np.testing.assert_allclose(y, (X.cumsum() + X.sum()).cumsum())


def test_a_range_lets_an_input_be_an_index():
    ids = Tensor("ids", I32, N, within=(0, N - 1))
    definition = define(x[ids[i]], inputs=[x, ids])
    assert "ids: i32[N] in 0..N - 1" in definition.describe()
    spec = definition.spec("test")
    contents = spec.signature.tensors[1].contents
    assert (contents.least, contents.greatest) == (const(0), N.term - 1)
    assert results(spec, X, [4, 4, 0, 1, 2])[0].tolist() == X[[4, 4, 0, 1, 2]].tolist()


def doubling():
    return define(2 * x[i])


def test_a_model_writes_its_layers_out_in_order():
    nodes = [
        Node("first", doubling, "x -> x"),
        Node("layers[*].even", doubling, "x -> x", [2, 0]),
        Node("layers[*].spare", doubling, "x -> x", [0], optional=True),
        Node("layers[*].each", doubling, "x -> x", range(3)),
        Node("last", doubling, "x -> y"),
    ]
    steps = [step.node.path.replace("layers[*].", f"{step.layer} ") for step in Model("m", "1", nodes).steps()]
    assert steps == ["first", "0 even", "0 each", "1 each", "2 even", "2 each", "last"]


def gathered(**options):
    ids = Tensor("ids", I32, N, **options)
    return define(x[ids[i]], inputs=[x, ids])


def states_that_read_each_other():
    a, b = assign(State("a", over=i), (0, 0)), assign(State("b", over=i), (0, 1))
    a[i + 1] = b[i]
    b[i + 1] = a[i]
    define(a[i])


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
        (lambda: where(i == j, 1, 0), "write equal(i, j)"),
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
        (lambda: ranked(j, x[j], j), "the place `j` depends on j"),
        (lambda: ranked(j, x[j], x[i]), "`x[i]` is not an integer"),
        (lambda: define(ranked(j, x[j + 1], 0)), "`x[j + 1]` may lie outside x[N]"),
        (gathered, "`x[ids[i]]` may lie outside x[N]"),
        (lambda: gathered(within=(0, N)), "`x[ids[i]]` may lie outside x[N]"),
        (lambda: gathered(within=(0, i)), "the bound `i` depends on more than the sizes"),
        (lambda: gathered(within=(0, Size("V"))), "the size V is in the shape of no input"),
        (lambda: gathered(within=(3, 2)), "the range of ids: i32[N] in 3..2 may be empty"),
        (lambda: gathered(within=(0, N - 2)), "the range of ids: i32[N] in 0..N - 2 may be empty"),
        (lambda: Tensor("v", F32, N, within=(0, 1)), "only an integer tensor takes a range"),
        (lambda: Definition([x], [assign(Tensor("y", I32, N, within=(0, 1)), (i, 0))]), "only an input takes"),
        (lambda: assign(State("h", over=i), (i + 1, 0)), "first h[0, ...], and then h[i + 1, ...]"),
        (lambda: assign(State("h", over=i), (0, 0), (i, 0)), "first h[0, ...], and then h[i + 1, ...]"),
        (lambda: assign(State("h", over=i), (0, 0), (0, 1)), "h is defined twice"),
        (
            lambda: assign(State("h", over=i), (0, 0), ((i + 1, j), 0)),
            "the two equations of h run over different shapes",
        ),
        (lambda: State("h", over=i)[0], "`h[0]` is read before h is defined"),
        (lambda: define(assign(State("h", over=i), (0, 0))[i]), "h is not an input and has no equation"),
        (lambda: stepped(lambda h: h[i + 1]), "h[i + 1] may read h at step i only"),
        (lambda: stepped(lambda h: total(j, h[j])), "h[i + 1] may read h at step i only"),
        (lambda: stepped(lambda h: h[i], first=x[i]), "the index i is free"),
        (lambda: define(stepped(lambda h: h[i])[i + 2]), "`h[i + 2]` may lie outside h[N + 1]"),
        (lambda: define(stepped(lambda h: h[i] + x[i], name="x")[i]), "two arrays are named x"),
        (states_that_read_each_other, "depend on each other"),
        (lambda: Node("a+b", doubling, "x -> y"), "'a+b' is not the path of a node"),
        (lambda: Node("a", doubling, "x, y"), "not of the form 'a, b -> c'"),
        (lambda: Node("a", doubling, "x -> y, y"), "writes y twice"),
        (lambda: Node("layers[*].a", doubling, "x -> y"), "needs both `[*]` in its path and some layers"),
        (lambda: Node("a", doubling, "x -> y", [0]), "needs both `[*]` in its path and some layers"),
        (lambda: Node("layers[*].a", doubling, "x -> y", 4), "the layers of layers[*].a are not numbers"),
        (lambda: Node("a", doubling(), "x -> y"), "needs a function that returns its Definition"),
        (lambda: Node("a", list, "x -> y").definition, "does not return a Definition"),
        (lambda: Node("a", doubling, "x, w -> y").definition, "names more tensors than its definition has"),
        (lambda: Model("m", "1", [Node("a", doubling, "x -> y")] * 2), "two nodes have the path a"),
        (lambda: Model("m", "1", []), "a model needs a node"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        mistake()
