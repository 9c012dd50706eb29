"""Safe kernels whose loops or tiles are wrong."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def kernel(X, W, Y, N, eps, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    X += tl.program_id(0) * N
    Y += tl.program_id(0) * N
    lanes = tl.arange(0, BLOCK)
    pointers = X + lanes
    acc = tl.zeros([BLOCK], dtype=tl.float32)
    for _ in range(N // BLOCK):  # suspect: wrong_in_one_config
        x = tl.load(pointers).to(tl.float32)  # suspect: pointer_not_bumped, wrong_in_one_config
        acc = x * x if FAULT == "overwrite" else acc + x * x  # suspect: accumulator_overwritten
        if FAULT != "no bump":
            pointers += BLOCK
    rstd = tl.rsqrt(tl.sum(acc) / N + eps)  # suspect: wrong_in_one_config, accumulator_overwritten, pointer_not_bumped
    for start in range(0, N, BLOCK):
        cols = start + lanes
        x = tl.load(X + cols, mask=cols < N, other=0.0).to(tl.float32)
        at = lanes if FAULT == "first weights" else cols
        w = tl.load(W + at, mask=cols < N, other=0.0).to(tl.float32)  # suspect: weights_of_first_block
        tl.store(Y + cols, x * rstd * (1.0 + w), mask=cols < N)  # suspect: any


tuned = triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})], key=["N"])(kernel)


def launch(x, w, fault):
    y = torch.empty_like(x)
    kernel[(x.shape[0],)](x, w, y, x.shape[1], 1e-6, FAULT=fault, BLOCK=1024)
    return y


@node
def wrong_in_one_config(x, w):
    """COUNTEREXAMPLE at T=1, configs 1/2: the sum takes whole blocks, and 2048 does not divide 5120."""
    y = torch.empty_like(x)
    tuned[(x.shape[0],)](x, w, y, x.shape[1], 1e-6, FAULT="")
    return y


@node
def accumulator_overwritten(x, w):
    """COUNTEREXAMPLE at T=1: keeps the last block's squares alone."""
    return launch(x, w, "overwrite")


@node
def pointer_not_bumped(x, w):
    """COUNTEREXAMPLE at T=1: sums the first block five times."""
    return launch(x, w, "no bump")


@node
def weights_of_first_block(x, w):
    """COUNTEREXAMPLE at T=1: every block takes the first block's weights."""
    return launch(x, w, "first weights")


@triton.jit
def persistent_kernel(X, W, Y, T, N, eps, step, RESET: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    ss = 0.0
    for row in range(tl.program_id(0), T, step):  # suspect: step_past_grid
        if RESET:
            ss = 0.0
        x = tl.load(X + row * N + cols, mask=cols < N, other=0.0).to(tl.float32)
        ss += tl.sum(x * x)  # suspect: sum_carried_between_rows
        tl.store(Y + row * N + cols, x * tl.rsqrt(ss / N + eps) * (1.0 + w), mask=cols < N)  # suspect: any


@node
def sum_carried_between_rows(x, w):
    """COUNTEREXAMPLE at T=129: a program's second row starts from its first row's sum."""
    T, N = x.shape
    y = torch.empty_like(x)
    persistent_kernel[(128,)](x, w, y, T, N, 1e-6, 128, RESET=False, BLOCK=8192)
    return y


@node
def step_past_grid(x, w):
    """COUNTEREXAMPLE at T=109: 108 programs step by 132 rows."""
    T, N = x.shape
    y = torch.empty_like(x)
    persistent_kernel[(108,)](x, w, y, T, N, 1e-6, 132, RESET=True, BLOCK=8192)  # suspect: step_past_grid
    return y


@triton.jit
def rows_kernel(X, W, Y, T, N, eps, AXIS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    mask = (rows < T) & (cols < N)
    x = tl.load(X + rows * N + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    ms = tl.sum(x * x, axis=AXIS, keep_dims=True) / N  # suspect: sum_over_whole_tile
    tl.store(Y + rows * N + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=mask)  # suspect: any


@node
def sum_over_whole_tile(x, w):
    """COUNTEREXAMPLE at T=2: the rows of a tile share one sum."""
    T, N = x.shape
    y = torch.empty_like(x)
    rows_kernel[(triton.cdiv(T, 2),)](x, w, y, T, N, 1e-6, AXIS=None, ROWS=2, BLOCK=8192, num_warps=8)
    return y


@node
def grid_rounded_down(x, w):
    """COUNTEREXAMPLE at T=3: the last, partial tile of rows has no program."""
    T, N = x.shape
    y = torch.empty_like(x)
    grid = (max(1, T // 2),)
    rows_kernel[grid](x, w, y, T, N, 1e-6, AXIS=1, ROWS=2, BLOCK=8192, num_warps=8)  # suspect: grid_rounded_down
    return y
