"""Terms over the extended reals, kept as written.

Nothing here cancels or distributes, since `x / x` and `0 * x` may be undefined: `values.definedness`
reads that off first. An integer term is a real term too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from formalera.domains.core.dtypes import F32, DType
from formalera.domains.terms.core import Term, bind, const, node, ordered
from formalera.domains.terms.integers import within
from formalera.domains.terms.logic import FALSE, all_of, select
from formalera.domains.terms.ops import Cause, FloatComparison, FloatLiteral, FloatOperation, Number, Sort, TermOp
from formalera.domains.terms.polynomials import ONE, ZERO

INFINITY = node(TermOp.INFINITY, Sort.REAL, data=1)
MINUS_INFINITY = node(TermOp.INFINITY, Sort.REAL, data=-1)
NAN = node(TermOp.NAN, Sort.REAL)
PI = node(TermOp.PI, Sort.REAL)


def literal(written: float, dtype: DType = F32) -> Term:
    """A float as an operation in `dtype` sees it. `normal.literals` reads the inexact ones."""
    held = float(dtype.round(written))
    if not math.isfinite(held):
        return NAN if math.isnan(held) else INFINITY if held > 0 else MINUS_INFINITY
    # A short binary fraction means itself. A long one may be a rounded constant.
    numerator = Fraction(held).numerator
    if held == 0 or (held == written and (held.is_integer() or abs(numerator) < 1 << 12)):
        return const(Fraction(held))
    return node(TermOp.LITERAL, Sort.REAL, data=FloatLiteral(written, dtype))


def read(tensor: str, indices: Sequence[Term], sort: Sort = Sort.REAL) -> Term:
    """An element of an input. It is finite."""
    return node(TermOp.READ, sort, tuple(indices), tensor)


# The kinds of `Cause`.
UNINITIALISED = "uninitialised"  # Memory that nothing wrote.
UNDEFINED = "undefined"  # A masked-off lane with no `other`.
LEFT_OVER = "left over"  # What an autotuner's trial runs wrote. The serial starts with the launch's stage.
UNTRACKED = "untracked"  # Memory that the engine lost track of. It may be uninitialised too.
UNMODELLED = "unmodelled"  # A proper value that the engine cannot describe.


def unknown(cause: Cause, sort: Sort, indices: Sequence[Term], tainted: Term = FALSE) -> Term:
    """Some value for each of `indices`. Where `tainted`, it may come from an undefined one."""
    return node(TermOp.UNKNOWN, sort, (tainted, *indices), cause)


def opaque(name: str, indices: Sequence[Term] = (), sort: Sort = Sort.REAL) -> Term:
    """Some finite number for each of `indices`, which a proof reasons about without knowing it."""
    return node(TermOp.OPAQUE, sort, tuple(indices), name)


def add(a: Term, b: Term) -> Term:
    if a is ZERO or b is ZERO:
        return b if a is ZERO else a
    return node(TermOp.ADD, Sort.REAL, ordered((a, b)))


def multiply(a: Term, b: Term) -> Term:
    if a is ONE or b is ONE:
        return b if a is ONE else a
    return node(TermOp.MULTIPLY, Sort.REAL, ordered((a, b)))


def negative(a: Term) -> Term:
    if a.op is TermOp.INFINITY:
        return MINUS_INFINITY if a is INFINITY else INFINITY
    if a.op is TermOp.NEGATIVE:
        return a.args[0]
    return -a if a.op is TermOp.CONST else node(TermOp.NEGATIVE, Sort.REAL, (a,))


def subtract(a: Term, b: Term) -> Term:
    return add(a, negative(b))


def difference(a: Term, b: Term) -> Term:
    """As `subtract`, but 0 - b stays a sum. At b = 0 it is +0 where -b is -0, which decides the sign of a quotient."""
    keeps_zero = a is ZERO and TermOp.READ in b.ops
    return subtract(node(TermOp.LITERAL, Sort.REAL, data=FloatLiteral(0.0, F32)) if keeps_zero else a, b)


def power(base: Term, exponent: Number) -> Term:
    """Undefined for a root of a negative base, and for a negative power of 0."""
    return base if exponent == 1 else node(TermOp.POWER, Sort.REAL, (base,), Fraction(exponent))


def divide(a: Term, b: Term) -> Term:
    if b.op is TermOp.CONST and b.number:
        return multiply(a, const(1 / Fraction(b.number)))
    return multiply(a, power(b, -1))


def exp(a: Term) -> Term:
    return node(TermOp.EXP, Sort.REAL, (a,))


def log(a: Term) -> Term:
    return node(TermOp.LOG, Sort.REAL, (a,))


def formal_log(a: Term) -> Term:
    """Marks a factor while products are merged as sums. It has no value."""
    return node(TermOp.FORMAL_LOG, Sort.REAL, (a,))


def maximum(*parts: Term) -> Term:
    kept = set(parts) - {MINUS_INFINITY}
    return node(TermOp.REAL_MAX, Sort.REAL, ordered(kept)) if len(kept) > 1 else next(iter(kept), MINUS_INFINITY)


def minimum(a: Term, b: Term) -> Term:
    return negative(maximum(negative(a), negative(b)))


def absolute(a: Term) -> Term:
    return maximum(a, negative(a))


def rounded(a: Term, dtype: DType) -> Term:
    """A narrowing cast. It is the identity over the reals, but no longer exact in a comparison."""
    if a.op is TermOp.LITERAL and a.literal.dtype.holds(dtype):
        return literal(a.literal.written, dtype)
    if a.op is TermOp.CONST and not dtype.holds(F32):
        return literal(float(a.number), dtype)
    return a if a in (ZERO, ONE) or a.op is TermOp.INFINITY else node(TermOp.ROUNDED, Sort.REAL, (a,), dtype)


def truncate(a: Term, dtype: DType) -> Term:
    """The integer part of a real. It is undefined if `dtype` cannot hold it."""
    lo, hi = dtype.limits
    if a.op is TermOp.CONST and lo <= math.trunc(a.number) <= hi:
        return const(math.trunc(a.number))
    return within(node(TermOp.TRUNCATE, Sort.INT, (a,), dtype.limits), lo, hi)


def _named(name: str) -> Callable[[Term], Term]:
    return lambda a: node(TermOp.FUNCTION, Sort.REAL, (a,), name)


LN2 = log(const(2))
FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "exp": exp,
    "exp2": lambda a: exp(multiply(a, LN2)),
    "expm1": lambda a: subtract(exp(a), ONE),
    "log": log,
    "log2": lambda a: divide(log(a), LN2),
    "log1p": lambda a: log(add(ONE, a)),
    "sqrt": lambda a: power(a, Fraction(1, 2)),
    "rsqrt": lambda a: power(a, Fraction(-1, 2)),
    "tanh": lambda a: subtract(ONE, divide(const(2), add(exp(multiply(const(2), a)), ONE))),
    "ceil": lambda a: negative(_named("floor")(negative(a))),
    **{name: _named(name) for name in ("erf", "sin", "cos", "floor", "rint")},
}
COMPOSITE = frozenset({"exp2", "expm1", "log2", "log1p", "tanh"})


def library(name: str, a: Term) -> Term:
    """One of FUNCTIONS as a single operation, where its formula has several."""
    return FUNCTIONS[name](a) if name not in COMPOSITE else _named(name)(a)


def computed(exact: Term, operation: FloatOperation) -> Term:
    return node(TermOp.FLOAT, Sort.REAL, (exact,), operation)


def choose(condition: Term, then: Term, otherwise: Term) -> Term:
    """`select`, except that choosing the greater or the lesser of two values is their maximum or minimum."""
    relation = condition.comparison.relation if condition.op is TermOp.COMPARE else None
    if relation == "==" and then is ZERO:  # Equal floats differ by 0.
        a, b = condition.args
        if otherwise in (subtract(a, b), subtract(b, a)):
            return otherwise
    if condition.op is TermOp.OR:  # A test of either for NaN changes nothing: the maximum is undefined there.
        tests = {~compare("==", v, v, on_machine=flag) for v in (then, otherwise) for flag in (False, True)}
        rest = [part for part in condition.args if part not in tests]
        if len(rest) == 1 and (extreme := choose(rest[0], then, otherwise)).op is not TermOp.SELECT:
            return extreme
    if condition.op is TermOp.AND and len(compared := [c for c in condition.args if TermOp.COMPARE in c.ops]) == 1:
        extreme = choose(compared[0], then, otherwise)
        if extreme.op is not TermOp.SELECT:  # Under a guard.
            return select(all_of(c for c in condition.args if c is not compared[0]), extreme, otherwise)
    if condition.op is TermOp.NOT and condition.args[0].op is TermOp.COMPARE:
        return choose(condition.args[0], otherwise, then)
    if relation in ("<", "<=") and set(condition.args) == {then, otherwise}:
        return (maximum if then is condition.args[1] else minimum)(then, otherwise)
    return select(condition, then, otherwise)


def compare(relation: str, a: Term, b: Term, *, on_machine: bool = False) -> Term:
    """a < b, a <= b or a == b; false if either is NaN.

    A comparison `on_machine` sees operands that floats have rounded, so real algebra must not decide it.
    """
    if relation == "<=" and {a.op, b.op} <= {TermOp.READ, TermOp.CONST, TermOp.LITERAL}:  # Neither can be NaN.
        return ~compare("<", b, a, on_machine=on_machine)
    return node(TermOp.COMPARE, Sort.BOOL, (a, b), FloatComparison(relation, on_machine))


def total(variables: Sequence[Term], where: Term, body: Term, sort: Sort = Sort.REAL) -> Term:
    """The sum of `body` over the finitely many integer points that satisfy `where`."""
    return bind(TermOp.SUM_OVER, sort, variables, where, body) if variables else select(where, body, ZERO)


def max_over(variables: Sequence[Term], where: Term, body: Term, sort: Sort = Sort.REAL) -> Term:
    """The maximum of `body` over the points that satisfy `where`; -inf if there are none."""
    return bind(TermOp.MAX_OVER, sort, variables, where, body)


def min_over(variables: Sequence[Term], where: Term, body: Term, sort: Sort = Sort.REAL) -> Term:
    flip = Term.__neg__ if sort is Sort.INT else negative
    return flip(max_over(variables, where, flip(body), sort))


FOLDS = {"sum": total, "max": max_over, "min": min_over}
