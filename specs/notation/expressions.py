"""Expressions over the reals that remember how they were written."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Integral
from typing import Any

from formalera.domains.terms import FALSE, TRUE, Sort, Term, TermOp, const, logic, reals, var, within_box
from formalera.specs.notation.errors import SpecError, Symbolic, named, refusing

OR, AND, RELATION, SUM, PRODUCT, POWER, ATOM = range(7)  # How tightly a piece of text binds.


@dataclass(frozen=True, slots=True)
class Read:
    array: Any  # An Array. Those are built on expressions.
    text: str
    outside: Term  # Where it is evaluated and misses the array. Every variable but a size is existential.


_BRACKETS = "put each comparison in brackets, as in (0 < i) & (i < N)"
_NO_PYTHON_NUMBER = (
    '`{}` varies, so Python cannot use it as a number. In place of range(N) or a list, use Index("i", N) and '
    "total() or where(); in place of math.exp, math.sqrt and the like, those of formalera.specs.language"
)


def _operator(symbol: str) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: _binary(a, symbol, b)


def _reflected(symbol: str) -> Callable[[Expr, Operand], Expr]:
    return lambda b, a: _binary(a, symbol, b)


@refusing(
    {
        "iter len contains reversed": "`{}` is one value, not a sequence: reduce over an Index with total(j, value), "
        "greatest(j, value) or mean(j, value), in place of sum, max or a loop",
        "getitem setitem": "`{}` is one value, and takes no index: give an array all of its indices at once, "
        "as in x[t, i]",
        "call": "`{}` is not a function: write * to multiply",
        "xor rxor": "`^` is not a power: write {} ** 2",
        "rpow": "the exponent `{}` is not a constant: write exp(exponent * log(base))",
        "rand ror": "`{}` is joined by & or | to what is not a condition: " + _BRACKETS,
        "lshift rlshift rshift rrshift": "`{}` cannot be shifted: write * or // by a power of two",
        "matmul rmatmul": "`{}` is not a matrix: write total(j, a[t, j] * b[j, i])",
        "divmod rdivmod": "`{}` has no divmod: write // and %",
        "round floor ceil trunc": "`{}` cannot be rounded: for integers write a // b, or (a + b - 1) // b to round up",
    }
)
@dataclass(frozen=True, eq=False, repr=False)
class Expr(Symbolic):
    """A number or a condition. The operators are those of maths; `//` and `%` floor, as Python's do."""

    term: Term
    text: str
    binding: int = ATOM
    symbols: tuple[Size | Index, ...] = ()  # Its sizes and free indices, in order of appearance.
    reads: tuple[Read, ...] = ()

    def shown(self, at_least: int) -> str:
        return self.text if self.binding >= at_least else f"({self.text})"

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise SpecError(
            f"`{self}` has no truth value: use where(), & and | in place of if, and and or, as in "
            "where(i < 4, a, b). Also write ~ for not, (0 < i) & (i < N) for 0 < i < N, "
            "maximum() or minimum() for max or min, and Definition(given=[...]) for assert"
        )

    def __index__(self) -> int:
        if self.term.op is not TermOp.CONST:
            raise SpecError(_NO_PYTHON_NUMBER.format(self))
        return int(integer(self).term.number)

    def __float__(self) -> float:
        if self.term.op is not TermOp.CONST:
            raise SpecError(_NO_PYTHON_NUMBER.format(self))
        return float(self.term.number)

    def __hash__(self) -> int:
        """Only a constant integer is a key. Otherwise `i in {0, 1}` would be false for every i."""
        if self.term.op is not TermOp.CONST or self.term.sort is not Sort.INT:
            raise SpecError(
                f"`{self}` cannot be a key of a set, a dict or a cache: to choose by its value write "
                f"where(equal({self}, 0) | equal({self}, 1), a, b), and to look it up by name write str({self})"
            )
        return hash(int(self))

    def __eq__(self, other: object) -> bool:
        return _decided(self, "==", other)

    def __ne__(self, other: object) -> bool:
        return not _decided(self, "!=", other)

    __add__, __radd__ = _operator("+"), _reflected("+")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __mul__, __rmul__ = _operator("*"), _reflected("*")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __rfloordiv__ = _operator("//"), _reflected("//")
    __mod__, __rmod__ = _operator("%"), _reflected("%")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")

    def __pos__(self) -> Expr:
        return number(self)

    def __neg__(self) -> Expr:
        term = number(self).term
        negated = -term if term.sort is Sort.INT else reals.negative(term)
        return combine(negated, f"-{self.shown(POWER)}", SUM, self)

    def __pow__(self, exponent: int | float | Fraction) -> Expr:
        power = number(exponent)
        if power.term.op is not TermOp.CONST:
            raise SpecError(f"the exponent `{power}` is not a constant: write exp(exponent * log(base))")
        text = f"{self.shown(ATOM)}^{power.shown(ATOM)}"
        return combine(reals.power(number(self).term, power.term.number), text, POWER, self)

    def __abs__(self) -> Expr:
        return combine(reals.absolute(number(self).term), f"|{self}|", ATOM, self)

    def __and__(self, other: Expr) -> Expr:
        return _infix(condition(self).term & condition(other).term, self, "and", other, AND)

    def __or__(self, other: Expr) -> Expr:
        return _infix(condition(self).term | condition(other).term, self, "or", other, OR)

    def __invert__(self) -> Expr:
        return combine(~condition(self).term, f"not {self.shown(ATOM)}", AND, self)


Operand = Expr | int | float | Fraction


class Size(Expr):
    """A dimension that varies from call to call. It is at least 1."""

    bounds: Term

    def __init__(self, name: str, *, at_most: int | None = None) -> None:
        super().__init__(var(named(name, 'Size("T", at_most=4096)')), name, symbols=(self,))
        if at_most is not None:
            if (limit := integer(at_most)).term.op is not TermOp.CONST:
                raise SpecError(f"at_most takes a number: write Definition(..., given=[{name} <= {limit}])")
            at_most = int(limit)
        if at_most is not None and at_most < 1:
            raise SpecError(f"no value of {name} is at least 1 and at most {at_most}")
        self.bounds = self.term >= 1 if at_most is None else (self.term >= 1) & (self.term <= at_most)


class Index(Expr):
    """An integer that runs over 0, 1, ..., extent - 1."""

    extent: Expr

    def __init__(self, name: str, extent: Expr | int) -> None:
        variable, end = var(named(name, 'Index("t", T)')), dimension(extent)
        super().__init__(variable, name, symbols=(self, *end.symbols))
        self.extent = end

    @property
    def bounds(self) -> Term:
        return within_box([self.term], [self.extent.term])


def _constant(value: int | float | Fraction) -> Expr:
    """A decimal means what it says: 1e-6 is one millionth, not the float nearest to that."""
    if isinstance(value, float) and math.isinf(value):
        return Expr(reals.INFINITY, "inf") if value > 0 else Expr(reals.MINUS_INFINITY, "-inf", SUM)
    if isinstance(value, float) and (math.isnan(value) or len(Decimal(str(value)).normalize().as_tuple().digits) > 14):
        raise SpecError(f"{value} is not a short decimal: write it exactly, as in Fraction(1, 3), sqrt(2) or PI")
    text = str(value).replace("e-0", "e-")
    return Expr(const(Fraction(text)), text, SUM if value < 0 else PRODUCT if "/" in text else ATOM)


_NOT_NUMBERS: dict[type, str] = {
    **dict.fromkeys((slice, type(...)), "there are no slices, so give each dimension an Index, as in x[t, i]"),
    **dict.fromkeys((tuple, list), 'give one value, and dimensions one by one, as in Tensor("x", BF16, T, 64)'),
    str: 'give the value itself, as in T = Size("T") and then T without quotes',
    range: 'give its length, as in Index("i", 64)',
    type(None): "nothing broadcasts, and a function that gives its first argument an equation returns nothing",
}


def number(value: Operand) -> Expr:
    if isinstance(value, Expr) and value.term.sort is not Sort.BOOL:
        return value
    if isinstance(value, float | Fraction):
        return _constant(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return _constant(int(value))
    advice = _NOT_NUMBERS.get(type(value), "index an array, and choose by a condition with where()")
    raise SpecError(f"`{value}` is not a number: {advice}")


def integer(value: Operand) -> Expr:
    result = number(value)
    if result.term.sort is not Sort.INT:
        raise SpecError(f"`{result}` is not an integer")
    return result


def of_sizes(value: Expr | int, role: str = "bound") -> Expr:
    result = integer(value)
    if result.reads or any(isinstance(symbol, Index) for symbol in result.symbols):
        raise SpecError(f"the {role} `{result}` depends on more than the sizes")
    return result


def dimension(value: Expr | int) -> Expr:
    result = of_sizes(value, "dimension")
    if result.term.op is TermOp.CONST and result.term.number < 1:
        raise SpecError(f"the dimension {result} is not at least 1")
    return result


def condition(value: Expr) -> Expr:
    if not isinstance(value, Expr) or value.term.sort is not Sort.BOOL:
        raise SpecError(f"`{value}` is not a condition: compare with <, <=, >, >= or equal(a, b), and {_BRACKETS}")
    return value


def distinct_symbols(symbols: Iterable[Size | Index]) -> tuple[Size | Index, ...]:
    """Each symbol once. Terms know a variable by its name alone, so a name must have one meaning."""
    meanings: dict[str, Size | Index] = {}
    for symbol in symbols:
        first = meanings.setdefault(symbol.text, symbol)
        if type(first) is not type(symbol) or first.bounds is not symbol.bounds:
            raise SpecError(f"the name {symbol} has two meanings: {first.bounds}, and {symbol.bounds}")
    return tuple(meanings.values())


def combine(term: Term, text: str, binding: int, *parts: Expr) -> Expr:
    symbols = distinct_symbols(symbol for part in parts for symbol in part.symbols)
    return Expr(term, text, binding, symbols, tuple(dict.fromkeys(read for part in parts for read in part.reads)))


def _infix(term: Term, a: Expr, symbol: str, b: Expr, binding: int) -> Expr:
    return combine(term, f"{a.shown(binding)} {symbol} {b.shown(binding + 1)}", binding, a, b)


_Binary = Callable[[Term, Term], Term]
_OPERATORS: dict[str, tuple[int, _Binary, _Binary | None]] = {  # Binding; on integers; on reals.
    "+": (SUM, operator.add, reals.add),
    "-": (SUM, operator.sub, reals.subtract),
    "*": (PRODUCT, operator.mul, reals.multiply),
    "/": (PRODUCT, reals.divide, reals.divide),
    "//": (PRODUCT, operator.floordiv, None),
    "%": (PRODUCT, operator.mod, None),
    "<": (RELATION, operator.lt, lambda a, b: reals.compare("<", a, b)),
    "<=": (RELATION, operator.le, lambda a, b: reals.compare("<=", a, b)),
    ">": (RELATION, operator.gt, lambda a, b: reals.compare("<", b, a)),
    ">=": (RELATION, operator.ge, lambda a, b: reals.compare("<=", b, a)),
    "==": (RELATION, logic.equal, lambda a, b: reals.compare("==", a, b)),
}


def _binary(left: Operand, symbol: str, right: Operand) -> Expr:
    a, b = number(left), number(right)
    binding, on_integers, on_reals = _OPERATORS[symbol]
    build = on_integers if a.term.sort is b.term.sort is Sort.INT else on_reals
    if build is None:
        raise SpecError(f"`{symbol}` needs integers, not `{a}` and `{b}`")
    if symbol in ("/", "//", "%") and b.term is const(0):
        raise SpecError(f"`{a}` is divided by zero")
    return _infix(build(a.term, b.term), a, symbol, b, binding)


def equal(a: Operand, b: Operand) -> Expr:
    return _binary(a, "==", b)


def _decided(a: Expr, symbol: str, b: Any) -> bool:
    """Whether they are equal, if that is the same everywhere."""
    if a is b or isinstance(b, str | None):
        return a is b
    same = equal(a, b).term
    if same is TRUE or same is FALSE:
        return same is TRUE
    right = f"{'~' if symbol == '!=' else ''}equal({a}, {b})"
    raise SpecError(
        f"`{a} {symbol} {b}` varies, so Python cannot decide it: write {right} for the condition, "
        f"where({right}, a, b) in place of if, and equal() with | in place of in"
    )


def distinct_indices(indices: object) -> tuple[Index, ...]:
    """The indices that a reduction or a definition runs over."""
    listed = indices if isinstance(indices, tuple) else (indices,)
    if not all(isinstance(i, Index) for i in listed) or len({i.text for i in listed}) < len(listed):
        raise SpecError(
            f"expected plain indices, each once, not `{indices}`: write y[t, i] = ... with an Index for each "
            "dimension, where() to single out an element, and total(j, value) or total((i, j), value)"
        )
    return listed
