"""Each kernel of `proof_kernels` with its caller and its reference, as it is and with its fault."""

from functools import partial
from typing import NamedTuple

import proof_kernels as kernels
import torch
import triton


class Case(NamedTuple):
    run: object
    reference: object
    args: tuple
    where: tuple
    right: bool


CASES = {}


def case(kernel, caller, reference, args, *where, name="", **constexprs):
    for fault in (False, True):
        run = caller(partial(_launcher, kernel, {"FAULT": fault, **constexprs}))
        CASES[(name or kernel.__name__) + "_faulty" * fault] = Case(run, reference, args, where, not fault)


def _launcher(kernel, constexprs, *grid):
    return partial(kernel[grid or (1,)], **constexprs)


def of_one(dtype=torch.float32, whole=False):
    def caller(launch):
        def run(x):
            out = x.new_empty(x.shape if whole else (), dtype=dtype)
            launch()(x, out, x.shape[0])
            return out

        return run

    return caller


def of_two(whole=False):
    def caller(launch):
        def run(a, x):
            out = x.new_empty(x.shape if whole else ())
            launch()(a, x, out, x.shape[0])
            return out

        return run

    return caller


def pooled(a, x):
    return (a.softmax(0) * x).sum()


def variance(x):
    return ((x - x.mean()) ** 2).mean()


def recurrence(a, x):
    h = torch.zeros_like(x[0])
    out = []
    for t in range(x.shape[0]):
        h = a[t] * h + x[t]
        out.append(h)
    return torch.stack(out)


def decayed(a, x):
    h = torch.zeros_like(x[0])
    out = []
    for t in range(x.shape[0]):
        h = a[t].exp() * h + x[t]
        out.append(h)
    return torch.stack(out)


ONE, TWO, LONG = ("x=f32[N]",), ("a=f32[N]", "x=f32[N]"), "N <= 65536"
for name in ("by_block_maxima", "by_logarithm", "by_lanes", "by_pages", "with_guarded_sum"):
    case(getattr(kernels, f"pool_{name}"), of_two(), pooled, TWO, LONG)
RANGED = ("a=f32[N] in -200..200", "x=f32[N]")
case(kernels.pool_with_stand_in, of_two(), pooled, RANGED, LONG)
case(kernels.block_with_stand_in, of_two(), pooled, RANGED, "N <= 64")
case(kernels.variance_by_tree, of_one(), variance, ONE, "N <= 64")
case(kernels.variance_by_blocks, of_one(), variance, ONE, LONG)
case(kernels.variance_one_by_one, of_one(), variance, ONE, LONG)
case(kernels.variance_from_first, of_one(), variance, ONE, LONG)
case(kernels.count_by_lanes, of_one(torch.int64), lambda x: (x > 0).sum(), ONE, LONG)
case(kernels.halved_positions, of_one(whole=True), lambda x: x[torch.arange(x.shape[0]) // 2], ONE, "N <= 64")
case(kernels.dead_only_over_the_reals, of_one(), lambda x: x.sum(), ONE, LONG)
case(kernels.compensated_sum, of_one(), lambda x: x.sum(), ONE, LONG)
case(kernels.argmin_by_lanes, of_one(torch.int64), lambda x: x.argmin(0), ONE, LONG)
case(kernels.argmax_of_computed, of_one(torch.int64), lambda x: (x * x).argmax(0), ONE, "N <= 64")
case(kernels.argmin_by_blocks, of_one(torch.int64), lambda x: x.argmin(0), ONE, LONG)
case(kernels.running_product, of_one(whole=True), lambda x: x.cumprod(0), ONE, "N <= 64")
case(kernels.product_by_lanes, of_one(), lambda x: x.prod(), ONE, LONG)
case(kernels.recurrence_in_turn, of_two(whole=True), recurrence, TWO, LONG)
# With larger factors, their products overflow where the recurrence does not.
case(kernels.recurrence_by_scans, of_two(whole=True), recurrence, ("a=f32[N] in -1..1", "x=f32[N]"), LONG)
DECAY = kernels.decay_by_chunks, of_two(whole=True), decayed, ("a=f32[N] in -1..0", "x=f32[N]"), LONG
case(*DECAY)
case(*DECAY, name="decay_by_short_chunks", CHUNK=2)


def causal_caller(launch):
    def run(q, k, v):
        out = torch.empty_like(q)
        launch(triton.cdiv(q.shape[1], 64), q.shape[0])(q, k, v, out, q.shape[1], 32**-0.5)
        return out

    return run


def causal(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


case(kernels.two_stage_attention, causal_caller, causal, [f"{n}=f16[Z,T,32]" for n in "qkv"], "Z <= 64", "T <= 8192")


def packed_caller(launch):
    def run(q, k, v, starts):
        out = torch.empty_like(q)
        launch(triton.cdiv(q.shape[0], 16), starts.shape[0] - 1)(q, k, v, starts, out)
        return out

    return run


def packed(q, k, v, starts):
    at = torch.arange(q.shape[0], device=q.device)
    inside = (starts[:-1, None] <= at) & (at < starts[1:, None])
    together = (inside[:, :, None] & inside[:, None, :]).any(0)
    return (q @ k.T).masked_fill(~together, float("-inf")).softmax(1) @ v


PACKED = [*(f"{n}=f32[T,16]" for n in "qkv"), "starts=i32[B+1] offsets 0..T"]
case(kernels.packed_attention, packed_caller, packed, PACKED, "B <= 64", "T <= 8192")


def delta_caller(launch):
    def run(q, k, v, g, beta):
        out = torch.empty_like(v)
        launch(triton.cdiv(v.shape[2], 8), v.shape[0])(q, k, v, g, beta, out, *k.shape[1:], v.shape[2])
        return out

    return run


def delta(q, k, v, g, beta):
    state = q.new_zeros(q.shape[0], k.shape[2], v.shape[2])
    out = []
    for t in range(q.shape[1]):
        state = state * g[:, t, None, None].exp()
        error = v[:, t] - (state * k[:, t, :, None]).sum(1)
        state = state + k[:, t, :, None] * (beta[:, t, None] * error)[:, None, :]
        out.append((state * q[:, t, :, None]).sum(1))
    return torch.stack(out, 1)


DELTA = ["q=f32[B,T,K]", "k=f32[B,T,K]", "v=f32[B,T,V]", "g=f32[B,T]", "beta=f32[B,T]"]
case(kernels.delta_rule, delta_caller, delta, DELTA, "B <= 8", "T <= 4096", "K <= 16", "V <= 128")


def matmul_caller(grid, allocate):
    def caller(launch):
        def run(a, b):
            (m, k), n = a.shape, b.shape[1]
            out = allocate(m, n, device=a.device)
            launch(*grid(triton.cdiv(m, 32), triton.cdiv(n, 32)))(a, b, out, m, n, k)
            return out

        return run

    return caller


MATMUL = (lambda a, b: a @ b, ["a=f32[M,K]", "b=f32[K,N]"], "M <= 8192", "N <= 8192", "K <= 8192")
case(kernels.persistent_matmul, matmul_caller(lambda m, n: (min(132, m * n),), torch.empty), *MATMUL)
case(kernels.split_matmul, matmul_caller(lambda m, n: (m, n, 4), torch.zeros), *MATMUL)


def convolution_caller(launch):
    def run(x, w):
        out = torch.empty_like(x[0])
        launch(triton.cdiv(x.shape[1], 32))(x, w, out, *x.shape)
        return out

    return run


def convolution(x, w):
    return torch.nn.functional.conv1d(x[None], w[None], padding=1)[0, 0].tanh()


case(kernels.unrolled_convolution, convolution_caller, convolution, ["x=f32[C,N]", "w=f32[C,3]"], "C <= 64", LONG)


def pooling_caller(launch):
    def run(x):
        out = x.new_empty(x.shape[0] // 2)
        launch(triton.cdiv(out.shape[0], 32))(x, out, out.shape[0])
        return out

    return run


def pooling(x):
    return torch.nn.functional.max_pool1d(x[None], 3, 2, 1)[0].sigmoid()


case(kernels.unrolled_pooling, pooling_caller, pooling, ["x=f32[2*N]"], LONG)


def layers_caller(depth, launch):
    def run(x, w):
        for _ in range(depth):
            x, below = torch.empty_like(x), x
            launch(triton.cdiv(x.shape[0], 32))(below, w, x, x.shape[0])
        return x

    return run


def layers(depth):
    def reference(x, w):
        for _ in range(depth):
            x = torch.nn.functional.gelu(w @ x, approximate="tanh")
        return x

    return reference


for depth in 2, 4:
    LAYERS = kernels.layer, partial(layers_caller, depth), layers(depth), ["x=f32[N]", "w=f32[N,N]"], "N <= 4096"
    case(*LAYERS, name=f"{depth}_layers")


def averages_caller(launch):
    def run(x, keep):
        launch()(x, keep, out := torch.empty_like(x), x.shape[0])
        return out

    return run


def averages(x, keep):
    fixed, learnt, rows = torch.zeros_like(keep), torch.zeros_like(keep), []
    for t in range(x.shape[0]):
        fixed, learnt = 0.75 * fixed + 0.25 * x[t], keep * learnt + (1 - keep) * x[t]
        rows.append(fixed + learnt)
    return torch.stack(rows)


case(kernels.moving_average, averages_caller, averages, ["x=f32[T,16]", "keep=f32[16]"], "T <= 4096")


def swapped_thrice(x):
    a, b = x, x + 1
    for step in (3, 2, 1):
        a, b = b, (a * b).clamp(min=step)
    return b - a


case(kernels.swapping_steps, of_one(whole=True), swapped_thrice, ("x=f32[N]",), "N <= 64")
case(kernels.rotated_sum, of_one(), lambda x: x.roll(-5).sum(), ("x=f32[N]",), "N <= 1000")
