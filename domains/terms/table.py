"""One row for each op: its sort, the type of its data, its constructor, its value and its text.

To add an op, name it in `TermOp` and give it a row. Values go through an `Evaluation`, so numpy is not imported here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import integers, logic, polynomials, printing, reals
from formalera.domains.terms.core import TABLE, OpRow, Term, const, var
from formalera.domains.terms.logic import FALSE, TRUE
from formalera.domains.terms.ops import (
    Binder,
    Cause,
    FloatComparison,
    FloatLiteral,
    FloatOperation,
    Number,
    Search,
    Sort,
    TermOp,
)
from formalera.domains.terms.polynomials import ONE, ZERO
from formalera.domains.terms.printing import PRODUCT, SUM, against_zero, call, infix
from formalera.domains.terms.rankings import Ties

if TYPE_CHECKING:
    from formalera.domains.terms.evaluate import Evaluation

    _Value = Callable[[Evaluation, Term], Any]

T, BOOL, INT, REAL = TermOp, Sort.BOOL, Sort.INT, Sort.REAL
_Limits, _Numbers, _Bitwise = tuple[int, int], tuple[Number, ...], Literal["and", "or", "xor"]


def _by(constructor: Callable[..., Term | None]) -> Callable[..., Term | None]:
    """For a constructor that takes no data."""
    return lambda data, *args: constructor(*args)


def _literal(data: FloatLiteral) -> Term:
    return reals.literal(*data)


def _power(exponent: Fraction, base: Term) -> Term:
    return reals.power(base, exponent)


def _compare(data: FloatComparison, a: Term, b: Term) -> Term:
    return reals.compare(data.relation, a, b, on_machine=data.on_machine)


def _bounded(data: object, value: Term, *ends: Term) -> Term | None:
    return value if value.op is T.CONST else None


def _shifted(evaluation: Evaluation, term: Term) -> Any:
    """A count out of range belongs to an arm that is not chosen."""
    n, count = map(evaluation, term.args)
    return n << count % 64 if term.name == "left" else n >> count % 64


def _exists(data: Binder, where: Term, body: Term) -> Term | None:
    return where if where in (TRUE, FALSE) else None


def _neutral(unit: Term) -> Callable[..., Term | None]:
    """A sum of no terms or of zeros is 0, and likewise for a product."""
    return lambda data, where, body: unit if where is FALSE or body is unit else None


def _python(function: Callable[..., Any]) -> _Value:
    return lambda e, t: function(*map(e, t.args))


def _numpy(name: str) -> _Value:
    return lambda e, t: e.numpy(name, *map(e, t.args))


def _floats(name: str) -> _Value:
    return lambda e, t: e.numpy(name, *map(e.floats, map(e, t.args)))


def _floordiv(n: Any, d: Any) -> Any:
    return n // (d + (d == 0))


def _truncdiv(n: Any, d: Any) -> Any:
    return _floordiv(abs(n), abs(d)) * (1 - 2 * ((n < 0) != (d < 0)))


def _remainder(divide: Callable[[Any, Any], Any]) -> _Value:
    return _python(lambda n, d: n - d * divide(n, d))


_FIRST = _python(lambda value, *others: value)
_RELATIONS = {"<": _numpy("less"), "<=": _numpy("less_equal"), "==": _numpy("equal")}
_ROWS = {
    T.CONST: OpRow(None, Number, const, lambda e, t: e.number(t.number), printing.number),
    T.VAR: OpRow(INT, str, var, None, printing.variable),
    T.POLYNOMIAL: OpRow(None, _Numbers, polynomials.weighted, lambda e, t: e.polynomial(t), printing.polynomial),
    T.MONOMIAL: OpRow(None, _Numbers, polynomials.raised, lambda e, t: e.monomial(t, t.numbers), printing.monomial),
    T.GROUP: OpRow(REAL, None, None, _FIRST, printing.group),
    T.FLOORDIV: OpRow(INT, None, _by(integers.floordiv), _python(_floordiv), infix("//", PRODUCT)),
    T.MOD: OpRow(INT, None, _by(integers.mod), _remainder(_floordiv), infix("%", PRODUCT)),
    T.TRUNCDIV: OpRow(INT, None, _by(integers.truncdiv), _python(_truncdiv), call),
    T.TRUNCMOD: OpRow(INT, None, _by(integers.truncmod), _remainder(_truncdiv), call),
    T.MIN: OpRow(INT, None, _by(integers.minimum), _numpy("minimum"), call),
    T.MAX: OpRow(INT, None, _by(integers.maximum), _numpy("maximum"), call),
    T.WRAP: OpRow(INT, _Limits, lambda limits, n: integers.wrap(n, limits), lambda e, t: e.wrap(t), call),
    T.BOUNDED: OpRow(INT, object | None, _bounded, _FIRST, printing.bounded),  # A Theory, which no document holds.
    T.BITWISE: OpRow(INT, _Bitwise, integers.bitwise, lambda e, t: integers.BITWISE[t.name](*map(e, t.args)), call),
    T.SHIFTED: OpRow(INT, Literal["left", "right"], integers.shifted, _shifted, call),
    T.TRUNCATE: OpRow(INT, _Limits, None, lambda e, t: e.numpy("trunc", e(t.args[0])).astype("int64"), call),
    T.TRUE: OpRow(BOOL, None, None, lambda e, t: True, call),
    T.FALSE: OpRow(BOOL, None, None, lambda e, t: False, call),
    T.NONNEGATIVE: OpRow(BOOL, None, _by(logic.nonnegative), _python(lambda n: n >= 0), against_zero(">=", "<=")),
    T.ZERO: OpRow(BOOL, None, lambda _, n: logic.equal(n, 0), _python(lambda n: n == 0), against_zero("==", "==")),
    T.NOT: OpRow(BOOL, None, _by(logic.negate), _numpy("logical_not"), printing.negation),
    T.AND: OpRow(BOOL, None, lambda _, *parts: logic.all_of(parts), _numpy("logical_and"), printing.conjunction),
    T.OR: OpRow(BOOL, None, lambda _, *parts: logic.any_of(parts), _numpy("logical_or"), printing.disjunction),
    T.SELECT: OpRow(None, None, _by(logic.select), _numpy("where"), call),
    T.EXISTS: OpRow(BOOL, Binder, _exists, lambda e, t: e.reduction(t, "any", False), printing.reduction),
    T.COMPARE: OpRow(
        BOOL, FloatComparison, _compare, lambda e, t: _RELATIONS[t.comparison.relation](e, t), printing.comparison
    ),
    T.INFINITY: OpRow(REAL, int, None, lambda e, t: t.integer * math.inf, printing.infinity),
    T.NAN: OpRow(REAL, None, None, lambda e, t: math.nan, call),
    T.PI: OpRow(REAL, None, None, lambda e, t: math.pi, call),
    T.LITERAL: OpRow(REAL, FloatLiteral, _literal, lambda e, t: e.real(t.literal.written), printing.literal),
    T.READ: OpRow(None, str, None, lambda e, t: e.element(t), printing.read),
    T.UNKNOWN: OpRow(None, Cause, None, None, printing.unknown),
    T.OPAQUE: OpRow(None, str, None, None, call),
    T.ADD: OpRow(REAL, None, _by(reals.add), _floats("add"), infix("+", SUM)),
    T.MULTIPLY: OpRow(REAL, None, _by(reals.multiply), lambda e, t: e.product(t), infix("*", PRODUCT)),
    T.NEGATIVE: OpRow(REAL, None, _by(reals.negative), _floats("negative"), printing.negative),
    T.POWER: OpRow(REAL, Fraction, _power, lambda e, t: e.monomial(t, [t.number]), printing.power),
    T.EXP: OpRow(REAL, None, _by(reals.exp), _floats("exp"), call),
    T.LOG: OpRow(REAL, None, _by(reals.log), _floats("log"), call),
    T.REAL_MAX: OpRow(None, None, _by(reals.maximum), _floats("maximum"), call),
    T.ROUNDED: OpRow(REAL, DType, lambda dtype, x: None, _FIRST, printing.rounded),
    T.FLOAT: OpRow(REAL, FloatOperation, None, _FIRST, printing.group),
    T.COMPUTED_AS: OpRow(REAL, None, None, _FIRST, call),
    T.FUNCTION: OpRow(REAL, str, None, lambda e, t: e.function(t), call),
    T.SUM_OVER: OpRow(None, Binder, _neutral(ZERO), lambda e, t: e.reduction(t, "sum", 0), printing.reduction),
    T.MAX_OVER: OpRow(None, Binder, None, lambda e, t: e.reduction(t, "max", -math.inf), printing.reduction),
    T.PRODUCT_OVER: OpRow(REAL, Binder, _neutral(ONE), lambda e, t: e.reduction(t, "prod", 1), printing.reduction),
    T.SCAN: OpRow(REAL, Binder, None, None, printing.scan),
    T.RECURRENCE: OpRow(REAL, None, None, None, call),
    T.PREVIOUS: OpRow(REAL, None, None, lambda e, t: e.previous(*t.args), printing.previous),
    T.STATE: OpRow(REAL, None, None, lambda e, t: e.scan(*t.args), printing.state),
    T.RANKING: OpRow(None, Binder, None, None, printing.reduction),
    T.PLACE: OpRow(INT, Ties, None, lambda e, t: e.place(t), printing.place),
    **dict.fromkeys((T.FORMAL_LOG, T.SHIFT, T.CUT_OFF), OpRow(REAL, None, None, None, call)),
    **dict.fromkeys((T.HOLDER, T.REMAINDER), OpRow(BOOL, None, None, None, call)),
    T.LOCATED: OpRow(INT, Search, None, lambda e, t: e.located(t), call),
    T.DIGITS: OpRow(INT, None, None, None, call),
    T.SEGMENT: OpRow(INT, None, None, lambda e, t: e.segment(*t.args), call),
}
TABLE.update({op: _ROWS[op] for op in TermOp})  # An op with no row stops the import.
