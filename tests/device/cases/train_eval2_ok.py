import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def kernel(X, CENTRE, OUT, UPDATE: tl.constexpr):
    c = tl.program_id(0)
    i = tl.arange(0, 32) * 64 + c
    x, centre = tl.load(X + i), tl.load(CENTRE + c)
    tl.store(OUT + i, x - centre)
    if UPDATE:
        tl.debug_barrier()
        tl.store(CENTRE + c, 0.75 * centre + 0.25 * tl.sum(x) / 32)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(64))

    def forward(self, x):
        out = x - self.centre
        if self.training:
            self.centre = 0.75 * self.centre + 0.25 * x.mean(0)
        return out


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(64))

    def forward(self, x):
        out = torch.empty_like(x)
        kernel[(64,)](x, self.centre, out, self.training)
        return out


def get_inputs():
    return [torch.randn(32, 64)]


def get_init_inputs():
    return []


def drive(kind, x):
    torch.manual_seed(0)
    model = kind().to(x.device)
    with torch.no_grad():
        model.eval()
        for _ in range(20):
            model(x)
        return model(x)


def run(x):
    return drive(ModelNew, x)


def reference(x):
    return drive(Model, x)
