"""Formulas as a kernel's author writes them: `x[i, j] / sqrt(sum(k < N: x[i, k]^2) / N + 1e-06)`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import chain, count

from formalera.domains.core.budget import check_deadline
from formalera.domains.terms import ONE, ZERO, Term, TermOp, const, reals, substitute, var
from formalera.domains.terms.core import BINDERS, unbind
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import constant_part, factors, from_monomials, monomials
from formalera.domains.terms.printing import show
from formalera.engine.explain.untiling import operands_of
from formalera.engine.ir.spec import CUT

SUM, PRODUCT, MINUS, OVER, RANGE = "+", "*", "-", "/", ","
ELIDED = "..."
_LEVELS = ("or", "and", "not", f"< <= > >= == != {RANGE}", SUM, MINUS, f"{PRODUCT} {OVER} // %", "^")
_BINDING = {head: level for level, heads in enumerate(_LEVELS) for head in heads.split()}
_ATOM = 8
_NAMES = {
    TermOp.SELECT: "where",
    TermOp.SUM_OVER: "sum",
    TermOp.MAX_OVER: "max",
    TermOp.REAL_MAX: "max",
    TermOp.PRODUCT_OVER: "prod",
    TermOp.EXISTS: "any",
    TermOp.TRUNCATE: "int",
    TermOp.FLOORDIV: "//",
    TermOp.MOD: "%",
    TermOp.TRUNCDIV: "div_toward_0",
    TermOp.TRUNCMOD: "rem_toward_0",
    TermOp.WRAP: "wrapped",
}
_HALF = Fraction(1, 2)
_SHOWN, _SHORT = 8, 8  # Of a sum that does not fit; and the characters of a phrase that is never elided.


@dataclass(frozen=True)
class Phrase:
    """`head` is an operator, a function's name or, with no parts, the whole text."""

    head: str
    parts: tuple[Phrase, ...] = ()
    term: Term | None = field(default=None, compare=False)

    @cached_property
    def text(self) -> str:
        return self._joined([part.text for part in self.parts], self.parts)

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def is_reduction(self) -> bool:
        return bool(self.parts) and self.parts[0].head == RANGE

    def within(self, width: int, kept: Phrase | None = None) -> str:
        """Opens one phrase after another while the text fits: the way to `kept` first, then the shallowest."""
        if len(self.text) <= width:
            return self.text
        opened, closed, text = set[Phrase](), [self], ELIDED
        for _ in range(width):
            if not closed:
                break
            next_one = next(
                (part for part in closed if kept and kept.text.partition(ELIDED)[0] in part.text), closed[0]
            )
            closed.remove(next_one)
            trial = opened | {next_one, *(part for part in next_one.parts if part.head in (MINUS, OVER))}
            if len(longer := self._with(trial)) <= width:
                opened, text = trial, longer
                closed += [part for part in next_one.parts if part not in closed][:_SHOWN]
        return text

    def _with(self, opened: Collection[Phrase]) -> str:
        if self not in opened:
            return self.text if len(self.text) <= _SHORT else ELIDED
        if self.head.endswith("["):
            return self.text
        texts = [part._with(opened) if n < _SHOWN else ELIDED for n, part in enumerate(self.parts[: _SHOWN + 1])]
        return re.sub(r"\.\.\.( [+*] \.\.\.|, \.\.\.)+", ELIDED, self._joined(texts, self.parts))

    def _joined(self, texts: Sequence[str], parts: Sequence[Phrase]) -> str:
        head, binding = self.head, _BINDING.get(self.head)
        if not parts:
            return head
        if binding is None or head == RANGE:
            inside = (": " if self.is_reduction else ", ").join(texts)
            return inside if head == RANGE else f"{head}{inside}]" if head.endswith("[") else f"{head}({inside})"

        def bracketed(text: str, part: Phrase) -> str:
            own = _BINDING.get(part.head, _ATOM) if part.parts and text != ELIDED else _ATOM
            return text if own > binding or (head, part.head) == (PRODUCT, OVER) else f"({text})"

        texts = [*map(bracketed, texts, parts)]
        if head in (MINUS, OVER, "not"):
            return {MINUS: "-", OVER: "1 / ", "not": "not "}[head] + texts[0]
        joined = ("^" if head == "^" else f" {head} ").join(texts)
        return joined.replace(" + -", " - ").replace(" * 1 / ", " / ")


def _number(value: Fraction | float) -> Phrase:
    text = str(value) if isinstance(value, Fraction) and value.denominator == 1 else f"{abs(float(value)):.9g}"
    leaf = Phrase(text.removeprefix("-"), term=const(abs(Fraction(value))))
    return leaf if value >= 0 else negated(leaf)


def negated(phrase: Phrase) -> Phrase:
    term = None if phrase.term is None else reals.negative(phrase.term)
    return phrase.parts[0] if phrase.head == MINUS else Phrase(MINUS, (phrase,), term)


def _is_number(phrase: Phrase) -> bool:
    return (phrase.parts[0] if phrase.head in (MINUS, OVER) else phrase).head[0].isdigit()


def _chain(head: str, parts: Sequence[Phrase], term: Term | None = None) -> Phrase:
    """A sum or a product, in the one order that both sides get."""

    def rank(part: Phrase) -> tuple[object, ...]:
        is_late = part.head == (MINUS if head == SUM else OVER)
        return is_late, _is_number(part) == (head == SUM or is_late), part.text.count("("), part.text

    return parts[0] if len(parts) == 1 else Phrase(head, tuple(sorted(parts, key=rank)), term)


def _raised(base: Phrase, exponent: Fraction) -> Phrase:
    term = None if base.term is None else reals.power(base.term, exponent)
    if exponent < 0:
        return Phrase(OVER, (_raised(base, -exponent),), term)
    if exponent == _HALF:
        return Phrase("sqrt", (base,), term)
    return base if exponent == 1 else Phrase("^", (base, _number(exponent)), term)


def _factors(term: Term, exponent: Fraction = Fraction(1)) -> Iterator[tuple[Term, Fraction]]:
    check_deadline()
    if term.op is TermOp.POWER and term.number < 0 and exponent.denominator == 1:
        yield from _factors(reals.power(term.args[0], -term.number), -exponent)
    elif term.op is TermOp.POWER and exponent.denominator == 1:
        yield term.args[0], exponent * term.number
    elif term.op in (TermOp.MULTIPLY, TermOp.NEGATIVE):
        operands = term.args if term.op is TermOp.MULTIPLY else (const(-1), *term.args)
        yield from chain.from_iterable(_factors(operand, exponent) for operand in operands)
    elif term.op is TermOp.MONOMIAL:
        yield from ((atom, exponent * power) for atom, power in factors(term).items())
    else:
        yield term, exponent


def _inside_tanh(term: Term) -> Term | None:
    """The `a` of a term that is the formula of tanh(a)."""
    found = [term]
    for op in (TermOp.NEGATIVE, TermOp.MULTIPLY, TermOp.POWER, TermOp.ADD, TermOp.EXP, TermOp.MULTIPLY):
        found = [arg for t in found for arg in t.args if arg.op is op]
    return next((a for t in found for a in t.args if reals.FUNCTIONS["tanh"](a) is term), None)


class Notation:
    """Indices are named in the order of their nesting, so that two formulas name them alike."""

    def __init__(self, taken: Collection[str]) -> None:
        names = chain("ijklmnpqrs", (f"k{number}" for number in count(1)))
        self._unused, self._indices = (var(name) for name in names if name not in taken), list[Term]()
        self._done: dict[tuple[Term, int], Phrase] = {}

    def indices(self, first: int, number: int) -> list[Term]:
        self._indices += [next(self._unused) for _ in range(first + number - len(self._indices))]
        return self._indices[first : first + number]

    def phrase(self, term: Term, depth: int) -> Phrase:
        """`depth` indices are in use."""
        if (term, depth) not in self._done:
            found = self._done[term, depth] = self._phrase(term, depth)
            check_deadline(1 + len(found.text) // 256)
        return self._done[term, depth]

    def _phrase(self, term: Term, depth: int) -> Phrase:
        def of(*terms: Term) -> tuple[Phrase, ...]:
            return tuple(self.phrase(one, depth) for one in terms)

        match term.op:
            case TermOp.CONST | TermOp.LITERAL:
                return _number(Fraction(term.number) if term.op is TermOp.CONST else term.literal.written)
            case TermOp.BOUNDED:
                return of(term.args[0])[0]
            case TermOp.READ:
                name = term.name if CUT not in term.name else re.sub(r"\W+", "_", term.name.replace(" in memory", ""))
                return Phrase(f"{name}[", of(*term.args), term) if term.args else Phrase(name, term=term)
            case TermOp.ADD if (inner := _inside_tanh(term)) is not None:
                return Phrase("tanh", of(inner), term)
            case TermOp.ADD:
                operands = operands_of(TermOp.ADD, term, whole=lambda inner: _inside_tanh(inner) is not None)
                constant = sum(Fraction(operand.number) for operand in operands if operand.op is TermOp.CONST)
                others = of(*(operand for operand in operands if operand.op is not TermOp.CONST))
                return _chain(SUM, [*others, *[_number(Fraction(constant))] * bool(constant or not others)], term)
            case TermOp.POLYNOMIAL:
                return _chain(SUM, of(*(reals.multiply(const(c), m) for m, c in monomials(term).items())), term)
            case TermOp.MULTIPLY | TermOp.MONOMIAL | TermOp.NEGATIVE | TermOp.POWER:
                return self._product(term, depth)
            case TermOp.NONNEGATIVE | TermOp.ZERO:
                relation, left, right = _relation(term)
                return _compared(relation, of(left, right), term)
            case TermOp.NOT if term.args[0].op is TermOp.ZERO:
                return _compared("!=", of(*_relation(term.args[0])[1:]), term)
            case TermOp.NOT if term.args[0].op is TermOp.COMPARE:
                opposite = {"<": "<=", "<=": "<", "==": "!="}[term.args[0].comparison.relation]
                return _compared(opposite, of(*term.args[0].args[::-1]), term)
            case TermOp.COMPARE:
                return _compared(term.comparison.relation, of(*term.args), term)
            case TermOp.REAL_MAX if len(term.args) == 2 and reals.negative(term.args[0]) is term.args[1]:
                return Phrase("abs", (min(of(*term.args), key=lambda part: len(part.text)),), term)
            case TermOp.REAL_MAX | TermOp.AND | TermOp.OR:
                parts = sorted(of(*operands_of(term.op, term)), key=lambda part: (_is_number(part), part.text))
                return _or_least(Phrase(_NAMES.get(term.op, term.op), tuple(parts), term))
            case op if op in BINDERS:
                return _or_least(self._reduction(term, depth))
            case TermOp.ROUNDED:
                return Phrase(term.rounding.name, of(*term.args), term)
            case TermOp.FUNCTION | TermOp.BITWISE:
                return Phrase(term.name if term.op is TermOp.FUNCTION else f"bit_{term.name}", of(*term.args), term)
        return (
            Phrase(_NAMES.get(term.op, term.op), of(*term.args), term) if term.args else Phrase(show(term), term=term)
        )

    def _product(self, term: Term, depth: int) -> Phrase:
        scale, powers = Fraction(1), Counter[Phrase]()
        for base, exponent in _factors(term):
            if (base.op is TermOp.CONST and base is not ZERO and abs(exponent) == 1) or (
                base.op is TermOp.LITERAL and exponent == 1
            ):
                scale *= Fraction(base.number if base.op is TermOp.CONST else repr(base.literal.written)) ** int(
                    exponent
                )
                continue
            if (part := self.phrase(base, depth)).head == MINUS and abs(exponent) == 1:
                scale, part = -scale, negated(part)
            powers[part] += exponent  # type: ignore[assignment]
        parts, size = [_raised(base, Fraction(e)) for base, e in powers.items() if e], abs(scale)
        if size != 1 or not parts:
            is_divisor = size.numerator == 1 and size.denominator > 2 and size.denominator % 5**4 and parts
            parts.append(_raised(_number(1 / size), Fraction(-1)) if is_divisor else _number(size))
        parts = [factor for part in parts for factor in (part.parts if part.head == PRODUCT else (part,))]
        product = _chain(PRODUCT, parts, term if scale > 0 else reals.negative(term))
        return product if scale > 0 else negated(product)

    def _reduction(self, term: Term, depth: int) -> Phrase:
        own, where, body = unbind(term)
        variables = self.indices(depth, len(own))
        where, body = (substitute(part, dict(zip(own, variables, strict=True))) for part in (where, body))
        inside, bounds, ranges = depth + len(own), [*conjuncts(where)], []
        for index in variables:
            tops = (b for b in bounds if b.op is TermOp.NONNEGATIVE and monomials(b.args[0]).get(index) == -1)
            top = next((b for b in tops if b.free.isdisjoint(variables[variables.index(index) + 1 :])), None)
            if top is not None and (index >= 0) in bounds:  # An index starts at 0, unless its range says otherwise.
                bounds = [bound for bound in bounds if bound not in (top, index >= 0)]
                is_reached = constant_part(last := top.args[0] + index) == 0 and last is not ZERO
                sides = (self.phrase(side, inside) for side in (index, last if is_reached else last + 1))
                ranges.append(Phrase("<=" if is_reached else "<", tuple(sides), top & (index >= 0)))
            else:
                ranges.append(Phrase(index.name))
        ranges += sorted((self.phrase(bound, inside) for bound in bounds), key=lambda part: part.text)
        parts = Phrase(RANGE, tuple(ranges), where), self.phrase(body, inside)
        return Phrase(_NAMES[term.op], parts[: 1 if term.op is TermOp.EXISTS else 2], term)


def _compared(relation: str, sides: tuple[Phrase, ...], term: Term | None) -> Phrase:
    """A number goes on the right."""
    is_mirrored = _is_number(sides[0]) and not _is_number(sides[1])
    return Phrase(relation.replace("<", ">"), sides[::-1], term) if is_mirrored else Phrase(relation, sides, term)


def _relation(term: Term) -> tuple[str, Term, Term]:
    """With no negative coefficient on either side."""
    gap = term.args[0]
    has_lesser = any(c < 0 for m, c in monomials(gap).items() if m is not ONE)
    has_greater = any(c > 0 for m, c in monomials(gap).items() if m is not ONE)
    is_strict = term.op is TermOp.NONNEGATIVE and has_lesser and (constant_part(gap) < 0 or not has_greater)
    gap += is_strict
    greater = from_monomials({m: c for m, c in monomials(gap).items() if c > 0})
    return "==" if term.op is TermOp.ZERO else "<" if is_strict else "<=", greater - gap, greater


def _or_least(phrase: Phrase) -> Phrase:
    """A minimum is held as -max(-a, -b)."""
    ranges, values = phrase.parts[: phrase.is_reduction], phrase.parts[phrase.is_reduction :]
    if phrase.head != "max" or phrase.term is None or not any(v.head == MINUS and not _is_number(v) for v in values):
        return phrase
    if not all(value.head == MINUS or _is_number(value) for value in values):
        return phrase
    flipped = (value if value.term is ZERO else negated(value) for value in values)
    return negated(Phrase("min", (*ranges, *flipped), reals.negative(phrase.term)))
