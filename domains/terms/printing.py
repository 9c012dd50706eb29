"""Terms as the maths that a person would write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction

from formalera.domains.terms.core import BINDERS, Number, Term, bound_variables
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.ops import TermOp
from formalera.domains.terms.polynomials import ONE, factors, from_monomials, monomials

_OR, _AND, _RELATION, _SUM, _PRODUCT, _POWER, _ATOM = range(7)
_Shown = tuple[str, int]  # The text, and how tightly it binds.


def show(term: Term, at_least: int = _OR) -> str:
    text, binding = _SHOW.get(term.op, _call)(term)
    return text if binding >= at_least else f"({text})"


def _number(value: Number) -> _Shown:
    decimal = repr(float(value))
    if value.denominator != 1 and Fraction(decimal) == value and len(decimal) <= len(str(value)):
        return decimal, _ATOM if value >= 0 else _SUM
    return str(value), _SUM if value < 0 else _ATOM if value.denominator == 1 else _PRODUCT


def _call(term: Term) -> _Shown:
    name = term.data if term.op in (TermOp.FUNCTION, TermOp.BITWISE) else term.op
    if term.op in BINDERS:
        variables = ", ".join(map(show, bound_variables(term)))
        body = "" if term.op is TermOp.EXISTS else f"; {show(term.args[1])}"
        return f"{name}({variables}: {show(term.args[0])}{body})", _ATOM
    return (f"{name}({', '.join(map(show, term.args))})" if term.args else name), _ATOM


def _infix(symbol: str, binding: int) -> Callable[[Term], _Shown]:
    return lambda term: (f" {symbol} ".join(show(arg, binding + 1) for arg in term.args), binding)


def _raised(base: Term, exponent: Number) -> str:
    text = show(base, _ATOM)
    return text if exponent == 1 else f"{text}^{exponent}" if exponent.denominator == 1 else f"{text}^({exponent})"


def _product(term: Term) -> _Shown:
    return "*".join(sorted(_raised(atom, exponent) for atom, exponent in factors(term).items())), _PRODUCT


def _poly(term: Term) -> _Shown:
    parts = []
    for monomial, c in monomials(term).items():
        size = _number(max(c, -c))[0]
        scaled = (
            show(monomial, _PRODUCT)
            if c == 1 or (c == -1 and monomial.op not in (TermOp.FLOORDIV, TermOp.MOD))
            else f"{size}*{show(monomial, _PRODUCT + (monomial.op is not TermOp.MONOMIAL))}"
        )
        parts.append((monomial is ONE, c < 0, size if monomial is ONE else scaled))
    text = "".join(f" {'-' if minus else '+'} {part}" for _, minus, part in sorted(parts))
    return text[3:] if text[1] == "+" else f"-{text[3:]}", _SUM


def _sides(difference: Term) -> tuple[Term, Term]:
    """(a, b) with difference = a - b, and no negative coefficient but perhaps b's constant."""
    parts = monomials(difference)
    left = from_monomials({m: c for m, c in parts.items() if c > 0 and m is not ONE})
    return left, left - difference


def _relation(difference: Term, symbol: str, mirrored: str) -> _Shown:
    left, right = _sides(difference)
    if left.op is TermOp.CONST:
        (left, right), symbol = _sides(-difference), mirrored
    return f"{show(left, _SUM)} {symbol} {show(right, _SUM)}", _RELATION


def _range(term: Term, constraints: Sequence[Term]) -> str:
    """Constant bounds on one term, as `1 <= T <= 8`."""
    lows = [(term - c.args[0]).data for c in constraints if (term - c.args[0]).op is TermOp.CONST]
    highs = [(term + c.args[0]).data for c in constraints if (term + c.args[0]).op is TermOp.CONST]
    text = show(term, _SUM)
    if not (lows and highs):
        return f"{text} >= {max(lows)}" if lows else f"{text} <= {min(highs)}"
    return f"{text} == {max(lows)}" if max(lows) == min(highs) else f"{max(lows)} <= {text} <= {min(highs)}"


def _conjunction(term: Term) -> _Shown:
    bounds: dict[Term, list[Term]] = {}
    others = []
    for part in conjuncts(term):
        moving = [m for m in monomials(part.args[0]) if m is not ONE] if part.op is TermOp.NONNEGATIVE else []
        if len(moving) == 1:
            bounds.setdefault(moving[0], []).append(part)
        else:
            others.append(show(part, _RELATION))
    ranges = [_range(monomial, bounds[monomial]) for monomial in sorted(bounds, key=show)]
    return " and ".join([*ranges, *sorted(others)]), _AND


def _scan(term: Term) -> _Shown:
    counter, *indices = map(show, bound_variables(term))
    element, (initial, step) = f"[{', '.join(indices)}]" if indices else "", term.args[1].args
    return f"scan(s(0){element} = {show(initial)}; s({counter} + 1){element} = {show(step)})", _ATOM


def _state(name: str, count: Term, *indices: Term) -> _Shown:
    return f"{name}({show(count)})" + (f"[{', '.join(map(show, indices))}]" if indices else ""), _ATOM


def _negation(term: Term) -> _Shown:
    (inner,) = term.args
    return _relation(inner.args[0], "!=", "!=") if inner.op is TermOp.ZERO else (f"not {show(inner, _ATOM)}", _RELATION)


_SHOW: dict[str, Callable[[Term], _Shown]] = {
    "const": lambda t: _number(t.data),
    "literal": lambda t: (repr(t.data[0]), _ATOM if t.data[0] >= 0 else _SUM),
    "infinity": lambda t: ("inf", _ATOM) if t.data > 0 else ("-inf", _SUM),
    "var": lambda t: (t.data, _ATOM),
    "read": lambda t: (f"{t.data}[{', '.join(map(show, t.args))}]", _ATOM),
    "unknown": lambda t: (f"<{t.data.kind}>", _ATOM),
    "scan": _scan,
    "state": lambda t: _state(show(t.args[0]), *t.args[1:]),
    "previous": lambda t: _state("s", *t.args),
    "poly": _poly,
    "product": _product,
    "group": lambda t: (f"({show(t.args[0])})", _ATOM),
    "within": lambda t: (show(t.args[0], _ATOM), _ATOM),
    "rounded": lambda t: (f"{t.data}({show(t.args[0])})", _ATOM),
    "floordiv": _infix("//", _PRODUCT),
    "mod": _infix("%", _PRODUCT),
    "add": _infix("+", _SUM),
    "multiply": _infix("*", _PRODUCT),
    "negative": lambda t: (f"-{show(t.args[0], _POWER)}", _SUM),
    "power": lambda t: (_raised(t.args[0], t.data), _POWER),
    "nonnegative": lambda t: _relation(t.args[0], ">=", "<="),
    "zero": lambda t: _relation(t.args[0], "==", "=="),
    "compare": lambda t: _infix(t.data[0], _RELATION)(t),
    "not": _negation,
    "and": _conjunction,
    "or": lambda t: (" or ".join(sorted(show(arg, _AND) for arg in t.args)), _OR),
}
