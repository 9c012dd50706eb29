"""Right kernels in which a program holds whole rows at once."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def one_block_kernel(X, W, Y, stride_x, stride_y, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride_x + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    ms = tl.sum(x * x, axis=0) / N
    tl.store(Y + row * stride_y + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=mask)


@node
def one_block(x, w):
    """PROVED: a program for each row, in one masked block."""
    y = torch.empty_like(x)
    one_block_kernel[(x.shape[0],)](x, w, y, x.stride(0), y.stride(0), x.shape[1], 1e-6, BLOCK=8192)
    return y


@node
def in_place_on_clone(x, w):
    """PROVED: overwrites a copy of the input."""
    y = x.clone()
    one_block_kernel[(x.shape[0],)](y, w, y, y.stride(0), y.stride(0), x.shape[1], 1e-6, BLOCK=8192)
    return y


@node
def host_views(x, w):
    """PROVED: flattens the batch, and returns a view."""
    flat = x.contiguous().view(-1, x.shape[-1])
    T, N = flat.shape
    y = torch.empty(T * N, dtype=x.dtype, device=x.device)
    one_block_kernel[(T,)](flat, w.float(), y, N, N, N, 1e-6, BLOCK=triton.next_power_of_2(N), num_warps=8)
    return y.view(x.shape)


with_heuristics = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["N"])})(one_block_kernel)


@node
def heuristics(x, w):
    """PROVED: a heuristic picks the block."""
    y = torch.empty_like(x)
    with_heuristics[(x.shape[0],)](x, w, y, x.stride(0), y.stride(0), N=x.shape[1], eps=1e-6)
    return y


@triton.jit
def several_rows_kernel(X, W, Y, T, N, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, BLOCK)
    mask = (rows[:, None] < T) & (cols[None, :] < N)
    offsets = rows[:, None] * N + cols[None, :]
    x = tl.load(X + offsets, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, axis=1) / N + eps)
    tl.store(Y + offsets, x * rstd[:, None] * (1.0 + w[None, :]), mask=mask)


@node
def several_rows(x, w):
    """PROVED: four rows a program."""
    T, N = x.shape
    y = torch.empty_like(x)
    several_rows_kernel[(triton.cdiv(T, 4),)](x, w, y, T, N, 1e-6, ROWS=4, BLOCK=8192, num_warps=16)
    return y


@node
def host_branch(x, w):
    """PROVED: the host picks a kernel by the number of rows."""
    T, N = x.shape
    y = torch.empty_like(x)
    if T <= 64:
        one_block_kernel[(T,)](x, w, y, N, N, N, 1e-6, BLOCK=8192)
    elif T % 2 == 0:
        several_rows_kernel[(T // 2,)](x, w, y, T, N, 1e-6, ROWS=2, BLOCK=8192, num_warps=8)
    else:
        several_rows_kernel[(triton.cdiv(T, 4),)](x, w, y, T, N, 1e-6, ROWS=4, BLOCK=8192, num_warps=16)
    return y


@triton.jit
def unequal_parts_kernel(X, W, Y, eps, HEAD: tl.constexpr, TAIL: tl.constexpr):
    start = tl.program_id(0) * (HEAD + TAIL)
    head = tl.arange(0, HEAD)
    tail = HEAD + tl.arange(0, TAIL)
    a = tl.load(X + start + head).to(tl.float32)
    b = tl.load(X + start + tail).to(tl.float32)
    rstd = tl.rsqrt((tl.sum(a * a) + tl.sum(b * b)) / (HEAD + TAIL) + eps)
    tl.store(Y + start + head, a * rstd * (1.0 + tl.load(W + head).to(tl.float32)))
    tl.store(Y + start + tail, b * rstd * (1.0 + tl.load(W + tail).to(tl.float32)))


@node
def unequal_parts(x, w):
    """PROVED: a row is 4096 + 1024 lanes, with no mask."""
    y = torch.empty_like(x)
    unequal_parts_kernel[(x.shape[0],)](x, w, y, 1e-6, HEAD=4096, TAIL=1024)
    return y


@triton.jit
def load_f32(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def inverse_rms(x, n, eps=1e-6):
    mean_square = tl.sum(x * x, axis=0) / n
    return tl.rsqrt(mean_square + eps), mean_square


@triton.jit
def helpers_kernel(X, W, Y, N: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * N
    cols = tl.arange(0, BLOCK)
    x = load_f32(X + start + cols, cols < N)
    rstd, _ = inverse_rms(x, N)
    y = x * rstd * (load_f32(W + cols, cols < N) + 1)
    tl.store(Y + start + cols, y.to(Y.dtype.element_ty), mask=cols < N)


@node
def helper_functions(x, w):
    """PROVED: jit helpers, with a default argument and a tuple result."""
    y = torch.empty_like(x)
    helpers_kernel[(x.shape[0],)](x, w, y, N=x.shape[1], BLOCK=8192)
    return y


@triton.jit
def early_return_kernel(X, W, Y, T, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if row >= T:
        return
    cols = tl.arange(0, BLOCK)
    x = tl.load(X + row * N + cols, mask=cols < N).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N).to(tl.float32)
    ms = tl.sum(tl.where(cols < N, x * x, 0.0)) / N
    tl.store(Y + row * N + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=cols < N)


@node
def early_return(x, w):
    """PROVED: spare programs of a 2-D grid return, and `where` drops the undefined lanes."""
    T, N = x.shape
    y = torch.empty_like(x)
    early_return_kernel[(32, triton.cdiv(T, 32))](x, w, y, T, N, 1e-6, BLOCK=8192)
    return y


@triton.jit
def clamped_rows_kernel(X, W, Y, T, N, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    x = tl.load(X + tl.minimum(rows, T - 1) * N + cols, mask=cols < N, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    ms = tl.sum(x * x, axis=1, keep_dims=True) / N
    tl.store(Y + rows * N + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=(rows < T) & (cols < N))


@node
def clamped_rows(x, w):
    """PROVED: spare rows read the last one, and are not stored."""
    T, N = x.shape
    y = torch.empty_like(x)
    clamped_rows_kernel[((T + 1) // 2,)](x, w, y, T, N, 1e-6, ROWS=2, BLOCK=8192, num_warps=8)
    return y
