"""Alignment: which accesses can be vectorised, and which are uncoalesced."""

from functools import reduce
from typing import NamedTuple

from formalera.extend import Domain, Note, Primitive, equal, lanes, substitute


class Bits(NamedTuple):
    """The integers that are `low` modulo 2**known. A power of two survives wrapping, and no other modulus does."""

    known: int
    low: int


def bits(known, low):
    return Bits(known, low % 2**known)


def zeros(a):
    """How many of the lowest bits are surely 0."""
    return (a.low & -a.low).bit_length() - 1 if a.low else a.known


def either(a, b):
    return bits(zeros(bits(min(a.known, b.known), a.low - b.low)), a.low)


def plus(a, b, sign=1):
    return bits(min(a.known, b.known), a.low + sign * b.low)


def times(a, b):
    return bits(min(a.known + zeros(b), b.known + zeros(a), 64), a.low * b.low)


# A value is (first lane, step along the last axis, step along the one before). None is bottom.
ANY, ZERO = Bits(0, 0), Bits(64, 0)
TOP = (ANY, ANY, ANY)


def join(a, b):
    return tuple(map(either, a, b)) if a and b else a or b


def show(value):
    parts = [f"{low} mod 2^{known}" if known else "?" for known, low in value or ()]
    return "first {}, steps {} and {}".format(*parts) if value else "unreachable"


# Each join can only forget bits, so it is its own widening.
ALIGNMENT = Domain("alignment", TOP, None, lambda a, b: join(a, b) == b, join, widen=join, show=show)


def rule(*primitives):
    """Registers a rule for integer tiles of up to two axes. The result keeps the bits that its dtype has."""

    def register(function):
        @ALIGNMENT.transfer(*primitives)
        def transfer(launch, op, *values):
            if any(not r.dtype.is_integer or len(r.shape) > 2 for r in (op.result, *op.operands)):
                return TOP
            result = function(launch, op, *map(spread, op.operands, values))
            return tuple(bits(min(known, op.result.dtype.bits), low) for known, low in result)

    return register


def extents(register):
    return (1, 1, *register.shape)[:-3:-1]


def spread(register, value):
    """Broadcasting repeats an axis of one lane, so its step is 0."""
    return value[0], *(step if n > 1 else ZERO for n, step in zip(extents(register), value[1:], strict=True))


def every_lane(value):
    return reduce(plus, [times(step, ANY) for step in value[1:]], value[0])


rule(Primitive.LITERAL)(lambda launch, op: (bits(64, op.attribute), ZERO, ZERO))
rule(Primitive.INDEX)(lambda launch, op: (ZERO, bits(64, 1), ZERO))
rule(Primitive.ADD)(lambda launch, op, a, b: map(plus, a, b))
rule(Primitive.SUBTRACT)(lambda launch, op, a, b: map(plus, a, b, [-1] * 3))
rule(Primitive.COUNTER)(lambda launch, op, start, stop, step: (plus(start[0], times(step[0], ANY)), ZERO, ZERO))
rule(Primitive.CAST)(lambda launch, op, a: [bits(min(known, op.operands[0].dtype.bits), low) for known, low in a])
rule(Primitive.BROADCAST)(lambda launch, op, a: a)


@rule(Primitive.MULTIPLY)
def multiply(launch, op, a, b):
    """The step of a product is da * b + a * db, with a and b at some lanes."""
    steps = (plus(times(a[axis], every_lane(b)), times(every_lane(a), b[axis])) for axis in (1, 2))
    return times(a[0], b[0]), *steps


@rule(Primitive.RESHAPE)
def reshape(launch, op, a):
    """As in `rows[:, None]`."""
    old, new = extents(op.operands[0]), extents(op.result)
    return a if old == new else (a[0], a[2], a[1]) if old == new[::-1] and 1 in old else TOP


@rule(Primitive.SCALAR)
def scalar(launch, op):
    """A size or a stride. The interval domain may know its value, or the polyhedra a divisor."""
    if (span := launch.range_of(op.result)).lo == span.hi:
        return bits(64, span.lo), ZERO, ZERO
    return Bits(max(k for k in range(5) if launch.facts.proves(equal(op.attribute % 2**k, 0))), 0), ZERO, ZERO


def is_uniform(launch, mask, lane, width):
    """Whether the mask takes or leaves each group of lanes whole."""
    if (term := launch.term_of(mask)) is None:
        return False
    leader = substitute(term, {lane: lane - lane % width})
    return launch.facts.assume(term).proves(leader) and launch.facts.assume(leader).proves(term)


def judge(launch, op, element):
    offset, mask = op.operands[:2]
    value = spread(offset, launch.value_of(ALIGNMENT, offset))
    axis = next((axis for axis in (1, 2) if value[axis].known >= 32 and value[axis].low == 1), None)
    if axis is None:
        apart = all(low not in (1, 2**known - 1) for known, low in value[1:]) and min(map(zeros, value[1:])) < 32
        return "is uncoalesced" if apart else "may be uncoalesced"
    # A vector has up to 128 bits, and starts at a multiple of its length.
    width = min(128 // max(element.bits, 8), offset.shape[-axis], 2 ** min(zeros(value[0]), zeros(value[3 - axis])))
    while width > 1 and not is_uniform(launch, mask, lanes(offset.shape)[-axis], width):
        width //= 2
    return f"can be vectorised by {width}" if width > 1 else "is contiguous, but its start or its mask is not aligned"


@ALIGNMENT.check
def accesses(subject):
    for launch in subject.launches:
        for op in launch.ops:
            if op.primitive in (Primitive.LOAD, Primitive.STORE) and extents(op.operands[0]) != (1, 1):
                verdict = judge(launch, op, (op.result or op.operands[2]).dtype)
                yield Note(f"the {op.primitive.name.lower()} of {op.attribute.parameter} {verdict}", op.location)
