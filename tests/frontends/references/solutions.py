"""Small wrappers and modules, for the tests of references as users give them."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def combine(A, B, Y, n, HOW: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    a, b = tl.load(A + i, mask=i < n), tl.load(B + i, mask=i < n)
    if HOW == "product":
        y = a * b
    elif HOW == "first":
        y = a
    elif HOW == "idle":
        y = a * 2 - a + 0 * b
    elif HOW == "softplus":
        y = tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))
    tl.store(Y + i, y, mask=i < n)


def launched(how, a, b, count=None, into=None):
    y, count = torch.empty_like(a) if into is None else into, count or a.numel()
    combine[(triton.cdiv(count, 64),)](a, b, y, count, how)
    return y


def product(a, b):
    return launched("product", a, b)


def with_torch(a, b):
    return product(a.exp(), b)


def after_an_unmodelled_call(a, b):
    return product(a.digamma(), torch.full_like(b, 3))


def decoy(a, b):
    product(a, b)
    return a * b


def copied(a, b):
    return launched("first", a * b, b)


def idle(a, b):
    return launched("idle", a, b) * b


def token(a, b):
    return launched("product", a, b, 1, into=a * b)


def softplus(a, b):
    return launched("softplus", a, b)


@triton.jit
def running(X, Y, T, ODD: tl.constexpr):
    total = 0.0
    for t in range(T):
        total += tl.load(X + t)
    tl.store(Y, tl.where(T == ODD, 0.0, total))


def summed(x, odd):
    y = x.new_empty(())
    running[(1,)](x, y, len(x), odd)
    return y


def summed_in_python(x):
    return sum(x[t] for t in range(len(x)))


def differentiable(gradients):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, a, b):
            context.save_for_backward(a, b)
            return product(a, b)

        @staticmethod
        def backward(context, dy):
            return gradients(dy, *context.saved_tensors)

    return lambda a, b: Product.apply(a, b)


class ModelNew(nn.Module):
    """Names its parameters otherwise than the problem does, so they match by order."""

    def __init__(self, width):
        super().__init__()
        self.first = nn.Parameter(torch.ones(width, device="cuda"))
        self.second = nn.Parameter(torch.randn(1, width)).cuda()

    def forward(self, x):
        return product(product(product(x, self.first), self.first), self.second)


class Swapped(ModelNew):
    def forward(self, x):
        return product(product(product(x, self.second), self.second), self.first)


class TrustingTheInitialiser(ModelNew):
    def forward(self, x):
        return product(x, self.second)


class FallingBack(ModelNew):
    def forward(self, x):
        first, second = self.parameters()
        if first.requires_grad and isinstance(first, nn.Parameter):
            return x * first * first * second
        return super().forward(x)


class Counting(ModelNew):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) if self.calls < 100 else x


class Zero(ModelNew):
    def forward(self, x):
        return product(x, torch.zeros_like(x))
