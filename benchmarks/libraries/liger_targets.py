"""The calls of liger-kernel 0.8.7. An `autograd.Function` is run forward and then backward."""

from __future__ import annotations

from target import Target, domain, parts

_USUAL = {"T": "T <= 4096", "N": "N <= 8192", "V": "V <= 8192", "B": "B <= 8", "H": "H <= 32"}


def _call(name: str, function: str, args: str, where: str = "", mutates: str = "", **options: object) -> Target:
    module, _, attribute = function.partition("::")
    if module.endswith(".py"):
        path = function
    else:
        autograd = attribute.startswith("Liger")
        path = f"liger_kernel.ops.{function}{'.apply' * autograd}"
        options.setdefault("backward", autograd)
    given = parts(args)
    return Target(f"liger/{name}", path, given, domain(given, _USUAL, where), parts(mutates), **options)


_X, _AB = "x=bf16[T,N]", "a=bf16[T,N]; b=bf16[T,N]"
_NORM = f"{_X}; w=bf16[N]"
_LABELS = "labels=i64[T] in 0..V-1"
_PQ = "p=f32[T,V]; q=f32[T,V]"
_HEADS = "q=bf16[B,32,T,128]; k=bf16[B,8,T,128]"
_TOKENS = "q=bf16[B,T,32,128]; k=bf16[B,T,8,128]"
_PROJECTED = "x=bf16[T,4096]; w=bf16[V,4096]"
_GRPO = "logits=bf16[B,T+1,V]; old=f32[B,T]; ref=f32[B,T]; ids=i64[B,T] in 0..V-1; advantages=f32[B]"
_GRPO += "; mask=i32[B,T] in 0..1"
_STREAMS = "x=bf16[T,4,N]"
_MIX = "mix=f32[T,24]; b=f32[24]"
_SINKHORN = "tmax=20; sinkhorn_eps=1e-6"
_ATTENTION = "q=f32[B,H,T,64]; k=f32[B,H,T,64]; v=f32[B,H,T,64]"
_MLP = "x=bf16[B,T,4096]; gate=bf16[N,4096]; up=bf16[N,4096]"
_WIDE = "4096 < V <= 8192"  # These round both T and V to powers of two, and each pair would be a trace of its own.
_UNROLLED = "8064 < N <= 8192"  # It unrolls a loop over N, so each number of trips is a kernel of its own.
_TMA = "N <= 8192; N % 8 == 0"  # The operator refuses rows that are not a multiple of 16 bytes.

TARGETS = (
    _call("relu_squared", "relu_squared::LigerReLUSquaredFunction", _X),
    _call("geglu", "geglu::LigerGELUMulFunction", _AB, mutates="a; b"),
    _call("swiglu", "swiglu::LigerSiLUMulFunction", _AB, mutates="a; b"),
    _call("swiglu_fused", "swiglu::LigerFusedGateUpSiLUMulFunction", "y=bf16[T,2*N]"),
    _call("softmax", "softmax::LigerSoftmaxFunction", _X),
    _call("softmax_wide", "softmax::LigerSoftmaxFunction", _X, "65536 < N <= 262144"),
    _call("sparsemax", "sparsemax::LigerSparsemaxFunction", "x=f32[T,N]; dim=-1"),
    _call("rms_norm", "rms_norm::LigerRMSNormFunction", f"{_NORM}; eps=1e-6"),
    _call(
        "rms_norm_rows",
        "rms_norm::LigerRMSNormFunction",
        "x=f16[T,N]; w=f16[N]; eps=1e-6",  # Triton's interpreter cannot multiply in bf16, so could confirm no fault.
        "32768 <= T <= 131072; N <= 256",
    ),
    _call("layer_norm", "layer_norm::LigerLayerNormFunction", f"{_NORM}; b=bf16[N]; eps=1e-6"),
    _call(
        "fused_add_rms_norm",
        "fused_add_rms_norm::LigerFusedAddRMSNormFunction",
        f"{_X}; r=bf16[T,N]; w=bf16[N]; eps=1e-6",
    ),
    _call(
        "modulated_rms_norm",
        "modulated_rms_norm::LigerModulatedRMSNormFunction",
        f"{_NORM}; scale=bf16[T,N]; shift=bf16[T,N]; eps=1e-6",
    ),
    _call("poly_norm", "poly_norm::LigerPolyNormFunction", f"{_X}; w=bf16[3]; b=bf16[]"),
    _call(
        "group_norm",
        "group_norm::LigerGroupNormFunction",
        "x=f32[B,32,T]; w=f32[32]; b=f32[32]; channels=32; groups=8; eps=1e-6",
    ),
    _call("dyt", "dyt::LigerDyTFunction", f"{_X}; alpha=f32[1]; gamma=bf16[N]; beta=bf16[N]"),
    _call("attn_res", "attn_res::LigerAttnResFunction", "v=bf16[4,B,T,N]; query=bf16[N]; norm=bf16[N]; eps=1e-6"),
    _call("rope", "rope::LigerRopeFunction", f"{_HEADS}; cos=bf16[1,T,128]; sin=bf16[1,T,128]", mutates="q; k"),
    _call("rope_strided", "rope::LigerStridedRopeFunction", f"{_TOKENS}; cos=f32[T,64]; sin=f32[T,64]; r=128; dim=1"),
    _call(
        "qwen2vl_mrope",
        "qwen2vl_mrope::LigerQwen2VLMRopeFunction",
        f"{_HEADS}; cos=bf16[3,B,T,128]; sin=bf16[3,B,T,128]; section=[16,24,24]",
        mutates="q; k",
    ),
    _call("llama4_rope", "llama4_rope::LigerLlama4RopeFunction", f"{_TOKENS}; freqs=f32[T,64,2]", mutates="q; k"),
    _call("embedding", "experimental.embedding::LigerEmbeddingFunction", "table=f32[V,N]; ids=i64[T] in 0..V-1"),
    _call("int2_matmul", "experimental.mm_int8int2::matmul", "a=i8[T,4096]; b=u8[1024,N]"),
    _call("cross_entropy", "cross_entropy::LigerCrossEntropyFunction", f"x=bf16[T,V]; {_LABELS}; w=None", mutates="x"),
    _call(
        "cross_entropy_rows",
        "cross_entropy::cross_entropy_backward",
        "_input=bf16[T,V]; grad_output=f32[T]; in_place=True",
        mutates="_input",
    ),
    _call("kl_div", "kl_div::LigerKLDivLossFunction", f"{_PQ}; reduction='sum'"),
    _call("kl_div_none", "kl_div::LigerKLDivLossFunction", f"{_PQ}; reduction='none'"),
    _call("tvd", "tvd::LigerTVDLossFunction", _PQ),
    _call("jsd", "jsd::LigerJSDFunction", _PQ),
    _call("ce_tvd", "fused_ce_tvd::LigerFusedCETVDFunction", f"{_PQ}; {_LABELS}"),
    _call(
        "vocab_parallel_ce",
        "vocab_parallel_cross_entropy::LigerVocabParallelCEFunction",
        "x=bf16[T,B,V]; labels=i64[T,B] in 0..V-1; group=None; ignore=-100; smoothing=0.0; formula='pytorch'"
        "; mode='global'",
    ),
    _call(
        "linear_jsd",
        "fused_linear_jsd::LigerFusedLinearJSDFunction",
        f"{_PROJECTED}; y=bf16[T,4096]; u=bf16[V,4096]",
        f"{_WIDE}; 2048 < T <= 4096",
    ),
    _call("linear_kl_div", "fused_linear_kl_div::LigerFusedLinearKLDivFunction", f"{_PROJECTED}; q=bf16[T,V]", _WIDE),
    _call(
        "score_centering",
        "liger_callers.py::score_centering",
        "x=bf16[T,4096]; weight=bf16[V,4096]; ids=i64[T,2] in 0..V-1; advantages=f32[T]; token_logps=f32[T]"
        "; topk_logps=f32[T,1]",  # One top token, since several would have to be distinct in each row.
    ),
    _call(
        "selective_log_softmax",
        "grpo_loss::fused_selective_log_softmax",
        "logits=bf16[B,T+1,V]; input_ids=i64[B,T] in 0..V-1",
    ),
    _call("grpo", "liger_callers.py::grpo", f"{_GRPO}; level='token'", backward=True),
    _call("grpo_sequence", "liger_callers.py::grpo", f"{_GRPO}; level='sequence'", backward=True),
    # These put the batch sizes in a tensor, which pins them to one value for each trace.
    _call("mask_forward", "multi_token_attention::_mask_inf_forward", "scores=bf16[8,32,T,T]"),
    _call("mask_backward", "multi_token_attention::_mask_inf_backward", "grad=bf16[8,32,T,T]"),
    _call("mhc_norm_fwd", "mhc::mhc_mm_norm_fwd", f"{_X}; phi=bf16[N,24]; eps=1e-6"),
    _call(
        "mhc_norm_bwd", "mhc::mhc_mm_norm_bwd", f"{_X}; phi=bf16[N,24]; mix=f32[T,24]; invr=f32[T]; grad_mix=f32[T,24]"
    ),
    _call(
        "mhc_sinkhorn_fwd",
        "mhc::mhc_split_sinkhorn_fwd",
        f"{_MIX}; alpha_pre=f32[]; alpha_post=f32[]; alpha_res=f32[]; {_SINKHORN}; pre_eps=0.0; post_mult=2.0",
    ),
    _call("mhc_sinkhorn_bwd", "mhc::mhc_sinkhorn_bwd", f"{_MIX}; alpha_res=f32[]; grad_hres=f32[T,4,4]; {_SINKHORN}"),
    _call(
        "mhc_sinkhorn_bwd_history",
        "mhc::mhc_sinkhorn_bwd",
        f"{_MIX}; alpha_res=f32[]; grad_hres=f32[T,4,4]; {_SINKHORN}; hist=f32[T,20,4,4]",
    ),
    _call("mhc_pre", "mhc::LigerMHCPreFunction", f"{_STREAMS}; h=f32[T,4]"),
    _call("mhc_post", "mhc::LigerMHCPostResFunction", f"{_STREAMS}; f=bf16[T,N]; post=f32[T,4]; res=f32[T,4,4]"),
    _call(
        "neighborhood_attention", "fused_neighborhood_attention::LigerFusedNeighborhoodAttentionFunction", _ATTENTION
    ),
    _call("mlp_inference", "liger_callers.py::mlp_product", f"{_MLP}; store_preact=False", _TMA),
    _call("mlp", "mlp::LigerMLPFunction", f"{_MLP}; down=bf16[4096,N]", _TMA),
    _call(
        "mlp_gate_gradient",
        "liger_callers.py::mlp_gate_gradient",
        "grad=bf16[B,T,4096]; down=bf16[4096,N]; saved=bf16[B,T,3*N]",
        _TMA,
        mutates="saved",
    ),
    _call(
        "mlp_input_gradient",
        "mlp::swiglu_backward_dI",
        "gate_weight=bf16[N,4096]; up_weight=bf16[N,4096]; AGU=bf16[B,T,3*N]",
        _TMA,
    ),
    _call(
        "moe_gather",
        "fused_moe::_token_aggregation",
        "Y=bf16[2*T,N]; topk_weights_flat=bf16[2*T]; s_reverse_scatter_idx=i32[2*T] in 0..2*T-1; T=T; K=2; H=N",
        _UNROLLED,
    ),
    _call(
        "moe",
        "fused_moe::LigerFusedMoEFunction",
        "x=bf16[T,2048]; up=bf16[8,2*N,2048]; down=bf16[8,2048,N]; ids=i32[T,2] in 0..7; weights=bf16[T,2]",
    ),
)
