"""The calls of fla-core 0.6.2. Most are of the host function that makes one launch, forward or backward."""

from __future__ import annotations

from target import Target, domain

_USUAL = {
    "B": "B <= 8",
    "T": "T <= 4096",
    "H": "H <= 32",
    "N": "N <= 8192",
    "C": "C == (T + 63) // 64",  # Chunks.
}

# Keys are 64 wide and values 128, so that a kernel that confuses them is caught.
_SHAPES = {
    "key": "bf16[B,T,H,64]",
    "key32": "f32[B,T,H,64]",
    "value": "bf16[B,T,H,128]",
    "value32": "f32[B,T,H,128]",
    "head": "f32[B,T,H]",
    "scores": "bf16[B,T,H,64]",
    "scores32": "f32[B,T,H,64]",
    "states": "bf16[B,C,H,64,128]",
    "state": "f32[B,H,64,128]",
    "rows": "bf16[T,N]",
    "row": "f32[T]",
    "column": "bf16[N]",
    "sequence": "bf16[B,T,N]",
}
_NAMES = {
    "key": "q k w p a b qg kg ag bg dw r kk",
    "key32": "gk gi ge dq dk",
    "value": "v u o do dv du v_new",
    "head": "g beta",
    "scores": "A A_qk A_qb A_ak",
    "scores32": "dA",
    "states": "h dh",
    "state": "h0 dht initial_state",
    "rows": "x y dy",
    "row": "mean rstd",
    "column": "weight bias",
}
_BY_NAME = {name: _SHAPES[shape] for shape, names in _NAMES.items() for name in names.split()} | {
    "scale": "0.125",
    "eps": "1e-6",
    "chunk_size": "64",
    "cu_seqlens": "None",
    "output_final_state": "True",
    "target": "i64[T] in 0..N-1",
}


def _argument(word: str) -> str:
    """`k` has the usual shape of that name, `g=key32` a named shape, and anything else is an `--arg`."""
    name, _, value = word.partition("=")
    return f"{name}={_SHAPES.get(value, value) if value else _BY_NAME[name]}"


def _call(function: str, args: str, where: str = "", mutates: str = "", case: str = "") -> Target:
    """A function that ends in `+` is followed by its backward pass."""
    backward, function = function.endswith("+"), function.removesuffix("+")
    module, _, attribute = function.partition("::")
    name = f"fla/{module.partition('.')[2]}.{attribute.removesuffix('.apply')}{case and '.'}{case}"
    given = tuple(map(_argument, args.split()))
    return Target(name, f"fla.{function}", given, domain(given, _USUAL, where), tuple(mutates.split()), backward)


_ACTIVATIONS = "modules.activations.ops::"
_CONV = "x=sequence weight=bf16[N,4] bias"
_DPLR, _IPLR = "ops.generalized_delta_rule.dplr.", "ops.generalized_delta_rule.iplr."
# In f16, since Triton's interpreter multiplies bf16 matrices as integers and could confirm no fault.
_HEADS_FIRST = "q=f16[B,H,T,16] k=f16[B,H,T,16] v=f16[B,H,T,64] scale"
_MIXES = " ".join(f"x{name}=bf16[1,1,N]" for name in "rwkvag")
_RWKV4 = "w=f32[N] u=f32[N] k=f32[B,T,N] v=f32[B,T,N] state=f32[B,3,1,N]"
_CORRECTION = "o=bf16[B,T,H*64] r k r_k=bf16[H,64] v=key g=bf16[B,T,H*64]"

_MODULES = (
    *(_call(f"{_ACTIVATIONS}{name}_fwd", "x") for name in ("sigmoid", "elu_p1", "logsigmoid", "swish")),
    *(_call(f"{_ACTIVATIONS}{name}_bwd", "x dy") for name in ("sigmoid", "elu_p1", "logsigmoid", "swish")),
    *(_call(f"{_ACTIVATIONS}{name}_fwd", "x y") for name in ("swiglu", "sigmoidglu", "powglu")),
    *(_call(f"{_ACTIVATIONS}{name}_fwdbwd", "x y g=rows") for name in ("swiglu", "sigmoidglu", "powglu")),
    _call("modules.norm.l2norm::l2norm_fwd", "x"),
    _call("modules.norm.l2norm::l2norm_bwd", "y rstd dy"),
    _call("modules.norm.layernorm::layer_norm_fwd", "x weight bias"),
    _call("modules.norm.layernorm::layer_norm_bwd", "dy x weight bias mean rstd"),
    _call("modules.norm.fused_norm_gate::layer_norm_gated_fwd", "x g=rows weight bias"),
    _call("modules.norm.fused_norm_gate::layer_norm_gated_bwd", "dy x g=rows weight bias mean rstd"),
    _call("modules.norm.layernorm_gated::layer_norm_fwd", "x weight bias eps z=rows"),
    _call("modules.norm.layernorm_gated::layer_norm_bwd", "dy x weight bias eps mean rstd z=rows"),
    _call("modules.norm.layernorm_quant::layer_norm_quant_fwd", "x weight bias eps"),
    _call("modules.norm.layernorm_quant::layer_norm_quant_bwd", "dy x weight bias mean rstd"),
    _call("modules.fused_cross_entropy.ops::cross_entropy_fwd", "logits=rows target"),
    _call("modules.fused_cross_entropy.ops::cross_entropy_bwd", "logits=rows target lse=row dloss=row"),
    _call("modules.fused_linear_cross_entropy.ops::logsumexp_fwd", "x"),
    _call("modules.rotary.ops::rotary_embedding_fwdbwd", "x=value cos=bf16[T,64] sin=bf16[T,64]"),
    _call("modules.token_shift.ops::token_shift_fwd", "x=sequence"),
    _call("modules.token_shift.ops::token_shift_bwd", "dy=sequence"),
    _call("modules.causal_conv1d.ops::causal_conv1d_fwd", f"{_CONV} residual=None"),
    _call("modules.causal_conv1d.ops::causal_conv1d_bwd", f"{_CONV} dy=sequence dht=None"),
    _call("modules.causal_conv1d.ops::causal_conv1d_update_states", "x=sequence state_len=4"),
    _call("modules.causal_conv1d.ops::causal_conv1d_update", "x cache=bf16[T,N,4] weight=bf16[N,4]", mutates="cache"),
)

_UTILITIES = (
    _call("ops.utils.cumsum::chunk_local_cumsum_scalar", "g chunk_size"),
    _call("ops.utils.cumsum::chunk_local_cumsum_vector", "g=key32 chunk_size"),
    _call("ops.utils.cumsum::chunk_global_cumsum_scalar", "s=head"),
    _call("ops.utils.cumsum::chunk_global_cumsum_vector", "s=key32"),
    _call("ops.utils.logsumexp::logsumexp_fwd", "x"),
    _call("ops.utils.softmax::softmax_fwd", "x"),
    _call("ops.utils.softmax::softmax_bwd", "p=rows dp=rows"),
    _call("ops.utils.pooling::mean_pooling_fwd", "x=key chunk_size"),
    _call("ops.utils.pooling::mean_pooling_bwd", "do=bf16[B,C,H,64] batch_size=B seq_len=T chunk_size"),
    _call("ops.utils.matmul::matmul", "a=rows b=bf16[N,4096]"),
    _call("ops.utils.solve_tril::solve_tril", "A=f32[B,T,H,16]"),
    _call("ops.utils.sinkhorn.ops::sinkhorn_fwd", "logits=f32[T,4,4] num_iters=20"),
    _call("ops.utils.sinkhorn.ops::sinkhorn_bwd", "logits=f32[T,4,4] dout=f32[T,4,4] num_iters=20"),
    _call("ops.common.gate::fused_beta_sigmoid_fwd", "x=head"),
    _call("ops.common.gate::fused_beta_sigmoid_bwd", "x=head dy=head"),
    _call("ops.gated_delta_rule.gate::gdn_gate_fwd", "g A_log=f32[H] dt_bias=f32[H]"),
    _call("ops.gated_delta_rule.gate::gdn_gate_bwd", "g A_log=f32[H] dt_bias=f32[H] dyg=head"),
    _call("ops.kda.gate::kda_gate_fwd", "g=key A_log=f32[H] dt_bias=f32[H*64]"),
    _call("ops.kda.gate::kda_gate_bwd", "g=key A_log=f32[H] dt_bias=f32[H*64] dyg=key32"),
    _call("ops.comba.utils::chunk_comba_cumsum_scalar_fwd", "g chunk_size"),
    _call("ops.comba.utils::chunk_comba_cumsum_scalar_bwd", "dg0=head chunk_size"),
    _call("ops.rwkv6.chunk::chunk_rwkv6_fwd_cumsum", "g=key32 chunk_size"),
    _call("ops.rwkv7.channel_mixing::rwkv_mix_fwd", "x=sequence x_prev=bf16[B,N] x_k=column"),
    _call("ops.rwkv7.channel_mixing::rwkv_relu_and_square_fwd", "x inplace=False"),
    _call("ops.rwkv7.fused_addcmul::fused_addcmul_fwd", f"x=sequence delta=sequence {_MIXES}"),
    _call("ops.rwkv7.fused_k_update::k_update_fwd", "k=sequence a=sequence ka=column"),
    _call("ops.rwkv7.gate_output_correction::gate_output_correction_fwd", _CORRECTION),
    _call("ops.rwkv7.gate_output_correction::gate_output_correction_bwd", f"{_CORRECTION} dy=bf16[B,T,H*64]"),
)

_RECURRENT = (
    _call("ops.common.fused_recurrent::fused_recurrent_fwd", "q k v g scale initial_state output_final_state"),
    _call("ops.common.fused_recurrent::fused_recurrent_bwd", "q k v gk do dht scale initial_state"),
    _call("ops.delta_rule.fused_recurrent::fused_recurrent_delta_rule_fwd", "q k v beta scale initial_state"),
    _call("ops.delta_rule.fused_recurrent::fused_recurrent_delta_rule_bwd", "q k v beta dht do scale initial_state"),
    _call("ops.gated_delta_rule.fused_recurrent::fused_recurrent_gated_delta_rule_fwd", "q k v g beta scale"),
    _call("ops.comba.fused_recurrent::fused_recurrent_comba_fwd", "q k v p g beta scale initial_state"),
    _call("ops.kda.fused_recurrent::fused_recurrent_kda_fwd", "q k v g=key32 beta scale inplace_final_state=False"),
    _call("ops.hgrn.fused_recurrent::fused_recurrent_hgrn_fwd", "x=sequence g=sequence"),
    _call("ops.hgrn.fused_recurrent::fused_recurrent_hgrn_bwd", "g=sequence o=sequence do=sequence"),
    _call("ops.rwkv4.fused_recurrent::fused_recurrent_rwkv4_forward", _RWKV4),
    _call("ops.rwkv6.fused_recurrent::fused_recurrent_rwkv6_fwd", "q k v w u=bf16[H,64] scale"),
    _call("ops.rwkv7.fused_recurrent::fused_recurrent_rwkv7_fwd", "r w k v kk a scale"),
    _call(f"{_DPLR}fused_recurrent::fused_recurrent_dplr_delta_rule_fwd", "q k v a b gk scale"),
)

_CHUNKED = (
    _call("ops.common.chunk_h::chunk_fwd_h", "k v g h0 output_final_state"),
    _call("ops.common.chunk_h::chunk_bwd_dh", "q k v do h0 dht scale g"),
    _call("ops.common.chunk_o::chunk_fwd_o", "q k v h g scale"),
    _call("ops.common.chunk_o::chunk_bwd_dv", "q k do dh g scale"),
    _call("ops.common.chunk_o::chunk_bwd_dv_local", "q k do g scale"),
    _call("ops.common.chunk_o::chunk_bwd_dqkwg", "q k v do h dh scale"),
    _call("ops.common.chunk_delta_h::chunk_gated_delta_rule_fwd_h", "k w u g initial_state output_final_state"),
    _call("ops.common.chunk_delta_h::chunk_gated_delta_rule_bwd_dhu", "q k w do dv g h0 dht scale"),
    _call("ops.common.chunk_scaled_dot_kkt::chunk_scaled_dot_kkt_fwd", "k g beta"),
    _call("ops.common.fused_chunk::fused_chunk_fwd", "q k v g scale"),
    _call("ops.common.fused_chunk::fused_chunk_bwd", "q k v g g_gamma=None do scale initial_state dht"),
    _call("ops.delta_rule.wy_fast::recompute_w_u_fwd", "k v beta A cu_seqlens"),
    _call("ops.delta_rule.wy_fast::prepare_wy_repr_bwd", "k v beta A dw du cu_seqlens"),
    _call("ops.gated_delta_rule.chunk_fwd_wy::chunk_gated_delta_rule_fwd_wy", "k v beta A g"),
    _call("ops.gated_delta_rule.chunk_bwd_wy::chunk_gated_delta_rule_bwd_wy", "k v beta A dw du g"),
    _call("ops.comba.wy_fast::chunk_scaled_dot_comba_pkt_fwd", "k p beta g0=head g"),
    _call("ops.comba.wy_fast::recompute_w_u_fwd", "k v beta g_cumsum=head A cu_seqlens"),
    _call("ops.gla.chunk::chunk_gla_fwd_o_gk", "q v g=key32 A h scale"),
    _call("ops.gla.chunk::chunk_gla_bwd_dA", "v do scale"),
    _call("ops.gla.chunk::chunk_gla_bwd_dv", "k g=key32 A do dh"),
    _call("ops.gla.chunk::chunk_gla_bwd_dqk_intra", "q k g=key32 dA"),
    _call("ops.gla.chunk::chunk_gla_bwd_dqkg", "q k v h g=key32 do dh dq dk scale"),
    _call("ops.kda.chunk_bwd_o::chunk_kda_bwd_dAv", "q k v do A scale"),
    _call("ops.kda.chunk_fwd_wy::chunk_kda_fwd_wy", "k v beta A gk"),
    _call("ops.rwkv6.chunk::chunk_rwkv6_bwd_dh", "q k v gi ge do h0 dht scale"),
    _call("ops.rwkv6.chunk::chunk_rwkv6_bwd_dqk_intra", "q k gi ge dA"),
    _call(f"{_DPLR}chunk_h_fwd::chunk_dplr_fwd_h", "kg v w u bg gk"),
    _call(f"{_DPLR}chunk_o_fwd::chunk_dplr_fwd_o", "qg v v_new A_qk A_qb h"),
    _call(f"{_DPLR}chunk_o_bwd::chunk_dplr_bwd_dv", "A_qk kg do dh"),
    _call(f"{_DPLR}chunk_o_bwd::chunk_dplr_bwd_dAu", "v v_new do A_qb scale"),
    _call(f"{_DPLR}wy_fast_fwd::wu_fwd", "ag v A_ak A_ab_inv=scores cu_seqlens chunk_size"),
    _call(f"{_IPLR}chunk::chunk_generalized_iplr_delta_rule_fwd_h", "k v w u b"),
    _call(f"{_IPLR}chunk::chunk_generalized_iplr_delta_rule_fwd_o", "q k v v_new b h scale"),
    _call("ops.attn.parallel::parallel_attn_fwd", "q k v g_cumsum=None sink_bias=None scale"),
    _call("ops.attn.parallel::parallel_attn_bwd_preprocess", "o do"),
    _call("ops.simple_gla.parallel::parallel_simple_gla_fwd", "q k v g=None scale"),
    _call("ops.rebased.parallel::ParallelBasedFunction.apply+", _HEADS_FIRST),
)

TARGETS = (*_MODULES, *_UTILITIES, *_RECURRENT, *_CHUNKED)
