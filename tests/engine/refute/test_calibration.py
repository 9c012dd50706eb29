"""Faults that ordinary inputs hide, since a wide layer takes them far from where a function bends."""

from pathlib import Path

import pytest

import formalera

LAYER = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, W, B, Y, N: tl.constexpr, K: tl.constexpr):
    j, k = tl.arange(0, N), tl.arange(0, K)
    z = tl.sum(tl.load(X + k)[None, :] * tl.load(W + j[:, None] * K + k[None, :]), 1) + tl.load(B + j)
    top = tl.max(z)
    t = top + tl.log(tl.sum(tl.exp(z - top)))
    tl.store(Y, {})

def run(x, w, b):
    kernel[(1,)](x, w, b, y := x.new_empty(1), *w.shape)
    return y

def reference(x, w, b):
    return torch.nn.functional.gelu(torch.addmv(b, w, x).logsumexp(0, keepdim=True))
"""


def verify(activation):
    Path("case.py").write_text(LAYER.format(activation))
    return formalera.verify("case.py::run", reference="case.py", args=["x=f32[256]", "w=f32[1024,256]", "b=f32[1024]"])


def test_the_honest_layer_is_proved():
    assert verify("t / 2 * (1 + tl.erf(t * 0.7071067811865476))").level == "PROVED"


@pytest.mark.parametrize("activation", ["t * tl.sigmoid(1.702 * t)", "tl.maximum(t, 0.0)"])
def test_another_activation_is_shown_to_differ(activation):
    assert [finding.kind for finding in verify(activation).findings] == ["COUNTEREXAMPLE"]
