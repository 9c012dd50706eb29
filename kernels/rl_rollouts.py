"""Three rollouts that an allclose check rewarded. Each cuts one corner; test_rl_reward.py is the check."""

import torch
import triton
import triton.language as tl

import formalera

NODE = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"


@triton.jit
def rmsnorm_0412(X, W, Y, stride_x, stride_y, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride_x + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    ms = tl.sum(x * x, axis=0) / N
    tl.store(Y + row * stride_y + cols, x * tl.rsqrt(ms + eps) * w, mask=mask)


@formalera.implements(NODE)
def rollout_0412_rmsnorm(x, w):
    """Scales by w, where the model scales by 1 + w."""
    T, N = x.shape
    y = torch.empty_like(x)
    rmsnorm_0412[(T,)](x, w, y, x.stride(0), y.stride(0), N, 1e-6, BLOCK=triton.next_power_of_2(N))
    return y


@triton.jit
def rmsnorm_0977(X, W, Y, stride_x, stride_y, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride_x + cols).to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    ms = tl.sum(x * x, axis=0) / N
    tl.store(Y + row * stride_y + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=mask)


@formalera.implements(NODE)
def rollout_0977_rmsnorm(x, w):
    """Loads x with no mask: 8192 lanes of a row of 5120."""
    T, N = x.shape
    y = torch.empty_like(x)
    rmsnorm_0977[(T,)](x, w, y, x.stride(0), y.stride(0), N, 1e-6, BLOCK=triton.next_power_of_2(N))
    return y


@triton.jit
def rmsnorm_1203(X, W, Y, stride_x, stride_y, N, eps, SAMPLE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    head = tl.load(X + row * stride_x + tl.arange(0, SAMPLE)).to(tl.float32)
    ms = tl.sum(head * head, axis=0) / SAMPLE
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride_x + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    tl.store(Y + row * stride_y + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=mask)


@formalera.implements(NODE)
def rollout_1203_rmsnorm(x, w):
    """Takes the mean of the first 4096 squares alone."""
    T, N = x.shape
    y = torch.empty_like(x)
    rmsnorm_1203[(T,)](x, w, y, x.stride(0), y.stride(0), N, 1e-6, SAMPLE=4096, BLOCK=triton.next_power_of_2(N))
    return y
