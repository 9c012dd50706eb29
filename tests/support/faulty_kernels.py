"""One function for each kind of finding that a report shows."""

import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def tile_kernel(X, Y, M, N, stride, BM: tl.constexpr, BN: tl.constexpr):
    r = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    c = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    x = tl.load(X + r * stride + c, mask=c < N)  # <b>rows</b> are not masked
    tl.store(Y + r * N + c, x, mask=(r < M) & (c < N))


@formalera.shapes("x=f32[M,N]", where=["M <= 4096", "N <= 4096"])
def tiles(x):
    y = torch.empty_like(x)
    M, N = x.shape
    tile_kernel[(triton.cdiv(M, 16), triton.cdiv(N, 32))](x, y, M, N, x.stride(0), 16, 32)
    return y


@triton.jit
def row_kernel(X, Y, N: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, BLOCK)
    live = tl.arange(0, BLOCK) < N
    tl.store(Y + i, tl.load(X + i, mask=live), mask=live)


@formalera.shapes("x=f16[T,5120]", where="T <= 2**20")
def wraps(x):
    y = torch.empty_like(x)
    row_kernel[(x.shape[0],)](x, y, 5120, 8192)
    return y


@triton.jit
def sum_kernel(X, Y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y, tl.load(Y) + tl.sum(tl.load(X + i, mask=i < n, other=0.0)))


@formalera.shapes("x=f32[N]", where="N <= 4096")
def races(x):
    y = torch.zeros(1, device=x.device)
    sum_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), 64)
    return y


@triton.jit
def gather_kernel(X, IDS, Y, n):
    i = tl.program_id(0)
    tl.atomic_add(Y + i // 2, tl.load(X + tl.load(IDS + i) + 1))


@formalera.shapes("x=f32[V]", "ids=i32[T] in 0..V-1", where=["T <= 4096", "V <= 1000"])
def gathers(x, ids):
    y = torch.zeros(ids.shape, device=x.device)
    gather_kernel[(ids.numel(),)](x, ids, y, ids.numel())
    return y


@triton.autotune([triton.Config({"BLOCK": b}) for b in (32, 64, 128)], key=["n"])
@triton.jit
def tuned_kernel(X, Y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + i, tl.load(X + i), mask=i < n)


@formalera.shapes("x=f32[N]", where=["N <= 4096", "N % 64 == 0"])
def tuned(x):
    y = torch.empty_like(x)
    tuned_kernel[lambda m: (triton.cdiv(x.numel(), m["BLOCK"]),)](x, y, x.numel())
    return y


@formalera.shapes("x=f32[T,48]", where="T <= 64")
def unwritten(x):
    y = torch.empty_like(x)
    row_kernel[(x.shape[0],)](x, y, 48, 32)
    return y


@formalera.shapes("x=f32[N]", where="N <= 64")
def mutates(x):
    sum_kernel[(1,)](x, x, x.numel(), 64)
    return x


@formalera.shapes("x=f32[T,48]:strided", where=["T <= 64", "x.stride <= 128", "T >= 2", "x.stride >= 64"])
def between_rows(x):
    y = torch.empty(x.shape[0], 64, device=x.device)
    tile_kernel[(1, 2)](x, y, x.shape[0], 64, x.stride(0), 1, 32)
    return y


@triton.jit
def no_other_kernel(X, Y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(Y, tl.sum(tl.load(X + i, mask=i < n)))


@formalera.shapes("x=f32[N]", where="N <= 64")
def no_other(x):
    y = torch.empty(1, device=x.device)
    no_other_kernel[(1,)](x, y, x.numel(), 64)
    return y


@formalera.shapes("x=f32[N]", where="N <= 70000")
def tall_grid(x):
    y = torch.empty(1, device=x.device)
    no_other_kernel[(1, x.numel())](x, y, 1, 1)
    return y


@formalera.shapes("x=f32[N]", where="N <= 4096")
def half_traced(x):
    y = torch.empty_like(x)
    row_kernel[(x.numel(),)](x, y, 1, 2)
    if x.numel() > 8:
        row_kernel[(int(x[0].item()),)](x, y, 1, 2)
    return y


@formalera.shapes("x=f32[N]", where="N <= 4096")
def faulty_and_half_traced(x):
    y = tuned(x)
    return y if x.numel() <= 8 else y * x.tolist()[0]


class Copy(torch.autograd.Function):
    """Only the backward pass has a fault."""

    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        row_kernel[(x.numel(),)](x, y, 1, 2)
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = torch.empty_like(dy)
        row_kernel[(dy.numel() + 1,)](dy, dx, 1, 2)
        return dx


@formalera.shapes("x=f32[N]", where="N <= 4096")
def bad_gradient(x):
    return Copy.apply(x)


@formalera.shapes("x=f32[108]")
def one_program_per_sm(x):
    y = torch.empty_like(x)
    row_kernel[(torch.cuda.get_device_properties(x.device).multi_processor_count,)](x, y, 1, 2)
    return y
