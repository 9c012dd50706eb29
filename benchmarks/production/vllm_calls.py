"""vLLM's kernels, from the wheel of 0.11.0."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from calls import Call
from sources import Library

# It denies being CUDA, as vLLM's own tests make it do to reach a Triton kernel that has a compiled twin.
_PLATFORM = SimpleNamespace(
    fp8_dtype=lambda: torch.float8_e4m3fn, is_cuda=lambda: False, is_rocm=lambda: False, get_device_name=lambda: "GPU"
)
_STANDINS = {
    "vllm": {},
    "vllm._custom_ops": {},
    "vllm.attention": {},
    "vllm.attention.backends.utils": {"PAD_SLOT_ID": -1},
    "vllm.attention.ops.prefix_prefill": {"context_attention_fwd": None},  # A decode does not call it.
    "vllm.logger": {"init_logger": lambda name: SimpleNamespace(info=lambda *_: None, warning=lambda *_: None)},
    "vllm.platforms": {"current_platform": _PLATFORM},
    "vllm.platforms.rocm": {"use_rocm_custom_paged_attention": lambda *_: False},
    "vllm.triton_utils": {"HAS_TRITON": True, "tl": tl, "triton": triton},
    "vllm.utils.deep_gemm": {"is_deep_gemm_e8m0_used": lambda: False},
    "vllm.v1.sample.metadata": {"SamplingMetadata": SimpleNamespace},
}
take = Library("vllm", _STANDINS).take
_OPS, _LAYERS = "vllm.attention.ops", "vllm.model_executor.layers"
unified = take(f"{_OPS}.triton_unified_attention", "unified_attention")
paged = take(f"{_OPS}.chunked_prefill_paged_decode", "chunked_prefill_paged_decode")
caching = take(f"{_OPS}.triton_reshape_and_cache_flash", "triton_reshape_and_cache_flash")
merging = take(f"{_OPS}.triton_merge_attn_states", "merge_attn_states")
experts = take(f"{_LAYERS}.fused_moe.fused_moe", "invoke_fused_moe_kernel")
fp8 = take(f"{_LAYERS}.quantization.utils.fp8_utils", "per_token_group_quant_fp8", "w8a8_block_fp8_matmul")
int8 = take(f"{_LAYERS}.quantization.utils.int8_utils", "per_token_quant_int8")
awq = take(f"{_LAYERS}.quantization.awq_triton", "awq_dequantize_triton", "awq_gemm_triton")
ssm = take(f"{_LAYERS}.mamba.ops.mamba_ssm", "selective_state_update")
conv = take(f"{_LAYERS}.mamba.ops.causal_conv1d", "causal_conv1d_update")
sampler = take("vllm.v1.sample.rejection_sampler", "rejection_sample")
SPECULATED = 4  # The most draft tokens of a request.


def _attend(q, k, v, hidden=None, cap=0):
    """One request: q is [queries, 8, 64], and k and v are [keys, 2, 64]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * 0.125
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores = scores if hidden is None else scores.masked_fill(hidden, float("-inf"))
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), v)


def unified_attention(q, k, v, cu, lens, table, longest, cap=0):
    out = torch.empty_like(q)
    keys, unscaled = 16 * table.shape[1], [None] * 3
    unified.unified_attention(q, k, v, out, cu, longest, lens, keys, 0.125, True, (-1, -1), table, cap, *unscaled)
    return out


def unified_attention_reference(q, k, v, cu, lens, table, longest, cap=0):
    out = torch.empty_like(q)
    for b, (lo, hi) in enumerate(pairwise(cu.tolist())):
        n = int(lens[b])
        keys, values = (x[table[b]].flatten(0, 1)[:n] for x in (k, v))
        hidden = torch.ones(hi - lo, n, device=q.device).triu(n - (hi - lo) + 1).bool()
        out[lo:hi] = _attend(q[lo:hi], keys, values, hidden, cap)
    return out


def paged_decode(q, kc, vc, table, lens, scale=0.125):
    out, starts = torch.empty_like(q), torch.arange(q.shape[0] + 1, dtype=torch.int32, device=q.device)
    new = q[:, :2]  # A decode reads only the shape of the new keys and values.
    keys = 16 * table.shape[1]
    paged.chunked_prefill_paged_decode(
        q, new, new, out, "auto", kc, vc, table, starts, lens, keys, 1, None, None, sm_scale=scale
    )
    return out


def paged_decode_reference(q, kc, vc, table, lens, scale=0.125):
    """The scale is 1 / sqrt(64), given or not."""
    out = torch.empty_like(q)
    for b, n in enumerate(lens.tolist()):
        keys = kc[table[b]].permute(0, 3, 1, 2, 4).reshape(-1, 2, 64)[:n]
        values = vc[table[b]].permute(0, 3, 1, 2).reshape(-1, 2, 64)[:n]
        out[b] = _attend(q[b][None], keys, values)[0]
    return out


def fused_moe(a, w, topk_w, sorted_ids, expert_ids, npad):
    out = a.new_zeros(a.shape[0], 2, w.shape[1])
    config = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8}
    routing, unquantised = (topk_w, sorted_ids, expert_ids, npad), [False] * 5
    experts.invoke_fused_moe_kernel(a, w, out, None, None, None, *routing, True, 2, config, tl.float16, *unquantised)
    return out


def fused_moe_reference(a, w, topk_w, sorted_ids, expert_ids, npad):
    """Each listed pair of a token and a choice goes through the expert of its block."""
    pairs, at = topk_w.numel(), torch.arange(sorted_ids.shape[0], device=a.device)
    listed = (sorted_ids < pairs) & (at < npad)
    ids, chosen = sorted_ids[listed], expert_ids[at // 64][listed]
    rows = (a[ids // 2].float()[:, None, :] * w[chosen].float()).sum(-1) * topk_w.flatten()[ids][:, None]
    out = a.new_zeros(pairs, w.shape[1])
    out[ids] = rows.to(a.dtype)
    return out.view(a.shape[0], 2, w.shape[1])


def reshape_and_cache(key, value, kc, vc, slot, ks, vs):
    caching.triton_reshape_and_cache_flash(key, value, kc, vc, slot, "auto", ks, vs)


def reshape_and_cache_reference(key, value, kc, vc, slot, ks, vs):
    for t, place in enumerate(slot.tolist()):
        if place >= 0:
            kc[place // 16, place % 16] = key[t]
            vc[place // 16, place % 16] = value[t]


def plain_state_update(state, x, dt, A, B, C):
    out = torch.empty_like(x)
    ssm.selective_state_update(state, x, dt, A, B, C, out=out)
    return out


def fp8_quant(x):
    return fp8.per_token_group_quant_fp8(x, 128, use_ue8m0=False)


def fp8_quant_reference(x):
    groups = x.float().view(x.shape[0], -1, 128)
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(x.shape), scale[..., 0]


def int8_quant(x):
    return int8.per_token_quant_int8(x)


def int8_quant_reference(x):
    """Ties go away from 0, as in the kernel. With `torch.round` they go to even, and vLLM's test allows 1 for that."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    y = x.float() / scale
    return torch.where(y < 0, (y - 0.5).ceil(), (y + 0.5).floor()).to(torch.int8), scale


def block_fp8_matmul(A, B, As, Bs):
    return fp8.w8a8_block_fp8_matmul(A, B, As, Bs, [128, 128], torch.bfloat16)


def block_fp8_matmul_reference(A, B, As, Bs):
    a = A.float() * As.repeat_interleave(128, 1)
    b = B.float() * Bs.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a @ b.T).bfloat16()


def _nibbles(packed):
    """AWQ keeps the eight values of a word in the order 0, 4, 1, 5, 2, 6, 3, 7."""
    j = torch.arange(8, dtype=torch.int32, device=packed.device)
    return ((packed[:, :, None] >> (j % 2 * 4 + j // 2) * 4) & 15).flatten(1)


def awq_dequantize(qweight, scales, zeros):
    return awq.awq_dequantize_triton(qweight, scales, zeros)


def awq_dequantize_reference(qweight, scales, zeros):
    return (_nibbles(qweight) - _nibbles(zeros).repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0)


def awq_gemm(x, qweight, scales, zeros):
    return awq.awq_gemm_triton(x, qweight, scales, zeros, 8)


def awq_gemm_reference(x, qweight, scales, zeros):
    return x @ awq_dequantize_reference(qweight, scales, zeros)


def merge_states(po, pl, so, sl):
    out = torch.empty_like(po)
    merging.merge_attn_states(out, po, pl, so, sl)
    return out


def merge_states_reference(po, pl, so, sl):
    """A part with no keys has an infinite logarithm, of either sign."""
    both = torch.stack([pl, sl])
    weights = both.masked_fill(both == float("inf"), float("-inf")).softmax(0).transpose(1, 2)[..., None]
    return (po * weights[0] + so * weights[1]).to(po.dtype)


def state_update(state, x, dt, A, B, C, skip, dt_bias, idx):
    out = torch.empty_like(x)
    ssm.selective_state_update(state, x, dt, A, B, C, skip, None, dt_bias, True, idx, out=out)
    return out


def state_update_reference(state, x, dt, A, B, C, skip, dt_bias, idx):
    """A padded request starts from 0, and keeps no state."""
    live, dt = idx >= 0, F.softplus(dt + dt_bias)[..., None]
    old = torch.where(live[:, None, None], state[idx.clamp(min=0)], 0)
    new = old * torch.exp(dt * A) + dt * B[:, None] * x[..., None]
    state[idx[live]] = new[live]
    return (new * C[:, None]).sum(-1) + x * skip


def conv_update(x, st, w, b, idx):
    conv.causal_conv1d_update(x, st, w, b, "silu", conv_state_indices=idx)


def conv_update_reference(x, st, w, b, idx):
    live = idx >= 0
    window = torch.cat([st[idx.clamp(min=0)], x], -1)
    st[idx[live]] = window[..., 1:][live]
    x[live] = F.silu((window * w).sum(-1) + b)[..., None][live]


def reject_greedy(draft, cu0, probs, bonus):
    greedy = SimpleNamespace(all_greedy=True, all_random=False)
    # Of the counts, it reads only how many there are.
    return sampler.rejection_sample(draft, cu0.diff(), SPECULATED, cu0[1:], None, probs, bonus, greedy)


def reject_greedy_reference(draft, cu0, probs, bonus):
    """The target's tokens up to the first that the draft missed, or all of them and the bonus."""
    target, counts = probs.argmax(-1), cu0.diff()
    columns, agreed = [], torch.ones_like(counts, dtype=torch.bool)
    for place in range(SPECULATED + 1):
        at = (cu0[:-1] + place).clamp(max=draft.shape[0] - 1)
        token = torch.where(place < counts, target[at].int(), bonus)
        columns.append(torch.where(agreed & (place <= counts), token, -1))
        agreed = agreed & (draft[at] == target[at])
    return torch.stack(columns, 1)


def recover(draft, cu0, dp, tp, noise):
    """`sample_recovered_tokens`, with the exponential noise that it draws as an argument."""
    out, vocabulary = torch.empty_like(draft), tp.shape[1]
    sampler.sample_recovered_tokens_kernel[(noise.shape[0], SPECULATED)](
        out, cu0[1:], draft, dp, tp, noise, vocabulary, triton.next_power_of_2(vocabulary), NO_DRAFT_PROBS=False
    )
    return out


def recover_reference(draft, cu0, dp, tp, noise):
    return ((tp - dp).clamp(min=0) / noise.repeat_interleave(cu0.diff(), 0)).argmax(-1).int()


def _with_context(inputs):
    inputs["lens"] = inputs["lens"].maximum(inputs["cu"].diff())


def _with_padding(inputs):
    places = torch.randperm(inputs["sorted_ids"].numel(), device="cuda")
    inputs["sorted_ids"] = places.clamp(max=inputs["topk_w"].numel()).int()
    inputs["npad"].fill_(places.numel() - 64)


def _with_padded_slot(inputs):
    inputs["slot" if "slot" in inputs else "idx"][1] = -1


CALLS = (
    Call(
        "vllm_unified",
        unified_attention,
        unified_attention_reference,
        "q=f16[T,8,64]; k=f16[NB,16,2,64]; v=f16[NB,16,2,64]; cu=i32[B+1] offsets 0..T at most L apart; "
        "lens=i32[B] in 1..16*MB; table=i32[B,MB] in 0..NB-1; longest=L",
        "T <= 8192; B <= 256; NB <= 32768; MB <= 256; L <= T; (cu.diff() <= lens).all()",
        {"T": 70, "B": 3, "NB": 40, "MB": 8, "L": 24},
        prepare=_with_context,
    ),
    Call(
        "vllm_paged",
        paged_decode,
        paged_decode_reference,
        "q=f16[B,8,64]; kc=f16[NB,2,8,16,8]; vc=f16[NB,2,64,16]; table=i32[B,MB] in 0..NB-1; lens=i32[B] in 1..16*MB",
        "B <= 256; NB <= 32768; MB <= 256",
        {"B": 3, "NB": 40, "MB": 7},
    ),
    Call(
        "vllm_moe",
        fused_moe,
        fused_moe_reference,
        "a=f16[M,K]; w=f16[E,N,K]; topk_w=f32[M,2]; sorted_ids=i32[64*P] in 0..2*M-1 distinct except 2*M; "
        "expert_ids=i32[P] in 0..E-1; npad=i32[1] in 0..64*P",
        "M <= 8192; K <= 8192; N <= 8192; E <= 64; P <= 512; (npad % 64 == 0).all(); (npad <= 128*M).all()",
        {"M": 70, "K": 100, "N": 90, "E": 4, "P": 5},
        prepare=_with_padding,
    ),
    Call(
        "vllm_cache",
        reshape_and_cache,
        reshape_and_cache_reference,
        "key=f16[T,8,128]; value=f16[T,8,128]; kc=f16[NB,16,8,128]; vc=f16[NB,16,8,128]; "
        "slot=i64[T] in 0..16*NB-1 distinct except -1; ks=f32[]; vs=f32[]",
        "T <= 8192; NB <= 65536",
        {"T": 20, "NB": 4},
        mutates="kc; vc",
        prepare=_with_padded_slot,
    ),
    Call(
        "vllm_fp8_quant",
        fp8_quant,
        fp8_quant_reference,
        "x=bf16[M,128*G]",
        "M <= 8192; G <= 128",
        {"M": 5, "G": 3},
    ),
    Call(
        "vllm_int8_quant",
        int8_quant,
        int8_quant_reference,
        "x=f16[M,N]",
        "M <= 8192; N <= 16384",
        {"M": 3, "N": 50},
    ),
    Call(
        "vllm_block_fp8_mm",
        block_fp8_matmul,
        block_fp8_matmul_reference,
        "A=f8e4m3[M,7168]; B=f8e4m3[512,7168]; As=f32[M,56]; Bs=f32[4,56]",
        "M <= 8192",
        {"M": 70},
    ),
    Call(
        "vllm_awq_dequant",
        awq_dequantize,
        awq_dequantize_reference,
        "qweight=i32[128*G,C]; scales=f16[G,8*C]; zeros=i32[G,C]",
        "G <= 128; C <= 2048",
        {"G": 2, "C": 40},
    ),
    Call(
        "vllm_awq_gemm",
        awq_gemm,
        awq_gemm_reference,
        "x=f32[M,128*G]; qweight=i32[128*G,C]; scales=f32[G,8*C]; zeros=i32[G,C]",
        "M <= 256; G <= 128; C <= 2048",
        {"M": 40, "G": 3, "C": 10},
        options={"allow_tf32": True},
    ),
    Call(
        "vllm_merge",
        merge_states,
        merge_states_reference,
        "po=f16[T,H,128]; pl=f32[H,T] in -inf..inf; so=f16[T,H,128]; sl=f32[H,T] in -inf..inf",
        "T <= 8192; H <= 128",
        {"T": 9, "H": 4},
    ),
    Call(
        "vllm_ssu",
        state_update,
        state_update_reference,
        "state=f32[S,D,16]; x=f32[R,D]; dt=f32[R,D]; A=f32[D,16]; B=f32[R,16]; C=f32[R,16]; skip=f32[D]; "
        "dt_bias=f32[D]; idx=i32[R] in 0..S-1 distinct except -1",
        "S <= 1024; R <= 256; D <= 8192",
        {"S": 9, "R": 5, "D": 70},
        mutates="state",
        prepare=_with_padded_slot,
    ),
    Call(
        "vllm_conv_update",
        conv_update,
        conv_update_reference,
        "x=f32[B,D,1]; st=f32[S,D,3]; w=f32[D,4]; b=f32[D]; idx=i32[B] in 0..S-1 distinct except -1",
        "S <= 1024; B <= 256; D <= 8192",
        {"S": 9, "B": 5, "D": 300},
        mutates="x; st",
        prepare=_with_padded_slot,
    ),
    Call(
        "vllm_reject_greedy",
        reject_greedy,
        reject_greedy_reference,
        "draft=i32[T] in 0..V-1; cu0=i32[B+1] offsets 0..T at most 4 apart; probs=f32[T,V]; bonus=i32[B]",
        "T <= 4*B; B <= 256; V <= 152064",
        {"T": 20, "B": 7, "V": 2},
    ),
    Call(
        "vllm_recover",
        recover,
        recover_reference,
        "draft=i32[T] in 0..V-1; cu0=i32[B+1] offsets 0..T at most 4 apart; dp=f32[T,V] in 0..1; "
        "tp=f32[T,V] in 0..1; noise=f32[B,V] in 1e-10..100",
        "T <= 4*B; B <= 256; V == 32000",
        {"T": 20, "B": 7, "V": 32000},
    ),
)
_MAIN = {call.name: call for call in CALLS}


def _wider(name, of, old="", new="", **changes):
    """A call of the main set, with `new` for `old` in its arguments."""
    return replace(_MAIN[of], name=name, args=_MAIN[of].args.replace(old, new), set="wider", **changes)


_EVEN = f"{_MAIN['vllm_unified'].where}; MB % 2 == 0; L >= 2"
CALLS += (
    _wider("vllm_unified_even", "vllm_unified", where=_EVEN),
    _wider("vllm_unified_soft_cap", "vllm_unified", "longest=L", "longest=L; cap=50.0", where=_EVEN),
    _wider("vllm_paged_default_scale", "vllm_paged", "16*MB", "16*MB; scale=None"),
    _wider("vllm_int8_quant_long", "vllm_int8_quant", where="M <= 2**18; N == 16384"),
    _wider("vllm_merge_long", "vllm_merge", where="T <= 2**18; H <= 128"),
    _wider("vllm_merge_strided", "vllm_merge", "so=f16[T,H,128]", "so=f16[T,H,128]:strided"),
    _wider("vllm_recover_long", "vllm_recover", where="T <= 4*B; B <= 4096; V == 152064"),
    _wider("vllm_awq_gemm_half", "vllm_awq_gemm", "f32", "f16"),
    _wider(
        "vllm_ssu_defaults",
        "vllm_ssu",
        "; skip=f32[D]; dt_bias=f32[D]; idx=i32[R] in 0..S-1 distinct except -1",
        function=plain_state_update,
        reference=None,
        where="S == R; R <= 256; D <= 8192",
        prepare=None,
    ),
)
