"""DOT is a primitive, and a domain that has never heard of it sees a sum of products."""

import random
from dataclasses import replace

import pytest

from formalera.domains.core.dtypes import I8, I32
from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import ATTRIBUTES, Location, Op, Primitive, Register, statements
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, TRUE
from formalera.domains.values.intervals import INTERVALS
from formalera.engine.interpret.fixpoint import interpret
from formalera.engine.ir.vocabulary import conforms
from formalera.engine.plugins.programs import generate
from formalera.extend import Launch

P, HERE = Primitive, Location("k.py", 1)
THREE, MATRIX, RESULT = Register(1, I8, ()), Register(2, I8, (32, 32)), Register(3, I32, (32, 32))
PROGRAM = (
    Op(P.LITERAL, THREE, (), 3, HERE),
    Op(P.BROADCAST, MATRIX, (THREE,), None, HERE),
    DOT := Op(P.DOT, RESULT, (MATRIX, MATRIX), None, HERE),
)
LAUNCH = Launch(PROGRAM, (ONE, ONE, ONE), Facts.of(TRUE))


def test_a_domain_with_no_transfer_for_dot_gets_the_definition():
    assert P.DOT not in INTERVALS.transfers and LAUNCH.range_of(RESULT) == Interval(9, 9 * 32)
    assert [op.primitive.name for op in LAUNCH.ops[-3:]] == ["MULTIPLY", "FOLD", "DOT"]
    assert LAUNCH.range_of(LAUNCH.ops[-3].result) == Interval(9, 9)


def test_a_transfer_for_dot_takes_its_place():
    exact = replace(INTERVALS, transfers={**INTERVALS.transfers, P.DOT: lambda _, op, a, b: a * b * Interval(32, 32)})
    assert interpret(exact, PROGRAM, LAUNCH)[RESULT] == Interval(288, 288)


def test_a_lanewise_domain_needs_no_transfer_for_the_moves_in_the_definition():
    transfers = {primitive: f for primitive, f in INTERVALS.transfers.items() if primitive is not P.RESHAPE}
    lanewise = replace(INTERVALS, lanewise=True, transfers=transfers)
    assert interpret(lanewise, PROGRAM, LAUNCH)[RESULT] == Interval(9, 9 * 32)


def test_the_definition_follows_a_replaced_operand():
    other = Register(4, I8, (32, 32))
    assert replace(DOT, operands=(other, MATRIX)).definition[0].operands == (other,)


@pytest.mark.parametrize("given", [("sum", 0), ATTRIBUTES[P.FOLD]("sum", 0)])
def test_an_attribute_is_read_by_name_or_as_a_tuple(given):
    attribute = Op(P.FOLD, Register(4, I8, (32,)), (MATRIX,), given, HERE).attribute
    assert (attribute.kind, attribute.axis) == attribute == ("sum", 0)


def test_generated_programs_have_dots_and_typed_attributes():
    rng = random.Random(0)
    ops = [op for _ in range(40) for op in statements(generate(rng, [P.DOT]).program) if isinstance(op, Op)]
    assert all(conforms(op.attribute, ATTRIBUTES.get(op.primitive)) for op in ops)
    assert {op.result.dtype.name for op in ops if op.primitive is P.DOT} == {"i32", "f16", "f32"}
