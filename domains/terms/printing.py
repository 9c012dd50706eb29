"""Terms as the maths that a person would write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction

from formalera.domains.terms.core import TABLE, Term, bound_variables
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.ops import Number, TermOp
from formalera.domains.terms.polynomials import ONE, factors, from_monomials, monomials

_OR, _AND, _RELATION, SUM, PRODUCT, _POWER, _ATOM = range(7)
_Shown = tuple[str, int]  # The text, and how tightly it binds.


def show(term: Term, at_least: int = _OR) -> str:
    text, binding = TABLE[term.op].text(term)
    return text if binding >= at_least else f"({text})"


def _number(value: Number) -> _Shown:
    decimal = repr(float(value))
    if value.denominator != 1 and Fraction(decimal) == value and len(decimal) <= len(str(value)):
        return decimal, _ATOM if value >= 0 else SUM
    return str(value), SUM if value < 0 else _ATOM if value.denominator == 1 else PRODUCT


def call(term: Term) -> _Shown:
    name = term.name if term.op in (TermOp.FUNCTION, TermOp.BITWISE, TermOp.SHIFTED) else str(term.op)
    return (f"{name}({', '.join(map(show, term.args))})" if term.args else name), _ATOM


def reduction(term: Term) -> _Shown:
    variables = ", ".join(map(show, bound_variables(term)))
    body = "" if term.op is TermOp.EXISTS else f"; {show(term.args[1])}"
    return f"{term.op}({variables}: {show(term.args[0])}{body})", _ATOM


def infix(symbol: str, binding: int) -> Callable[[Term], _Shown]:
    return lambda term: (f" {symbol} ".join(show(arg, binding + 1) for arg in term.args), binding)


def _raised(base: Term, exponent: Number) -> str:
    text = show(base, _ATOM)
    return text if exponent == 1 else f"{text}^{exponent}" if exponent.denominator == 1 else f"{text}^({exponent})"


def monomial(term: Term) -> _Shown:
    return "*".join(sorted(_raised(atom, exponent) for atom, exponent in factors(term).items())), PRODUCT


def polynomial(term: Term) -> _Shown:
    parts = []
    for m, c in monomials(term).items():
        size = _number(max(c, -c))[0]
        scaled = (
            show(m, PRODUCT)
            if c == 1 or (c == -1 and m.op not in (TermOp.FLOORDIV, TermOp.MOD))
            else f"{size}*{show(m, PRODUCT + (m.op is not TermOp.MONOMIAL))}"
        )
        parts.append((m is ONE, c < 0, size if m is ONE else scaled))
    text = "".join(f" {'-' if minus else '+'} {part}" for _, minus, part in sorted(parts))
    return text[3:] if text[1] == "+" else f"-{text[3:]}", SUM


def _sides(difference: Term) -> tuple[Term, Term]:
    """(a, b) with difference = a - b, and no negative coefficient but perhaps b's constant."""
    parts = monomials(difference)
    left = from_monomials({m: c for m, c in parts.items() if c > 0 and m is not ONE})
    return left, left - difference


def _relation(difference: Term, symbol: str, mirrored: str) -> _Shown:
    left, right = _sides(difference)
    if left.op is TermOp.CONST:
        (left, right), symbol = _sides(-difference), mirrored
    return f"{show(left, SUM)} {symbol} {show(right, SUM)}", _RELATION


def _range(term: Term, constraints: Sequence[Term]) -> str:
    """Constant bounds on one term, as `1 <= T <= 8`."""
    lows = [(term - c.args[0]).integer for c in constraints if (term - c.args[0]).op is TermOp.CONST]
    highs = [(term + c.args[0]).integer for c in constraints if (term + c.args[0]).op is TermOp.CONST]
    text = show(term, SUM)
    if not (lows and highs):
        return f"{text} >= {max(lows)}" if lows else f"{text} <= {min(highs)}"
    return f"{text} == {max(lows)}" if max(lows) == min(highs) else f"{max(lows)} <= {text} <= {min(highs)}"


def conjunction(term: Term) -> _Shown:
    bounds: dict[Term, list[Term]] = {}
    others = []
    for part in conjuncts(term):
        moving = [m for m in monomials(part.args[0]) if m is not ONE] if part.op is TermOp.NONNEGATIVE else []
        if len(moving) == 1:
            bounds.setdefault(moving[0], []).append(part)
        else:
            others.append(show(part, _RELATION))
    ranges = [_range(m, bounds[m]) for m in sorted(bounds, key=show)]
    return " and ".join([*ranges, *sorted(others)]), _AND


def scan(term: Term) -> _Shown:
    counter, *indices = map(show, bound_variables(term))
    element, (initial, step) = f"[{', '.join(indices)}]" if indices else "", term.args[1].args
    return f"scan(s(0){element} = {show(initial)}; s({counter} + 1){element} = {show(step)})", _ATOM


def _state(name: str, count: Term, *indices: Term) -> str:
    return f"{name}({show(count)})" + (f"[{', '.join(map(show, indices))}]" if indices else "")


def negation(term: Term) -> _Shown:
    (inner,) = term.args
    return _relation(inner.args[0], "!=", "!=") if inner.op is TermOp.ZERO else (f"not {show(inner, _ATOM)}", _RELATION)


def number(term: Term) -> _Shown:
    return _number(term.number)


def literal(term: Term) -> _Shown:
    return repr(term.literal.written), _ATOM if term.literal.written >= 0 else SUM


def infinity(term: Term) -> _Shown:
    return ("inf", _ATOM) if term.integer > 0 else ("-inf", SUM)


def against_zero(symbol: str, mirrored: str) -> Callable[[Term], _Shown]:
    return lambda term: _relation(term.args[0], symbol, mirrored)


def _text(binding: int, text: Callable[[Term], str]) -> Callable[[Term], _Shown]:
    return lambda term: (text(term), binding)


variable = _text(_ATOM, lambda t: t.name)
read = _text(_ATOM, lambda t: f"{t.name}[{', '.join(map(show, t.args))}]")
unknown = _text(_ATOM, lambda t: f"<{t.cause.kind}>")
state = _text(_ATOM, lambda t: _state(show(t.args[0]), *t.args[1:]))
place = _text(_ATOM, lambda t: f"{show(t.args[0])}[{show(t.args[1])}]")
previous = _text(_ATOM, lambda t: _state("s", *t.args))
group = _text(_ATOM, lambda t: f"({show(t.args[0])})")
bounded = _text(_ATOM, lambda t: show(t.args[0], _ATOM))
rounded = _text(_ATOM, lambda t: f"{t.rounding}({show(t.args[0])})")
negative = _text(SUM, lambda t: f"-{show(t.args[0], _POWER)}")
power = _text(_POWER, lambda t: _raised(t.args[0], t.number))
comparison = _text(_RELATION, lambda t: f" {t.comparison.relation} ".join(show(arg, SUM) for arg in t.args))
disjunction = _text(_OR, lambda t: " or ".join(sorted(show(arg, _AND) for arg in t.args)))
