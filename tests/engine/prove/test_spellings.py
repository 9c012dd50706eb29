"""Two spellings of one function are proved equal, and a near miss is not. torch confirms each label."""

import pytest
import torch
from torch import where
from torch.nn import functional

from formalera import frontends
from formalera.domains.core.budget import deep_recursion
from formalera.domains.induction import compared
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import substitute, within_box
from formalera.targets.shapes import parse_signature

SIGNATURE = parse_signature(["x=f32[M,N]", "w=f32[N,N]", "b=f32[N]"], ["M <= 4096", "2 <= N <= 4096"])


def softplus(x, c):
    return x.clamp(min=0) + (c + (-x.abs()).exp()).log()


def tanh(x, c):
    small = (-2 * x.abs()).exp()
    size = (1 - small) / (c + small)
    return where(x >= 0, size, -size)


def softmax(x, c):
    weights = (x - x.amax(1, keepdim=True)).exp()
    return weights / weights.sum(1, keepdim=True).clamp(min=c)


def reduced_sine(x, c):
    period = (1 + c) * torch.pi
    return (x - period * (x / period).floor()).sin()


def huber(x, c):
    near = x.abs().clamp(max=c)
    return (near * (x.abs() - 0.5 * near)).mean()


# The first of each pair is right for c = 1 only.
SPELLINGS = {
    "softplus": (softplus, lambda x: (1 + x.exp()).log(), 1),
    "tanh": (tanh, torch.tanh, 1),
    "mish": (lambda x, c: x * tanh(softplus(x, c), 1), functional.mish, 1),
    "elu": (lambda x, c: x.clamp(min=0) + (x.exp() - c).clamp(max=0), functional.elu, 1),
    "relu layers": (lambda x, c: where(x > c - 1, x, 0.0), functional.relu, 3),
    "hardswish sum": (lambda x, c: (x * (x / 6 + 0.5).clamp(0, c)).sum(1), lambda x: functional.hardswish(x).sum(1), 1),
    "softmax with a floor": (softmax, lambda x: x.softmax(1), 1),
    "huber": (huber, lambda x: functional.smooth_l1_loss(x, torch.zeros_like(x)), 1),
    "whole turns": (reduced_sine, torch.sin, 1),
    "scaled maximum": (lambda x, c: 3 * x.amax(1) + c, lambda x: (3 * x + 1).amax(1), 1),
    "product of exponentials": (lambda x, c: (c * x).cumsum(1).exp(), lambda x: x.exp().cumprod(1), 1),
}


def network(activation, layers):
    def forward(x, w, b):
        for _ in range(layers):
            x = activation(x @ w + b)
        return x

    return forward


def is_proved(*sides):
    with deep_recursion():
        left, right = (frontends.lower(side, SIGNATURE, "side").spec.outputs[0] for side in sides)
        facts = Facts.of(SIGNATURE.domain & within_box(left.indices, left.sizes))
        formula = substitute(right.formula, dict(zip(right.indices, left.indices, strict=True)))
        return not compared(facts, (), left.formula, formula)[1].open_cases()


@pytest.mark.parametrize("c", [1, 2])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, c):
    spelt, plain, layers = SPELLINGS[name]
    sides = network(lambda x: spelt(x, c), layers), network(plain, layers)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((16, 4), (4, 4), (4,))]
    assert torch.allclose(*(side(*inputs) for side in sides)) == (c == 1)

    assert is_proved(*sides) == (c == 1)


def peak(x):
    best = torch.zeros_like(x[0])
    for t in range(x.shape[0]):
        best = torch.maximum(0.5 * best + t, x[t])
    return best


def triangle(x):
    return torch.ones_like(x).tril(50)


# (term, spec, whether they agree wherever torch gives the spec a finite value)
SPECIAL = {
    "a mask by log 0": (lambda x: x.softmax(1), lambda x: (x + triangle(x).log()).softmax(1), False),
    "that mask, spelt out": (
        lambda x: x.masked_fill(triangle(x) == 0, -torch.inf).softmax(1),
        lambda x: (x + triangle(x).log()).softmax(1),
        True,
    ),
    "NaN replaced": (lambda x: 1 / x, lambda x: (1 / x).nan_to_num(0, 0, 0), False),
    "a pole clamped": (lambda x: where(x == 0, 123.0, (1 / x).clamp(-1, 1)), lambda x: (1 / x).clamp(-1, 1), False),
    "the same pole": (lambda x: (2 / x / 2).clamp(-1, 1), lambda x: (1 / x).clamp(-1, 1), True),
    "two scans with no closed form": (lambda x: torch.zeros_like(x[0]), lambda x: peak(x) - peak(2 * x), False),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_a_spec_is_not_taken_for_undefined_where_it_has_a_value(name):
    term, spec, agree = SPECIAL[name]
    assert is_proved(lambda x, w, b: term(x), lambda x, w, b: spec(x)) == agree
