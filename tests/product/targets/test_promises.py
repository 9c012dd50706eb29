"""What `--arg` may promise of an integer tensor. Each kernel needs its promise, and each has a twin that is wrong
even under it.
"""

from pathlib import Path
from typing import NamedTuple

import pytest
from warm_python import python

import formalera
from formalera.engine.ir import serial
from formalera.engine.ir.signature import Signature
from formalera.runtime.errors import UsageError
from formalera.targets.shapes import parse_signature

HEADER = "import torch\nimport triton\nimport triton.language as tl\n"


class Case(NamedTuple):
    source: str
    reference: str
    args: list[str]  # The last one ends in `{}`.
    where: str
    promise: str
    weaker: str
    slip: tuple[str, str]

    def options(self, promise):
        return {"args": [arg.format(promise) for arg in self.args], "where": [self.where]}


CASES = {
    "marker": Case(
        """
@triton.jit
def kernel(X, Y, SLOT, T):
    t = tl.program_id(0) * 8 + tl.arange(0, 8)
    slot = tl.load(SLOT + t, mask=t < T, other=-1)
    tl.store(Y + slot, 2 * tl.load(X + t, mask=t < T), mask=slot >= 0)

def run(x, cache, slot):
    kernel[(triton.cdiv(len(x), 8),)](x, y := cache.clone(), slot, len(x))
    return y
""",
        """
def reference(x, cache, slot):
    y, real = cache.clone(), slot >= 0
    y[slot[real]] = 2 * x[real]
    return y
""",
        ["x=f32[T]", "cache=f32[S]", "slot=i64[T] in {}"],
        "T <= 4096 and S <= 4096",
        "0..S-1 distinct except -1",
        "-1..S-1",
        ("slot >= 0", "slot > 0"),
    ),
    "rows": Case(
        """
@triton.jit
def kernel(W, Y, IDS, K, E):
    t, k = tl.program_id(0), tl.arange(0, 8)
    tl.store(Y + t * E + tl.load(IDS + t * K + k, mask=k < K), 2 * tl.load(W + t * K + k, mask=k < K), mask=k < K)

def run(w, base, ids):
    kernel[(len(w),)](w, y := base.clone(), ids, w.shape[1], base.shape[1])
    return y
""",
        "def reference(w, base, ids):\n    return base.scatter(1, ids, 2 * w)\n",
        ["w=f32[T,K]", "base=f32[T,E]", "ids=i64[T,K] in 0..E-1 {}"],
        "T <= 4096 and K <= 8 and E <= 256",
        "distinct in rows",
        "",
        ("W + t * K", "W + t // 2 * K"),
    ),
    "ranges": Case(
        """
@triton.jit
def kernel(X, Y, LABELS, V):
    label = tl.load(LABELS + tl.program_id(0))
    tl.store(Y + tl.program_id(0), -tl.load(X + tl.program_id(0) * V + label, mask=label != -100, other=0.0))

def run(x, labels):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), labels, x.shape[1])
    return y
""",
        "def reference(x, labels):\n    return torch.nn.functional.nll_loss(x, labels, reduction='none')\n",
        ["x=f32[T,V]", "labels=i64[T] in {}"],
        "T <= 4096 and V <= 4096",
        "-100 or 0..V-1",
        "-100..V-1",
        ("!= -100", "!= -1"),
    ),
    "steps": Case(
        """
@triton.jit
def kernel(X, Y, CU):
    lo, hi = tl.load(CU + tl.program_id(0)), tl.load(CU + tl.program_id(0) + 1)
    t = lo + tl.program_id(1) * 16 + tl.arange(0, 16)
    tl.store(Y + t, tl.load(X + t, mask=t < hi) * tl.load(X + lo, mask=lo < hi), mask=t < hi)

def run(x, longest, cu):
    kernel[len(cu) - 1, triton.cdiv(longest, 16)](x, y := torch.empty_like(x), cu)
    return y
""",
        """
def reference(x, longest, cu):
    return torch.cat([x[cu[b] : cu[b + 1]] * x[cu[b] : cu[b + 1]][:1] for b in range(len(cu) - 1)])
""",
        ["x=f32[T]", "longest=L", "cu=i32[B+1] offsets 0..T {}"],
        "T <= 4096 and B <= 64 and L <= 512",
        "at most L apart",
        "",
        ("cdiv(longest, 16)", "cdiv(longest + 14, 16) - 1"),
    ),
    "sorted": Case(
        """
@triton.jit
def kernel(X, Y, AT):
    gap = tl.load(AT + tl.program_id(0)) - tl.load(AT)
    tl.store(Y + tl.program_id(0), 2 * tl.load(X + gap))

def run(x, at):
    kernel[(len(at),)](x, y := x.new_empty(len(at)), at)
    return y
""",
        "def reference(x, at):\n    return 2 * x[at - at[0]]\n",
        ["x=f32[N]", "at=i64[T] in 0..N-1 {}"],
        "T <= 4096 and N <= 4096",
        "sorted",
        "",
        ("X + gap", "X + gap - (gap > 1)"),
    ),
    "permutation": Case(
        """
@triton.jit
def kernel(X, Y, ORDER):
    t = tl.program_id(0)
    tl.store(Y + tl.load(ORDER + t), 2 * tl.load(X + t))

def run(x, order):
    kernel[(len(x),)](x, y := torch.empty_like(x), order)
    return y
""",
        "def reference(x, order):\n    y = torch.empty_like(x)\n    y[order] = 2 * x\n    return y\n",
        ["x=f32[T]", "order=i64[T] {}"],
        "T <= 4096",
        "permutation",
        "in 0..T-1",
        ("(len(x),)", "(max(len(x) - 1, 1),)"),
    ),
    "cdiv": Case(
        """
@triton.jit
def kernel(X, Y, SCALE, N):
    row, j = tl.program_id(0), tl.program_id(1) * 16 + tl.arange(0, 16)
    scale = tl.load(SCALE + row * tl.cdiv(N, 16) + tl.program_id(1))
    tl.store(Y + row * N + j, scale * tl.load(X + row * N + j, mask=j < N), mask=j < N)

def run(x, scale):
    kernel[len(x), triton.cdiv(x.shape[1], 16)](x, y := torch.empty_like(x), scale, x.shape[1])
    return y
""",
        "def reference(x, scale):\n    return x * scale.repeat_interleave(16, 1)[:, : x.shape[1]]\n",
        ["x=f32[M,N]", "scale=f32[M,{}]"],
        "M <= 4096 and N <= 4096",
        "cdiv(N, 16)",
        "cdiv(N, 32)",
        ("tl.cdiv(N, 16)", "(N // 16)"),
    ),
}


def written(case, *slip):
    assert not slip or slip[0] in case.source
    source = HEADER + (case.source.replace(*slip) if slip else case.source)
    Path("case.py").write_text(source + case.reference)
    return source


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_promise_is_needed_and_enough(case):
    """The second run shares a cache with the first."""
    written(case)
    report = formalera.verify("case.py::run", reference="case.py", **case.options(case.promise))
    assert report.level == "PROVED", report.reason or report.findings
    assert formalera.analyze("case.py::run", **case.options(case.weaker)).result == "FAILED"


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_wrong_twin_fails(case):
    written(case, *case.slip)
    report = formalera.verify("case.py::run", reference="case.py", **case.options(case.promise))
    assert report.result == "FAILED", report.reason


@pytest.mark.sweep(one_in=4)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_script_keeps_the_promise(cli, case):
    """Or it would fail for the repair too."""
    written(case, *case.slip)
    args = [word for arg in case.options(case.promise)["args"] for word in ("--arg", arg)]
    assert cli("verify", "case.py::run", "--reference", "case.py", *args, "--where", case.where).status == 1
    assert cli("explain", "F-0001", "--repro", "repro.py").status == 0
    assert python("repro.py").returncode == 1
    written(case)
    assert python("repro.py").returncode == 0


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_gate_takes_it(gate, case):
    task = {"reference": HEADER + case.reference, **case.options(case.promise)}
    assert (outcome := gate.check(written(case), **task)).passed, outcome.feedback
    assert not gate.check(written(case, *case.slip), **task).passed


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_document_holds_it(case):
    signature = parse_signature(*case.options(case.promise).values())
    assert serial.loads(serial.dumps(signature), Signature) == signature


@pytest.mark.parametrize(
    ("arg", "cause"),
    [
        ("a=i64[T] in 0..V or 9..12", "only the last may name a size"),
        ("a=i64[T] in 0..9 or -1", "rising order"),
        ("a=i64[T] in -1 or 0..9 distinct", "one theory"),
        ("a=i64[T] in -1 or", "a range is LOW..HIGH"),
        ("a=f32[T] in -1 or 0..9", "integer dtype"),
        ("a=f32[T] sorted", "integer dtype"),
        ("a=i64[T,2] sorted", "one dimension"),
        ("a=i64[T] in 0..9 distinct except 3", "at most the range's low end"),
        ("a=i64[T] in 0..9 distinct except T", "one number"),
        ("a=u8[T] in 0..9 distinct except -1", "cannot hold -1"),
        ("a=i64[T] in 0..9 at most 4 apart", "said of `offsets"),
        ("a=i64[T] offsets 0..9 distinct except -1", "not in rows or except"),
        ("a=i64[T] in 1..T permutation", "takes no range"),
        ("a=i8[200] permutation", "cannot hold 199"),
        ("a=f32[cdiv(T, 0)]", "must be positive"),
        ("a=f32[cdiv(T - 1, 4)]", "must be a positive"),
    ],
)
def test_a_slip_in_a_promise_is_named(arg, cause):
    with pytest.raises(UsageError, match=cause):
        parse_signature([arg])


@pytest.mark.parametrize("promise", ["[3] offsets 0..9 at most 4 apart", "[3,4] in 0..2 distinct in rows"])
def test_a_promise_that_nothing_keeps_is_refused(promise):
    with pytest.raises(UsageError, match="no sizes admit the declared contents"):
        formalera.analyze(lambda a: a, args=[f"a=i64{promise}"])
