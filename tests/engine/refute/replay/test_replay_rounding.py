"""The rounded replay against torch's own narrow arithmetic, and general combiners against plain loops."""

import numpy as np
import pytest
import torch
from test_replay_programs import ROW, Builder, replay_of, stored, view

from formalera.domains.core.dtypes import BF16, F8E4M3, F16, F32
from formalera.domains.core.primitives import Combiner
from formalera.domains.core.primitives import Primitive as P
from formalera.engine.refute.replay import Arithmetic

MACHINE = Arithmetic(machine=True)
NARROW = [(F16, torch.float16), (BF16, torch.bfloat16)]


def row(number=0):
    return torch.tensor(replay_of()[1].read("x", [number, ROW]), dtype=torch.float32)


def loaded(b, dtype):
    return b.op(P.CAST, b.load("x", b.lanes()), dtype=dtype)


def on_the_machine(b, value, arithmetic=MACHINE):
    return stored(b, b.op(P.CAST, value, dtype=F32), arithmetic=arithmetic).values.tolist()


@pytest.mark.parametrize(("dtype", "theirs"), NARROW)
def test_every_operation_is_rounded(dtype, theirs):
    b = Builder()
    x, ours = row().to(theirs), loaded(b, dtype)
    value = b.op(P.SUBTRACT, b.op(P.MULTIPLY, b.op(P.ADD, ours, b.literal(3.0, dtype)), ours), ours)
    assert on_the_machine(b, value) == ((x + 3) * x - x).tolist()


@pytest.mark.parametrize(("dtype", "theirs"), NARROW)
def test_a_narrow_sum_is_a_tree_of_rounded_additions(dtype, theirs):
    b, x = Builder(), row().to(theirs)
    while len(x) > 1:
        x = x[::2] + x[1::2]
    assert on_the_machine(b, b.op(P.FOLD, loaded(b, dtype), attribute=("sum", 0), shape=())) == x.tolist() * 8


@pytest.mark.parametrize(("dtype", "largest"), [(F16, np.inf), (F8E4M3, 448)])
def test_f16_overflows_and_fp8_saturates(dtype, largest):
    b = Builder()
    assert on_the_machine(b, b.op(P.CAST, b.literal(1e5, F32), dtype=dtype)) == [largest] * 8


def test_a_spared_rounding_keeps_float32():
    b = Builder()
    value = loaded(b, BF16)
    assert on_the_machine(b, value, Arithmetic(machine=True, spared=frozenset(b.block[-1:]))) == row().tolist()


def test_an_atomic_is_rounded_after_each_program():
    b = Builder()
    zero = Builder()
    zero.store("y", zero.lanes(), zero.literal(256.0, BF16))
    address = b.address(b.lanes(), None)
    b.op(P.ATOMIC, *address, b.literal(1.0, BF16), attribute=(zero.block[-1].attribute, "sum"))
    for arithmetic, total in ((MACHINE, 256), (Arithmetic(), 260)):
        replay, _ = replay_of(zero.stage(), b.stage(), rows=4, arithmetic=arithmetic)
        assert replay.read(view("y"), [0, 0]).values == total


@pytest.mark.parametrize("reverse", [None, False, True])
def test_a_combiner_keeps_the_order_of_the_lanes(reverse):
    """(a, h) then (b, x) is (a * b, h * b + x): associative, and not commutative."""
    inner, b = Builder(), Builder()
    a, h, gate, x = (inner.register(F32) for _ in range(4))
    merged = inner.op(P.MULTIPLY, a, gate), inner.op(P.ADD, inner.op(P.MULTIPLY, h, gate), x)
    combiner = Combiner((a, h), (gate, x), merged, tuple(inner.block), 0, reverse)
    tile = b.load("x", b.lanes())
    result = b.op(P.COMBINE, tile, tile, attribute=(combiner, 1), shape=() if reverse is None else (8,))
    order, states = -1 if reverse else 1, [0.0]
    for value in row().tolist()[::order]:
        states.append(states[-1] * value + value)
    assert np.allclose(stored(b, result).values, states[-1] if reverse is None else states[1:][::order])
