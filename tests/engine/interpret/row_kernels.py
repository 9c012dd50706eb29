"""Kernels over the rows of a matrix, and wrappers that launch them rightly and wrongly."""

import torch
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def double_kernel(X, Y, N, x_row, x_col, y_row, y_col, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * x_row + cols * x_col, mask=cols < N)
    tl.store(Y + row * y_row + cols * y_col, 2 * x, mask=cols < N)


@triton.jit
def sum_kernel(X, Y, N, pitch, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(Y + row, tl.sum(tl.load(X + row * pitch + cols, mask=cols < N, other=0.0)))


def doubled(x):
    return 2 * x


def row_sums(x):
    return x.sum(1)


def double(x):
    y = torch.empty_like(x)
    double_kernel[(x.shape[0],)](x, y, x.shape[1], *x.stride(), *y.stride(), BLOCK)
    return y


def sum_rows(x, width, pitch):
    y = x.new_empty(x.shape[0])
    sum_kernel[(x.shape[0],)](x, y, width, pitch, BLOCK)
    return y


def asserts(x):
    assert x.stride(-1) == 1
    return double(x)
