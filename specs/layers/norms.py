"""Norms over the last dimension."""

from __future__ import annotations

from formalera.domains.core.dtypes import DType
from formalera.specs.language import BF16, F32, Array, Definition, Expr, Index, Size, Tensor, mean, rsqrt, sqrt, total
from formalera.specs.layers.assembly import indices, layer
from formalera.specs.operators import silu


def _normalised(x: Tensor, eps: float) -> tuple[tuple[Index, ...], Expr]:
    *row, i = indices(*x.shape)
    j, ms = Index("j", i.extent), Array("ms")
    ms[*row] = mean(j, x[*row, j] ** 2)
    return (*row, i), x[*row, i] * rsqrt(ms[*row] + eps)


@layer
def rms_norm(T: Size, *shape: int, eps: float, offset: int = 0) -> Definition:
    """Over the last dimension, scaled by offset + w. All heads share w."""
    x, w, y = Tensor("x", BF16, T, *shape), Tensor("w", BF16, shape[-1]), Tensor("y", BF16, T, *shape)
    at, unit = _normalised(x, eps)
    y[at] = unit * (offset + w[at[-1]] if offset else w[at[-1]])
    return Definition([x, w], [y])


@layer
def gated_rms_norm(T: Size, heads: int, dim: int, *, eps: float) -> Definition:
    """The norm comes before the gate, and scales by plain w."""
    x, z, y = (Tensor(name, BF16, T, heads, dim) for name in ("x", "z", "y"))
    w = Tensor("w", BF16, dim)
    at, unit = _normalised(x, eps)
    y[at] = unit * w[at[-1]] * silu(z[at])
    return Definition([x, z, w], [y])


@layer
def l2_norm(T: Size, heads: int, dim: int, *, scaled: bool = False, dtype: DType = F32) -> Definition:
    """A sum of squares, not their mean. A `scaled` one is then divided by the root of `dim`."""
    x, y, (t, n, i) = Tensor("x", BF16, T, heads, dim), Tensor("y", dtype, T, heads, dim), indices(T, heads, dim)
    j, ss = Index("j", dim), Array("ss")
    ss[t, n] = total(j, x[t, n, j] ** 2)
    unit = x[t, n, i] * rsqrt(ss[t, n] + 1e-6)
    y[t, n, i] = unit / sqrt(dim) if scaled else unit
    return Definition([x], [y])
