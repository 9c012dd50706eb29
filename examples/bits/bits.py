"""A domain of the bits that may be set. isl knows sums and products, but nothing of `|` and `^`."""

from formalera.extend import TRUE, Domain, Note, Primitive

# A value is a Python integer: 0b0110 stands for 0, 2, 4 and 6. A negative one lets the sign be set. None is bottom.
ANY = -1


def join(a, b):
    return b if a is None else a if b is None else a | b


def up_to(greatest):
    """The bits of 0..greatest."""
    return (1 << greatest.bit_length()) - 1


def of_range(dtype, span):
    return ANY if span.lo < 0 else span.lo if span.lo == span.hi else up_to(span.hi)


def implies(value, term):
    return TRUE if value is None or value < 0 else (term >= 0) & (term <= value)


def fitted(dtype, value):
    """A result that may wrap can be anything."""
    return value if dtype.is_integer and 0 <= value <= dtype.limits[1] else ANY


# Each join sets bits, of which there are at most 64, so it is its own widening.
BITS = Domain(
    "bits",
    top=ANY,
    bottom=None,
    leq=lambda a, b: join(a, b) == b,
    join=join,
    widen=join,
    show=lambda value: "none" if value is None else bin(value),
    lanewise=True,
    of_range=of_range,
    implies=implies,
)


@BITS.transfer(Primitive.LITERAL, Primitive.SCALAR, Primitive.PROGRAM, Primitive.INDEX)
def leaf(launch, op):
    """The interval domain knows these."""
    dtype = op.result.dtype
    return of_range(dtype, launch.range_of(op.result)) if dtype.is_integer else ANY


@BITS.transfer(Primitive.AND)
def both(launch, op, a, b):
    return fitted(op.result.dtype, a & b)


@BITS.transfer(Primitive.OR, Primitive.XOR)
def either(launch, op, a, b):
    return fitted(op.result.dtype, a | b)


@BITS.transfer(Primitive.ADD)
def add(launch, op, a, b):
    return ANY if a < 0 or b < 0 else fitted(op.result.dtype, up_to(a + b))


@BITS.transfer(Primitive.CAST)
def cast(launch, op, a):
    return fitted(op.result.dtype, a)


@BITS.transfer(Primitive.SHIFT_LEFT, Primitive.SHIFT_RIGHT)
def shift(launch, op, a, _):
    count = launch.range_of(op.operands[1])
    if count.lo != count.hi or not 0 <= count.lo < op.result.dtype.bits:
        return ANY
    return fitted(op.result.dtype, a << count.lo if op.primitive is Primitive.SHIFT_LEFT else a >> count.lo)


@BITS.refine(Primitive.LESS, Primitive.LESS_EQUAL)
def compared(launch, op, outcome, a, b):
    """Of two numbers that are not negative, the lesser has no bit above the greater's greatest value."""
    if a < 0 or b < 0:
        return a, b
    strictly = (op.primitive is Primitive.LESS) == outcome
    return (a & up_to(max(b - strictly, 0)), b) if outcome else (a, b & up_to(max(a - strictly, 0)))


@BITS.check
def addresses(subject):
    for launch in subject.launches:
        for op in launch.ops:
            if op.primitive is Primitive.STORE and (value := launch.value_of(BITS, op.operands[0])) not in (None, ANY):
                yield Note(f"an offset into {op.attribute.parameter} has at most the bits {bin(value)}", op.location)
