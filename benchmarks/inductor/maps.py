"""Programs with no reduction: activations, broadcasts, layouts, gathers and small windows."""

import torch
import torch.nn.functional as F
from catalogue import HALVES, IMAGES, PAIR, ROWS, program


@program(PAIR)
def add(x, y):
    return x + y


@program(PAIR)
def axpby(x, y):
    return 2.5 * x - 0.75 * y


@program(PAIR)
def lerp(x, y):
    return torch.lerp(x, y, 0.25)


@program(PAIR)
def addcmul(x, y):
    return torch.addcmul(x, x, y, value=0.5)


@program("x=f32[M,N]; b=f32[N]")
def bias_relu(x, b):
    return F.relu(x + b)


@program(ROWS)
def leaky_relu(x):
    return F.leaky_relu(x, 0.1)


@program(ROWS)
def gelu(x):
    return F.gelu(x)


@program(ROWS)
def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


@program(HALVES)
def swiglu(x, y):
    return F.silu(x) * y


@program("x=f16[M,512]")
def geglu_halves(x):
    a, b = x.chunk(2, dim=-1)
    return F.gelu(a) * b


@program(ROWS)
def elu(x):
    return F.elu(x)


@program(ROWS)
def selu(x):
    return F.selu(x)


@program(ROWS)
def softplus(x):
    return F.softplus(x)


@program(ROWS)
def mish(x):
    return F.mish(x)


@program(ROWS)
def hardswish(x):
    return F.hardswish(x)


@program(ROWS)
def hardtanh(x):
    return F.hardtanh(x, -2.0, 3.0)


@program(ROWS)
def softsign(x):
    return F.softsign(x)


@program(ROWS)
def log_sigmoid(x):
    return F.logsigmoid(x)


@program("x=f32[B,C,H,W]; a=f32[C]")
def prelu(x, a):
    return F.prelu(x, a)


@program(ROWS)
def soft_cap(x):
    return 30.0 * torch.tanh(x / 30.0)


@program(PAIR)
def select_larger(x, y):
    return torch.where(x > y, x - y, 0.5 * y)


@program(PAIR)
def extremes(x, y):
    return torch.maximum(x, y), torch.minimum(x, y)


@program("x=f32[M,N]; mask=bool[M,N]")
def masked_fill(x, mask):
    return x.masked_fill(mask, -1.0)


@program(ROWS)
def polynomial(x):
    return x**3 - 2 * x**2 + 1


@program(PAIR)
def hypotenuse(x, y):
    return torch.sqrt(x * x + y * y + 1.0)


@program(PAIR)
def waves(x, y):
    return torch.sin(x) * torch.cos(y)


@program(ROWS)
def signed_root(x):
    return torch.sign(x) * torch.sqrt(x.abs())


@program(PAIR)
def huber(x, y):
    return F.smooth_l1_loss(x, y, reduction="none")


@program("p=f32[N]; g=f32[N]; m=f32[N]; v=f32[N]")
def adam_step(p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 0.001 * m / (v.abs().sqrt() + 1e-8), m, v


@program("gates=f32[M,1024]; c=f32[M,256]")
def lstm_cell(gates, c):
    i, f, g, o = gates.chunk(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@program("q=i8[M,N]; scale=f32[M,1]")
def dequantise(q, scale):
    return q.float() * scale


@program("a=i32[N] in 0..1000; b=i32[N] in 1..1000")
def integer_mix(a, b):
    return a // b + 3 * (a % b)


@program("x=f32[B,C,H,W]; mean=f32[C]; var=f32[C]; w=f32[C]; b=f32[C]")
def batch_norm_inference(x, mean, var, w, b):
    return F.batch_norm(x, mean, var, w, b)


@program("u=f32[M]; v=f32[N]")
def outer_product(u, v):
    return torch.outer(u, v)


@program(ROWS)
def transpose(x):
    return x.t().contiguous()


@program("x=f32[M,N]; y=f32[N,M]")
def add_transposed(x, y):
    return x + y.t()


@program(IMAGES)
def channels_last(x):
    return x.permute(0, 2, 3, 1).contiguous()


@program("x=f16[B,M,512]")
def split_heads(x):
    return x.unflatten(-1, (8, 64)).transpose(1, 2).contiguous()


@program("x=f16[B,4,M,64]")
def repeat_heads(x):
    return x.repeat_interleave(2, dim=1)


@program("x=f32[B,M,64]; cos=f32[M,64]; sin=f32[M,64]")
def rotary(x, cos, sin):
    return x * cos + torch.cat((-x[..., 32:], x[..., :32]), dim=-1) * sin


@program("x=f32[M,N]; y=f32[M,C]")
def concatenate(x, y):
    return torch.cat((x.relu(), y.tanh()), dim=1)


@program(PAIR)
def stack(x, y):
    return torch.stack((x + y, x - y))


@program(ROWS)
def flip(x):
    return x.flip(1)


@program(ROWS)
def even_columns(x):
    return 2 * x[:, ::2]


@program(ROWS)
def differences(x):
    return x[:, 1:] - x[:, :-1]


@program(IMAGES)
def pad(x):
    return F.pad(x, (1, 2, 1, 0), value=0.5)


@program("x=f32[M,M]")
def lower_triangle(x):
    return x.tril()


@program("x=f32[B,M,M]")
def position_bias(x):
    i = torch.arange(x.shape[1], device=x.device)
    return x - 0.125 * (i[:, None] - i).abs()


@program("table=f32[N,128]; ids=i64[M] in 0..N-1")
def embedding(table, ids):
    return F.embedding(ids, table) * 4.0


@program("x=f32[M,N]; ids=i64[M,8] in 0..N-1")
def gather(x, ids):
    return x.gather(1, ids)


@program("ids=i64[M] in 0..15")
def one_hot(ids):
    return (ids[:, None] == torch.arange(16, device=ids.device)).float()


@program("x=f32[B,C,16,16]")
def upsample(x):
    return F.interpolate(x, scale_factor=2.0)


@program("x=f32[B,16,H,W]")
def pixel_shuffle(x):
    return F.pixel_shuffle(x, 2)


@program("x=f32[B,C,32,32]")
def average_pool(x):
    return F.avg_pool2d(x, 2)


@program("x=f32[B,C,32,32]")
def max_pool(x):
    return F.max_pool2d(x, 3, stride=2, padding=1)
