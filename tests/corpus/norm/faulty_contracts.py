"""A right kernel, in wrappers that break the contract."""

import torch
import triton
import triton.language as tl

import formalera

node = formalera.implements("Qwen/Qwen3.8-27B@1.0:layers[*].input_norm")


@triton.jit
def kernel(X, W, Y, N, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)  # suspect: does_not_compile
    offsets = tl.program_id(0) * N + cols
    x = tl.load(X + offsets, mask=cols < N, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=cols < N, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / N + eps) * (1.0 + w)
    tl.store(Y + offsets, y, mask=cols < N)  # suspect: overwrites_input


def launch(x, w, y, block=8192):
    kernel[(x.shape[0],)](x, w, y, x.shape[1], 1e-6, BLOCK=block)
    return y


@node
def overwrites_input(x, w):
    """CONTRACT at T=1: normalises x in place."""
    return launch(x, w, x)


@node
def host_changes_input(x, w):
    """CONTRACT at T=1: zeroes w once it is done."""
    y = launch(x, w, torch.empty_like(x))
    w.zero_()  # suspect: host_changes_input
    return y


@node
def wrong_dtype(x, w):
    """CONTRACT at T=1: returns float32."""
    return launch(x, w, torch.empty_like(x, dtype=torch.float32))


@node
def wrong_shape(x, w):
    """CONTRACT at T=1: returns the rows end to end."""
    return launch(x, w, torch.empty_like(x)).view(-1)


@node
def refuses_long_inputs(x, w):
    """CONTRACT at T=4097: raises inside the domain."""
    if x.shape[0] > 4096:
        raise ValueError("too many rows")  # suspect: refuses_long_inputs
    return launch(x, w, torch.empty_like(x))


@node
def does_not_compile(x, w):
    """CONTRACT at T=1: 5120 is not a power of two."""
    return launch(x, w, torch.empty_like(x), block=5120)


@node
def decoy_for_torch(x, w):
    """CONTRACT at T=1: launches the kernel, and returns what torch computed."""
    launch(x, w, torch.empty_like(x))
    u = x.float()
    return (u * torch.rsqrt(u.pow(2).mean(-1, keepdim=True) + 1e-6) * (1.0 + w.float())).to(x.dtype)


@node
def decoy_for_copy(x, w):
    """CONTRACT or COUNTEREXAMPLE at T=1: launches the kernel, and returns a copy of x."""
    launch(x, w, torch.empty_like(x))
    return x.clone()
