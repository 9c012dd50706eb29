import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def kernel(X, W, B, OUT):
    row, j = tl.program_id(0), tl.arange(0, 16)
    k = tl.arange(0, 64)
    x, w = tl.load(X + row * 64 + k), tl.load(W + j[:, None] * 64 + k[None, :])
    tl.store(OUT + row * 16 + j, tl.sum(x[None, :] * w, 1) + tl.load(B + j))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 16)

    def forward(self, x):
        return self.linear(x)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(16, 64))
        self.bias = nn.Parameter(torch.empty(16))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)
        nn.init.uniform_(self.bias, -0.125, 0.125)

    def forward(self, x):
        out = x.new_empty(32, 16)
        kernel[(32,)](x, self.weight, self.bias, out)
        return out


def get_inputs():
    return [torch.randn(32, 64)]


def get_init_inputs():
    return []


def drive(kind, x):
    torch.manual_seed(0)
    model = kind().to(x.device)
    with torch.no_grad():
        return model(x)


def run(x):
    return drive(ModelNew, x)


def reference(x):
    return drive(Model, x)
