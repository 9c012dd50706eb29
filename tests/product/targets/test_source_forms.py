"""However a kernel's source is saved, imported or defined, its verdicts are those of the clean file."""

import linecache
from pathlib import Path

import pytest

import formalera

KERNEL = '''import triton
import triton.language as tl


@triton.jit
def twice(X, Y, n, SLIP: tl.constexpr, BLOCK: tl.constexpr):
    """Doubles."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(X + i, mask=i < n + SLIP)
    tl.store(Y + i, value * 2, mask=i < n)
'''
HOST = """
import torch
from triton import cdiv
import formalera


def run(x, slip):
    y = torch.empty_like(x)
    twice[(cdiv(len(x), 64),)](x, y, len(x), slip, 64)
    return y


@formalera.shapes("x=f32[N]", where="N <= 4096")
def right(x):
    return run(x, 0)


@formalera.shapes("x=f32[N]", where="N <= 4096")
def wrong(x):
    return run(x, 1)
"""
CLEAN = KERNEL + HOST
ALIASED = (
    CLEAN.replace(
        "import triton\nimport triton.language as tl", "from triton import jit as j, language as L\nimport os"
    )
    .replace("@triton.jit", "@j")
    .replace("tl.", "L.")
    .replace("import formalera", "from formalera import shapes as given")
    .replace("formalera.shapes", "given")
)
FOREIGN = CLEAN.replace("Doubles.", "Verdoppelt ü, 加倍 \u2028 \x0c.").replace("value", "größe")
FORMS = {
    "CRLF": {"ops.py": CLEAN.replace("\n", "\r\n").encode()},
    "a BOM": {"ops.py": CLEAN.encode("utf-8-sig")},
    "tabs": {"ops.py": CLEAN.replace("    ", "\t").encode()},
    "non-ASCII text": {"ops.py": FOREIGN.encode()},
    "another encoding": {
        "ops.py": f"# coding: latin-1\n{CLEAN.replace('value', 'größe')}".replace("\n\n\n", "\n\n", 1).encode("latin-1")
    },
    "spaces in the name": {"my kernels/öps v1.2.py": CLEAN.encode()},
    "import aliases": {"ops.py": ALIASED.encode()},
    "relative imports": {
        "pack/sub/ops.py": f"from ..kernels import twice\n{HOST}".encode(),
        "pack/kernels.py": KERNEL.encode(),
        "pack/__init__.py": b"",
        "pack/sub/__init__.py": b"",
    },
    "relative imports with no __init__.py": {
        "loose/ops.py": f"from .kernels import twice\n{HOST}".encode(),
        "loose/kernels.py": KERNEL.encode(),
    },
}


def check(report):
    right, wrong = report.results
    (finding,) = wrong.findings
    assert (right.level, finding.kind, finding.line, finding.sizes) == ("PROVED", "UNSAFE", 9, {"N": 1})


@pytest.mark.parametrize("form", FORMS)
def test_a_file(form):
    for name, contents in FORMS[form].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(contents)
    check(formalera.verify(next(iter(FORMS[form])), reference=lambda x: x + x, jobs=1))


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_cell_of_a_notebook(timeout):
    """IPython compiles a cell under a name that is no file's, and keeps its text in linecache."""
    scope, name = {"__name__": "__main__"}, f"<ipython-input-1-{timeout}>"
    linecache.cache[name] = len(CLEAN), None, CLEAN.splitlines(keepends=True), name
    exec(compile(CLEAN, name, "exec"), scope)
    check(formalera.verify(scope["right"], scope["wrong"], reference=lambda x: x + x, timeout=timeout))
