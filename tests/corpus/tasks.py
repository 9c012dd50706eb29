"""What the corpus's kernels are meant to compute: each a spec, and a torch function that is independent of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from formalera import specs
from formalera.engine.ir.spec import Spec
from formalera.specs import operators
from formalera.specs.language import F16, F32, Definition, Index, Size, Tensor, greatest, maximum, minimum, total, where

NODE = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"
M, N = Size("M", at_most=65536), Size("N", at_most=8192)
i, j = Index("i", M), Index("j", N)


@dataclass(frozen=True)
class Task:
    spec: Spec
    reference: Callable[..., torch.Tensor]


def elementwise(function, rows=M):
    x, y, t = Tensor("x", F32, rows, N), Tensor("y", F32, rows, N), Index("t", rows)
    y[t, j] = function(x[t, j])
    return Definition([x], [y])


def affine():
    x, r, c, y = Tensor("x", F32, M, N), Tensor("r", F32, M), Tensor("c", F32, N), Tensor("y", F32, M, N)
    y[i, j] = x[i, j] * r[i] + c[j]
    return Definition([x, r, c], [y])


def reduction(reduce, *, over, keep):
    x, y = Tensor("x", F32, M, N), Tensor("y", F32, keep.extent)
    y[keep] = reduce(over, x[i, j])
    return Definition([x], [y])


def softmax():
    x, y = Tensor("x", F32, M, N), Tensor("y", F32, M, N)
    operators.softmax(y, x)
    return Definition([x], [y])


def layer_norm():
    x, w, b, y = Tensor("x", F32, M, N), Tensor("w", F32, N), Tensor("b", F32, N), Tensor("y", F32, M, N)
    operators.layer_norm(y, x, w, b, eps=1e-5)
    return Definition([x, w, b], [y])


def matvec():
    a, v, y = Tensor("a", F32, M, N), Tensor("v", F32, N), Tensor("y", F32, M)
    y[i] = total(j, a[i, j] * v[j])
    return Definition([a, v], [y])


def matmul():
    K = Size("K", at_most=8192)
    a, b, c = Tensor("a", F16, M, K), Tensor("b", F16, K, N), Tensor("c", F16, M, N)
    operators.matmul(c, a, b)
    return Definition([a, b], [c])


def transpose():
    x, y = Tensor("x", F32, M, N), Tensor("y", F32, N, M)
    y[j, i] = x[i, j]
    return Definition([x], [y])


_OPERATIONS = {
    "affine": (affine(), lambda x, r, c: x * r[:, None] + c),
    "relu": (elementwise(operators.relu), torch.relu),
    "tall_relu": (elementwise(operators.relu, rows=Size("M", at_most=2**20)), torch.relu),
    "leaky_relu": (elementwise(lambda u: where(u >= 0, u, 0.01 * u)), F.leaky_relu),
    "clamp": (elementwise(lambda u: minimum(maximum(u, -1), 1)), F.hardtanh),
    "abs": (elementwise(abs), torch.abs),
    "gelu": (elementwise(operators.gelu), F.gelu),
    "gelu_tanh": (elementwise(operators.gelu_tanh), lambda x: F.gelu(x, approximate="tanh")),
    "silu": (elementwise(operators.silu), F.silu),
    "row_sum": (reduction(total, over=j, keep=i), lambda x: x.sum(1)),
    "column_sum": (reduction(total, over=i, keep=j), lambda x: x.sum(0)),
    "row_max": (reduction(greatest, over=j, keep=i), lambda x: x.amax(1)),
    "softmax": (softmax(), lambda x: x.softmax(1)),
    "layer_norm": (layer_norm(), lambda x, w, b: F.layer_norm(x, w.shape, w, b, eps=1e-5)),
    "matvec": (matvec(), torch.mv),
    "matmul": (matmul(), torch.mm),
    "transpose": (transpose(), torch.t),
}
TASKS = {
    "input_norm": Task(specs.load(NODE), lambda x, w: F.rms_norm(x, w.shape, 1 + w, eps=1e-6)),
    **{name: Task(definition.spec(name), reference) for name, (definition, reference) in _OPERATIONS.items()},
}
