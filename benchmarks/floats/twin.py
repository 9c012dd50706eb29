"""Runs an expression in float32 with numpy, as a GPU would but for the order of sums and for fused multiply-adds.

An array's axes are the candidate, the row and the column.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch

from floats.expressions import Node, in_order
from floats.programs import LOOP_BLOCK

_F32 = np.float32


def rounded(value: np.ndarray, dtype: str) -> np.ndarray:
    """As float32."""
    value = np.asarray(value, _F32)
    return value if dtype == "float32" else torch.from_numpy(value).to(getattr(torch, dtype)).float().numpy()


def erf(value: np.ndarray) -> np.ndarray:
    return torch.from_numpy(value).erf().numpy()


def _exp(a: np.ndarray) -> np.ndarray:
    """The device scales the argument and takes a power of two."""
    return np.exp2(a * _F32(math.log2(math.e)))


def _to_grid(value: np.ndarray, step: float) -> np.ndarray:
    """A fast function's error is absolute."""
    return (np.rint(value / step) * step).astype(_F32)


def _dot(a: np.ndarray, b: np.ndarray, precision: str) -> np.ndarray:
    if precision == "tf32":
        return np.matmul(*((side.view(np.int32) & ~0x1FFF).view(_F32) for side in (a, b)))
    return a @ b if precision == "ieee" else rounded(a, precision) @ rounded(b, precision)


def _sum(a: np.ndarray) -> np.ndarray:
    return a.sum(-1, keepdims=True)


def _narrow_sum(a: np.ndarray, dtype: str) -> np.ndarray:
    a = rounded(a, dtype)
    while (length := a.shape[-1]) > 1:
        half = length // 2
        a = np.concatenate([rounded(a[..., :half] + a[..., -half:], dtype), a[..., half:-half]], -1)
    return a


def _running_sum(a: np.ndarray, start: float) -> np.ndarray:
    top, total = _F32(start), _F32(0)
    for block in np.split(a, range(LOOP_BLOCK, a.shape[-1], LOOP_BLOCK), -1):
        new = np.fmax(top, np.fmax.reduce(block, -1, keepdims=True))
        top, total = new, total * _exp(top - new) + _sum(_exp(block - new))
    return total


_OPERATIONS = {
    **{op: getattr(np, op) for op in ("add", "abs", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh")},
    **{"sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "neg": np.negative, "sin": np.sin, "cos": np.cos},
    **{"max": np.fmax, "min": np.fmin, "exp": _exp, "erf": erf, "sum": _sum, "cast": rounded, "dot": _dot},
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sigmoid": lambda a: 1 / (1 + _exp(-a)),
    "above": lambda a, b, c, d: np.where(a > b, c, d),
    "fast_exp": _exp,
    "fast_log": lambda a: _to_grid(np.log(a.astype(float)), 2.0**-22),
    "fast_sin": lambda a: _to_grid(np.sin((a * _F32(1 / math.tau)).astype(float) * math.tau), 2.0**-21),
    "fast_div": lambda a, b: a * np.where(abs(b) > 2.0**126, _F32(0), 1 / b),
    "top": lambda a: np.fmax.reduce(a, -1, keepdims=True),
    "cumsum": lambda a: a.cumsum(-1),
    "narrow_sum": _narrow_sum,
    "running_top": lambda a, start: np.fmax(np.fmax.reduce(a, -1, keepdims=True), _F32(start)),
    "running_sum": _running_sum,
}


def in_floats(root: Node, inputs: Mapping[str, np.ndarray]) -> dict[Node, np.ndarray]:
    """The value of every node."""
    values: dict[Node, np.ndarray] = {}
    for at in in_order(root):
        if at.op == "input":
            values[at] = inputs[at.option]
        elif not at.args:
            values[at] = _F32(inputs["x"].shape[-1] if at.op == "length" else at.option)
        else:
            options = () if at.option is None else (at.option,)
            values[at] = _OPERATIONS[at.op](*(values[arg] for arg in at.args), *options)
    return values
