"""Unsloth's kernels, from unslothai/unsloth at 015bdef."""

import torch
import torch.nn.functional as F
from calls import Call
from packaging.version import Version
from sources import Library

_STANDINS = {
    "unsloth.device_type": {"DEVICE_TYPE": "cuda", "DEVICE_COUNT": 1, "is_hip": lambda: False},
    "unsloth_zoo.utils": {"Version": Version},
}
_take = Library("unsloth", _STANDINS).take
_rope = _take("unsloth.kernels.rope_embedding", "Fast_RoPE_Embedding")
_entropy = _take("unsloth.kernels.cross_entropy_loss", "Fast_CrossEntropyLoss")
_swiglu = _take("unsloth.kernels.swiglu", "swiglu_fg_kernel")
_rms = _take("unsloth.kernels.rms_layernorm", "Fast_RMS_Layernorm")


def rope(q, cos, sin):
    return _rope.Fast_RoPE_Embedding.apply(q.clone(), cos, sin)  # Its own caller also hands it a copy to overwrite.


def rope_reference(q, cos, sin):
    """A table's two halves are equal, so only the first is read."""
    cos, sin = (table.detach()[: q.shape[1], None, :64] for table in (cos, sin))
    first, second = q[..., :64], q[..., 64:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rope_summed(q, cos, sin):
    return rope(q, cos, sin).sum()


def cross_entropy(logits, labels, cap=0):
    return _entropy.Fast_CrossEntropyLoss.apply(logits, labels, cap, 0)


def cross_entropy_reference(logits, labels, cap=0):
    logits = cap * torch.tanh(logits.float() / cap) if cap else logits.float()
    return F.cross_entropy(logits, labels, reduction="none")


def swiglu(e, g):
    return _swiglu.swiglu_fg_kernel(e, g)


def swiglu_reference(e, g):
    return F.silu(e) * g


def rms_norm(x, w):
    return _rms.Fast_RMS_Layernorm.apply(x, w, 1e-6, False)


def rms_norm_reference(x, w):
    """The weight is frozen."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w.detach()


def rms_norm_summed(x, w):
    return rms_norm(x, w).sum()


_SMALL = {"B": 2, "S": 5, "L": 8, "D": 300, "T": 7}
_ROPE = rope, rope_reference, "q=bf16[B,S,32,128]; cos=bf16[L,128]; sin=bf16[L,128]"
_ENTROPY = cross_entropy, cross_entropy_reference
_LOGITS = "logits=bf16[T,128256]; labels=i64[T] in 0..128255"
_SWIGLU = swiglu, swiglu_reference, "e=bf16[B,S,D]; g=bf16[B,S,D]"
_RMS = rms_norm, rms_norm_reference, "x=bf16[B,S,D]; w=bf16[D]"
_ROPE_SIZES, _RMS_SIZES = "B <= 16; S <= L; 2 <= L <= 8192", "B <= 16; S <= 8192; D <= 8192"
_GEMMA = "logits=bf16[T,256000]; labels=i64[T] in 0..255999; cap=30.0"

CALLS = (
    Call("uns_rope", *_ROPE, _ROPE_SIZES, _SMALL, "grad_output", backward=True),
    Call("uns_ce", *_ENTROPY, _LOGITS, "T <= 32768", _SMALL, "logits", backward=True),
    Call("uns_swiglu", *_SWIGLU, "B <= 64; S <= 32768; D <= 32768", _SMALL),
    Call("uns_rms", *_RMS, _RMS_SIZES, _SMALL, "grad_output", backward=True),
    Call("uns_ce_soft_cap", *_ENTROPY, _GEMMA, "T <= 32768", _SMALL, set="wider"),
    Call("uns_rope_long", *_ROPE, "B <= 32; S <= L; L == 32768", {**_SMALL, "L": 32768}, set="wider"),
    Call("uns_rms_long", *_RMS, "B == 1; S <= 2**19; D == 8192", {**_SMALL, "B": 1, "D": 8192}, set="wider"),
    Call("uns_rope_summed", rope_summed, None, _ROPE[2], _ROPE_SIZES, _SMALL, "grad_output", True, set="wider"),
    Call("uns_rms_summed", rms_norm_summed, None, _RMS[2], _RMS_SIZES, _SMALL, "grad_output", True, set="wider"),
)
