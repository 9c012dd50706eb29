"""A kernel and its reference, each written as a few lines of text."""

import itertools
import linecache
import textwrap

import formalera

_HEAD = """\
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
_POINTWISE = """
@triton.jit
def kernel(X, Y, OUT, N):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x, y = tl.load(X + i, mask=i < N, other=1.0), tl.load(Y + i, mask=i < N, other=1.0)
    {steps}
    tl.store(OUT + i, {value}, mask=i < N)

def run(x, y):
    out = torch.empty_like(x, dtype={dtype})
    kernel[(triton.cdiv(x.numel(), 64),)](x, y, out, x.numel())
    return out
"""
_ROWS = """
@triton.jit
def kernel(X, Y, OUT, N):
    i = tl.arange(0, 64)
    X, Y, OUT = X + tl.program_id(0) * N, Y + tl.program_id(0) * N, OUT + tl.program_id(0) * N
{body}

def run(x, y):
    out = torch.empty_like(x, dtype={dtype})
    kernel[(x.shape[0],)](x, y, out, x.shape[1])
    return out
"""
_SERIALS = itertools.count()


def verified(source, reference, args, where, **options):
    parameters = ", ".join(arg.partition("=")[0] for arg in args)
    *steps, value = reference.split("; ")
    text = f"{_HEAD}{source}\ndef reference({parameters}):\n    {'; '.join([*steps, f'return {value}'])}\n"
    file, scope = f"snippet_{next(_SERIALS)}_verify.py", {"__name__": "snippet"}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), scope)
    (result,) = formalera.verify(scope["run"], reference=scope["reference"], args=args, where=where, **options).results
    return result


def pointwise(kernel, reference, x="f32[N]", y="f32[N]", dtype="x.dtype", **options):
    """Each is statements and then a value, with `; ` between them."""
    *steps, value = kernel.split("; ")
    source = _POINTWISE.format(steps="; ".join(steps), value=value, dtype=dtype)
    return verified(source, reference, [f"x={x}", f"y={y}"], ["N <= 4096"], **options)


def rows(body, reference, x="f32[M,N]", y="f32[M,N]", dtype="x.dtype", most=64, **options):
    """The body sees one row of X, Y and OUT, and the lanes `i`."""
    source = _ROWS.format(body=textwrap.indent(textwrap.dedent(body).strip("\n"), "    "), dtype=dtype)
    return verified(source, reference, [f"x={x}", f"y={y}"], ["M <= 64", f"N <= {most}"], **options)


def shown(result):
    return "; ".join(finding._fault.witnesses[0].shows for finding in result.findings)
