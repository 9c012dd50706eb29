"""The float-format domain: its lattice, and which roundings it reports in which role."""

from itertools import count, product
from types import SimpleNamespace

import pytest

from formalera.domains.core.dtypes import BF16, F16, F32, F64, I32
from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import Location, Op, Primitive, Register
from formalera.domains.terms import ZERO, reals
from formalera.domains.values import formats
from formalera.domains.values.formats import ACCUMULATES, FORMATS

HERE = Location("kernel.py", 1)
NUMBERS = count()


def apply(primitive, dtype, *operands, attribute=None, working=F32, span=None):
    """An operand, like the result, is (register, format)."""
    result = Register(next(NUMBERS), dtype, operands[0][0].shape)
    op = Op(primitive, result, tuple(register for register, _ in operands), attribute, HERE)
    context = SimpleNamespace(working=working, range_of=lambda register: span)
    return result, FORMATS.apply(context, op, [value for _, value in operands])


def given(dtype, shape=(8,)):
    return Register(next(NUMBERS), dtype, shape), formats.stored_as(dtype)


def cast(value, dtype, **context):
    return apply(Primitive.CAST, dtype, value, **context)


def roles(value):
    return {(rounding.dtype, rounding.role) for rounding in value[1].roundings}


def test_lattice_laws():
    narrowed = cast(given(F32), F16)
    summed = apply(Primitive.FOLD, F16, narrowed, attribute=("sum", 0))
    values = [FORMATS.bottom, FORMATS.top, given(F16)[1], given(BF16)[1], narrowed[1], summed[1]]
    for a, b in product(values, repeat=2):
        assert FORMATS.leq(FORMATS.bottom, a) and FORMATS.leq(a, FORMATS.top)
        assert (FORMATS.leq(a, b) and FORMATS.leq(b, a)) == (a == b)
        for bound in FORMATS.join(a, b), FORMATS.widen(a, b):
            assert FORMATS.leq(a, bound) and FORMATS.leq(b, bound)


def test_a_cast_rounds_only_what_does_not_fit():
    assert roles(cast(cast(given(F16), F32), F16)) == set()
    assert roles(cast(cast(given(F16), F32), BF16)) == {(BF16, "last")}
    assert roles(cast(given(I32), F16, span=Interval(-8, 2048))) == set()
    assert roles(cast(given(I32), F16, span=Interval(-8, 2049))) == {(F16, "last")}


def test_float32_is_narrow_only_beside_float64():
    assert roles(cast(given(F64), F32)) == set()
    assert roles(cast(given(F64), F32, working=F64)) == {(F32, "last")}


@pytest.mark.parametrize(("primitive", "role"), [(Primitive.DOT, "operand"), (Primitive.MULTIPLY, "value")])
def test_only_a_dot_makes_an_operand(primitive, role):
    left = cast(cast(given(F32, (16, 16)), BF16), F32)
    assert roles(apply(primitive, F32, left, given(F32, (16, 16)))) == {(BF16, role)}


def test_a_long_run_of_roundings_is_an_accumulator_in_a_kernel_and_in_a_formula():
    total, term, x = given(F16), ZERO, reals.read("x", ())
    for length in range(1, ACCUMULATES + 1):
        total, term = apply(Primitive.ADD, F16, total, given(F16)), reals.rounded(reals.add(x, reals.add(term, x)), F16)
        formula = None, formats.of_term(term, lambda name: formats.stored_as(F16), F32, None, None)
        for value in (total, formula):
            assert ((F16, "accumulator") in roles(value)) == (length == ACCUMULATES)
