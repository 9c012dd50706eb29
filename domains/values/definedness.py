"""When a term is not an ordinary real number. This is read off before anything cancels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from formalera.domains.terms import FALSE, TRUE, ZERO, Sort, Term, TermOp, all_of, any_of, const, equal, reals, select
from formalera.domains.terms.core import BINDERS, node, ordered, rebind, rebuild, unbind
from formalera.domains.terms.formats import rounds_to
from formalera.domains.terms.logic import conjuncts, exists, truth
from formalera.domains.terms.ops import Cause

_DIVISIONS = frozenset({TermOp.TRUNCDIV, TermOp.TRUNCMOD})


def _inherited(term: Term, parts: Sequence[Term], undefined: Sequence[Term]) -> Term:
    """When an undefined operand makes `term` undefined. One that a select or a connective ignores does not."""
    if term.op is TermOp.SELECT:
        return undefined[0] | select(parts[0], undefined[1], undefined[2])
    if term.op in (TermOp.AND, TermOp.OR):
        neutral = (part if term.op is TermOp.AND else ~part for part in parts)
        undecided = (bad | part for part, bad in zip(neutral, undefined, strict=True))
        return any_of(undefined) & all_of(undecided)
    if term.sort is Sort.INT and (term.op is TermOp.MONOMIAL or (term.op is TermOp.BITWISE and term.data == "and")):
        # An integer has no NaN, so a proper 0 absorbs it.
        proper = (part for part, bad in zip(parts, undefined, strict=True) if bad is FALSE)
        return FALSE if any_of(undefined) is FALSE else any_of(undefined) & all_of(~equal(part, 0) for part in proper)
    return any_of(undefined)


@lru_cache(maxsize=1 << 12)
def taint(term: Term, cause: Cause | None = None) -> Term:
    """When the value of `term` comes from an uninitialised or undefined one; or, from just `cause`."""
    if TermOp.UNKNOWN not in term.ops:
        return FALSE
    if term.op is TermOp.UNKNOWN:
        if term.data.kind == reals.UNMODELLED:
            return term.args[0] if cause in (None, term.data) else FALSE
        return truth(cause in (None, term.data))
    if term.op in BINDERS:
        variables, where, body = unbind(term)
        return exists(variables, taint(where, cause)) | exists(variables, where & taint(body, cause))
    return _inherited(term, term.args, [taint(arg, cause) for arg in term.args])


@lru_cache(maxsize=1 << 12)
def divides_by_zero(term: Term) -> Term:
    """When the value of `term` comes from an integer division by zero. An index that does is a fault of its access."""
    if term.ops.isdisjoint(_DIVISIONS) or term.op in (TermOp.READ, TermOp.UNKNOWN):
        return FALSE
    if term.op in BINDERS:
        variables, where, body = unbind(term)
        return exists(variables, divides_by_zero(where)) | exists(variables, where & divides_by_zero(body))
    own = equal(term.args[1], 0) if term.op in _DIVISIONS else FALSE
    return own | _inherited(term, term.args, [divides_by_zero(arg) for arg in term.args])


def improper(term: Term) -> Term:
    """When it is tainted or divides by zero. A value that is not modelled inherits this from its operands."""
    return taint(term) | divides_by_zero(term)


@dataclass(frozen=True, slots=True)
class Extended:
    """A point of the extended reals. Each field counts only where those after it are false."""

    real: Term
    minus: Term = FALSE  # It is -inf.
    plus: Term = FALSE  # It is +inf.
    undefined: Term = FALSE  # Nothing is claimed: it may be NaN. Dividing by 0 counts too.

    @property
    def infinite(self) -> Term:
        return self.minus | self.plus

    @property
    def is_zero(self) -> Term:
        return ~self.infinite & reals.compare("==", self.real, ZERO)

    @property
    def is_positive(self) -> Term:
        return self.plus | (~self.minus & reals.compare("<", ZERO, self.real))

    @property
    def is_negative(self) -> Term:
        return self.minus | (~self.plus & reals.compare("<", self.real, ZERO))


def _add(term: Term, a: Extended, b: Extended) -> Extended:
    clash = (a.minus & b.plus) | (a.plus & b.minus)
    return Extended(reals.add(a.real, b.real), a.minus | b.minus, a.plus | b.plus, clash)


def _multiply(term: Term, a: Extended, b: Extended) -> Extended:
    real, infinite = reals.multiply(a.real, b.real), a.infinite | b.infinite
    if infinite is FALSE:
        return Extended(real)

    def same(x: Extended, y: Extended) -> Term:
        return (x.plus & y.is_positive) | (x.minus & y.is_negative)

    def opposite(x: Extended, y: Extended) -> Term:
        return (x.minus & y.is_positive) | (x.plus & y.is_negative)

    clash = (a.infinite & b.is_zero) | (b.infinite & a.is_zero)
    return Extended(real, opposite(a, b) | opposite(b, a), same(a, b) | same(b, a), clash)


def _power(term: Term, a: Extended) -> Extended:
    real, root = reals.power(a.real, term.data), term.data.denominator != 1
    if term.data < 0:
        return Extended(select(a.infinite, ZERO, real), undefined=~a.is_positive if root else a.is_zero)
    if root:
        return Extended(real, plus=a.plus, undefined=a.is_negative)
    return Extended(real, a.minus, a.plus) if term.data % 2 else Extended(real, plus=a.infinite if term.data else FALSE)


def _greatest(term: Term, *parts: Extended) -> Extended:
    # An operand that is -inf takes no part: it becomes a maximum over no points.
    finite = {p.real if p.minus is FALSE else reals.max_over((), ~p.minus, p.real) for p in parts}
    real = node(TermOp.REAL_MAX, Sort.REAL, ordered(finite))
    return Extended(real, all_of(p.minus for p in parts), any_of(p.plus for p in parts))


def _select(term: Term, condition: Extended, a: Extended, b: Extended) -> Extended:
    c = condition.real
    return Extended(select(c, a.real, b.real), select(c, a.minus, b.minus), select(c, a.plus, b.plus))


def _compare(term: Term, a: Extended, b: Extended) -> Extended:
    less = (a.minus & ~b.minus) | (b.plus & ~a.plus)
    same = (a.minus & b.minus) | (a.plus & b.plus)
    at_infinity = {"<": less, "<=": less | same, "==": same}[term.data[0]]
    return Extended(at_infinity | (~a.infinite & ~b.infinite & rebuild(term, (a.real, b.real))))


def _finite_only(term: Term, *parts: Extended) -> Extended:
    return Extended(rebuild(term, [p.real for p in parts]), undefined=any_of(p.infinite for p in parts))


def _function(term: Term, a: Extended) -> Extended:
    """A rounding keeps an infinity. One that saturates is written with a choice around it."""
    return Extended(rebuild(term, (a.real,)), a.minus, a.plus) if rounds_to(term) else _finite_only(term, a)


def _truncate(term: Term, a: Extended) -> Extended:
    least, greatest = term.data
    fits = reals.compare("<", const(least - 1), a.real) & reals.compare("<", a.real, const(greatest + 1))
    return Extended(rebuild(term, (a.real,)), undefined=a.infinite | ~fits)


def _machine_division(term: Term, n: Extended, d: Extended) -> Extended:
    return Extended(rebuild(term, (n.real, d.real)), undefined=equal(d.real, 0))


_RULES: dict[TermOp, Callable[..., Extended]] = {
    TermOp.INFINITY: lambda term: Extended(ZERO, truth(term.data < 0), truth(term.data > 0)),
    TermOp.NAN: lambda term: Extended(ZERO, undefined=TRUE),
    TermOp.ADD: _add,
    TermOp.MULTIPLY: _multiply,
    TermOp.NEGATIVE: lambda term, a: Extended(reals.negative(a.real), a.plus, a.minus),
    TermOp.POWER: _power,
    TermOp.EXP: lambda term, a: Extended(select(a.minus, ZERO, reals.exp(a.real)), plus=a.plus),
    TermOp.LOG: lambda term, a: Extended(reals.log(a.real), a.is_zero, a.plus, a.is_negative),
    TermOp.ROUNDED: lambda term, a: Extended(rebuild(term, (a.real,)), a.minus, a.plus),
    TermOp.FLOAT: lambda term, a: Extended(rebuild(term, (a.real,)), a.minus, a.plus),
    TermOp.FUNCTION: _function,
    TermOp.REAL_MAX: _greatest,
    TermOp.SELECT: _select,
    TermOp.COMPARE: _compare,
    TermOp.TRUNCATE: _truncate,
    TermOp.TRUNCDIV: _machine_division,
    TermOp.TRUNCMOD: _machine_division,
}
_PARTIAL = _DIVISIONS | {TermOp.POWER, TermOp.LOG, TermOp.TRUNCATE, TermOp.MAX_OVER}
_SOURCES = _PARTIAL | {TermOp.INFINITY, TermOp.NAN, TermOp.UNKNOWN}  # Only these make a term infinite or undefined.


def _reduction(term: Term) -> Extended:
    variables, raw_where, raw_body = unbind(term)
    inside, body = extended(raw_where), extended(raw_body)
    where = inside.real

    def somewhere(condition: Term) -> Term:
        return exists(variables, where & condition)

    bounds = all_of(part for part in conjuncts(raw_where) if extended(part).undefined is FALSE)
    undefined = exists(variables, extended(bounds).real & inside.undefined) | somewhere(body.undefined)
    if term.op is TermOp.EXISTS:
        return Extended(somewhere(TRUE), undefined=undefined)
    plus = somewhere(body.plus)
    if term.op is TermOp.MAX_OVER:
        real = rebind(term, variables, where & ~body.minus, body.real)
        # An integer maximum is over a tile, which is never empty.
        return Extended(real, FALSE if term.sort is Sort.INT else ~somewhere(~body.minus), plus, undefined)
    minus = somewhere(body.minus)
    if term.op is TermOp.PRODUCT_OVER:
        return Extended(rebind(term, variables, where, body.real), undefined=undefined | minus | plus)
    return Extended(rebind(term, variables, where, body.real), minus, plus, undefined | (minus & plus))


def _with_no_key(ranking: Term) -> tuple[Sequence[Term], Term]:
    variables, where, key = unbind(ranking)
    return variables, where & extended(key).undefined


@lru_cache(maxsize=1 << 13)
def extended(term: Term) -> Extended:
    if _SOURCES.isdisjoint(term.ops):
        return Extended(term)
    if term.op is TermOp.UNKNOWN:
        return Extended(term, undefined=truth(term.sort is Sort.REAL))
    if term.op is TermOp.STATE:  # Only a spec has one. To take it as finite asks no less of the kernel.
        return Extended(term)
    if term.op is TermOp.RANKING:  # An infinite key has its place.
        return Extended(term, undefined=exists(*_with_no_key(term)))
    if term.op in BINDERS:
        return _reduction(term)
    parts = [extended(arg) for arg in term.args]
    result = _RULES.get(term.op, _finite_only)(term, *parts)
    inherited = _inherited(term, [p.real for p in parts], [p.undefined for p in parts])
    return Extended(result.real, result.minus, result.plus, result.undefined | inherited)


def _tests_finiteness(term: Term) -> bool:
    is_compare = term.op is TermOp.COMPARE
    return is_compare and (term.args[0] is term.args[1] or any(a.op is TermOp.INFINITY for a in term.args))


def _may_absorb(term: Term) -> bool:
    divides = term.op is TermOp.POWER and term.data < 0
    is_function = term.op is TermOp.FUNCTION and not rounds_to(term)  # `poles` sees to a rounding.
    chooses = term.op in (TermOp.REAL_MAX, TermOp.MAX_OVER, TermOp.RANKING, TermOp.COMPARE)
    return divides or is_function or chooses or term.op is TermOp.EXP


@lru_cache(maxsize=1 << 12)
def absorbed(term: Term, *, tested: bool) -> Term:
    """When floats may turn an undefined operand into a finite result, as exp(-1/0) does; or just by a test for it."""
    if _SOURCES.isdisjoint(term.ops) or (tested and TermOp.COMPARE not in term.ops):
        return FALSE
    absorbs = _tests_finiteness(term) if tested else _may_absorb(term)
    if term.op in BINDERS:
        variables, where, body = unbind(term)
        inside = extended(body).undefined if absorbs else absorbed(body, tested=tested)
        return exists(variables, absorbed(where, tested=tested)) | exists(variables, extended(where).real & inside)
    parts = [extended(arg).undefined if absorbs else absorbed(arg, tested=tested) for arg in term.args]
    parts += [extended(term.args[0]).infinite] if absorbs and term.op is TermOp.FUNCTION else []
    return parts[0] | select(extended(term.args[0]).real, *parts[1:]) if term.op is TermOp.SELECT else any_of(parts)
