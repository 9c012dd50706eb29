"""SGLang's kernels in the set "further". further_calls.py says how they were chosen."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from calls import Call
from packaging.version import Version
from sources import Library

_STANDINS = {"sglang": {}, "sglang.srt.utils.common": {"torch_release": Version(torch.__version__).release}}
_take = Library("sglang", _STANDINS).take
_ATTENTION, _LORA = "sglang.srt.layers.attention", "sglang.srt.lora"
_hybrid = _take(f"{_ATTENTION}.hybrid_linear_attn_backend", "track_mamba_states_if_needed")
_gate_up = _take(f"{_LORA}.triton_ops.gate_up_lora_b", "gate_up_lora_b_fwd")
_embedding = _take(f"{_LORA}.triton_ops.embedding_lora_a", "embedding_lora_a_fwd")
_batches = _take(f"{_LORA}.utils", "LoRABatchInfo")
_positions = _take("sglang.srt.model_executor.forward_batch_info", "compute_position_triton")
_tril = _take(f"{_ATTENTION}.fla.solve_tril", "solve_tril")
_fp8 = _take(f"{_ATTENTION}.triton_ops.trtllm_fp8_kv_kernel", "fused_fp8_set_kv_buffer")


def track_states(conv, ssm, source, tracked, target):
    _hybrid.track_mamba_states_if_needed(conv, ssm, source, tracked, target, source.shape[0])


def track_states_reference(conv, ssm, source, tracked, target):
    for pool in (conv, ssm):
        pool[target[tracked]] = pool[source[tracked]]


def _batch(cu, adapters, ranks, scalings, longest):
    count = adapters.shape[0]
    return _batches.LoRABatchInfo(False, count, count, cu, adapters, ranks, scalings, longest, cu.diff(), None)


def gate_up(x, w, base, cu, adapters, ranks, scalings, longest):
    _gate_up.gate_up_lora_b_fwd(x, w, _batch(cu, adapters, ranks, scalings, longest), w.shape[1] // 2, base)


def gate_up_reference(x, w, base, cu, adapters, ranks, scalings, longest):
    """An adapter of rank r has the gate's inputs in the first r columns, and the others in the next r."""
    width = w.shape[1] // 2
    for b, (lo, hi) in enumerate(pairwise(cu.tolist())):
        adapter = int(adapters[b])
        rank = int(ranks[adapter])
        gate = x[lo:hi, :rank] @ w[adapter, :width, :rank].T
        up = x[lo:hi, rank : 2 * rank] @ w[adapter, width:, :rank].T
        base[lo:hi] += torch.cat([gate, up], 1) * scalings[adapter]


def embed(ids, w, cu, adapters, ranks, longest):
    return _embedding.embedding_lora_a_fwd(ids, w, _batch(cu, adapters, ranks, None, longest), w.shape[2])


def embed_reference(ids, w, cu, adapters, ranks, longest):
    out = w.new_zeros(ids.shape[0], w.shape[1])
    for b, (lo, hi) in enumerate(pairwise(cu.tolist())):
        adapter = int(adapters[b])
        rank = int(ranks[adapter])
        out[lo:hi, :rank] = F.embedding(ids[lo:hi], w[adapter, :rank].T)
    return out


def positions(prefixes, cu, total):
    return _positions.compute_position_triton(prefixes, cu.diff(), total)


def positions_reference(prefixes, cu, total):
    requests = zip(prefixes.tolist(), cu.diff().tolist(), strict=True)
    return torch.cat([torch.arange(first, first + count, device=cu.device) for first, count in requests]), cu[:-1]


def _strictly_lower(a):
    """Each chunk of 64 tokens is a matrix, and callers leave 0 on and above its diagonal."""
    rows, columns = (torch.arange(n, device=a.device) for n in (a.shape[1], 64))
    return a.masked_fill(columns >= rows[:, None, None] % 64, 0)


def solve_tril(a):
    return _tril.solve_tril(_strictly_lower(a))


def solve_tril_reference(a):
    chunks = F.pad(_strictly_lower(a).transpose(1, 2), (0, 0, 0, -a.shape[1] % 64)).unflatten(2, (-1, 64))
    inverses = torch.linalg.inv(chunks + torch.eye(64, device=a.device))
    return inverses.flatten(2, 3)[:, :, : a.shape[1]].transpose(1, 2)


def store_fp8(k, v, kc, vc, slots, ks, vs):
    _fp8.fused_fp8_set_kv_buffer(k, v, kc, vc, slots, ks, vs, 16)


def store_fp8_reference(k, v, kc, vc, slots, ks, vs):
    for x, cache, scale in ((k, kc, ks), (v, vc, vs)):
        cache[slots] = (x.float() / scale).clamp(-448, 448).to(cache.dtype)


def _with_separate_slots(inputs):
    source, target = torch.randperm(inputs["conv"].shape[0])[: 2 * inputs["source"].numel()].chunk(2)
    inputs["source"].copy_(source)
    inputs["target"].copy_(target)
    inputs["tracked"][1] = False


def _with_each_rank(inputs):
    inputs["adapters"].copy_(torch.tensor([2, 0, 1, 2]))
    inputs["ranks"].copy_(torch.tensor([0, 8, 24]))


_REQUESTS = "cu=i32[B+1] offsets 0..T at most L apart; adapters=i32[B] in 0..A-1; ranks=i32[A] in 0..R"
_BATCHES = "T <= 16384; L <= T; B <= 256; A <= 32; R <= 128"

CALLS = (
    Call(
        "sgl_track_states",
        track_states,
        track_states_reference,
        "conv=bf16[S,2048,3]; ssm=f32[S,8,128,128]; source=i32[B] in 0..S-1 distinct; tracked=bool[B]; "
        "target=i64[B] in 0..S-1 distinct",
        "B <= 256; 2*B <= S; S <= 1024; (source[:, None] != target[None, :]).all()",
        {"B": 3, "S": 7},
        mutates="conv; ssm",
        prepare=_with_separate_slots,
        set="further",
    ),
    Call(
        "sgl_lora_gate_up",
        gate_up,
        gate_up_reference,
        f"x=f16[T,2*R]; w=f16[A,2*N,R]; base=f16[T,2*N]; {_REQUESTS}; scalings=f32[A] in 0..4; longest=L",
        f"{_BATCHES}; N <= 32768",
        {"T": 70, "L": 18, "B": 4, "A": 3, "R": 24, "N": 100},
        mutates="base",
        prepare=_with_each_rank,
        set="further",
    ),
    Call(
        "sgl_lora_embed",
        embed,
        embed_reference,
        f"ids=i64[T] in 0..V-1; w=f16[A,R,V]; {_REQUESTS}; longest=L",
        f"{_BATCHES}; V <= 152064",
        {"T": 30, "L": 8, "B": 4, "A": 3, "R": 24, "V": 50},
        prepare=_with_each_rank,
        set="further",
    ),
    Call(
        "sgl_positions",
        positions,
        positions_reference,
        "prefixes=i32[B] in 0..131072; cu=i32[B+1] offsets 0..T distinct; total=T",
        "B <= 256; T <= 16384",
        {"B": 3, "T": 1700},
        set="further",
    ),
    Call(
        "sgl_solve_tril",
        solve_tril,
        solve_tril_reference,
        "a=f32[B,T,8,64] in -1..1",
        "B <= 8; T <= 8192",
        {"B": 1, "T": 100},
        prepare=lambda inputs: inputs["a"].div_(4),
        set="further",
    ),
    Call(
        "sgl_store_fp8",
        store_fp8,
        store_fp8_reference,
        "k=bf16[T,8,128]; v=bf16[T,8,128]; kc=f8e4m3[16*P,8,128]; vc=f8e4m3[16*P,8,128]; "
        "slots=i64[T] in 0..16*P-1 distinct; ks=f32[] in 0.001..10; vs=f32[] in 0.001..10",
        "T <= 16384; P <= 65536",
        {"T": 10, "P": 2},
        mutates="kc; vc",
        set="further",
    ),
)
