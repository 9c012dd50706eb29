"""The operations that terms are built from, and the records that they hold. `table` says what each one does."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from fractions import Fraction
from typing import NamedTuple

from formalera.domains.core.accuracy import Accuracy
from formalera.domains.core.dtypes import DType
from formalera.domains.core.enums import quick_members
from formalera.domains.core.primitives import Location

Number = int | Fraction


@quick_members
class Sort(Enum):
    __hash__ = object.__hash__  # Enum's own is Python code, and every term is looked up by its sort.

    BOOL = "bool"
    INT = "int"
    REAL = "real"


@quick_members
class TermOp(StrEnum):
    """Comments give `(args; data)`. The values are stored in findings and shown to plug-ins, so they never change."""

    CONST = "const"  # (; number)
    VAR = "var"  # (; name) An integer.
    POLYNOMIAL = "poly"  # (*monomials; coefficients)
    MONOMIAL = "product"  # (*atoms; exponents)
    GROUP = "group"  # (polynomial) In brackets, so that it is an atom.

    FLOORDIV = "floordiv"  # (n, d) Python's n // d.
    MOD = "mod"  # (n, d) Python's n % d.
    TRUNCDIV = "truncdiv"  # (n, d) C's n / d.
    TRUNCMOD = "truncmod"  # (n, d) C's n % d.
    MIN = "min"  # (a, b) Of integers.
    MAX = "max"  # (a, b) Of integers.
    WRAP = "wrap"  # (n; limits) What a machine integer with these limits holds in place of n.
    BOUNDED = "within"  # (n, least, greatest, *sizes; a Theory or None) n, known to lie in that range.
    BITWISE = "bitwise"  # (a, b; name) "and", "or" or "xor".
    SHIFTED = "shifted"  # (n, count; name) "left" is n * 2^count, and "right" n // 2^count. Only for a count in 0..63.
    TRUNCATE = "truncate"  # (x; limits) The integer part of a real. Undefined outside the limits.
    SEGMENT = "segment"  # (position, first offset) Which segment of a vector of offsets holds the position.
    LOCATED = "located"  # (value, first element of a row; search) Where the row has the value. See `lookups`.

    TRUE = "true"
    FALSE = "false"
    NONNEGATIVE = "nonnegative"  # (n) n >= 0, of an integer.
    ZERO = "zero"  # (n) n == 0, of an integer.
    NOT = "not"  # (atom)
    AND = "and"  # (*conditions)
    OR = "or"  # (*conditions)
    SELECT = "select"  # (condition, then, otherwise)
    EXISTS = "exists"  # (where, TRUE; binder) Whether some integer point satisfies `where`.
    COMPARE = "compare"  # (a, b; comparison) Of reals. False if either is NaN.

    INFINITY = "infinity"  # (; 1 or -1)
    NAN = "nan"
    PI = "pi"
    LITERAL = "literal"  # (; literal) A float that may be a rounded constant.
    READ = "read"  # (*indices; name) An element of an input.
    UNKNOWN = "unknown"  # (tainted, *indices; cause) A value that the engine cannot describe.
    OPAQUE = "opaque"  # (*indices; name) A finite number that a proof uses without knowing it.
    ADD = "add"  # (a, b) Of reals, as written.
    MULTIPLY = "multiply"  # (a, b) Of reals, as written.
    NEGATIVE = "negative"  # (x)
    POWER = "power"  # (base; exponent)
    EXP = "exp"  # (x)
    LOG = "log"  # (x)
    REAL_MAX = "greatest"  # (*reals)
    ROUNDED = "rounded"  # (x; rounding) A narrowing cast, which is x over the reals.
    # (x; name) "erf", "sin", "cos", "floor" or "rint". Where floats matter, also "tanh", "expm1", "log1p", "exp2" and
    # "log2", which a library computes more accurately than their formulas in `reals.FUNCTIONS` would be.
    # In a comparison, also the name of a format: see `formats.rounding`.
    FUNCTION = "function"
    COMPUTED_AS = "computed as"  # (actual, defined) Equal over the reals. A torch operation computes the first.
    FLOAT = "float"  # (x; operation) What a machine operation gives for the exact result x.

    SUM_OVER = "sum"  # (where, body; binder) Over the integer points that satisfy `where`.
    MAX_OVER = "most"  # (where, body; binder) -inf if there is no point.
    PRODUCT_OVER = "prod"  # (where, body; binder)
    SCAN = "scan"  # (where, recurrence; binder) A sequence of states. It binds a counter and the state's indices.
    RECURRENCE = "recurrence"  # (initial, step) The body of a scan.
    PREVIOUS = "previous"  # (counter, *indices) In a scan's step: an element of the state before it.
    STATE = "state"  # (scan, count, *indices) An element of the state after `count` steps.

    RANKING = "ranking"  # (where, key; binder) The points 0, 1, 2 and so on, in the order of falling keys.
    PLACE = (
        "place"  # (ranking, k, count; ties) Its k-th point, of the first `count` that one call takes. See `rankings`.
    )

    # Each of the rest lives within one algorithm, and has no value.
    FORMAL_LOG = "formal_log"  # (factor) Marks a factor while products are merged as sums.
    HOLDER = "holder"  # (exists) The dimension that stands for an EXISTS in isl.
    REMAINDER = "remainder"  # (n % d) The fact that it is n - d * (n // d).
    DIGITS = "digits"  # (n % d) The left side of an equation that waits for n // d.
    SHIFT = "shift"  # (x) A part of torch's formula that cancels over the reals, and keeps floats in range.
    CUT_OFF = "cut off"  # (actual, ideal) Where torch departs from a function's definition.


class Binder(NamedTuple):
    arity: int  # How many variables it binds.
    height: int  # One more than that of any binder inside it. Its variables are named after this.


class Search(NamedTuple):
    dim: int  # The index that it gives.
    rows: int  # How many leading indices name the row.
    marker: int  # -1 if the least value of the range is left out, 1 if the greatest is, and else 0.


class FloatComparison(NamedTuple):
    relation: str  # "<", "<=" or "==".
    on_machine: bool  # Whether floats have rounded the operands, so that real algebra must not decide it.


class FloatLiteral(NamedTuple):
    written: float
    dtype: DType  # That of the operation which reads it.


class FloatOperation(NamedTuple):
    dtype: DType  # The format that it rounds to.
    accuracy: Accuracy
    location: Location | None
    repeats: int = 1  # How many such roundings one operand may pass through, as in a sum.
    # If it rounds an operand of a matrix product: the tensors that the two operands are made from.
    operand_of: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Cause:
    """Why a value is not known. Equal causes at equal indices stand for equal values."""

    kind: str  # One of those in `reals`.
    reason: str
    location: Location | None = None
    serial: tuple[int, ...] = ()
    subject: str = field(default="", repr=False)  # The name in `reason`. It has no part in the order of terms.
