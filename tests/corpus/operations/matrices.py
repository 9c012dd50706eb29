"""Products and transposes of matrices of any shape."""

import triton
import triton.language as tl


@triton.jit
def matvec_kernel(A, V, Y, M, N, BUMP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    acc = tl.zeros([BM, BN], dtype=tl.float32)
    for start in range(0, N, BN):
        cols = start + tl.arange(0, BN)
        a = tl.load(A + rows[:, None] * N + cols[None, :], mask=(rows[:, None] < M) & (cols[None, :] < N), other=0.0)
        v = tl.load(V + tl.arange(0, BN), mask=cols < N, other=0.0)  # suspect: matvec_vector_not_bumped
        acc += a * v[None, :]
        if BUMP:
            V += BN
    tl.store(Y + rows, tl.sum(acc, axis=1), mask=rows < M)  # suspect: any


def matvec(a, v, bump):
    M, N = a.shape
    y = a.new_empty(M)
    matvec_kernel[(triton.cdiv(M, 8),)](a, v, y, M, N, BUMP=bump, BM=8, BN=128)
    return y


def matvec_tiles(a, v):
    """PROVED for matvec: a 2-D accumulator, reduced once."""
    return matvec(a, v, bump=True)


def matvec_vector_not_bumped(a, v):
    """COUNTEREXAMPLE for matvec at M=1 N=129: every block meets the start of the vector."""
    return matvec(a, v, bump=False)


@triton.jit
def matmul_kernel(A, B, C, M, N, K, stride_a, stride_b, FORM: tl.constexpr, BLOCK: tl.constexpr, BK: tl.constexpr):
    if FORM == "flat grid":
        tile_m, tile_n = tl.program_id(0) // tl.cdiv(N, BLOCK), tl.program_id(0) % tl.cdiv(N, BLOCK)
    else:
        tile_m, tile_n = tl.program_id(0), tl.program_id(1)
    rows = tile_m * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tile_n * BLOCK + tl.arange(0, BLOCK)[None, :]
    ks = tl.arange(0, BK)
    a_pointers = A + (rows % M if FORM == "wrapped" else rows) * stride_a + ks[None, :]
    b_pointers = B + ks[:, None] * stride_b + cols
    acc = tl.zeros([BLOCK, BLOCK], dtype=tl.float32)
    for k in range(tl.cdiv(K, BK)):
        left = K - k * BK
        if FORM == "wrapped":
            a = tl.load(a_pointers, mask=ks[None, :] < left, other=0.0)
        elif FORM == "no depth mask":
            a = tl.load(a_pointers, mask=rows < M, other=0.0)  # suspect: matmul_no_depth_mask
        else:
            a = tl.load(a_pointers, mask=(rows < M) & (ks[None, :] < left), other=0.0)
        b = tl.load(b_pointers, mask=(ks[:, None] < left) & (cols < N), other=0.0)  # suspect: matmul_short_bump
        product = tl.dot(a, b)  # suspect: matmul_short_bump, matmul_keeps_last_block
        acc = product if FORM == "overwrite" else acc + product  # suspect: matmul_keeps_last_block
        a_pointers += BK
        b_pointers += (BK - 1 if FORM == "short bump" else BK) * stride_b  # suspect: matmul_short_bump
    tl.store(C + rows * N + cols, acc.to(tl.float16), mask=(rows < M) & (cols < N))  # suspect: any


def matmul(a, b, form):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty((M, N))
    down, across = triton.cdiv(M, 64), triton.cdiv(N, 64)
    grid = (down * across,) if form == "flat grid" else (down, across)
    matmul_kernel[grid](a, b, c, M, N, K, a.stride(0), b.stride(0), FORM=form, BLOCK=64, BK=32)
    return c


def matmul_tiles(a, b):
    """PROVED for matmul: a 2-D grid of tiles."""
    return matmul(a, b, "plain")


def matmul_flat_grid(a, b):
    """PROVED for matmul: a 1-D grid, split by the number of tiles across."""
    return matmul(a, b, "flat grid")


def matmul_wrapped_rows(a, b):
    """PROVED for matmul: spare rows wrap around in place of a mask."""
    return matmul(a, b, "wrapped")


def matmul_no_depth_mask(a, b):
    """UNSAFE for matmul at M=1 K=1 N=1: reads past the end of a's rows."""
    return matmul(a, b, "no depth mask")


def matmul_keeps_last_block(a, b):
    """COUNTEREXAMPLE for matmul at M=1 K=33 N=1: does not accumulate."""
    return matmul(a, b, "overwrite")


def matmul_short_bump(a, b):
    """COUNTEREXAMPLE for matmul at M=1 K=33 N=1: b advances by 31 rows for a's 32 columns."""
    return matmul(a, b, "short bump")


@triton.jit
def transpose_kernel(X, Y, M, N, FLIP: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(X + rows[:, None] * N + cols[None, :], mask=(rows[:, None] < M) & (cols[None, :] < N), other=0.0)
    if FLIP:
        tile = tl.trans(tile)
    mask = (cols[:, None] < N) & (rows[None, :] < M)
    tl.store(Y + cols[:, None] * M + rows[None, :], tile, mask=mask)  # suspect: any


def transpose(x, flip):
    M, N = x.shape
    y = x.new_empty((N, M))
    transpose_kernel[(triton.cdiv(M, 32), triton.cdiv(N, 32))](x, y, M, N, FLIP=flip, BLOCK=32)
    return y


def transpose_tiles(x):
    """PROVED for transpose: moves each tile and flips it."""
    return transpose(x, flip=True)


def transpose_tiles_not_flipped(x):
    """COUNTEREXAMPLE for transpose at M=1 N=2: moves each tile as it is."""
    return transpose(x, flip=False)
