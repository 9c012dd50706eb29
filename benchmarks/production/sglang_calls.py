"""SGLang's kernels, from the wheel of 0.5.10."""

from dataclasses import replace
from itertools import pairwise

import torch
from calls import Call
from sources import Library

_PLATFORM = {
    "is_cuda": lambda: True,
    "is_hip": lambda: False,
    "get_device_core_count": lambda: torch.cuda.get_device_properties(0).multi_processor_count,
}
take = Library("sglang", {"sglang": {}, "sglang.srt.utils": _PLATFORM}).take
_OPS = "sglang.srt.layers.attention.triton_ops"
decode = take(f"{_OPS}.decode_attention", "decode_attention_fwd")
prefill = take(f"{_OPS}.prefill_attention", "context_attention_fwd")
extend = take(f"{_OPS}.extend_attention", "extend_attention_fwd")
router = take("sglang.srt.layers.moe.router", "fused_moe_router_cudacore")
bitmask = take("sglang.srt.constrained.triton_ops.bitmask_ops", "apply_token_bitmask_inplace_triton")
SPLITS = 8
SOFT_CAP = 30.0  # Grok's, whose router this is.


def _attend(q, k, v, before=None):
    """One request. With `before`, it is causal, and that many keys precede the first query."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * 0.125
    if before is not None:
        queries, keys = (torch.arange(x.shape[0], device=q.device) for x in (q, k))
        scores = scores.masked_fill(keys > before + queries[:, None], float("-inf"))
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), v)


def decode_attention(q, k, v, indptr, indices, splits):
    out, lse = torch.empty_like(q), q.new_empty(*q.shape[:2], SPLITS, dtype=torch.float32)
    parts = lse.new_empty(*lse.shape, 64)
    decode.decode_attention_fwd(q, k, v, out, indptr, indices, parts, lse, splits, SPLITS, 0.125, 1.0, 1.0)
    return out


def decode_attention_reference(q, k, v, indptr, indices, splits):
    out = torch.empty_like(q)
    for b, (lo, hi) in enumerate(pairwise(indptr.tolist())):
        out[b] = _attend(q[b][None], k[indices[lo:hi]], v[indices[lo:hi]])[0]
    return out


def extend_attention(q, k, v, kb, vb, qo, kvp, idx, longest):
    out = torch.empty_like(q)
    extend.extend_attention_fwd(q, k, v, out, kb, vb, qo, kvp, idx, None, True, None, longest, 1.0, 1.0)
    return out


def extend_attention_reference(q, k, v, kb, vb, qo, kvp, idx, longest):
    out = torch.empty_like(q)
    for b, (lo, hi) in enumerate(pairwise(qo.tolist())):
        prefix = idx[int(kvp[b]) : int(kvp[b + 1])]
        keys, values = torch.cat([kb[prefix], k[lo:hi]]), torch.cat([vb[prefix], v[lo:hi]])
        out[lo:hi] = _attend(q[lo:hi], keys, values, prefix.shape[0])
    return out


def prefill_attention(q, k, v, cu, longest):
    out = torch.empty_like(q)
    prefill.context_attention_fwd(q, k, v, out, cu[:-1], cu.diff(), longest)
    return out


def prefill_attention_reference(q, k, v, cu, longest):
    out = torch.empty_like(q)
    for lo, hi in pairwise(cu.tolist()):
        out[lo:hi] = _attend(q[lo:hi], k[lo:hi], v[lo:hi], 0)
    return out


def route(x, w):
    return router.fused_moe_router_cudacore(x, w, 2, SOFT_CAP)


def route_reference(x, w):
    logits = SOFT_CAP * torch.tanh(x.float() @ w.float().T / SOFT_CAP)
    weights, ids = logits.softmax(-1).topk(2)
    return weights, ids.int()


def apply_bitmask(logits, mask):
    bitmask.apply_token_bitmask_inplace_triton(logits, mask)


def apply_bitmask_reference(logits, mask):
    bits = (mask[:, :, None] >> torch.arange(32, dtype=torch.int32, device=mask.device)) & 1
    logits.masked_fill_(bits.flatten(1) == 0, float("-inf"))


def _with_small_weights(inputs):
    """Under the cap, logits do not tie."""
    inputs["w"] /= 64


CALLS = (
    Call(
        "sgl_decode",
        decode_attention,
        decode_attention_reference,
        "q=f16[B,8,64]; k=f16[S,2,64]; v=f16[S,2,64]; indptr=i32[B+1] offsets 0..T distinct; "
        "indices=i64[T] in 0..S-1; splits=i32[B] in 1..8",
        "B <= 256; S <= 2**20; T <= 2**20",
        {"B": 3, "S": 500, "T": 700},
    ),
    Call(
        "sgl_extend",
        extend_attention,
        extend_attention_reference,
        "q=f16[T,8,64]; k=f16[T,2,64]; v=f16[T,2,64]; kb=f16[S,2,64]; vb=f16[S,2,64]; "
        "qo=i32[B+1] offsets 0..T at most L apart; kvp=i32[B+1] offsets 0..P; idx=i64[P] in 0..S-1; longest=L",
        "B <= 256; S <= 2**20; T <= 16384; P <= 2**20; L <= T",
        {"B": 3, "S": 500, "T": 500, "P": 400, "L": 167},
    ),
    Call(
        "sgl_prefill",
        prefill_attention,
        prefill_attention_reference,
        "q=f16[T,8,64]; k=f16[T,8,64]; v=f16[T,8,64]; cu=i32[B+1] offsets 0..T at most L apart; longest=L",
        "B <= 256; T <= 16384; L <= T",
        {"B": 3, "T": 500, "L": 167},
    ),
    Call(
        "sgl_router",
        route,
        route_reference,
        "x=bf16[T,4096]; w=bf16[8,4096]",
        "T <= 16384",
        {"T": 9},
        prepare=_with_small_weights,
    ),
    Call(
        "sgl_bitmask",
        apply_bitmask,
        apply_bitmask_reference,
        "logits=f32[B,32*W]; mask=i32[B,W]",
        "B <= 256; W <= 8192",
        {"B": 3, "W": 200},
        mutates="logits",
    ),
)
_MAIN = {call.name: call for call in CALLS}


def _wider(name, of, old, new):
    """A call of the main set, with `new` for `old` in its arguments."""
    return replace(_MAIN[of], name=name, args=_MAIN[of].args.replace(old, new), set="wider")


CALLS += (
    _wider("sgl_decode_wide_groups", "sgl_decode", "q=f16[B,8,64]", "q=f16[B,48,64]"),
    _wider("sgl_bitmask_strided", "sgl_bitmask", "[B,32*W]", "[B,32*W]:strided"),
)
