"""Machine integers against Python's: the low bits agree, and a lane is WRAPPED just where the rest do not."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from formalera.domains.core.dtypes import DTYPES
from formalera.domains.core.primitives import Location, Op, Primitive, Register
from formalera.engine.refute.replay.arithmetic import machine_type
from formalera.engine.refute.replay.operations import OPERATIONS
from formalera.engine.refute.replay.tiles import Flaw, Tile

RING = {
    Primitive.ADD: operator.add,
    Primitive.SUBTRACT: operator.sub,
    Primitive.MULTIPLY: operator.mul,
    Primitive.AND: operator.and_,
    Primitive.OR: operator.or_,
    Primitive.XOR: operator.xor,
}
dtypes = st.sampled_from([dtype for dtype in DTYPES.values() if dtype.is_integer])
shapes = st.sampled_from([(), (2,)])


def wrapped(number, dtype):
    least, greatest = dtype.limits
    return (number - least) % (greatest - least + 1) + least


def draw_tile(data, dtype, shape):
    least, greatest = dtype.limits
    number = st.integers(least, greatest) | st.sampled_from([least, greatest, 0, 1])
    return Tile(np.array([data.draw(number) for _ in np.ndindex(shape)], machine_type(dtype)).reshape(shape))


def apply(primitive, source, target, *tiles, attribute=None):
    shape = tiles[0].values.shape
    op = Op(primitive, Register(0, target, shape), (Register(1, source, shape),), attribute, Location("k.py", 1))
    with np.errstate(all="ignore"):
        tile = OPERATIONS[primitive](op, machine_type(target), *tiles)
    assert tile.values.dtype == machine_type(target)
    return tile.spread(tile.values.shape)


def listed(array):
    return np.ravel(array).tolist()


@settings(max_examples=300)
@given(dtypes, shapes, st.data())
def test_a_chain_of_ring_operations_and_casts(dtype, shape, data):
    tile = draw_tile(data, dtype, shape)
    machine = ideal = listed(tile.values)
    for primitive in data.draw(st.lists(st.sampled_from([*RING, Primitive.CAST, Primitive.NEGATE]), max_size=3)):
        source = dtype
        if primitive in RING:
            other = draw_tile(data, dtype, shape)
            tile = apply(primitive, source, dtype, tile, other)
            machine, ideal = (list(map(RING[primitive], side, listed(other.values))) for side in (machine, ideal))
        elif primitive is Primitive.CAST:
            dtype = data.draw(dtypes)
            tile = apply(primitive, source, dtype, tile)
        else:
            tile = apply(primitive, source, dtype, tile)
            machine, ideal = ([-number for number in side] for side in (machine, ideal))
        machine = [wrapped(number, dtype) for number in machine]
        assert listed(tile.values) == machine
        assert listed(tile.lanes(Flaw.WRAPPED, Flaw.OVERFLOWED)) == list(map(operator.ne, machine, ideal))


@given(dtypes, shapes, st.data())
def test_division_truncates(dtype, shape, data):
    a, b = draw_tile(data, dtype, shape), draw_tile(data, dtype, shape)
    quotient, remainder = (apply(p, dtype, dtype, a, b) for p in (Primitive.QUOTIENT, Primitive.REMAINDER))
    assert listed(quotient.lanes(Flaw.UNDEFINED)) == listed(b.values == 0)
    for n, d, q, r in zip(*(listed(tile.values) for tile in (a, b, quotient, remainder)), strict=True):
        if d:
            whole = abs(n) // abs(d) * (1 if (n < 0) == (d < 0) else -1)
            assert (q, r) == (wrapped(whole, dtype), n - whole * d)


@given(dtypes, st.data())
def test_sums_and_shifts_wrap(dtype, data):
    tile, count = draw_tile(data, dtype, (4,)), data.draw(st.integers(0, dtype.bits - 1))
    numbers, counts = listed(tile.values), Tile(np.array(count, machine_type(dtype)))
    for result, exact in [
        (apply(Primitive.FOLD, dtype, dtype, tile, attribute=("sum", 0)), [sum(numbers)]),
        (apply(Primitive.SCAN, dtype, dtype, tile, attribute=("sum", 0, True)), [sum(numbers[k:]) for k in range(4)]),
        (apply(Primitive.SHIFT_LEFT, dtype, dtype, tile, counts), [number << count for number in numbers]),
        (apply(Primitive.SHIFT_RIGHT, dtype, dtype, tile, counts), [number >> count for number in numbers]),
    ]:
        assert listed(result.values) == [wrapped(number, dtype) for number in exact]
        assert listed(result.lanes(Flaw.WRAPPED)) == [number != wrapped(number, dtype) for number in exact]
