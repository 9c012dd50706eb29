"""Mamba's kernels in the set "further". further_calls.py says how they were chosen."""

import math

import torch
import torch.nn.functional as F
import triton
from calls import Call
from sources import Library

_take = Library("mamba").take
_norm = _take("mamba_ssm.ops.triton.layer_norm", "layer_norm_fn")
_step = _take("mamba_ssm.ops.triton.mamba3.mamba3_siso_step", "mamba3_siso_step")
_forward = _take("mamba_ssm.ops.triton.mamba3.mamba3_siso_fwd", "mamba3_siso_fwd", "_alloc_fn")


def add_norm(x, w, b, residual):
    return _norm.layer_norm_fn(x, w, b, residual, prenorm=True, residual_in_fp32=True)


def add_norm_reference(x, w, b, residual):
    total = x.float() + residual
    return F.layer_norm(total, w.shape, w, b, 1e-6).to(x.dtype), total


def _rotated(x, angles):
    """Each angle turns a pair of neighbours. The pairs past the last angle stay."""
    angles = F.pad(angles, (0, x.shape[-1] // 2 - angles.shape[-1]))
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def _advanced(state, before, now, adt, dt, trap):
    """A step of the trapezoidal rule, between two products of a value and a key."""
    decay, dt, share = (x[..., None, None] for x in (adt.exp(), dt, trap.float().sigmoid()))
    return decay * (state + dt * (1 - share) * before) + dt * share * now


def _outer(v, k):
    return v.float()[..., :, None] * k[..., None, :]


def _gated(y, v, skip, z):
    return ((y + skip[:, None] * v.float()) * F.silu(z.float())).to(v.dtype)


def step(q, k, v, adt, dt, trap, qb, kb, angles, skip, z, phase, state, last_k, last_v):
    out, states = _step.mamba3_siso_step(
        q, k, v, adt, dt, trap, qb, kb, angles, skip, z, (phase, state, last_k, last_v)
    )
    return out, *states[:3]  # The fourth is v itself.


def step_reference(q, k, v, adt, dt, trap, qb, kb, angles, skip, z, phase, state, last_k, last_v):
    phase = (phase + angles.float().tanh() * math.pi * dt[..., None]) % (2 * math.pi)
    q, k = _rotated(q + qb, phase), _rotated(k + kb, phase)
    state = _advanced(state, _outer(last_v, last_k), _outer(v, k), adt, dt, trap)
    return _gated(torch.einsum("bhpn,bhn->bhp", state, q), v, skip, z), phase, state, k


def forward(q, k, v, adt, dt, trap, qb, kb, phases, skip, z):
    triton.set_allocator(_forward._alloc_fn)  # As its file does when it is imported whole.
    return _forward.mamba3_siso_fwd(q, k, v, adt, dt, trap, qb, kb, phases, skip, z)[0]


def forward_reference(q, k, v, adt, dt, trap, qb, kb, phases, skip, z):
    q, k = _rotated(q + qb, phases), _rotated(k + kb, phases)
    state = q.new_zeros(v.shape[0], v.shape[2], v.shape[3], q.shape[3])
    before, outs = torch.zeros_like(state), []
    for t in range(v.shape[1]):
        now = _outer(v[:, t], k[:, t])
        state, before = _advanced(state, before, now, adt[..., t], dt[..., t], trap[..., t]), now
        outs.append(torch.einsum("bhpn,bhn->bhp", state, q[:, t]))
    return _gated(torch.stack(outs, 1), v, skip, z)


def _with_slow_decay(inputs):
    inputs["adt"] /= 256


CALLS = (
    Call(
        "mamba_add_norm",
        add_norm,
        add_norm_reference,
        "x=bf16[B,S,D]; w=f32[D]; b=f32[D]; residual=f32[B,S,D]",
        "B <= 16; S <= 8192; D <= 8192",
        {"B": 2, "S": 70, "D": 300},
        backward=True,
        set="further",
    ),
    Call(
        "mamba3_step",
        step,
        step_reference,
        "q=bf16[B,1,128]; k=bf16[B,1,128]; v=bf16[B,H,64]; adt=f32[B,H] in -16..0; dt=f32[B,H] in 0..1; "
        "trap=bf16[B,H]; qb=f32[H,128]; kb=f32[H,128]; angles=bf16[B,H,32]; skip=f32[H]; z=bf16[B,H,64]; "
        "phase=f32[B,H,32] in 0..6.2832; state=f32[B,H,64,128]; last_k=f32[B,H,128]; last_v=bf16[B,H,64]",
        "B <= 256; H <= 128",
        {"B": 2, "H": 3},
        prepare=_with_slow_decay,
        set="further",
    ),
    Call(
        "mamba3_forward",
        forward,
        forward_reference,
        "q=bf16[B,T,1,128]; k=bf16[B,T,1,128]; v=bf16[B,T,H,64]; adt=f32[B,H,T] in -16..0; dt=f32[B,H,T] in 0..1; "
        "trap=bf16[B,H,T]; qb=f32[H,128]; kb=f32[H,128]; phases=f32[B,T,H,32] in 0..6.2832; skip=f32[H]; "
        "z=bf16[B,T,H,64]",
        "B <= 8; T <= 8192; H <= 64",
        {"B": 2, "T": 150, "H": 3},
        prepare=_with_slow_decay,
        set="further",
    ),
)
