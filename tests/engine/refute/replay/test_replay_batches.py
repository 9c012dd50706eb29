"""Programs and trips that run side by side give what they give one by one, to the bit, for far less work."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from formalera import frontends
from formalera.engine.ir.compiler import Compiler
from formalera.engine.ir.placement import is_unusual
from formalera.engine.ir.registry import BUILT_IN_ONLY
from formalera.engine.prove.driver import analyses
from formalera.engine.refute.replay import PATTERNS, Arithmetic, Inconclusive, batch, memory
from formalera.engine.refute.witnesses.calls import ConcreteCall
from formalera.targets.shapes import parse_signature

ROWS, WIDTH = 20, 16 * 20 + 5


@triton.jit
def _later(value, at, other, other_at):
    return tl.maximum(value, other), tl.where(other >= value, other_at, at)


@triton.jit
def kernel(X, Y, N, FORM: tl.constexpr):
    p, lanes = tl.program_id(0), tl.arange(0, 16)
    row, out, total = X + p * N, Y + p * N, tl.zeros([16], tl.float32)
    if FORM == "pointers":
        at, k = row + lanes, 0
        while k < N:
            total = total * 0.5 + tl.exp(tl.load(at, mask=k + lanes < N, other=0.0))
            at += 16
            k += 16
        total += k
    elif FORM == "triangle":
        for k in range(p * 16, -1, -16):
            total += tl.load(row + k + lanes)
    elif FORM == "product":
        acc = tl.zeros([16, 16], tl.float32)
        for k in range(0, N - 16, 16):
            left = tl.load(row + k + (lanes[:, None] + lanes[None, :]) // 2)
            acc = tl.dot(left, tl.trans(tl.load(X + k + lanes[:, None] * N + lanes[None, :])), acc)
        total = tl.sum(acc, 0)
    else:
        previous = total
        for k in range(0, N, 16):
            inside = k + lanes < N
            v = tl.load(row + k + lanes, mask=inside, other=0.0)
            if FORM == "tiles":
                square = tl.reshape(v, [4, 4])
                total += tl.reshape(tl.cumsum(tl.trans(square), 1) + tl.max(square, 0)[None, :], [16])
                total += tl.gather(v, (lanes + p) % 16, 0) + tl.reduce((v, lanes), 0, _later)[1]
                total += tl.sum(v.to(tl.float16)) + tl.sum(lanes * k)
            elif FORM == "branches":
                if k + 16 <= N + 16:
                    total += v
                if k % 32 == 0:
                    total *= 0.5
                if tl.sum(v) > 4:
                    total -= 1
            elif FORM == "nested":
                for j in range(10):
                    total += tl.load(row + j + lanes) * v
            elif FORM == "once":
                for j in range(3, N, 512):
                    if tl.sum(lanes) > 0:
                        total = total * 0.5 + tl.load(row + j + lanes) * v
                        v += 1
                total += v
            elif FORM == "delayed":
                total, previous = total + previous, v
                tl.store(out + k + lanes, v * 2, mask=inside)
            elif FORM == "in place":
                tl.store(out + k + lanes, v + tl.load(out + k + lanes - 16, mask=inside & (k > 0), other=0.0), inside)
                tl.debug_barrier()
            elif FORM == "undefined":
                tl.store(out + k + lanes, tl.load(row + k + lanes, mask=lanes < p), mask=inside)
    if FORM == "atomics":
        for _ in range(12):
            tl.atomic_add(Y + lanes, 1.0)
    else:
        tl.debug_barrier()
        tl.store(out + lanes, total)


def run(x, form):
    kernel[(len(x),)](x, y := torch.zeros_like(x), x.shape[1], form)
    return y


def read(form, arithmetic=Arithmetic(), width=WIDTH, **options):  # noqa: B008
    signature = parse_signature([f"x=f32[{ROWS},{width}]", f"form={form!r}"], [])
    plan = next(plan for plan in frontends.trace(run, signature).plans if not is_unusual(plan))
    *_, analysis = analyses(plan, signature, None, Compiler(frontends.BUILDS), BUILT_IN_ONLY)
    replay = ConcreteCall(analysis, {}, PATTERNS[0], **options).replay(arithmetic)
    try:
        return replay.read(plan.outputs[0], np.indices((ROWS, WIDTH))), replay
    except Inconclusive:
        return None, replay


FORMS = (
    "pointers",
    "triangle",
    "product",
    "tiles",
    "branches",
    "nested",
    "once",
    "delayed",
    "in place",
    "undefined",
    "atomics",
)


@pytest.mark.parametrize("machine", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_batch_gives_what_its_programs_give(form, machine, monkeypatch):
    together, quick = read(form, Arithmetic(machine=machine))
    for module in batch, memory:
        monkeypatch.setattr(module, "LANES", 0)
    apart, slow = read(form, Arithmetic(machine=machine))
    assert apart.values.any() and apart.undefined.any() == (form == "undefined")
    assert np.array_equal(together.undefined, apart.undefined)
    assert np.array_equal(together.values[~apart.undefined], apart.values[~apart.undefined])
    assert quick.most_trips == slow.most_trips
    assert quick.spent < slow.spent / (1 if form in ("triangle", "branches") else 3)


def test_a_replay_that_cannot_fit_is_given_up_early():
    cells, replay = read("nested", width=1 << 20, effort=100_000)
    assert cells is None and replay.spent < 10_000
