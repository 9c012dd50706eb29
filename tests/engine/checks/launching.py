"""Kernels written as a few lines of text."""

import itertools
import linecache
import textwrap

import formalera

_FILE = """\
import torch
import triton
import triton.language as tl
{top}
{decorator}
@triton.jit{jit}
def kernel(X, Y, Z, N{parameters}):
{body}

def run(x):
    y, z = torch.zeros_like(x), torch.zeros_like(x)
    {before}
    kernel[{grid}](x, y, z, x.numel(){options})
    return y, z
"""
_SERIALS = itertools.count()


def function(body, *, top="", decorator="", jit="", parameters="", before="", grid="(1,)", options=""):
    parts = {"top": textwrap.dedent(top), "decorator": decorator, "jit": jit, "before": before, "grid": grid}
    text = _FILE.format(
        body=textwrap.indent(textwrap.dedent(body).strip("\n"), "    "),
        parameters=parameters and f", {parameters}",
        options=options and f", {options}",
        **parts,
    )
    file = f"snippet_{next(_SERIALS)}_launch.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"__name__": "snippet"}
    exec(compile(text, file, "exec"), scope)
    return scope["run"]


def analyzed(body, x="f32[N]", where="65536 <= N <= 2**20", device=None, **parts):
    """The result, as one line of text."""
    (result,) = formalera.analyze(function(body, **parts), args=f"x={x}", where=where, device=device).results
    findings = [f"{f.kind} {f.message}: {f._fault.witnesses[0].shows}" for f in result.findings]
    return "; ".join([result.level or result.result, *findings, result.reason or "", *result.assumptions])
