"""Kernels that take a list of tensors as tables of their addresses and sizes."""

import pytest
from verifying import verified

HOST = """
def run(a, b):
    ins = [a, b]
    outs = [torch.empty_like(t) for t in ins]
    src, dst = (torch.tensor([t.data_ptr() for t in ts], device=a.device) for ts in (ins, outs))
    sizes = torch.tensor([t.numel() for t in ins], dtype=torch.int32, device=a.device)
    kernel[({programs},)](src, dst, sizes, len(ins))
    return outs
"""
BY_PROGRAM = """
@triton.jit
def kernel(SRC, DST, LEN, COUNT):
    g = tl.program_id(0)
    src, dst = tl.load(SRC + g).to(tl.pointer_type(tl.float32)), tl.load(DST + g).to(tl.pointer_type(tl.float32))
    n = tl.load(LEN + g)
    for start in range(0, n, 64):
        i = start + tl.arange(0, 64)
        tl.store(dst + i, 2 * tl.load(src + i, mask=i < n), mask=i < n)
""" + HOST.format(programs=2)
# The programs take turns at the tiles of all the tensors.
PERSISTENT = """
@triton.jit
def kernel(SRC, DST, LEN, COUNT):
    tile, first = tl.program_id(0), 0
    for g in range(COUNT):
        n = tl.load(LEN + g)
        while tile >= first and tile < first + tl.cdiv(n, 64):
            src = tl.load(SRC + g).to(tl.pointer_type(tl.float32))
            dst = tl.load(DST + g).to(tl.pointer_type(tl.float32))
            i = (tile - first) * 64 + tl.arange(0, 64)
            tl.store(dst + i, 2 * tl.load(src + i, mask=i < n), mask=i < n)
            tile += 3
        first += tl.cdiv(n, 64)
""" + HOST.format(programs=3)


def checked(source, *change):
    assert not change or change[0] in source
    source = source.replace(*change) if change else source
    return verified(source, "2 * a, 2 * b", ["a=f32[M]", "b=f32[N]"], ["M <= 4096", "N <= 4096"])


@pytest.mark.parametrize("source", [BY_PROGRAM, PERSISTENT])
def test_each_tensor_is_followed(source):
    assert checked(source).level == "PROVED"


@pytest.mark.parametrize(
    ("source", "old", "new", "code"),
    [
        (BY_PROGRAM, "tl.load(LEN + g)", "tl.load(LEN)", "out-of-bounds"),
        (BY_PROGRAM, "kernel[(2,)]", "kernel[(1,)]", "unwritten-output"),
        (BY_PROGRAM, "SRC + g", "SRC + g + 1", "out-of-bounds"),
        (BY_PROGRAM, "(src, dst, sizes", "(src, src, sizes", "changed-input"),
        (PERSISTENT, "tile += 3", "tile += 4", "unwritten-output"),
    ],
)
def test_a_wrong_twin_is_refuted(source, old, new, code):
    assert code in {finding.code for finding in checked(source, old, new).findings}


@pytest.mark.parametrize(
    ("source", "old", "new", "reason"),
    [
        (BY_PROGRAM, "t.data_ptr()", "(t if ts is outs else t.clone()).data_ptr()", "has been freed"),
        (BY_PROGRAM, "    sizes =", "    src += 4\n    sizes =", "only as an argument"),
        (BY_PROGRAM, "tl.load(SRC + g)", "(tl.load(SRC + g) + 4)", "as a number"),
        (BY_PROGRAM, "tl.float32)), ", "tl.int32)), ", "another type"),
        (BY_PROGRAM, "    n =", "    tl.store(SRC + g, 0)\n    n =", "one entry at a time"),
        (PERSISTENT, "tile >= first and", "tile > first and", "count steadily"),
    ],
)
def test_what_is_not_modelled(source, old, new, reason):
    result = checked(source, old, new)
    assert result.result == "UNKNOWN" and reason in result.reason
