"""Programs with a reduction or a scan."""

import torch
import torch.nn.functional as F
from catalogue import AFFINE, IMAGES, PAIR, ROWS, SHORT, program


@program(ROWS)
def row_sum(x):
    return x.sum(1)


@program(ROWS)
def column_sum(x):
    return x.sum(0)


@program(ROWS)
def total(x):
    return x.sum()


@program(SHORT)
def short_sum(x):
    return x.sum(1)


@program(ROWS)
def row_mean(x):
    return x.mean(1, keepdim=True)


@program("x=bf16[M,N]")
def half_mean(x):
    return x.mean(1)


@program(ROWS)
def row_max(x):
    return x.amax(1)


@program(ROWS)
def column_min(x):
    return x.amin(0)


@program(SHORT)
def row_range(x):
    return x.amax(1) - x.amin(1)


@program("x=f32[N]")
def largest_magnitude(x):
    return x.abs().max()


@program("x=f32[M,16]")
def row_product(x):
    return x.prod(1)


@program(ROWS)
def row_argmax(x):
    return x.argmax(1)


@program(SHORT)
def short_argmin(x):
    return x.argmin(1)


@program(ROWS)
def any_positive(x):
    return (x > 0).any(1)


@program(ROWS)
def count_positive(x):
    return (x > 0).sum(1)


@program("x=f32[N]; y=f32[N]")
def dot(x, y):
    return (x * y).sum()


@program("x=f32[M,N]; v=f32[N]")
def matrix_vector(x, v):
    return (x * v).sum(1)


@program("a=f32[M,32]; b=f32[32,C]")
def small_matmul(a, b):
    return (a[:, :, None] * b).sum(1)


@program("a=f32[M,64]; b=f32[C,64]")
def distances(a, b):
    return (a[:, None] - b).square().sum(-1)


@program("x=f32[B,M,C]; mask=bool[B,M]")
def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / x.shape[1]


@program("x=f32[M,M]")
def triangle_sum(x):
    return x.tril().sum(1)


@program(IMAGES)
def global_pool(x):
    return x.mean((2, 3))


@program(IMAGES)
def bias_gradient(x):
    return x.sum((0, 2, 3))


@program(ROWS)
def l1_norm(x):
    return x.abs().sum(1)


@program(ROWS)
def l2_norm(x):
    return torch.linalg.vector_norm(x, dim=1)


@program(ROWS)
def normalise(x):
    return F.normalize(x, dim=1)


@program(PAIR)
def cosine_similarity(x, y):
    return F.cosine_similarity(x, y)


@program(ROWS)
def centre(x):
    return x - x.mean(1, keepdim=True)


@program(ROWS)
def variance(x):
    return x.var(1)


@program(SHORT)
def short_deviation(x):
    return x.std(1)


@program("x=bf16[M,N]; w=bf16[N]")
def rms_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


@program("x=f32[M,512]; r=f32[M,512]; w=f32[512]")
def add_rms_norm(x, r, w):
    h = x + r
    return F.rms_norm(h, (512,), w, 1e-6), h


@program(AFFINE)
def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


@program("x=f32[M,768]; w=f32[768]; b=f32[768]")
def short_layer_norm(x, w, b):
    return F.layer_norm(x, (768,), w, b)


@program("x=f32[B,32,8,8]; w=f32[32]; b=f32[32]")
def group_norm(x, w, b):
    return F.group_norm(x, 8, w, b)


@program("x=f32[B,C,16,16]")
def instance_norm(x):
    return F.instance_norm(x)


@program("dy=f32[M,N]; h=f32[M,N]; rstd=f32[M,1]")
def layer_norm_gradient(dy, h, rstd):
    return rstd * (dy - dy.mean(1, keepdim=True) - h * (dy * h).mean(1, keepdim=True))


@program(ROWS)
def softmax(x):
    return x.softmax(1)


@program("x=f32[M,8192]")
def wide_softmax(x):
    return x.softmax(1)


@program(SHORT)
def short_softmax(x):
    return (0.125 * x).softmax(1)


@program(IMAGES)
def channel_softmax(x):
    return x.softmax(1)


@program("x=f32[B,M,M]")
def causal_softmax(x):
    i = torch.arange(x.shape[1], device=x.device)
    return x.masked_fill(i[:, None] < i, float("-inf")).softmax(-1)


@program(ROWS)
def log_softmax(x):
    return x.log_softmax(1)


@program(ROWS)
def logsumexp(x):
    return x.logsumexp(1)


@program(PAIR)
def softmax_gradient(x, y):
    return y * (x - (x * y).sum(1, keepdim=True))


@program("scores=f32[B,M]; v=f32[B,M,64]")
def attention_pool(scores, v):
    return (scores.softmax(1)[..., None] * v).sum(1)


@program("x=f32[M,N]; labels=i64[M] in 0..N-1")
def cross_entropy(x, labels):
    return F.cross_entropy(x, labels, reduction="none")


@program("x=f32[N]; y=f32[N]")
def mean_squared_error(x, y):
    return F.mse_loss(x, y)


@program(PAIR)
def binary_cross_entropy(x, y):
    return F.binary_cross_entropy_with_logits(x, y, reduction="none").mean(1)


@program(PAIR)
def kl_divergence(x, y):
    return F.kl_div(x, y, reduction="none", log_target=True).sum(1)


@program("x=f32[N]; y=f32[N]")
def hinge(x, y):
    return (1 - x * y).clamp(min=0).mean()


@program("table=f32[N,64]; ids=i64[M,12] in 0..N-1")
def embedding_bag(table, ids):
    return F.embedding(ids, table).sum(1)


@program("x=f32[C,64]; ids=i64[M] in 0..C-1; rows=f32[M,64]")
def index_add(x, ids, rows):
    return x.index_add(0, ids, rows)


@program(ROWS)
def cumsum(x):
    return x.cumsum(1)


@program(SHORT)
def short_cumsum(x):
    return x.cumsum(1)


@program("x=f32[64,N]")
def column_cumsum(x):
    return x.cumsum(0)


@program(SHORT)
def reverse_cumsum(x):
    return x.flip(1).cumsum(1).flip(1)


@program(SHORT)
def decay(x):
    return F.logsigmoid(x).cumsum(1).exp()


@program("x=f32[M,32]")
def cumprod(x):
    return x.cumprod(1)


@program(SHORT)
def running_max(x):
    return x.cummax(1).values
