"""Spreads each token's top-k weights over its row of experts."""

import torch
import triton
import triton.language as tl

import formalera


@triton.jit
def scatter_kernel(WEIGHTS, EXPERTS, OUT, K, row_stride, BLOCK: tl.constexpr):
    token, k = tl.program_id(0), tl.arange(0, BLOCK)
    expert = tl.load(EXPERTS + token * K + k, mask=k < K)
    weight = tl.load(WEIGHTS + token * K + k, mask=k < K)
    tl.store(OUT + token * row_stride + expert, weight, mask=k < K)


top_k = formalera.shapes(
    "weights=f32[T,K]", "experts=i32[T,K] in 0..E-1 row_distinct", "n=E", where=["T <= 4096", "K <= 8", "E <= 256"]
)


@top_k
def scatter(weights, experts, n):
    """Two lanes would race if a token could have one expert twice."""
    tokens, k = weights.shape
    out = torch.zeros(tokens, n, device=weights.device)
    scatter_kernel[(tokens,)](weights, experts, out, k, n, BLOCK=8)
    return out


@top_k
def scatter_into_one_row(weights, experts, n):
    """Wrong: two tokens may have the same expert."""
    tokens, k = weights.shape
    out = torch.zeros(n, device=weights.device)
    scatter_kernel[(tokens,)](weights, experts, out, k, 0, BLOCK=8)
    return out
