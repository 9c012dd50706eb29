"""A small kernel, given as the expressions whose values it stores.

They can use: pointers X and Y, to `n` = 256 elements each; the lanes i = 0..15; the first 16 elements
x and y; all of them as 16 by 16 tiles a and b; a scalar argument s; and whatever `setup` defines.
Expression k is stored, flattened, in row k of the output, which starts as zeros.
"""

from dataclasses import dataclass
from textwrap import dedent, indent

from triton_oracle import torch_name

SIZE = 256

MODULE = """
import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

{helpers}

@triton.jit
def put(OUT, value):
    if len(value.shape) == 0:
        tl.store(OUT, value)
    else:
        tl.store(OUT + tl.arange(0, value.numel), tl.ravel(value))


@triton.jit
def kernel(X, Y, OUT, n, {parameter}):
    i = tl.arange(0, 16)
    x = tl.load(X + i)
    y = tl.load(Y + i)
    a = tl.load(X + i[:, None] * 16 + i[None, :])
    b = tl.load(Y + i[:, None] * 16 + i[None, :])
{body}


def host(x, y):
    out = torch.zeros({rows}, 256, dtype=torch.{out}, device=x.device)
    kernel[{grid}](x, y, out, x.shape[0], {s})
    return {returns}
"""


@dataclass(frozen=True)
class Case:
    name: str
    expressions: tuple[str, ...]
    out: str
    x: str  # A dtype, and perhaps a range: "i32 -9 9".
    y: str = ""  # Like x, if empty.
    setup: str = ""
    helpers: str = ""
    s: str = "7"
    parameter: str = "s"
    grid: str = "(1,)"
    returns: str = "out"
    tolerance: float = 0.0
    # Where the interpreter is no oracle: how each row starts, compiled. A row may be a single number.
    expected: tuple | None = None
    # Or, where only a GPU can run it and the values are too many to write down, numpy for each row.
    reference: tuple[str, ...] | None = None
    since: tuple[int, int] = (3, 6)
    before: tuple[int, int] = (4, 0)

    @property
    def interpretable(self):
        return self.expected is None and self.reference is None

    @property
    def source(self):
        stores = [f"v{k} = {text}\nput(OUT + {k * SIZE}, v{k})" for k, text in enumerate(self.expressions)]
        return MODULE.format(
            helpers=dedent(self.helpers),
            parameter=self.parameter,
            body=indent("\n".join([dedent(self.setup), *stores]), "    "),
            rows=max(len(self.expressions), 1),
            out=torch_name(self.out),
            grid=self.grid,
            s=self.s,
            returns=self.returns,
        )


def exact(name, *expressions, x="i32 -50 50", out="i64", **options):
    return Case(name, expressions, out, x, **options)


def real(name, *expressions, x="f32", out="f64", tolerance=2e-5, **options):
    return Case(name, expressions, out, x, tolerance=tolerance, **options)
