"""What a newcomer writes in a spec file either means the right thing, or is an error with its line and spelling."""

import json
import os
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from test_spec_files import EXAMPLE, KERNELS, formalera, write  # noqa: F401

from formalera import UsageError, specs, verify
from formalera.specs import layers
from formalera.specs.language import F32, Index, Size, Tensor

FILE = """\
import math, numpy as np, torch
from formalera.specs import layers, operators
from formalera.specs.language import *
N = Size("N", at_most=64)
def define():
    x, w, y = Tensor("x", F32, N), Tensor("w", F32, N, N), Tensor("y", F32, N)
    i, j = Index("i", N), Index("j", N)
    {}
    return Definition([x, w], [y])
MODEL = Model("m", "1", [Node("a", define, "x -> y")])
"""
VALUES = {
    "x[i] if i == 0 else 0": "where(equal(i, 0), a, b)",
    "x[i] if 0 == i else 0": "where(equal(i, 0), a, b)",
    "x[i] if i != 0 else 0": "where(~equal(i, 0), a, b)",
    "x[i] if N == 1 else 0": "equal(N, 1)",
    "1 if x[i] == 0.5 else 0": "equal(x[i], 0.5)",
    "total(j, 1 if i == j else 0)": "equal(i, j)",
    "x[i] * int(i % 2 == 0)": "equal(i % 2, 0)",
    "1 if i == np.int64(0) else 0": "equal(i, 0)",
    "1 if np.int64(0) == i else 0": "equal(i, 0)",
    "1 if x == 0 else 0": "equal(x[i], 0)",
    "1 if x else 0": "where(x[i] > 0",
    "1 if x[i] else 0": "where(",
    "1 if i < 3 else 0": "where(",
    "where(not i < 3, 1, 0)": "~ for not",
    "where(0 < i < 3, 1, 0)": "(0 < i) & (i < N)",
    "where(i > 0 and i < 3, 1, 0)": "& and |",
    "where(i > 0 & i < 3, 1, 0)": "in brackets",
    "where((i > 0) & i < 3, 1, 0)": "in brackets",
    "1 if i in (0, 1) else 0": "in place of in",
    "1 if i in range(3) else 0": "in place of in",
    "1 if i in {0, 1} else 0": "equal(i, 0) | equal(i, 1)",
    "1 if N not in {16: 1} else 0": "equal(N, 0)",
    "{0: 1}.get(i, 2)": "equal(i, 0)",
    "{0: 1}[i]": "equal(i, 0)",
    "1 if {i} & {0} else 0": "equal(i, 0)",
    "__import__('collections').Counter([1])[i]": "equal(i, 0)",
    "{N: 2}[N]": "str(N)",
    "1 if 0 in x else 0": "whole array",
    "[1, 2][i]": "where()",
    "np.arange(64)[i]": "where()",
    "max(x[i], 0)": "maximum()",
    "max(x)": "greatest(j, x[j])",
    "sum(x)": "total(j, x[j])",
    "sum(x[j])": "total(j, value)",
    "sum(j, x[j])": "total(j, value)",
    "sum(x[k] for k in range(N))": 'Index("i", N)',
    "sum(x[j] for j in j)": "total(j, value)",
    "total(x[j], j)": "total(j, value)",
    "x[i] / len(x)": "x.shape[0]",
    "int(x[i])": "cannot use it as a number",
    "float(N)": "cannot use it as a number",
    "round(x[i])": "a // b",
    "math.ceil(N / 2)": "(a + b - 1) // b",
    "math.exp(x[i])": "formalera.specs.language",
    "math.prod(x)": "whole array",
    "np.sum(x[j])": "total(j, value)",
    "np.mean(x[i])": "mean(j, value)",
    "np.max(x)": "greatest(j, value)",
    "np.exp(x[i])": "write exp(value)",
    "np.maximum(x[i], 0)": "maximum(a, b)",
    "np.where(i < 3, 1, 0)": "where(condition, a, b)",
    "np.ones(3) * x[i]": "numpy's `multiply`",
    "torch.sigmoid(x[i])": "write sigmoid(value)",
    "torch.nn.functional.silu(x[i])": "operators.silu",
    "torch.sum(x, dim=0)": "total(j, value)",
    "x[i].exp()": "write exp(value)",
    "x.sum()": "total(j, value)",
    "x[i].float()": "over the reals",
    "w.T[i, 0]": "the other order",
    "x * 2": "index it",
    "2 * x": "index it",
    "-x": "index it",
    "w @ x": "total(j, a[t, j] * b[j, i])",
    "x(i)": "x[t, i]",
    "x[:]": "no slices",
    "w[..., i]": "no slices",
    "x[i][0]": "all of its indices at once",
    "x[i] ^ 2": "x[i] ** 2",
    "2 ** x[i]": "exp(exponent * log(base))",
    "x[i >> 1]": "power of two",
    "exp(x[i], 2)": "exp() takes 1",
}
STATEMENTS = {
    "y[i] = 0; Definition(inputs=x, outputs=[y])": "inputs=[x]",
    "y[i] = 0; Definition([x], y)": "outputs=[y]",
    "y[i] = 0; Definition({x, w}, [y])": "a set has no order",
    "y[i] = 0; Definition(['x'], [y])": "is not a Tensor",
    "y[i] = 0; Definition([x], [y], given=N > 3)": "given=[",
    "y[i] = 0; Definition([x], [y], given=[N % 2 == 0])": "equal(N % 2, 0)",
    "Definition([x], [x[i] * 2])": "y[t, i] = ...",
    "a = Array('a'); a[i] = 0; Definition([x], [a])": "is not a Tensor",
    "a, b = x": "whole array",
    "assert N > 3": "given=[...]",
    "y[0] = 1": "where()",
    "y[i] += x[i]": "total(j, value)",
    "Tensor('v', N, 4)": "is not a dtype",
    "Tensor('v', torch.float32, N)": "BF16, F16, F32",
    "Tensor('v', 'bf16', N)": "BF16, F16, F32",
    "Tensor('v', F32, (N, 4))": "one by one",
    "Tensor('v', F32, 'N')": "without quotes",
    "Tensor(F32, N)": 'Tensor("x", BF16',
    "Tensor('v', I32, N, within=range(9))": "within=(0, V - 1)",
    "Tensor('v', I32, N, within=9)": "within=(0, V - 1)",
    "Size(64)": 'Size("T"',
    "Size('M', at_most=N)": "given=[M <= N]",
    "Index(N, 'k')": 'Index("t", T)',
    "Index('k', range(4))": 'Index("i", 64)',
    "State('h', over=(i, j))": "over=t",
    "operators.softmax(y, x[i])": "has no `.shape`",
    "Model('m', '1', Node('a', define, 'x -> y'))": "[node]",
    "Model('m', '1', [[Node('a', define, 'x -> y')]])": "* before a list",
    "Model('m', '1', [define])": "Node(path, function, flow)",
    "Node(define, 'a', 'x -> y')": "not the path of a node",
    "from formalera.specs.language import sum": "total(j, value)",
    "del globals()['exp']; exp(1)": "import it from formalera.specs.language",
}
SLIPS = {**{f"y[i] = {value}": words for value, words in VALUES.items()}, **STATEMENTS}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_named_with_its_line(slip):
    write("m.py", FILE.format(slip))
    with pytest.raises(specs.UnknownSpec, match=rf"m\.py:8: .*{re.escape(SLIPS[slip])}"):
        specs.load("m.py:a")


@pytest.mark.parametrize(
    ("old", "new"),
    [("return Definition", "Definition"), ("define,", "layers.add,"), ("define,", "layers.add(N, 4.5),")],
)
def test_a_slip_that_shows_later_has_its_nodes_line(old, new):
    write("m.py", FILE.format("y[i] = 0").replace(old, new))
    with pytest.raises(specs.UnknownSpec, match=r"m\.py:10: "):
        specs.load("m.py:a")


def test_what_has_one_meaning_keeps_it():
    N = Size("N", at_most=1e3)
    x, i = Tensor("x", F32, N, np.int64(4)), Index("i", N)
    assert x.shape == (N, 4) and x.shape[1] != 5 and i + 1 != i and N not in (None, "auto")
    assert [*range(x.shape[1])] == [0, 1, 2, 3] and N.bounds is Size("N", at_most=1000).bounds
    assert x.shape[1] in {4, 8} and {4: 1, x: 2}[x.shape[1]] == 1 and x in [Tensor("w", F32, N), x]
    assert not hasattr(x, "bias") and not hasattr(i, "bias")
    assert str(np.float64(0.5) * x[i, 0] + Fraction(1, 3) * +x[i, 1]) == "0.5 * x[i, 0] + 1/3 * x[i, 1]"
    assert str(sum(x[i, k] for k in range(2))) == "0 + x[i, 0] + x[i, 1]" and str(7 // N + 7 % N) == "7 // N + 7 % N"
    assert "where(i < 4" in layers.rope(N, 2, 8, 4)().describe()


@pytest.mark.parametrize(
    "loop",
    [
        "while True: pass",
        "import itertools; sum(itertools.repeat(1))",
        "exec('while True:\\n try:\\n  while True: pass\\n except BaseException: pass')",
    ],
    ids=["in Python", "in C", "that catches everything"],
)
def test_a_timeout_stops_a_spec_that_never_ends(loop):
    write("m.py", FILE.format(loop).replace(", numpy as np, torch", ""))
    with pytest.raises(UsageError, match=r"m\.py(:8)?: timed out after 0.3 s"):
        verify(print, spec="m.py:a", timeout=0.3)


@pytest.mark.parametrize(
    "command",
    [
        "spec list ema.py",
        "spec show ema.py:smooth",
        "conformance ema.py kernels.py",
        "analyze kernels.py::smooth --spec ema.py:smooth",
        "verify --targets targets.toml",
    ],
)
def test_every_command_stops_one(formalera, command):  # noqa: F811
    write("ema.py", "\nwhile True: pass")
    write("kernels.py", KERNELS)
    write("targets.toml", '[smooth]\ntarget = "kernels.py::smooth"\nspec = "ema.py:smooth"\n')
    status, said = formalera(f"{command} --timeout 0.3")
    assert status == 2 and "timed out after 0.3 s" in said


def test_a_spec_that_ends_its_process_is_an_error(formalera):  # noqa: F811
    write("ema.py", "import os; os._exit(0)")
    assert formalera("spec list ema.py") == (
        2,
        f"error: {Path('ema.py').resolve()}: it ends the process that runs it\n",
    )


@pytest.mark.parametrize(
    "command",
    ["verify src/kernels.py::smooth --spec models/ema.py:smooth", "verify src", "conformance models/ema.py src"],
)
def test_a_print_goes_to_standard_error(command, capfd, monkeypatch):
    from formalera.cli.commands import main

    noisy = EXAMPLE.replace("    h = State", "    print('defining'); os.write(1, b'raw')\n    h = State")
    write("models/ema.py", f"import os; print('loading')\n{noisy}")
    write("src/kernels.py", KERNELS)
    monkeypatch.setattr("sys.argv", ["formalera", *command.split(), "--json", "--jobs", "1"])
    with pytest.raises(SystemExit):
        main()
    os.write(1, b"\n")
    out, err = capfd.readouterr()
    assert json.loads(out)["results"][0]["level"] == "PROVED" and out.endswith("\n\n")
    assert all(word in err for word in ("loading", "defining", "raw"))
