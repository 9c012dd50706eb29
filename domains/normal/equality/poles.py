"""Where a formula divides by 0 and so gives an infinity, a kernel must give the same one.

A kernel with no branch on data is continuous, so it is unbounded near there. Only a guard can hide a pole. But at the
pole itself it may meet inf - inf or 0 * inf, or divide by a zero of the other sign.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from formalera.domains.core.interval import Interval
from formalera.domains.normal.equality import gaps
from formalera.domains.normal.equality.zeros import Case, Zeros
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules import powers
from formalera.domains.terms import FALSE, Sort, Term, TermOp, all_of, any_of, reals
from formalera.domains.terms.cases import outline, tensors_read
from formalera.domains.terms.core import subterms, unbind
from formalera.domains.terms.formats import bare, rounds_to
from formalera.domains.terms.logic import exists
from formalera.domains.values.definedness import absorbed, extended
from formalera.domains.values.extents import extents

Ranges = Mapping[str, Interval]  # Of the float inputs.
_SUMS = frozenset({TermOp.SUM_OVER, TermOp.MAX_OVER, TermOp.PRODUCT_OVER})
_STRICT = frozenset({TermOp.ADD, TermOp.MULTIPLY, TermOp.NEGATIVE, TermOp.ROUNDED, TermOp.POWER})


class _Pole(NamedTuple):
    divisor: Term | None  # None for one of many, in a reduction.
    condition: Term  # The divisor is 0, and its quotient reaches the term.


def _is_quotient(term: Term) -> bool:
    return term.op is TermOp.POWER and term.number < 0


def _factors(term: Term) -> list[Term]:
    term = bare(term)
    return [f for arg in term.args for f in _factors(arg)] if term.op in (TermOp.MULTIPLY, TermOp.NEGATIVE) else [term]


def _cores(divisor: Term, *, signed: bool) -> Iterator[Term]:
    """The factors whose zeros give it its sign. a - b and b - a are both +0, and Triton may negate y as 0 - y."""
    divisor = bare(divisor)
    if divisor.op in (TermOp.MULTIPLY, TermOp.POWER) or (divisor.op is TermOp.NEGATIVE and signed):
        yield from (core for arg in divisor.args for core in _cores(arg, signed=signed))
    else:
        yield divisor


class _Poles:
    """Finds where a term is not finite for a division by 0, leaving out what is evidently 0 / 0."""

    def __init__(self, normal: Normaliser, ranges: Ranges, *, through_exp: bool) -> None:
        self._zeros, self._ranges, self._through_exp = Zeros(normal), ranges, through_exp
        self._done: dict[tuple[Facts, Term, bool], list[_Pole]] = {}
        self._cases: dict[tuple[Facts, Term], list[Case]] = {}
        # Of the terms so far: the operations that may make NaN of an infinity, each with what its divisor reads.
        self.clashes: set[tuple[str, frozenset[str]]] = set()
        self.divisors: dict[Term, None] = {}

    def of(self, facts: Facts, term: Term, *, tight: bool) -> list[_Pole]:
        """If `tight`, a condition also says that the dividend is not 0."""
        if term.sort is not Sort.REAL or TermOp.POWER not in term.ops:
            return []
        if (key := (facts, term, tight)) not in self._done:
            self._done[key] = list(dict.fromkeys(self._found(facts, term, tight)))
        return self._done[key]

    def _ways(self, facts: Facts, divisor: Term) -> list[Case]:
        if (facts, divisor) not in self._cases:
            span = extents(facts, self._ranges)(divisor)
            self._cases[facts, divisor] = [] if span.lo > 0 or span.hi < 0 else self._zeros.cases(facts, divisor)
        return self._cases[facts, divisor]

    def _found(self, facts: Facts, term: Term, tight: bool) -> Iterator[_Pole]:
        if _is_quotient(term):
            if self._ways(facts, divisor := term.args[0]):
                self.divisors[divisor] = None
                yield _Pole(divisor, extended(divisor).is_zero)
        elif term.op is TermOp.SELECT:
            test = extended(term.args[0]).real
            for side, arm in zip((test, ~test), term.args[1:], strict=True):
                yield from (_Pole(d, c & side) for d, c in self.of(facts.assume(side), arm, tight=tight))
        elif term.op in _SUMS:
            variables, where, body = unbind(term, facts.free)
            for d, c in self.of(facts.assume(where), body, tight=False):
                is_shared = d is not None and d.free.isdisjoint(variables)
                if d is not None and is_shared and term.op is TermOp.SUM_OVER:
                    self._clash("sum", d)
                yield _Pole(d if is_shared else None, exists(variables, extended(where).real & c))
        elif self._passes(term):
            self._note_clashes(facts, term, tight)
            for arg in term.args:
                others = [other for other in term.args if other is not arg and term.op is TermOp.MULTIPLY]
                nonzero = all_of(~extended(o).is_zero for o in others if tight and TermOp.POWER not in o.ops)
                live = (p for p in self.of(facts, arg, tight=tight) if not self._is_lost(facts, term, others, p))
                yield from (_Pole(d, c & nonzero) for d, c in live)

    def _note_clashes(self, facts: Facts, term: Term, tight: bool) -> None:
        for a, b in combinations(term.args, 2) if term.op in (TermOp.ADD, TermOp.MULTIPLY) else ():
            for own, other in (a, b), (b, a):
                beside = self._divisors(facts, other, tight) if term.op is TermOp.ADD else [other]
                for d in self._divisors(facts, own, tight):
                    if any(self._zeros.vanishes(facts, t, case) for t in beside for case in self._ways(facts, d)):
                        self._clash("sum" if term.op is TermOp.ADD else "product", d)

    def _divisors(self, facts: Facts, term: Term, tight: bool) -> list[Term]:
        return [pole.divisor for pole in self.of(facts, term, tight=tight) if pole.divisor is not None]

    def _clash(self, kind: str, divisor: Term) -> None:
        self.clashes.add((kind, frozenset(tensors_read(divisor))))

    def _passes(self, term: Term) -> bool:
        if term.op is TermOp.FUNCTION:
            return term.name in ("floor", "rint") or rounds_to(term) is not None
        return self._through_exp if term.op is TermOp.EXP else term.op in _STRICT | {TermOp.REAL_MAX, TermOp.LOG}

    def _is_lost(self, facts: Facts, term: Term, factors: list[Term], pole: _Pole) -> bool:
        """Whether the infinity meets a factor that is 0, or an operand that is NaN."""
        if (divisor := pole.divisor) is None or term.op not in (TermOp.ADD, TermOp.MULTIPLY):
            return False
        return all(
            any(self._zeros.vanishes(facts, f, case) for f in factors) or self._is_nan(facts, term, divisor, case)
            for case in self._ways(facts, divisor)
        )

    def _is_nan(self, facts: Facts, term: Term, divisor: Term, case: Case) -> bool:
        if term.op not in _STRICT or TermOp.POWER not in term.ops:
            return False
        factors = _factors(term)
        divides = any(_is_quotient(f) and f.args[0] is divisor for f in factors)
        if divides and any(self._zeros.vanishes(facts, f, case) for f in factors):
            return True
        parts = term.args if factors == [term] else factors
        return any(self._is_nan(facts, part, divisor, case) for part in parts)


def _constants(term: Term) -> set[Term]:
    found = (arg for clamp in subterms(term, TermOp.REAL_MAX) for arg in clamp.args)
    return {arg for arg in found if arg.op is TermOp.LITERAL}


def _may_flip(normal: Normaliser, facts: Facts, ours: _Poles, theirs: _Poles) -> bool:
    """Whether the term divides by a positive multiple of what the formula divides by the negative of."""

    def direction(core: Term) -> Term:
        own = core if core.free <= facts.free else outline(core)
        return powers.content(facts, normal.normalise(facts, extended(own).real), positive=True)[2]

    known = {direction(core) for divisor in theirs.divisors for core in _cores(divisor, signed=True)}
    cores = (core for divisor in ours.divisors for core in _cores(divisor, signed=False))
    return any(direction(core) not in known and direction(reals.negative(core)) in known for core in cores)


def may_miss_a_pole(normal: Normaliser, facts: Facts, term: Term, formula: Term, ranges: Ranges) -> bool:
    """Whether it is not proved that the term, too, is infinite wherever a division by 0 makes the formula so."""
    if not any(_is_quotient(t) and TermOp.READ in t.ops for t in subterms(formula, TermOp.POWER)):
        return False
    # Beside a reduction, an exponential is a weight, and one that is infinite makes NaN of their mean.
    ours, theirs = (_Poles(normal, ranges, through_exp=_SUMS.isdisjoint(formula.ops)) for _ in range(2))
    infinite = any_of(pole.condition for pole in theirs.of(facts, formula, tight=True))
    if infinite is FALSE:
        return False
    matched = any_of(pole.condition for pole in ours.of(facts, term, tight=False)) & ~absorbed(term, tested=True)
    if ours.clashes - theirs.clashes or _may_flip(normal, facts, ours, theirs):
        matched = FALSE
    elif not (TermOp.COMPARE in term.ops or _constants(term) - _constants(formula)):
        return False
    return not gaps.is_impossible(normal, facts, normal.normalise_tiled(facts, infinite & ~matched))
