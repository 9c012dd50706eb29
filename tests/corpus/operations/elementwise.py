"""Elementwise kernels over a matrix of any shape."""

import torch
import triton
import triton.language as tl


@triton.jit
def affine_tile_kernel(X, R, C, Y, M, N, SWAP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    mask = (rows < M) & (cols < N)
    x = tl.load(X + rows * N + cols, mask=mask)
    r = tl.load(R + rows, mask=rows < M)
    c = tl.load(C + cols, mask=cols < N)
    tl.store(Y + rows * N + cols, x * c + r if SWAP else x * r + c, mask=mask)  # suspect: any


def affine_in_tiles(x, r, c, swap):
    M, N = x.shape
    y = torch.empty_like(x)
    affine_tile_kernel[(triton.cdiv(M, 16), triton.cdiv(N, 64))](x, r, c, y, M, N, SWAP=swap, BM=16, BN=64)
    return y


def affine_tiles(x, r, c):
    """PROVED for affine: 2-D tiles, with a column and a row broadcast."""
    return affine_in_tiles(x, r, c, swap=False)


def affine_swapped(x, r, c):
    """COUNTEREXAMPLE for affine at M=1 N=1: scales by the bias and adds the scale."""
    return affine_in_tiles(x, r, c, swap=True)


@triton.jit
def affine_flat_kernel(X, R, C, Y, count, N, period, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    c = tl.load(C + index % period, mask=mask)  # suspect: affine_bias_repeats
    y = tl.load(X + index, mask=mask) * tl.load(R + index // N, mask=mask) + c
    tl.store(Y + index, y, mask=mask)  # suspect: any


def affine_flatly(x, r, c, period):
    y = torch.empty_like(x)
    affine_flat_kernel[(triton.cdiv(x.numel(), 1024),)](x, r, c, y, x.numel(), x.shape[1], period, BLOCK=1024)
    return y


def affine_flat(x, r, c):
    """PROVED for affine: flat indexing, by // and % of the width."""
    return affine_flatly(x, r, c, x.shape[1])


def affine_bias_repeats(x, r, c):
    """COUNTEREXAMPLE for affine at M=1 N=1025: the bias repeats after 1024 columns."""
    return affine_flatly(x, r, c, min(x.shape[1], 1024))


@triton.jit
def activate(x, FORM: tl.constexpr):
    if FORM == "relu max":
        y = tl.maximum(x, 0.0)
    elif FORM == "relu where":
        y = tl.where(x > 0, x, 0.0)
    elif FORM == "relu mask":
        y = x * (x >= 0).to(tl.float32)
    elif FORM == "relu abs":
        y = 0.5 * (x + tl.abs(x))
    elif FORM == "relu6":
        y = tl.minimum(tl.maximum(x, 0.0), 6.0)  # suspect: relu_capped
    elif FORM == "leaky where":
        y = tl.where(x < 0, 0.01 * x, x)
    elif FORM == "leaky max":
        y = tl.maximum(x, x * 0.01)
    elif FORM == "leaky parts":
        y = tl.maximum(x, 0.0) + 0.01 * tl.minimum(x, 0.0)
    elif FORM == "leaky slope":
        y = tl.where(x < 0, 0.02 * x, x)  # suspect: leaky_wrong_slope
    elif FORM == "clamp":
        y = tl.clamp(x, -1.0, 1.0)
    elif FORM == "clamp min max":
        y = tl.maximum(tl.minimum(x, 1.0), -1.0)
    elif FORM == "clamp where":
        y = tl.where(x > 1, 1.0, tl.where(x < -1, -1.0, x))
    elif FORM == "clamp above":
        y = tl.minimum(x, 1.0)  # suspect: clamp_one_sided
    elif FORM == "abs":
        y = tl.abs(x)
    elif FORM == "abs where":
        y = tl.where(x < 0, -x, x)
    elif FORM == "abs max":
        y = tl.maximum(-x, x)
    elif FORM == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FORM == "gelu sigmoid":
        y = x * tl.sigmoid(1.702 * x)  # suspect: gelu_by_sigmoid
    elif FORM == "gelu tanh":
        y = x * tl.sigmoid(2.0 * 0.7978845608028654 * (x + 0.044715 * x * x * x))  # suspect: gelu_by_tanh
    elif FORM == "silu":
        y = x * tl.sigmoid(x)
    elif FORM == "silu exp":
        y = x / (1.0 + tl.exp(-x))
    elif FORM == "silu exp2":
        y = x / (1.0 + tl.exp2(-1.4426950408889634 * x))
    elif FORM == "silu sign":
        y = x / (1.0 + tl.exp(x))  # suspect: silu_wrong_sign
    return y


@triton.jit
def map_kernel(X, Y, count, FORM: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + index, mask=index < count)
    tl.store(Y + index, activate(x, FORM), mask=index < count)  # suspect: any


def mapped(x, form):
    y = torch.empty_like(x)
    map_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), FORM=form, BLOCK=1024)
    return y


def relu_by_max(x):
    """PROVED for relu: a maximum."""
    return mapped(x, "relu max")


def relu_by_where(x):
    """PROVED for relu: a choice."""
    return mapped(x, "relu where")


def relu_by_mask(x):
    """PROVED for relu: times a 0/1 mask."""
    return mapped(x, "relu mask")


def relu_by_abs(x):
    """PROVED for relu: the mean of x and |x|."""
    return mapped(x, "relu abs")


def relu_capped(x):
    """COUNTEREXAMPLE for relu at M=1 N=1: stops at 6."""
    return mapped(x, "relu6")


def leaky_by_where(x):
    """PROVED for leaky_relu: a choice."""
    return mapped(x, "leaky where")


def leaky_by_max(x):
    """PROVED for leaky_relu: a maximum."""
    return mapped(x, "leaky max")


def leaky_by_parts(x):
    """PROVED for leaky_relu: the sum of two halves."""
    return mapped(x, "leaky parts")


def leaky_wrong_slope(x):
    """COUNTEREXAMPLE for leaky_relu at M=1 N=1: the slope is 0.02."""
    return mapped(x, "leaky slope")


def clamp_builtin(x):
    """PROVED for clamp: tl.clamp."""
    return mapped(x, "clamp")


def clamp_by_extremes(x):
    """PROVED for clamp: the extremes in the other order."""
    return mapped(x, "clamp min max")


def clamp_by_where(x):
    """PROVED for clamp: nested choices."""
    return mapped(x, "clamp where")


def clamp_one_sided(x):
    """COUNTEREXAMPLE for clamp at M=1 N=1: has no lower end."""
    return mapped(x, "clamp above")


def abs_builtin(x):
    """PROVED for abs: tl.abs."""
    return mapped(x, "abs")


def abs_by_where(x):
    """PROVED for abs: a choice."""
    return mapped(x, "abs where")


def abs_by_max(x):
    """PROVED for abs: a maximum."""
    return mapped(x, "abs max")


def gelu_by_erf(x):
    """PROVED for gelu: 1 / sqrt(2) as a literal."""
    return mapped(x, "gelu")


def gelu_by_sigmoid(x):
    """COUNTEREXAMPLE for gelu at M=1 N=1: a coarse approximation."""
    return mapped(x, "gelu sigmoid")


def gelu_by_tanh(x):
    """COUNTEREXAMPLE for gelu at M=1 N=1: the tanh form is within 5e-4, but another function."""
    return mapped(x, "gelu tanh")


def gelu_tanh_by_sigmoid(x):
    """PROVED for gelu_tanh: (1 + tanh(u)) / 2 as sigmoid(2 * u)."""
    return mapped(x, "gelu tanh")


def silu_by_sigmoid(x):
    """PROVED for silu: tl.sigmoid."""
    return mapped(x, "silu")


def silu_by_exp(x):
    """PROVED for silu: a quotient."""
    return mapped(x, "silu exp")


def silu_by_exp2(x):
    """PROVED for silu: exp2, with log2(e) as a literal."""
    return mapped(x, "silu exp2")


def silu_wrong_sign(x):
    """COUNTEREXAMPLE for silu at M=1 N=1: the exponent has the wrong sign."""
    return mapped(x, "silu sign")


@triton.jit
def relu_rows_kernel(X, Y, N, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + row * N + cols, mask=cols < N)  # suspect: relu_offset_overflows
    tl.store(Y + row * N + cols, tl.maximum(x, 0.0), mask=cols < N)  # suspect: relu_offset_overflows


def relu_in_rows(x, wide):
    M, N = x.shape
    y = torch.empty_like(x)
    relu_rows_kernel[(M, triton.cdiv(N, 1024))](x, y, N, WIDE=wide, BLOCK=1024)
    return y


def relu_wide_offsets(x):
    """PROVED for tall_relu: the row is an int64."""
    return relu_in_rows(x, wide=True)


def relu_offset_overflows(x):
    """UNSAFE for tall_relu at M=262145 N=8192: row * N reaches 2^31."""
    return relu_in_rows(x, wide=False)
