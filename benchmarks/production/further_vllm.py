"""vLLM's kernels in the set "further". further_calls.py says how they were chosen."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from calls import Call
from sources import Library
from triton.language.extra import libdevice

_take = Library("vllm", {"vllm": {}, "vllm.triton_utils": {"tl": tl, "tldevice": libdevice, "triton": triton}}).take
_LAYERS, _LORA = "vllm.model_executor.layers", "vllm.lora.ops.triton_ops"
_chunks = _take(f"{_LAYERS}.fla.ops.chunk_o", "chunk_fwd_o")
_pages = _take("vllm.v1.attention.backends.flashinfer", "trtllm_prefill_attn_kvfp8_dequant")
_lightning = _take(f"{_LAYERS}.lightning_attn", "lightning_attention")
_experts = _take(f"{_LAYERS}.fused_moe.utils", "count_expert_num_tokens")
_shrink = _take(f"{_LORA}.lora_shrink_op", "_lora_shrink")
_pointers = _take(f"{_LORA}.utils", "_LORA_A_PTR_DICT")
_common = _take("vllm.attention.ops.common", "correct_attn_out")
_recurrent = _take(f"{_LAYERS}.fla.ops.fused_recurrent", "fused_recurrent_gated_delta_rule_fwd")
SCALE = 128**-0.5


def chunk_output(q, k, v, h, g):
    return _chunks.chunk_fwd_o(q, k, v, h, g, SCALE)


def chunk_output_reference(q, k, v, h, g):
    """h has the state before each chunk of 64 tokens, and g the logarithm of the decay since then."""

    def chunked(x):
        return F.pad(x.float(), (0, 0, 0, 0, 0, -x.shape[1] % 64)).unflatten(1, (-1, 64)).transpose(2, 3)

    queries, keys = (chunked(x.repeat_interleave(2, 2)) for x in (q, k))
    g = chunked(g[..., None])
    out = (queries @ h.float()) * g.exp() + (queries @ keys.mT * (g - g.mT).exp()).tril() @ chunked(v)
    return (out * SCALE).transpose(2, 3).flatten(1, 2)[:, : v.shape[1]].to(v.dtype)


def _without_padding(pages, table):
    """Page 0 pads a table, and nothing reads its copies."""
    return torch.where(table[:, :, None, None, None, None] > 0, pages, 0)


def dequantize_pages(cache, table, ks, vs):
    pages, places = _pages.trtllm_prefill_attn_kvfp8_dequant(cache, table, ks, vs, torch.bfloat16)
    return _without_padding(pages[places], table)


def dequantize_pages_reference(cache, table, ks, vs):
    pages = cache.float()[table] * torch.stack([ks, vs])[:, None, None, None]
    return _without_padding(pages.bfloat16(), table)


def lightning(q, k, v, slopes, history):
    out, states = _lightning.lightning_attention(q, k, v, slopes, kv_history=history)
    return out, states[:, :, -1]


def lightning_reference(q, k, v, slopes, history):
    """The recurrence by which the same layer decodes. The kernel differs from it in Triton's interpreter."""
    out, state, decay = torch.empty_like(v), history, torch.exp(-slopes)[:, None, None]
    for t in range(q.shape[2]):
        state = decay * state + k[:, :, t, :, None] * v[:, :, t, None, :]
        out[:, :, t] = torch.einsum("bhd,bhde->bhe", q[:, :, t], state)
    return out, state


def count_tokens(ids, local, places):
    return _experts.count_expert_num_tokens(ids, local, places)


def count_tokens_reference(ids, local, places):
    chosen = torch.where(ids >= 0, places[ids.clamp(min=0)], -1).flatten()
    return (chosen == torch.arange(local, device=ids.device)[:, None]).sum(1).int()


def lora_shrink(x, w, order, starts, adapters):
    out, none = x.new_zeros(1, x.shape[0], w.shape[1], dtype=torch.float32), torch.tensor([False], device="cpu")
    _pointers._LORA_A_PTR_DICT.clear()  # As its tests do.
    # Of each token's adapter, which is the fourth argument, it reads only the shape.
    _shrink._lora_shrink(x, [w], out, order, order, starts.diff(), starts, adapters, none, 0.5)
    return out[0]


def lora_shrink_reference(x, w, order, starts, adapters):
    out = x.new_zeros(x.shape[0], w.shape[1], dtype=torch.float32)
    for group, (lo, hi) in enumerate(pairwise(starts.tolist())):
        adapter, tokens = int(adapters[group]), order[lo:hi]
        if adapter >= 0:
            out[tokens] = 0.5 * (x[tokens].float() @ w[adapter].float().T)
    return out


def correct_output(out, first, others):
    """As the second of four ranks. The first has a request's first key, and any other may have none."""
    return _common.correct_attn_out(out, torch.cat([first, others]), 1, None)[1]


def correct_output_reference(out, first, others):
    """A rank with no keys has an infinite logarithm, of either sign."""
    logs = torch.cat([first, others.masked_fill(others == float("inf"), float("-inf"))])
    total = logs.logsumexp(0)
    out.copy_(out * (logs[1] - total).exp()[..., None])
    return total


def delta_decode(q, k, v, g, beta, pool, slots):
    starts = torch.arange(q.shape[1] + 1, dtype=torch.int32, device=q.device)
    return _recurrent.fused_recurrent_gated_delta_rule_fwd(
        q, k, v, g, beta, SCALE, pool, cu_seqlens=starts, ssm_state_indices=slots, use_qk_l2norm_in_kernel=True
    )[0]


def delta_decode_reference(q, k, v, g, beta, pool, slots):
    q, k = (x[0].float().repeat_interleave(2, 1) for x in (q, k))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state = pool[slots].float() * g[0].exp()[..., None, None]
    change = (v[0].float() - (state * k[..., None]).sum(-2)) * beta[0].float()[..., None]
    state = state + k[..., None] * change[..., None, :]
    pool[slots] = state.to(pool.dtype)
    return (state * (q * SCALE)[..., None]).sum(-2)[None].to(v.dtype)


def _with_falling_sums(inputs):
    inputs["g"] = inputs["g"].sort(1, descending=True).values / 8


def _with_padded_table(inputs):
    inputs["table"][0, -1] = 0


def _with_groups(inputs):
    inputs["order"].copy_(torch.randperm(inputs["order"].numel()))
    inputs["adapters"][0] = -1


def _with_near_logarithms(inputs):
    inputs["others"] /= 1e4
    inputs["others"][0, 0, 0], inputs["others"][1, 1, 1] = float("inf"), float("-inf")


CALLS = (
    Call(
        "vllm_chunk_o",
        chunk_output,
        chunk_output_reference,
        "q=bf16[B,T,4,128]; k=bf16[B,T,4,128]; v=bf16[B,T,8,128]; h=bf16[B,cdiv(T,64),8,128,128]; "
        "g=f32[B,T,8] in -20..0",
        "B <= 8; T <= 8192",
        {"B": 2, "T": 100},
        prepare=_with_falling_sums,
        set="further",
    ),
    Call(
        "vllm_dequant_pages",
        dequantize_pages,
        dequantize_pages_reference,
        "cache=f8e4m3[NB,2,2,16,128]; table=i32[B,MB] in 0..NB-1; ks=f32[] in 0.001..10; vs=f32[] in 0.001..10",
        "NB <= 65536; B <= 256; MB <= 256",
        {"NB": 9, "B": 2, "MB": 3},
        prepare=_with_padded_table,
        set="further",
    ),
    Call(
        "vllm_lightning",
        lightning,
        lightning_reference,
        "q=f32[1,H,T,128]; k=f32[1,H,T,128]; v=f32[1,H,T,128]; slopes=f32[H] in 0..1; history=f32[1,H,128,128]",
        "H <= 64; T <= 16384",
        {"H": 2, "T": 300},
        options={"allow_tf32": True},
        set="further",
    ),
    Call(
        "vllm_count_tokens",
        count_tokens,
        count_tokens_reference,
        "ids=i64[T,8] in -1..E-1; local=L; places=i32[E] in 0..L-1 distinct except -1",
        "T <= 16384; E <= 256; L <= E",
        {"T": 150, "E": 6, "L": 4},
        prepare=lambda inputs: inputs["places"].copy_(torch.tensor([-1, 2, 0, -1, 3, 1])),
        set="further",
    ),
    Call(
        "vllm_lora_shrink",
        lora_shrink,
        lora_shrink_reference,
        "x=f16[T,K]; w=f16[A,16,K]; order=i32[T] permutation; starts=i32[G+1] offsets 0..T; "
        "adapters=i32[G] in 0..A-1 distinct except -1",
        "T <= 8192; K <= 16384; A <= 32; G <= A + 1",
        {"T": 130, "K": 300, "A": 4, "G": 3},
        prepare=_with_groups,
        set="further",
    ),
    Call(
        "vllm_correct_output",
        correct_output,
        correct_output_reference,
        "out=bf16[B,H,512]; first=f32[1,B,H]; others=f32[3,B,H] in -inf..inf",
        "B <= 256; H <= 128",
        {"B": 3, "H": 4},
        mutates="out",
        prepare=_with_near_logarithms,
        set="further",
    ),
    Call(
        "vllm_delta_decode",
        delta_decode,
        delta_decode_reference,
        "q=bf16[1,B,4,128]; k=bf16[1,B,4,128]; v=bf16[1,B,8,128]; g=f32[1,B,8] in -20..0; beta=bf16[1,B,8] in 0..1; "
        "pool=bf16[S,8,128,128]; slots=i32[B] in 0..S-1 distinct",
        "B <= 256; S <= 1024",
        {"B": 2, "S": 5},
        mutates="pool",
        prepare=lambda inputs: inputs["g"].div_(20),
        set="further",
    ),
)
