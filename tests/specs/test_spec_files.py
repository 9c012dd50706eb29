"""Users' spec files, from the example in the docs to the command line."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from model_configs import LLAMA, SMALL
from spec_values import noise, results

from formalera import specs
from formalera.cli.commands import main

DOCS = (Path(__file__).parents[2] / "docs" / "specs.md").read_text()
(EXAMPLE,) = re.findall(r"```python\n(# ema.py\n.*?)```", DOCS, re.DOTALL)
KERNELS = """
import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def smooth_kernel(X, KEEP, Y, T):
    i, h = tl.arange(0, 64), tl.zeros([64], tl.float32)
    for t in range(T):
        keep = tl.load(KEEP + 64 * t + i).to(tl.float32)
        h = keep * h + (1 - keep) * tl.load(X + 64 * t + i).to(tl.float32)
        tl.store(Y + 64 * t + i, h)


def smooth(x, keep):
    y = torch.empty_like(x)
    smooth_kernel[(1,)](x, keep, y, x.shape[0])
    return y


@formalera.implements("../models/ema.py:smooth")
def marked(x, keep):
    return smooth(x, keep)
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def formalera(capfd, monkeypatch):
    def command(line):
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capfd.readouterr())

    return lambda line: command(f"formalera {line}")


def test_the_example_of_the_docs_is_a_moving_average_and_a_norm():
    write("ema.py", EXAMPLE)
    spec = specs.load("ema.py:smooth+norm")
    x, _, w = noise(spec, 3)
    h = np.array([[16, 0, 0], [12, 16, 0], [9, 12, 16]]) / 64 @ x
    np.testing.assert_allclose(
        results(spec, x, np.full_like(x, 0.75), w)[0], h / np.sqrt((h * h).mean(1, keepdims=True) + 1e-6) * w
    )


def test_the_commands_of_the_docs_run_and_see_an_edit(formalera):
    write("ema.py", EXAMPLE)
    write("kernels.py", KERNELS.partition("@formalera")[0])
    listing, showing, verifying = re.findall(r"^formalera (.* ema\.py.*)$", DOCS, re.MULTILINE)
    assert formalera(listing) == (0, "ema.py:smooth\nema.py:norm\n")
    assert "h[t + 1, i] = keep[t, i] * h[t, i] + (1 - keep[t, i]) * x[t, i]" in formalera(showing)[1]
    status, text = formalera(f"{verifying} --jobs 1 --timeout 15")
    assert status == 0 and "PROVED" in text
    write("ema.py", EXAMPLE.replace("h[0, i] = 0", "h[0, i] = 1"))
    status, text = formalera(f"{verifying} --jobs 1 --timeout 15")
    assert status == 1 and "COUNTEREXAMPLE" in text


def test_the_specs_that_the_docs_print_are_current():
    shown = re.findall(r"```text\n(\S+@1.0:.*?)\n```", DOCS, re.DOTALL)
    assert len(shown) == 2 and all(specs.describe(text.split()[0]).startswith(text) for text in shown)
    counts = re.findall(r"^\| `(\S+@1.0)` \| (\d+) \|", DOCS, re.MULTILINE)
    assert [name for name, count in counts for _ in range(int(count))] == [i.split(":")[0] for i in specs.spec_ids()]


@pytest.mark.parametrize("target", ["project/src/kernels.py", "--targets project/targets.toml"])
def test_a_spec_file_is_named_from_the_file_that_names_it(formalera, target):
    write("project/models/ema.py", EXAMPLE)
    write("project/src/kernels.py", KERNELS)
    write("project/targets.toml", '[smooth]\ntarget = "src/kernels.py::smooth"\nspec = "models/ema.py:smooth"\n')
    status, text = formalera(f"verify {target} --jobs 1 --timeout 15 --json")
    (result,) = json.loads(text)["results"]
    assert (status, result["level"], result["spec"]) == (0, "PROVED", "project/models/ema.py:smooth")


@pytest.mark.parametrize(
    ("text", "node", "message"),
    [
        (None, "smooth", "cannot read the spec file ema.py: No such file"),
        ("", "smooth", "ema.py does not define MODEL"),
        ("MODEL = 'llama'", "smooth", "ema.py does not define MODEL"),
        ("\n1 / 0", "smooth", "ema.py:2: ZeroDivisionError: division by zero"),
        ("raise SystemExit(0)", "smooth", "ema.py:1: SystemExit"),
        ("\ndef broken(:", "smooth", "SyntaxError: invalid syntax (ema.py, line 2)"),
        (EXAMPLE.replace("x[t, i]", "x[t]"), "smooth", "ema.py:13: `x[t]` has rank 1"),
        (EXAMPLE.replace("eps=", "epsilon="), "norm", "unexpected keyword argument 'epsilon'"),
        (EXAMPLE.replace("T, WIDTH, eps", "T, 32, eps"), "smooth+norm", "which has another dtype or shape"),
        (EXAMPLE, "smoth", "the nearest is 'ema.py:smooth'"),
    ],
    ids=["missing", "empty", "no model", "raises", "exits", "syntax", "rank", "argument", "misfit", "misspelt"],
)
def test_a_bad_spec_file_is_a_usage_error(formalera, text, node, message):
    if text is not None:
        write("ema.py", text)
    status, said = formalera(f"spec show ema.py:{node}")
    assert status == 2 and said.startswith("error: ") and message in said and said.count("\n") == 1


def test_list_takes_a_model(formalera):
    status, text = formalera(f"spec list {LLAMA}")
    assert status == 0 and text.split() == [name for name in specs.spec_ids() if name.startswith(LLAMA)] != []
    assert formalera("spec list Llama-3.1") == (2, f"error: no model is named 'Llama-3.1'; the nearest is {LLAMA!r}\n")


def test_from_config_prints_a_spec_file(formalera):
    write("config.json", json.dumps(SMALL[LLAMA]))
    write("model.py", formalera("spec from-config config.json")[1])
    assert "x: bf16[T, 18], w: bf16[37, 18]" in formalera("spec show model.py:lm_head")[1]
    write("config.json", json.dumps({**SMALL[LLAMA], "mlp_bias": True}))
    refusal = "error: config.json: `mlp_bias` is true, but the spec supports only false\n"
    assert formalera("spec from-config config.json") == (2, refusal)
