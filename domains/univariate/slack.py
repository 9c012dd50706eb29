"""What a value may be off by, given what the result may be off by. It is passed down from the result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from formalera.domains.normal.form import Normaliser
from formalera.domains.terms import ONE, ZERO, Term, TermOp, reals, select
from formalera.domains.terms.cases import is_masked, tensors_read
from formalera.domains.terms.core import unbind
from formalera.domains.univariate.ranges import Ranges
from formalera.domains.univariate.shapes import name_of

_LIPSCHITZ = {"tanh": 1, "erf": 1.13, "sin": 1, "cos": 1}
_SMALL_DIVISOR = 2.0**-10
_WRAPPERS = (TermOp.ROUNDED, TermOp.FLOAT)


class Slack(NamedTuple):
    """A value v may be off by relative * |v| + absolute, where relative < 1."""

    relative: float = 0
    absolute: float = 0
    allowance: bool = True  # False if v is later divided by something that may be tiny.
    averaged: bool = False  # Whether `absolute` is already that of one term of the sums at the top of v.

    def of(self, relative: float = 0, absolute: float = 0) -> Slack:
        return Slack(relative, absolute, self.allowance)


def passed_down(term: Term, slack: Slack, wanting: Sequence[bool], ranges: Ranges) -> list[Slack]:
    """The slack of each operand. Only those that are `wanting` get any."""
    shares = [
        _share(term, i, slack, sum(wanting), ranges) if wants and (slack.relative or slack.absolute) else slack.of()
        for i, wants in enumerate(wanting)
    ]
    return [share._replace(allowance=_keeps_allowance(term, i, slack, ranges)) for i, share in enumerate(shares)]


def _share(term: Term, position: int, slack: Slack, wanting: int, ranges: Ranges) -> Slack:
    r, a, own, other = slack.relative, slack.absolute, term.args[position], term.args[position - 1]
    if term.op in _WRAPPERS or is_masked(term):
        return slack
    match term.op:
        case TermOp.NEGATIVE | TermOp.SELECT | TermOp.REAL_MAX | TermOp.MAX_OVER:  # v + r * |v| rises with v.
            return slack.of(r, a)
        case TermOp.SUM_OVER:
            return slack if slack.averaged else Slack(0, a / _count(term, ranges), slack.allowance, averaged=True)
        case TermOp.ADD:
            (p, q), (s, t) = ranges(own), ranges(other)
            if min(p, s) >= 0 or max(q, t) <= 0:
                return slack.of(r, a / wanting)
            most = ranges.most(other)  # |v + other| >= |v| - most
            kept = 0 if wanting > 1 else min(r, a / 4 / most) if most else r
            return slack.of(kept, a / wanting - (kept and kept * most))
        case TermOp.MULTIPLY if wanting > 1:
            return slack.of(r / 3)
        case TermOp.MULTIPLY:
            if a and _is_mean(own, other, ranges):
                return Slack(0, a, slack.allowance, averaged=True)
            return slack.of(r, a / most if (most := ranges.most(other)) else a)
        case TermOp.EXP:
            return slack.of(0, math.log1p(r))
        case TermOp.LOG:
            return slack.of(-math.expm1(-min(a, 1)))
        case TermOp.POWER if term.number:
            return slack.of(-math.expm1(-math.log1p(r) / max(abs(float(term.number)), 1)))
        case TermOp.FUNCTION if term.name in _LIPSCHITZ:
            return slack.of(0, a / _LIPSCHITZ[term.name])
    return slack.of()


def _counted(term: Term, ranges: Ranges) -> Term:
    """The sums at the top of a term, with 1 for each of their terms."""
    if term.op in _WRAPPERS:
        return _counted(term.args[0], ranges)
    if is_masked(term):
        return select(term.args[0], *(_counted(arm, ranges) for arm in term.args[1:]))
    if term.op is TermOp.SUM_OVER:
        variables, where, body = unbind(term, ranges.facts.free)
        return reals.total(variables, where, _counted(body, ranges))
    return ZERO if term is ZERO else ONE


def _count(total: Term, ranges: Ranges) -> float:
    """At least the number of terms. The normal form knows it best, as it joins the lanes, the loop and the masks."""
    count = _counted(total, ranges)
    return max(1, min(ranges.most(count), ranges.most(Normaliser(ONE, ranges.facts).normalise(ranges.facts, count))))


def _is_mean(total: Term, weight: Term, ranges: Ranges) -> bool:
    if TermOp.SUM_OVER not in total.ops or (count := _counted(total, ranges)).height == 0:
        return False
    return Normaliser(ONE, ranges.facts).equal(ranges.facts, reals.multiply(count, _unwrapped(weight)), ONE)


def _unwrapped(term: Term) -> Term:
    if term.op is TermOp.POWER:
        return reals.power(_unwrapped(term.args[0]), term.number)
    return _unwrapped(term.args[0]) if term.op in _WRAPPERS else term


def _may_divide(factor: Term, tensors: set[str], ranges: Ranges) -> bool:
    """Whether a factor is a quotient by something that may be tiny, or a huge exponential of these tensors."""
    if factor.op is TermOp.POWER and factor.number < 0:
        return ranges.least(factor.args[0]) < _SMALL_DIVISOR
    if factor.op is TermOp.EXP or name_of(factor) in ("exp2", "expm1"):
        return bool(tensors & tensors_read(factor)) and ranges.most(factor) > 1 / _SMALL_DIVISOR
    is_through = factor.op in (
        *_WRAPPERS,
        TermOp.ADD,
        TermOp.REAL_MAX,
        TermOp.MULTIPLY,
        TermOp.NEGATIVE,
        TermOp.SELECT,
        TermOp.POWER,
    )
    return is_through and any(_may_divide(arg, tensors, ranges) for arg in factor.args)


def _keeps_allowance(term: Term, position: int, slack: Slack, ranges: Ranges) -> bool:
    if term.op is TermOp.EXP:  # An absolute error becomes a relative one.
        return True
    if term.op is TermOp.MULTIPLY:
        return slack.allowance and not _may_divide(term.args[position - 1], tensors_read(term.args[position]), ranges)
    is_steep = term.number < 1 if term.op is TermOp.POWER else name_of(term) in ("log", "log2")
    return slack.allowance and not (is_steep and ranges.least(term.args[0]) < _SMALL_DIVISOR)
