"""Triton's tutorials, from triton-lang/triton-cpu at 910ba2e."""

import torch
import torch.nn.functional as F
from calls import Call
from sources import Library

_take = Library("triton/python/tutorials").take
_softmax = _take("02-fused-softmax", "softmax")
_matmul = _take("03-matrix-multiplication", "matmul")
_dropout = _take("04-low-memory-dropout", "dropout", "seeded_dropout")
_layer_norm = _take("05-layer-norm", "LayerNorm")
_attention = _take("06-fused-attention", "attention")
_grouped = _take("08-grouped-gemm", "group_gemm_fn")
_persistent = _take("09-persistent-matmul", "matmul_persistent")


def softmax(x):
    return _softmax.softmax(x)


def softmax_reference(x):
    return x.softmax(1)


def matmul(a, b):
    return _matmul.matmul(a, b)


def persistent(a, b):
    return _persistent.matmul_persistent(a, b)


def matmul_reference(a, b):
    return a @ b


def dropout(x, x_keep, p):
    return _dropout.dropout(x, x_keep, p)


def dropout_reference(x, x_keep, p):
    return torch.where(x_keep != 0, x / (1 - p), 0)


def seeded_dropout(x, p, seed):
    return _dropout.seeded_dropout(x, p, seed)


def layer_norm(x, weight, bias):
    return _layer_norm.LayerNorm.apply(x, weight.shape, weight, bias, 1e-5)


def layer_norm_reference(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, 1e-5)


def layer_norm_summed(x, weight, bias):
    return layer_norm(x, weight, bias).sum()


def attention(q, k, v, causal):
    return _attention.attention(q, k, v, causal, 0.125, False)  # With no warp specialisation, as its test has it.


def attention_reference(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.125)


def grouped(a0, b0, a1, b1):
    return _grouped.group_gemm_fn([a0, a1], [b0, b1])


def grouped_reference(a0, b0, a1, b1):
    return a0 @ b0, a1 @ b1


_ROWS, _SMALL = "M <= 65536; N <= 16384", {"M": 300, "N": 781, "K": 200}
_PRODUCT = "M <= 16384; N <= 16384; K <= 16384"
_NORM = layer_norm, layer_norm_reference, "x=f16[M,N]; weight=f16[N]; bias=f16[N]", _ROWS, _SMALL
_HEADS = "q=f16[Z,H,N,64]; k=f16[Z,H,N,64]; v=f16[Z,H,N,64]; causal=True"
_LENGTHS = "Z <= 4; H <= 48; N <= 16384; N % 128 == 0"
_ATTENTION = attention, attention_reference, _HEADS, _LENGTHS, {"Z": 2, "H": 3, "N": 384}
_BOUNDED = attention, attention_reference, _HEADS.replace("64]", "64] in -16..16"), *_ATTENTION[3:]
_RAGGED = attention, None, _HEADS.replace("True", "False")
_GROUPS = "a0=f16[128*M,128*K]; b0=f16[128*K,128*N]; a1=f16[256,256]; b1=f16[256,256]"

CALLS = (
    Call("tut_softmax", softmax, softmax_reference, "x=f32[M,N]", _ROWS, _SMALL),
    Call("tut_matmul", matmul, matmul_reference, "a=f16[M,K]; b=f16[K,N]", _PRODUCT, _SMALL),
    Call("tut_dropout", dropout, dropout_reference, "x=f32[N]; x_keep=i32[N]; p=0.5", "N <= 2**30", _SMALL),
    Call("tut_seeded_dropout", seeded_dropout, None, "x=f32[N]; p=0.5; seed=123", "N <= 2**30", _SMALL),
    Call("tut_ln_fwd", *_NORM),
    Call("tut_ln_bwd", *_NORM, backward=True),
    Call("tut_attn_fwd", *_ATTENTION),
    Call("tut_attn_bwd", *_ATTENTION, backward=True),
    Call("tut_grouped_gemm", grouped, grouped_reference, _GROUPS, "M <= 8; N <= 8; K <= 8", {"M": 3, "N": 2, "K": 4}),
    Call("tut_persistent", persistent, matmul_reference, "a=f16[M,K]; b=f16[K,N]:transposed", _PRODUCT, _SMALL),
    Call("tut_attn_bounded", *_BOUNDED, set="wider"),
    Call("tut_attn_ragged", *_RAGGED, "Z <= 4; H <= 48; 128 <= N <= 16384", {"Z": 1, "H": 2, "N": 200}, set="wider"),
    Call("tut_ln_summed", layer_norm_summed, None, *_NORM[2:], backward=True, set="wider"),
)
