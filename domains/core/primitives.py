"""The small language that every builtin lowers to, and that domains implement.

A program is structured and in SSA form: each register has one definition, and calls are inlined.
Pointers are gone: an access names its buffer and takes an i64 offset, in elements from its start.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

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
    shape: tuple[int, ...]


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
    MULTIPLY = auto()  # (a, b; None, or a narrower format that the hardware rounds them to, such as "tf32")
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

    FOLD = auto()  # (tile; (kind, axis)) kind is "sum", "max" or "min"; the axis, >= 0, is dropped.
    SCAN = auto()  # (tile; (kind, axis, reverse)) The inclusive prefix folds.
    COMBINE = auto()  # (*tiles; (Combiner, position)) One result of a fold or scan by any function.

    LOAD = auto()  # (offset, mask[, other]; Pointee) Masked-off lanes hold `other`, or are undefined.
    STORE = auto()  # (offset, mask, value; Pointee) The value has the buffer's dtype. No result.
    ATOMIC = auto()  # (offset, mask, value; (Pointee, kind)) "sum", "max", "min" or another name.
    BARRIER = auto()  # () Orders this program's accesses. No result.
    PROMISE = auto()  # (bool; what the kernel told the compiler) Must hold in every lane. No result.

    OPAQUE = auto()  # (*inputs; what it is) A pure operation whose value is not modelled.


@dataclass(frozen=True, slots=True)
class Pointee:
    """What an access goes through."""

    buffer: str  # Its name in the Plan.
    parameter: str  # The kernel's name for it, for reports.
    tma: bool = False  # Whether the copy engine makes the access, and not the program's threads.


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """Where an access has a result, that and all its operands broadcast to the offset's shape."""

    primitive: Primitive
    result: Register | None
    operands: tuple[Register, ...]
    attribute: Any
    location: Location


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
