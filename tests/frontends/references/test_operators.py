"""Each rule, and the views, writes, loops and gradients around them, against torch."""

import ast

import pytest
import torch
import torch.nn.functional as F
from beside_torch import check, lowered

from formalera.engine.ir.errors import Unsupported

ARGS = {
    "x": "f32[M,N]",
    "y": "f32[M,N]",
    "h": "f16[M,N]",
    "p": "f32[M,N] in 0.1..3",
    "v": "f32[N]",
    "u": "f32[N] in 0.1..3",
    "b": "f32[M,N,4]",
    "s": "f32[]",
    "i": "i32[M,N]",
    "ids": "i64[M] in 0..N-1",
    "rows": "i64[K] in 0..M-1",
    "signed": "i64[K] in -M..M-1",
    "cols": "i64[M,K] in 0..N-1",
    "slots": "i64[M] in 0..M-1 distinct",
    "z": "f32[K,N]",
    "mask": "bool[M,N]",
    "line": "f32[M,4,N+8]",
    "image": "f32[M,4,N+6,K+7]",
    "cube": "f32[1,4,N+4,5,6]",
    "c": "f32[4]",
    "d": "f32[4] in 0.1..3",
    "w1": "f32[4,2,3]",
    "w2": "f32[4,2,3,2]",
    "w3": "f32[4,2,2,3,2]",
    "q": "f32[2,4,M,8]",
    "k": "f32[2,2,N,8]",
}
POINTS = {"M": 1, "N": 1, "K": 1}, {"M": 3, "N": 5, "K": 2}
MODULE = {"torch": torch, "F": F, "inf": float("inf")}

FORWARD = """
x + 2 * y - v, torch.add(x, y, alpha=3), 1 - x, x / p, -x, x.abs(), x**2, p**-0.5, p ** (1 / 3), 2**x, x.square()
h * 2.5, h + s, h + v, i + 1.5, i * 3 - i, i // 4, i % 4, torch.fmod(i, 4), i / 2, i.abs(), i**2, mask * x, mask + mask
torch.div(i, 4, rounding_mode="trunc"), x // 0.75, x % 0.75, x.floor(), x.ceil()
x.round(), x.trunc(), x.sign(), x.int()
x < y, x >= 0, i == 3, i != 3, i <= x, ~mask, mask & (x > 0), mask ^ (x > 0)
mask.logical_or(i), i & 3, i | 5, x.isnan()
torch.where(mask, x, 0), x.masked_fill(mask, -inf).isinf(), x.clamp(-0.5, 0.5), i.clamp(min=0), torch.min(x, y)
x.exp(), x.exp2(), x.expm1(), p.log(), p.log2(), p.log10(), p.log1p(), p.sqrt(), p.rsqrt(), p.reciprocal(), i.sin()
x.tanh(), x.erf(), x.erfc(), x.cos(), x.sinh(), x.cosh(), (x / 4).tan(), torch.logaddexp(x, y), torch.xlogy(x, p)
F.relu(x), F.relu6(4 * x), F.leaky_relu(x, 0.2), F.elu(x, 2), F.selu(x), F.celu(x, 2), F.silu(x), F.mish(x), x.sigmoid()
F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.softsign(x), F.hardtanh(x), F.hardswish(4 * x)
F.hardsigmoid(4 * x), F.logsigmoid(x), F.threshold(x, 0.5, 7), F.prelu(line, c), F.dropout(x, 0.5, training=False)
x.lerp(y, 0.3), x.addcmul(y, v, value=2), x.addcdiv(y, p), F.tanhshrink(x), F.glu(b), x.type_as(h), x.to(torch.float64)
*x.sort(), *x.sort(0, descending=True), x.argsort(), *i.sort(stable=True), *i.sort(dim=0, descending=True, stable=True)
*x.topk(1), *x.topk(1, 0, largest=False), *b.topk(2, -1), i.sort().values, x.msort(), b.topk(2, sorted=False)[0].sum(-1)
x.t(), x.T, b.mT, b.permute(2, 0, 1), b.movedim(0, 2), x[None, :, None], x[:, None].squeeze(1), v.expand(3, -1), x[-1]
b.flatten(), b.flatten(1), b.view(-1, 2, 2), b.transpose(0, 1).reshape(-1, 4)
b.unflatten(2, (2, -1)), x.reshape(y.T.shape)
line[..., 1:-2:3], line.narrow(2, -3, 2), *b.chunk(2, -1), *b.split([1, 3], 2)
*b.unbind(2), line.unfold(2, 3, 2), x[:2]
(x @ x.T).diagonal(), torch.diag(v), torch.diag_embed(x), x.tril(), x.triu(1), x.flip(0, 1), x.roll(2, 1), x.roll(1)
torch.cat([x, z, h]), torch.stack([x, y], -1), x.repeat(2, 1, 3), x.repeat_interleave(3, 0), torch.outer(v, u)
F.pad(x, (1, 2, 3, 0), value=5), F.pad(line, (2, -1))
*(F.pad(line, (2, 3), m) for m in ("reflect", "replicate", "circular"))
torch.arange(len(v)) * v, torch.arange(len(v), 0, -2), torch.eye(len(v)), x.new_ones(2), torch.full_like(i, 7)
v * torch.tensor(2.0), c * torch.tensor([1.0, 2, 3, 4], device=c.device), torch.zeros(len(v), dtype=torch.bool)
x[rows], x[signed, 0], x[:, ids], b[rows, :, rows % 4], x.gather(1, cols)
x.index_select(0, rows), F.embedding(cols, b[0])
x.index_add(0, rows, z, alpha=2), x.index_copy(0, slots, y), x.scatter(1, cols, 3.0)
x.scatter_add(1, cols, cols.float())
x.index_put((rows,), z, accumulate=True), x.index_put((mask,), s), F.one_hot(ids % 3, 3), x.scatter(1, ids[:, None], y)
x.sum(), b.sum((0, 2), keepdim=True), i.sum(1), mask.sum(0), h.sum(0, dtype=torch.float32), b.mean(1), x.prod(1)
*x.max(1), *x.min(0, keepdim=True), x.max(), b.amin((0, 1)), x.argmax(), i.argmin(1), i.amax(0), mask.any(1), mask.all()
x.cumsum(1), i.cumsum(0), x.cumprod(1), x.logcumsumexp(0), x.logsumexp(1), x.softmax(0), h.log_softmax(1, torch.float32)
*x.round().cummax(1), *x.cummin(0)
b.var(2), b.std((1, 2), correction=0), *torch.var_mean(b, 2, unbiased=False), x.norm(), x.norm(1, 1), F.normalize(x)
torch.linalg.vector_norm(x, inf, 0), torch.norm(x, p="fro"), F.cosine_similarity(x, y), F.pairwise_distance(x, y)
x @ z.T, x @ v, v @ u, v @ b, b.mT @ z.T, F.linear(x, z, z[:, 0]), torch.addmm(z[:, 0], x, z.T, beta=2, alpha=3)
torch.einsum("mnc,kn->kcm", b, z), torch.einsum("...n,...n", x, v), torch.einsum("ii", x @ y.T), torch.bmm(b, b.mT)
F.scaled_dot_product_attention(q, q, q, is_causal=True), F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)
F.scaled_dot_product_attention(q[:, :2], k, k, x, scale=0.3)
F.conv1d(line, w1, c, 2, 1, 2, 2), F.conv1d(line[0], w1, groups=2), F.conv2d(image, w2, None, 1, "same", 1, 2)
F.conv2d(image, w2, c, (2, 3), (1, 0), (1, 2), 2), F.conv3d(cube, w3, padding=1, groups=2)
F.conv_transpose1d(line, w1, c, 3, 2, 1, 2, 2)
F.conv_transpose2d(image, w2, None, (2, 1), 1), F.conv_transpose3d(cube, w3)
F.max_pool1d(line, 3, 2, 1, 2), F.max_pool2d(image, (2, 3), ceil_mode=True), F.max_pool3d(cube, 2, 1)
F.avg_pool1d(line, 3, 2, 1), F.avg_pool2d(image, 3, 2, 1, True, False)
F.avg_pool2d(image, 3, 2, 1, True), F.avg_pool3d(cube, 2)
*F.max_pool2d(image, 3, 2, 1, return_indices=True), torch._safe_softmax(x.masked_fill(mask, -inf), 1)
F.adaptive_avg_pool1d(line, 3), F.adaptive_avg_pool2d(image, (1, 1)), F.adaptive_avg_pool3d(cube, (2, None, 4))
F.layer_norm(b, b.shape[1:]), F.layer_norm(b, (4,), c, d), F.rms_norm(b, (4,), c), F.group_norm(image, 2, c, d)
F.batch_norm(line, None, None, c, d, True), F.batch_norm(image, c, d, d, c), F.instance_norm(line, weight=c, bias=d)
F.cross_entropy(x, ids), F.cross_entropy(x, ids, u, reduction="sum", label_smoothing=0.1), F.cross_entropy(x, p)
F.nll_loss(x, ids, ignore_index=0, reduction="none"), F.nll_loss(x, ids, u), F.kl_div(x, p, reduction="batchmean")
F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y, beta=0.5), F.huber_loss(x, y, delta=2.0, reduction="none")
F.triplet_margin_loss(x, y, p), F.binary_cross_entropy_with_logits(x, p)
F.kl_div(x, y, reduction="sum", log_target=True)
"""
BACKWARD = """
x * v + y, F.silu(x) * y, F.gelu(x), F.gelu(x, approximate="tanh"), x.relu() ** 2, x.tanh(), torch.maximum(x, y)
x.softmax(-1), x.log_softmax(-1), x.logsumexp(0), x.cumsum(1), x.amax(1), x.mean(0)
x * (x.pow(2).mean(-1, keepdim=True) + 1e-2).rsqrt() * v, F.rms_norm(b, (4,), c)
F.layer_norm(b, (4,), c, d), F.group_norm(line, 2, c, d)
x @ z.T, F.linear(x, z)
F.cross_entropy(x, ids), F.embedding(rows, x), x.gather(1, cols)
torch.cat([b[..., 2:], -b[..., :2]], -1), b[..., 0], b.flatten(1), F.leaky_relu(x), x.abs()
F.max_pool2d(image, 3, 2, 1), F.batch_norm(line, None, None, c, d, True)
F.max_pool2d(image[0], 2, ceil_mode=True), F.max_pool3d(cube, 2)
F.scaled_dot_product_attention(q, q, q, is_causal=True)
F.scaled_dot_product_attention(q, k, k, scale=0.3, enable_gqa=True)
q @ q.mT, b @ c, F.linear(b, w1[:, 0].T)
F.conv1d(line, w1, c, 2, 1, 2, 2), F.conv_transpose1d(line, w1, c, 3, 2, 1, 2, 2)
"""


def function_of(expression):
    used = {node.id for node in ast.walk(ast.parse(f"[{expression}]")) if isinstance(node, ast.Name)}
    names = [name for name in ARGS if name in used]
    return eval(f"lambda {', '.join(names)}: [{expression}]", dict(MODULE)), [f"{n}={ARGS[n]}" for n in names]


@pytest.mark.parametrize("expression", FORWARD.strip().splitlines(), ids=lambda text: text[:24])
def test_forward(expression):
    check(*function_of(expression), (), *POINTS)


@pytest.mark.parametrize("expression", BACKWARD.strip().splitlines(), ids=lambda text: text[:24])
def test_backward(expression):
    check(*function_of(expression), (), *POINTS, backward=True)


def through_views(x, y):
    out = torch.empty(*x.shape, 2)
    first = out[..., 0]
    out[..., 0], out[..., 1] = x, y
    out.view(-1)[1::2].mul_(3)
    out[0] += 1
    out[out > 2] = 0
    torch.add(first, 1, out=first)
    return out, first.clone().t_().unsqueeze_(0)


def recurrence(x, v):
    h, states = v, [v]
    for t in range(len(x)):
        h = torch.tanh(h * x[t] + t)
        states.append(h * 2)
    return torch.stack(states, 1), h


def mixing(x, v):
    state, out = torch.zeros(len(v), len(v)), torch.empty_like(x)
    for t in range(len(x) - 1, -1, -1):
        state += torch.outer(x[t], v) - 0.1 * state.T
        out[t] = state @ v
    return out


def coupled(x, v):
    a, b, seen = v, -v, []
    for t in range(0, len(x), 2):
        a, b = a * b.sigmoid() + x[t], b - a
        seen.append(a)
    return torch.cat(seen), b


def nested(x, v):
    total = x.new_zeros(())
    for m in range(len(x)):
        for n in range(len(v)):
            total = total * 0.5 + x[m, n] * v[n]
    return total


def from_its_own_past(x, v):
    out = x.clone()
    for t in range(1, len(x)):
        out[t] = out[t - 1] * v + x[t]
    return out


def with_a_special_pass(x, v):
    h = v
    for t in range(len(x)):
        h = h * 2 if t == 1 else h + x[t]
    return h


def reversing_its_list(x, v):
    states = []
    for t in range(len(x)):
        states.append(x[t] * v)
    return torch.stack(states[::-1])


def with_a_python_counter(x, v):
    h, scale = v, 1.0
    for t in range(len(x)):
        scale *= 0.5
        h = h + scale * x[t]
    return h


def using_the_counter_after(x, v):
    for t in range(len(x)):
        v = v + x[t]
    return v * t


def test_writes_through_views():
    check(through_views, ["x=f32[M,N]", "y=f32[M,N]"], (), *POINTS)


@pytest.mark.parametrize("function", [recurrence, mixing, coupled, nested, from_its_own_past])
def test_a_uniform_loop_is_a_scan_for_every_size(function):
    reference = check(function, ["x=f32[M,N]", "v=f32[N]"], (), *POINTS)
    assert "scan" in reference.spec.outputs[0].formula.ops


@pytest.mark.parametrize(
    "function", [with_a_special_pass, reversing_its_list, with_a_python_counter, using_the_counter_after]
)
def test_any_other_loop_is_unrolled(function):
    reference = check(function, ["x=f32[M,N]", "v=f32[N]"], ["M <= 4"], *POINTS)
    assert "scan" not in reference.spec.outputs[0].formula.ops


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("name", "gates"), [("rnn_tanh", 1), ("rnn_relu", 1), ("gru", 3), ("lstm", 4)])
def test_a_recurrent_layer_is_a_scan(name, gates, batch_first):
    def layer(x, h, c, wi, wh, bi, bh):
        weights = [wi, wh, bi, bh] if batch_first else [wi, wh]
        state = (h, c) if name == "lstm" else h
        return getattr(torch, name)(x, state, weights, batch_first, 1, 0.0, False, False, batch_first)

    rows = 3 * gates
    args = ["x=f32[M,N,2]" if batch_first else "x=f32[N,M,2]", "h=f32[1,M,3]", "c=f32[1,M,3]"]
    check(layer, [*args, f"wi=f32[{rows},2]", f"wh=f32[{rows},3]", f"bi=f32[{rows}]", f"bh=f32[{rows}]"], (), *POINTS)


def changing_a_possible_view(x):
    y = x.clone()
    y.t().reshape(-1).zero_()
    return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.digamma(), "digamma is not modelled"),
        (lambda x: x + torch.rand_like(x), "rand_like is not modelled"),
        (lambda x: F.dropout(x), "random"),
        (lambda x: x[x > 0], "depends on data"),
        (lambda x: x * int(x.max()), "`int` of a tensor of floats"),
        (lambda x: x ** x.max().item(), "as a plain number"),
        (lambda x: x * x.stride(0), "`stride`"),
        (lambda x: x.round(decimals=1), "`decimals`"),
        (lambda x: x @ x, "raises RuntimeError"),
        (lambda x: torch.empty_like(x), "never wrote"),
        (lambda x: None, "returns no tensor"),
        (lambda x: x.squeeze(), "depend on the sizes"),
        (changing_a_possible_view, "may or may not be a view"),
    ],
)
def test_what_is_not_modelled_is_refused(function, reason):
    with pytest.raises(Unsupported, match=reason):
        lowered(function, ["x=f32[M,N]"])


def test_a_large_matrix_product_is_evaluated_by_its_factors():
    def reference(x, w):
        return (x @ w.T).square().mean(0)

    check(reference, ["x=f64[M,K]", "w=f64[N,K]"], (), {"M": 500, "N": 300, "K": 400})
