"""The code that the files beside this folder were written for. They hold its line numbers, so do not edit it."""

import torch
import triton
import triton.language as tl

import formalera


@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["n"])
@triton.jit
def scale_kernel(X, Y, alpha, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, alpha * tl.load(X + i), mask=i < n)


@formalera.shapes("x=f32[N]", "alpha=0.5", where=["N <= 4096", "N % 64 == 0"])
def strays(x, *, alpha):
    y = torch.empty_like(x)
    scale_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, alpha, len(x))
    return y


@triton.jit
def last_kernel(X, Y):
    tl.store(Y, tl.load(X + tl.program_id(0)))


@formalera.shapes("x=f32[N]", where="N <= 64")
def races(x):
    y = torch.empty(1, device=x.device)
    last_kernel[(len(x),)](x, y)
    return y


@formalera.shapes("x=f32[2]")
def mutates(x):
    last_kernel[(1,)](x[1:], x)
    return x


@triton.jit
def gather_kernel(X, IDS, Y, SHIFT: tl.constexpr):
    i = tl.program_id(0)
    tl.store(Y + i, tl.load(X + tl.load(IDS + i) + SHIFT))


@formalera.shapes("x=f32[V]", "ids=i32[T] in 0..V-1", where=["T <= 4096", "V <= 1000"])
def gathers(x, ids):
    y = torch.empty(ids.shape, device=x.device)
    gather_kernel[(len(ids),)](x, ids, y, 1)
    return y


@triton.jit
def total_kernel(X, Y, n, SCALE: tl.constexpr, TYPE: tl.constexpr):
    total = tl.zeros((), TYPE)
    for i in range(n):
        total += tl.load(X + i).to(TYPE)
    tl.store(Y, total * SCALE)


def total(x, scale, dtype):
    y = torch.empty((), device=x.device)
    total_kernel[(1,)](x, y, len(x), scale, dtype)
    return y


def miscounts(x):
    return total(x, 2, tl.float32)


def rounds(x):
    return total(x, 1, tl.float16)


def reference(x):
    return x.sum()
