"""Interval arithmetic, the laws of each domain, and the loop driver against running the loop."""

import itertools
import operator
import random
from math import inf
from types import SimpleNamespace

import pytest
import term_oracle as oracle

from formalera.domains.core.dtypes import BOOL, I8, I32, U8
from formalera.domains.core.interval import EVERYTHING, NOTHING, Interval, exactly
from formalera.domains.core.primitives import Branch, Carried, Location, Loop, Merge, Op, Primitive, Register
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, TRUE, ZERO, const, var, within_box
from formalera.domains.values.domain import Domain
from formalera.domains.values.intervals import INTERVALS
from formalera.domains.values.symbolic import SYMBOLIC, Flat, exact
from formalera.engine.interpret.fixpoint import interpret

HERE = Location("loop.py", 1)
CONTEXT = SimpleNamespace(grid=(ONE, ONE, ONE), facts=Facts.of(TRUE))
SPANS = [Interval(lo, hi) for lo in (-inf, -3, -1, 0, 1, 2) for hi in (-2, 0, 1, 3, inf) if lo <= hi]

EVEN, ODD = frozenset({0}), frozenset({1})
PARITY = Domain("parity", EVEN | ODD, frozenset(), operator.le, operator.or_, operator.or_)
PARITY.transfer(Primitive.LITERAL)(lambda context, op: frozenset({op.attribute % 2}))
PARITY.transfer(Primitive.ADD)(lambda context, op, a, b: frozenset((x + y) % 2 for x in a for y in b))

ARITHMETIC = {
    "__add__": operator.add,
    "__sub__": operator.sub,
    "__mul__": operator.mul,
    "minimum": min,
    "maximum": max,
    **{name: oracle.PLAIN[name] for name in ("floordiv", "mod", "truncdiv", "truncmod")},
}


def members(span):
    return [k for k in (-100, *range(-4, 5), 100) if span.lo <= k <= span.hi]


@pytest.mark.parametrize("name", ARITHMETIC)
def test_interval_arithmetic_covers_every_result(name):
    for a, b in itertools.product(SPANS, repeat=2):
        result = getattr(a, name)(b)
        assert all(result.lo <= ARITHMETIC[name](x, y) <= result.hi for x in members(a) for y in members(b)), (a, b)


def test_interval_arithmetic_is_tight_on_plain_cases():
    assert Interval(-2, 3) * Interval(4, 5) == Interval(-10, 15)
    assert exactly(0) * EVERYTHING == exactly(0)
    assert Interval(0, 127).floordiv(exactly(32)) == Interval(0, 3)
    assert Interval(1, 127).wrapped(I8.limits) == Interval(1, 127)
    assert Interval(1, 128).wrapped(I8.limits) == Interval(-128, 127)


LATTICES = [
    (INTERVALS, [NOTHING, Interval(3, 2), *SPANS]),
    (SYMBOLIC, [Flat.BOTTOM, Flat.TOP, ZERO, ONE, var("n")]),
    (PARITY, [PARITY.bottom, EVEN, ODD, PARITY.top]),
]


@pytest.mark.parametrize(("domain", "values"), LATTICES, ids=[domain.name for domain, _ in LATTICES])
def test_lattice_laws(domain, values):
    leq = domain.leq
    assert all(leq(domain.bottom, a) and leq(a, a) and leq(a, domain.top) for a in values)
    assert not leq(domain.top, domain.bottom)
    for a, b in itertools.product(values, repeat=2):
        joined = domain.join(a, b)
        assert leq(a, joined) and leq(b, joined) and leq(joined, domain.widen(a, b))
        for c in values:
            assert leq(joined, c) == (leq(a, c) and leq(b, c))
            assert leq(a, c) or not (leq(a, b) and leq(b, c))


@pytest.mark.parametrize(
    ("domain", "chain"),
    [(INTERVALS, [Interval(20 - k, 20 + k) for k in range(50)]), (SYMBOLIC, [const(k) for k in range(50)])],
    ids=["intervals", "symbolic"],
)
def test_widening_stops_an_endless_chain(domain, chain):
    assert len(set(itertools.accumulate(chain, domain.widen))) <= 4


def test_a_second_transfer_for_one_primitive_is_refused():
    with pytest.raises(ValueError, match="parity already has a transfer function for ADD"):
        PARITY.transfer(Primitive.ADD)(lambda context, op, a, b: a)


_numbers = itertools.count()


def register(dtype=I32):
    return Register(next(_numbers), dtype, ())


def op(primitive, *operands, attribute=None, dtype=I32):
    return Op(primitive, register(dtype), operands, attribute, HERE)


def test_bottom_is_strict_and_a_missing_transfer_is_top():
    product = op(Primitive.MULTIPLY, register(), register())
    assert PARITY.apply(CONTEXT, product, [EVEN, EVEN]) == PARITY.top
    assert PARITY.apply(CONTEXT, product, [EVEN, PARITY.bottom]) == PARITY.bottom


MACHINE = {
    Primitive.ADD: operator.add,
    Primitive.SUBTRACT: operator.sub,
    Primitive.MULTIPLY: operator.mul,
    Primitive.MINIMUM: min,
    Primitive.MAXIMUM: max,
    Primitive.QUOTIENT: oracle.truncdiv,
    Primitive.REMAINDER: oracle.PLAIN["truncmod"],
    Primitive.AND: operator.and_,
    Primitive.OR: operator.or_,
    Primitive.XOR: operator.xor,
    Primitive.NEGATE: operator.neg,
    Primitive.ABS: abs,
    Primitive.NOT: operator.invert,
    Primitive.CAST: operator.pos,
}
UNARY = (Primitive.NEGATE, Primitive.ABS, Primitive.NOT, Primitive.CAST)


@pytest.mark.parametrize("seed", range(40))
def test_both_domains_describe_wrapping_arithmetic(seed):
    rng, n = random.Random(seed), var("n")
    sizes = range(start := rng.choice((-130, -3, 0, 1, 120, 250)), start + 10)
    context = SimpleNamespace(facts=Facts.of(within_box([n - start], [len(sizes)])))
    program = [op(Primitive.SCALAR, attribute=term, dtype=d) for d in (I8, U8, I32) for term in (n, const(3))]
    for _ in range(12):
        primitive, a = rng.choice(list(MACHINE)), rng.choice(program).result
        b = rng.choice([step.result for step in program if step.result.dtype is a.dtype])
        dtype = rng.choice((I8, U8, I32)) if primitive is Primitive.CAST else a.dtype
        program.append(op(primitive, *((a,) if primitive in UNARY else (a, b)), dtype=dtype))
    spans, terms = (interpret(domain, tuple(program), context) for domain in (INTERVALS, SYMBOLIC))
    for size in sizes:
        held = {}
        for step in program:
            operands, result = [held[r] for r in step.operands], step.result
            if step.primitive in (Primitive.QUOTIENT, Primitive.REMAINDER) and operands[1] == 0:
                break
            ideal = MACHINE[step.primitive](*operands) if operands else oracle.value(step.attribute, {n: size})
            held[result] = oracle.wrap(ideal, *result.dtype.limits)
            assert exactly(held[result]) <= spans[result], step
            assert oracle.value(exact(context, result, terms[result]), {n: size}) == held[result], step


def counting_loop(initial, increment, cap=None):
    """v = initial; for i in range(10): v = min(v + increment, cap)."""
    literals = [op(Primitive.LITERAL, attribute=k) for k in (0, 10, 1, initial, increment, cap or 0)]
    start, stop, step, first, addend, ceiling = (literal.result for literal in literals)
    current = register()
    body = [op(Primitive.ADD, current, addend)]
    body += [op(Primitive.MINIMUM, body[0].result, ceiling)] if cap else []
    v = Carried("v", first, current, body[-1].result, register())
    loop = Loop(register(), start, stop, step, False, (v,), tuple(body), HERE)
    return (*literals, loop), loop, v


@pytest.mark.parametrize(("initial", "increment", "cap"), [(0, 3, None), (5, -2, None), (0, 3, 20), (0, 2**30, None)])
def test_an_interval_invariant_covers_every_iteration(initial, increment, cap):
    program, loop, v = counting_loop(initial, increment, cap)
    values, held = interpret(INTERVALS, program, CONTEXT), initial
    for i in range(10):
        assert exactly(i) <= values[loop.index] and exactly(held) <= values[v.current]
        held = min(oracle.wrap(held + increment, *I32.limits), cap or inf)
        assert exactly(held) <= values[v.next]
    assert exactly(held) <= values[v.final]


def test_narrowing_recovers_a_cap():
    program, _, v = counting_loop(0, 3, cap=20)
    assert interpret(INTERVALS, program, CONTEXT)[v.final].hi == 20


@pytest.mark.parametrize(("initial", "increment", "parity"), [(0, 2, EVEN), (1, 4, ODD), (0, 1, EVEN | ODD)])
def test_the_protocol_is_enough_for_a_new_domain(initial, increment, parity):
    program, _, v = counting_loop(initial, increment)
    assert interpret(PARITY, program, CONTEXT)[v.final] == parity


def test_a_symbolic_variable_survives_a_loop_only_if_unchanged():
    for increment, expected in ((0, const(7)), (1, Flat.TOP)):
        program, _, v = counting_loop(7, increment)
        assert interpret(SYMBOLIC, program, CONTEXT)[v.final] is expected


def test_a_merge_covers_both_arms():
    test = op(Primitive.OPAQUE, dtype=BOOL)
    one, five = (op(Primitive.LITERAL, attribute=k) for k in (1, 5))
    merge = Merge(register(), one.result, five.result)
    program = (test, Branch(test.result, (one,), (five,), (merge,), HERE))
    assert interpret(INTERVALS, program, CONTEXT)[merge.result] == Interval(1, 5)
    assert interpret(PARITY, program, CONTEXT)[merge.result] == ODD
