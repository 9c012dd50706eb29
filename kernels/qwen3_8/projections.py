"""The projections of Qwen3.8-27B: y = x @ w.T."""

import triton
import triton.language as tl

import formalera

MODEL = "Qwen/Qwen3.8-27B@1.0:"


@triton.jit
def _matmul(X, W, Y, T, N: tl.constexpr, K: tl.constexpr, BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Eight neighbouring tiles of tokens run together, so that they share each tile of w in the L2 cache.
    first = (tl.program_id(1) * 8 + tl.program_id(0) % 8) * BT
    if first < T:
        t = (first + tl.arange(0, BT)[:, None]).to(tl.int64)  # T * 17408 passes 2^31.
        n, k = tl.program_id(0) // 8 * BN + tl.arange(0, BN)[None, :], tl.arange(0, BK)
        xs, ws = X + t * K + k[None, :], W + n * K + k[:, None]
        y = tl.zeros([BT, BN], tl.float32)
        for _ in range(K // BK):
            y = tl.dot(tl.load(xs, t < T, 0.0), tl.load(ws), y)
            xs, ws = xs + BK, ws + BK
        tl.store(Y + t * N + n, y, t < T)


@formalera.implements(MODEL + "layers[*].attn.q_proj")
@formalera.implements(MODEL + "layers[*].deltanet.qkv_proj")
@formalera.implements(MODEL + "layers[*].deltanet.a_proj")
@formalera.implements(MODEL + "layers[*].deltanet.b_proj")
@formalera.implements(MODEL + "layers[*].mlp.gate_proj")
@formalera.implements(MODEL + "layers[*].mlp.up_proj")
@formalera.implements(MODEL + "layers[*].mlp.down_proj")
@formalera.implements(MODEL + "lm_head")
def linear(x, w):
    T, (N, K) = x.shape[0], w.shape
    y = x.new_empty(T, N)
    if T <= 16:  # Reading w is all the work, so narrow tiles spread it over every multiprocessor.
        tile, options = (16, 16, 256), {"num_warps": 4, "num_stages": 4}
    elif N % 256:
        tile, options = (64, 16, 128), {"num_warps": 4, "num_stages": 4}
    else:
        tile, options = (128, 256, 64), {"num_warps": 8, "num_stages": 3}
    _matmul[(8 * (N // tile[1]), triton.cdiv(T, 8 * tile[0]))](x, w, y, T, N, K, *tile, **options)
    return y


@formalera.implements(MODEL + "layers[*].attn.k_proj")
@formalera.implements(MODEL + "layers[*].attn.v_proj")
def to_attention_heads(x, w):
    return linear(x, w).view(x.shape[0], 4, 256)


@formalera.implements(MODEL + "layers[*].deltanet.z_proj")
def to_value_heads(x, w):
    return linear(x, w).view(x.shape[0], 48, 128)


@formalera.implements(MODEL + "layers[*].attn.o_proj")
@formalera.implements(MODEL + "layers[*].deltanet.out_proj")
def from_heads(x, w):
    return linear(x.flatten(1), w)
