"""The small language that every builtin lowers to, and that domains implement.

A program is structured and in SSA form: each register has one definition, and calls are inlined.
Pointers are gone: an access names its buffer and takes an i64 offset, in elements from its start.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from formalera.domains.core.dtypes import DType
from formalera.domains.core.enums import quick_members


@dataclass(frozen=True, slots=True)
class Location:
    file: str
    line: int
    text: str = ""  # The statement as written, on one line.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True, eq=False)
class Register:
    """A tile. A scalar has the shape ()."""

    number: int  # Unique in its program.
    dtype: DType
    shape: tuple[int, ...]  # In a program that stands for several blocks, an extent above 1 may be a Term.


@quick_members
class Primitive(Enum):
    """Comments give `(operands; attribute)`.

    Operands of an elementwise primitive or an access broadcast as in numpy. Those of an arithmetic
    one or a comparison have one dtype: every promotion is an explicit CAST. Integers wrap.
    """

    __hash__ = object.__hash__  # Enum's own is Python code, and every operation is looked up in tables.

    LITERAL = auto()  # (; a bool, int or float as written, not yet rounded to the result's dtype)
    SCALAR = auto()  # (; a Term over the sizes, wrapped to the result's dtype if it does not fit)
    PROGRAM = auto()  # (; axis) This program's id.
    INDEX = auto()  # () 0, 1, ... along the result's one axis.
    COUNTER = auto()  # (start, stop, step) The index of a Loop. Only the interpreter makes these.

    BROADCAST = auto()  # (tile) To the result's shape.
    RESHAPE = auto()  # (tile) Row-major, to the result's shape.
    PERMUTE = auto()  # (tile; order) Result axis i is the operand's axis order[i].
    GATHER = auto()  # (tile, index; axis) numpy's take_along_axis; undefined where out of range.

    ADD = auto()  # Never on bools.
    SUBTRACT = auto()
    MULTIPLY = auto()
    NEGATE = auto()
    ABS = auto()
    MINIMUM = auto()  # (a, b; whether a NaN operand gives NaN. If not, it gives the other one.)
    MAXIMUM = auto()
    DIVIDE = auto()  # Floats.
    MATH = auto()  # (float; a key of terms.reals.FUNCTIONS)
    QUOTIENT = auto()  # Integers, rounding toward zero; undefined for a zero divisor.
    REMAINDER = auto()
    AND = auto()  # Bools or integers.
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHIFT_LEFT = auto()  # Undefined for a count outside the width.
    SHIFT_RIGHT = auto()  # Arithmetic for a signed dtype, else logical.
    LESS = auto()  # Comparisons are never on bools, and false on NaN.
    LESS_EQUAL = auto()
    EQUAL = auto()
    SELECT = auto()  # (bool, then, otherwise)
    CAST = auto()  # (tile) By value. To bool: != 0. Float to integer: truncates; undefined out of range.

    FOLD = auto()  # (tile; FoldAttribute) Drops the axis.
    SCAN = auto()  # (tile; ScanAttribute) The inclusive prefix folds.
    COMBINE = auto()  # (*tiles; CombineAttribute) One result of a fold or scan by any function.
    # (left, right; None, or a narrower format that the hardware rounds them to, such as "tf32") The matrix product
    # over the last two axes, summed in the result's dtype. `Op.definition` spells it in other primitives.
    DOT = auto()

    LOAD = auto()  # (offset, mask[, other]; Pointee) Masked-off lanes hold `other`, or are undefined.
    STORE = auto()  # (offset, mask, value; Pointee) The value has the buffer's dtype. No result.
    ATOMIC = auto()  # (offset, mask, value; AtomicAttribute)
    BARRIER = auto()  # () Orders this program's accesses. No result.
    PROMISE = auto()  # (bool; what the kernel told the compiler) Must hold in every lane. No result.

    OPAQUE = auto()  # (*inputs; what it is) A pure operation whose value is not modelled.


@dataclass(frozen=True, slots=True)
class Pointee:
    """What an access goes through."""

    buffer: str  # Its name in the Plan.
    parameter: str  # The kernel's name for it, for reports.
    tma: bool = False  # Whether the copy engine makes the access, and not the program's threads.


class Routine(NamedTuple):
    """How the device computes a float operation. It changes nothing over the reals; `accuracy` says what it costs.

    - "": as Triton's operator or function does by default.
    - "rn", "rz", "rd", "ru": correctly rounded, in that direction.
    - "library", "fast": by libdevice, or by the hardware's approximation.
    - "fused": not rounded, as part of a later operation.
    - "pow", "small pow", "tan", "erfc": that function's last part.
    - "squaring": the logarithm in a power whose exponent is an integer.
    - "serial", "tensor", "split", "short": a matrix product, or the addition to its accumulator. By fused
      multiply-adds, by tensor cores, by several of their products, or in their short accumulator for fp8.
    """

    name: str = ""
    products: int = 0  # How many a matrix product sums in one run.
    flushes: bool = False  # Whether a correctly rounded operation flushes float32's subnormals.


PLAIN, FUSED = Routine(), Routine("fused")


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """Where an access has a result, that and all its operands broadcast to the offset's shape."""

    primitive: Primitive
    result: Register | None
    operands: tuple[Register, ...]
    attribute: Any  # ATTRIBUTES has its type.
    location: Location
    routine: Routine = PLAIN
    # Other primitives that compute the same result, for whatever has no rule of its own for this one. Only DOT has any.
    definition: tuple[Op, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if type(self.attribute) is tuple and hasattr(record := ATTRIBUTES.get(self.primitive, tuple), "_make"):
            object.__setattr__(self, "attribute", record._make(self.attribute))  # A plug-in may give a bare tuple.
        object.__setattr__(self, "definition", _sum_of_products(self) if self.primitive is Primitive.DOT else ())

    @property
    def out(self) -> Register:
        """The result, of a primitive that has one."""
        assert self.result is not None
        return self.result


def _sum_of_products(dot: Op) -> tuple[Op, ...]:
    """(m, k, 1) times (1, k, n), summed over k. The registers in between have negative numbers."""
    result, (left, right), ops = dot.out, dot.operands, list[Op]()

    def emit(primitive: Primitive, dtype: DType, shape: tuple[int, ...], *operands: Register) -> Register:
        register = Register(len(ops) - 8 * (result.number + 1), dtype, shape)
        ops.append(Op(primitive, register, operands, None, dot.location, FUSED))
        return register

    def factor(tile: Register, shape: tuple[int, ...]) -> Register:
        tile = emit(Primitive.RESHAPE, tile.dtype, shape, tile)
        return tile if tile.dtype == result.dtype else emit(Primitive.CAST, result.dtype, shape, tile)

    rows, columns = factor(left, (*left.shape, 1)), factor(right, (*right.shape[:-2], 1, *right.shape[-2:]))
    products = emit(Primitive.MULTIPLY, result.dtype, (*left.shape, right.shape[-1]), rows, columns)
    along = FoldAttribute("sum", len(left.shape) - 1)
    return *ops, Op(Primitive.FOLD, result, (products,), along, dot.location, dot.routine)


@dataclass(frozen=True, slots=True, eq=False)
class Combiner:
    """`body` computes `merged` from `first` and `second`, which are scalars, one for each tile.

    It is applied along `axis` in a tree that the compiler picks. A scan keeps the order of the lanes.
    """

    first: tuple[Register, ...]
    second: tuple[Register, ...]
    merged: tuple[Register, ...]
    body: tuple[Op, ...]
    axis: int
    reverse: bool | None  # None for a fold, which drops the axis.


class FoldAttribute(NamedTuple):
    kind: str  # "sum", "max" or "min".
    axis: int  # Never negative.


class ScanAttribute(NamedTuple):
    kind: str
    axis: int
    reverse: bool


class CombineAttribute(NamedTuple):
    combiner: Combiner
    position: int  # Which of its results this is.


class AtomicAttribute(NamedTuple):
    pointee: Pointee
    kind: str  # "sum", "max", "min" or another name.


# The type of `Op.attribute`. That of any other primitive is None.
ATTRIBUTES: dict[Primitive, Any] = {
    Primitive.LITERAL: bool | int | float,
    Primitive.SCALAR: Any,  # A Term, which is defined on top of this module.
    Primitive.PERMUTE: tuple[int, ...],
    Primitive.FOLD: FoldAttribute,
    Primitive.SCAN: ScanAttribute,
    Primitive.COMBINE: CombineAttribute,
    Primitive.DOT: str | None,
    Primitive.ATOMIC: AtomicAttribute,
    **dict.fromkeys((Primitive.PROGRAM, Primitive.GATHER), int),
    **dict.fromkeys((Primitive.MINIMUM, Primitive.MAXIMUM), bool | None),
    **dict.fromkeys((Primitive.LOAD, Primitive.STORE), Pointee),
    **dict.fromkeys((Primitive.MATH, Primitive.PROMISE, Primitive.OPAQUE), str),
}


@dataclass(frozen=True, slots=True, eq=False)
class Merge:
    """`result` is `then` or `otherwise`, by the arm that ran. All three have one type."""

    result: Register
    then: Register
    otherwise: Register


@dataclass(frozen=True, slots=True, eq=False)
class Branch:
    """An arm may end in a Return. Its side of each merge is still a register that it can see."""

    condition: Register  # A bool scalar.
    then: Block
    otherwise: Block
    merges: tuple[Merge, ...]
    location: Location


@dataclass(frozen=True, slots=True, eq=False)
class Carried:
    """A variable that a loop changes. All four registers have one type."""

    name: str
    initial: Register  # Before the loop.
    current: Register  # At the start of an iteration.
    next: Register  # At its end.
    final: Register  # After the loop.


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """index = start, start + step, ... while index < stop (or > stop, if `descending`).

    The four are scalars of one signed dtype. Only a descending loop has a negative step, a LITERAL.
    """

    index: Register
    start: Register
    stop: Register
    step: Register
    descending: bool
    carried: tuple[Carried, ...]
    body: Block
    location: Location
    stages: int | None = None  # Its own `num_stages`.


@dataclass(frozen=True, slots=True, eq=False)
class While:
    """Runs `test`, which defines the bool scalar `condition`, before each iteration and after the last."""

    test: Block
    condition: Register
    carried: tuple[Carried, ...]
    body: Block
    location: Location


@dataclass(frozen=True, slots=True, eq=False)
class Return:
    """Leaves the nearest Call with its results, or else the program. It never leaves a loop."""

    values: tuple[Register, ...]
    location: Location


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """An inlined function that returns under a Branch. Every path through it ends in a Return."""

    results: tuple[Register, ...]
    body: Block
    location: Location


Statement = Op | Branch | Loop | While | Call | Return
Block = tuple[Statement, ...]


def pointee_of(op: Op) -> Pointee:
    pointee: Pointee = op.attribute.pointee if op.primitive is Primitive.ATOMIC else op.attribute
    return pointee


def statements(block: Block) -> Iterator[Statement]:
    """Every statement at any depth, in the order of the text."""
    for statement in block:
        yield statement
        match statement:
            case Branch():
                yield from statements(statement.then + statement.otherwise)
            case While():
                yield from statements(statement.test + statement.body)
            case Loop() | Call():
                yield from statements(statement.body)


def ops_in(block: Block, *primitives: Primitive) -> list[Op]:
    """Every operation at any depth, in the order of the text; with `primitives`, only those."""
    return [s for s in statements(block) if isinstance(s, Op) and (not primitives or s.primitive in primitives)]
