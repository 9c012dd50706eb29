"""Mamba's kernels, from state-spaces/mamba at e9594ce."""

import torch
import torch.nn.functional as F
from calls import Call
from sources import Library

_take = Library("mamba").take
_update = _take("mamba_ssm.ops.triton.selective_state_update", "selective_state_update")
_passing = _take("mamba_ssm.ops.triton.ssd_state_passing", "state_passing")
_scan = _take("mamba_ssm.ops.triton.ssd_chunk_scan", "chunk_scan")
_combined = _take("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")


def state_update(state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False):
    return _update.selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus)


def state_update_reference(state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt)[..., None]
    state.copy_(state * torch.exp(dt * A) + dt * B[:, :, None] * x[..., None])
    out = (state * C[:, :, None]).sum(-1)
    out = out if D is None else out + x * D
    return out if z is None else out * F.silu(z)


def pooled_update(pool, x, dt, A, B, C, D, z, dt_bias, slots):
    return _update.selective_state_update(pool, x, dt, A, B, C, D, z, dt_bias, True, slots)


def state_passing(states, dA_chunk_cumsum):
    return _passing.state_passing(states, dA_chunk_cumsum)


def state_passing_reference(states, dA_chunk_cumsum):
    out, state = torch.empty_like(states), torch.zeros_like(states[:, 0])
    for chunk in range(states.shape[1]):
        out[:, chunk] = state
        state = dA_chunk_cumsum[:, :, chunk, None].exp() * state + states[:, chunk]
    return out, state


def chunk_scan(B, C, x, dt, dA_cumsum, prev_states):
    return _scan.chunk_scan(B, C, x, dt, dA_cumsum, prev_states)


def chunk_scan_reference(B, C, x, dt, dA_cumsum, prev_states):
    """A running sum of decays never rises. Where one does, the kernel takes its rise for 0, and so does this."""
    B, C, chunks = B[:, :, 0].unflatten(1, (-1, 64)), C[:, :, 0].unflatten(1, (-1, 64)), x.unflatten(1, (-1, 64))
    decay = (dA_cumsum[..., :, None] - dA_cumsum[..., None, :]).clamp(max=0).exp()
    weights = ((C @ B.mT)[:, None] * decay * dt[..., None, :]).tril()
    within = torch.einsum("bhcls,bcshp->bclhp", weights, chunks)
    carried = torch.einsum("bcln,bchpn->bclhp", C, prev_states) * dA_cumsum.exp().permute(0, 2, 3, 1)[..., None]
    return (within + carried).flatten(1, 2)


def combined(x, dt, A, B, C):
    return _combined.mamba_chunk_scan_combined(x, dt, A, B, C, 64)


def combined_reference(x, dt, A, B, C):
    out, state = torch.empty_like(x), x.new_zeros(x.shape[0], x.shape[2], 64, 64)
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * torch.exp(step * A[:, None, None]) + step * x[:, t, :, :, None] * B[:, t, :, None]
        out[:, t] = (state * C[:, t, :, None]).sum(-1)
    return out


_SMALL, _TF32 = {"Bt": 2, "B": 2, "H": 3, "P": 20, "C": 5, "D": 100, "NC": 3}, {"allow_tf32": True}
_UPDATE = state_update, state_update_reference
_STEP = "state=f32[Bt,H,P,64]; x=f32[Bt,H,P]; dt=f32[Bt,H,P]; A=f32[H,P,64]; B=f32[Bt,1,64]; C=f32[Bt,1,64]"
_OPTIONAL = "D=f32[H,P]; z=f32[Bt,H,P]; dt_bias=f32[H,P]; dt_softplus=True"
_STEPS, _CHUNKS = "Bt <= 64; H <= 128; P <= 128", "Bt <= 8; NC <= 64; H <= 64"
_PASSING = state_passing, state_passing_reference, "states=f32[B,C,H,D]; dA_chunk_cumsum=f32[B,H,C]"
_X, _BC = "x=f32[Bt,64*NC,H,64]", "B=f32[Bt,64*NC,1,64]; C=f32[Bt,64*NC,1,64]"
_SCAN = f"{_BC}; {_X}; dt=f32[Bt,H,NC,64]; dA_cumsum=f32[Bt,H,NC,64]; prev_states=f32[Bt,NC,H,64,64]"
_COMBINED = f"{_X}; dt=f32[Bt,64*NC,H] in 0..1; A=f32[H] in -16..0; {_BC}"
_POOL = "pool=bf16[S,128,64,128]; x=f32[Bt,128,64]; dt=f32[Bt,128,64]; A=f32[128,64,128]; B=f32[Bt,1,128]"
_POOL += "; C=f32[Bt,1,128]; D=f32[128,64]; z=f32[Bt,128,64]; dt_bias=f32[128,64]; slots=i32[Bt] in 0..S-1 distinct"
_LONG = "B <= 16; C <= 512; H == 128; D == 4096"

CALLS = (
    Call("mamba_ssu", *_UPDATE, f"{_STEP}; {_OPTIONAL}", _STEPS, _SMALL, "state"),
    Call("mamba_state_passing", *_PASSING, "B <= 8; C <= 64; H <= 64; D <= 8192", _SMALL),
    Call("mamba_chunk_scan", chunk_scan, chunk_scan_reference, _SCAN, _CHUNKS, _SMALL, options=_TF32),
    Call("mamba_combined", combined, combined_reference, _COMBINED, _CHUNKS, _SMALL, options=_TF32),
    Call("mamba_ssu_defaults", *_UPDATE, _STEP, _STEPS, _SMALL, "state", set="wider"),
    Call("mamba_ssu_pool", pooled_update, None, _POOL, "Bt <= 64; S <= 4096", {"Bt": 2, "S": 4}, "pool", set="wider"),
    Call("mamba_states_long", *_PASSING, _LONG, {"B": 2, "C": 2, "H": 128, "D": 4096}, set="wider"),
)
