"""Callers of the Liger operators whose arguments the command line cannot spell."""

import triton
from liger_kernel.ops.fused_linear_score_centering import fused_linear_score_centering_forward
from liger_kernel.ops.grpo_loss import GrpoLossFunction
from liger_kernel.ops.mlp import gemm_swiglu, swiglu_backward_dGU


def grpo(logits, old, ref, ids, advantages, mask, level):
    arguments = 0.9, 0.04, 0.2, 0.2, False, "grpo", None, False, level
    return GrpoLossFunction.apply(logits, old, ref, ids, advantages, mask, *arguments)[0]


def mlp_product(x, gate, up, store_preact):
    return gemm_swiglu(x, gate, up, 1.0, store_preact)[0]


def mlp_gate_gradient(grad, down, saved):
    config = triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "GROUP_SIZE_M": 8})
    swiglu_backward_dGU(grad, down, saved, config, 1.0, 1.0)


def score_centering(x, weight, ids, advantages, token_logps, topk_logps):
    options = True, None, 1.0, 1e-6, True, True, False, 4096
    return fused_linear_score_centering_forward(
        x, weight, ids, advantages, token_logps, topk_logps, None, 1.0, *options
    )
