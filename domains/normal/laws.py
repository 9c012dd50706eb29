"""Tests a rule, or a domain's transfer functions for terms, against the values of random terms at random points."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from formalera.domains.core.budget import deep_recursion
from formalera.domains.core.dtypes import F16
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.powers import TooLarge
from formalera.domains.rules.rewriter import Rewriter
from formalera.domains.rules.rule import Phase, Rule
from formalera.domains.terms import ZERO, Term, TermOp, const, reals, scans, select, var
from formalera.domains.terms.cases import has_bound_variable
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.values.definedness import extended
from formalera.domains.values.domain import Domain, V
from formalera.domains.values.term_values import TermValues

Shape = Callable[[Term, Term], Term]  # Builds a term from two random ones.
_I, _POINTS = var("i"), np.arange(64)
_FACTS = Facts.of((_I >= 0) & (len(_POINTS) > _I))
_EXPONENTS = (2, 3, -1, -2, Fraction(1, 2), Fraction(-1, 2))
_UNARY = (reals.negative, reals.absolute, lambda a: reals.rounded(a, F16), *reals.FUNCTIONS.values())
_BINARY = (reals.add, reals.subtract, reals.multiply, reals.divide, reals.maximum, reals.minimum)


def _random_term(rng: random.Random, depth: int, index: Term = _I) -> Term:
    kind = rng.choice("uuubbbbpsr" if depth else "xxxxcci")
    if not depth:
        number = const(Fraction(rng.randint(-4, 4), rng.choice((1, 2))))
        return {"x": reals.read(rng.choice("xy"), [index]), "c": number, "i": index % 4 - 1}[kind]
    j = var(f"j{depth}")
    a, b = (_random_term(rng, rng.randrange(depth), index + j if kind == "r" else index) for _ in "ab")
    match kind:
        case "u":
            return rng.choice(_UNARY)(a)
        case "b":
            return rng.choice(_BINARY)(a, b)
        case "p":
            return reals.power(a, rng.choice(_EXPONENTS))
        case "s":
            return select(rng.choice((index < 32, reals.compare("<", a, ZERO))), a, b)
    folds: list[Callable[..., Term]] = [reals.total, reals.max_over, scans.product]
    return rng.choice(folds)([j], (j >= 0) & (j < 3) & (j < _I + rng.choice((0, 1))), a)


def _random_terms(shapes: Sequence[Shape], count: int, seed: int) -> Iterator[Term]:
    rng = random.Random(seed)
    for n in range(count):
        operands = (_random_term(rng, rng.randrange(3)) for _ in "ab")
        yield rng.choice(shapes)(*operands) if shapes and n % 2 else _random_term(rng, 3)


class _Inputs:
    """The vectors x and y, within -40..40. Half of their elements are small integers, so that zeros and ties occur."""

    def __init__(self, seed: int) -> None:
        rng, size = np.random.default_rng(seed), (2, len(_POINTS) + 8)
        spread = rng.uniform(-1, 1, size) * rng.choice((1, 4, 40), size)
        self.vectors = dict(zip("xy", np.where(rng.random(size) < 0.5, rng.integers(-2, 3, size), spread), strict=True))

    def value(self, term: Term, real: Any = np.longdouble) -> Any:
        found = evaluate(term, {_I: _POINTS}, lambda name, at: self.vectors[name][at[0]], real)
        return np.broadcast_to(np.asarray(found, np.longdouble), _POINTS.shape)

    def is_stable(self, term: Term) -> Any:
        """Where rounding does not decide the value: two precisions agree on it."""
        return np.isclose(self.value(term, np.float64), self.value(term), rtol=1e-11, atol=0, equal_nan=True)

    def is_ordinary(self, term: Term) -> Any:
        """Where it is defined, finite and stable, and no exponential in it is near the limits of a float."""
        parts, exponents = extended(term), (t.args[0] for t in subterms(term, TermOp.EXP) if not has_bound_variable(t))
        tests = [self.value(parts.undefined | parts.infinite) == 0, np.isfinite(self.value(term)), self.is_stable(term)]
        return np.all([*tests, *(~(abs(self.value(t)) > 500) for t in exponents)], axis=0)

    def at(self, point: np.intp) -> str:
        return f"i = {point}, " + ", ".join(f"{n}[i:] = {v[point : point + 3]}" for n, v in self.vectors.items())


def check_rule(
    rule: Rule, *, shapes: Sequence[Shape] = (), tolerance: float = 1e-9, terms: int = 300, seed: int = 0
) -> int:
    """Raises AssertionError if the rule changes the value of a term where that is defined, or if it never fires.

    Half of the random terms have one of the `shapes`, such as `lambda a, b: reals.log(reals.multiply(a, b))`. Two
    values may differ by `tolerance * (1 + |value|)`: state a wider one for a rule with an assumption.

    Returns how many rewrites were checked.
    """
    inputs, checked = _Inputs(seed), 0
    for whole in _random_terms(shapes, terms, seed):
        with suppress(TooLarge), deep_recursion():
            for term, given, result in _rewrites(rule, whole):
                before, after = inputs.value(given), inputs.value(result)
                if rule.phase is Phase.SOLVER:  # Only rounding could break a tie.
                    a, b = map(inputs.value, result.args) if result.op is TermOp.COMPARE else (0, 1)
                    right = (after == 1) | np.isclose(a, b, rtol=tolerance, atol=tolerance)
                else:
                    right = np.isclose(after, before, rtol=tolerance, atol=tolerance)
                counts = inputs.is_ordinary(term) & inputs.is_stable(given) & inputs.is_stable(result)
                for point in np.flatnonzero(counts & ~right):
                    raise AssertionError(
                        f"{rule.name}: {given} is {before[point]:.9g}, but the rule gives {result}, "
                        f"which is {after[point]:.9g}\n  at {inputs.at(point)}"
                    )
                checked += bool(counts.any())
    if not checked:
        raise AssertionError(f"{rule.name}: it never fired; give `shapes` that it fires on")
    return checked


def _rewrites(rule: Rule, whole: Term) -> Iterator[tuple[Term, Term, Term]]:
    """(a subterm, what the rule gets for it, what the rule gives)."""
    prover = Normaliser(whole, _FACTS, Rewriter(built_in=()))
    for term in subterms(whole if rule.phase is Phase.WRITTEN else extended(whole).real, rule.op):
        if not has_bound_variable(term) and rule.needs <= term.ops:
            given = prover.normalise(_FACTS, term) if rule.phase in (Phase.NORMAL, Phase.SOLVER) else term
            if rule.phase is Phase.SOLVER and given.op is not rule.op:
                continue
            if (result := rule.rewrite(prover, _FACTS, given)) is not None:
                if not isinstance(result, Term):
                    raise AssertionError(f"{rule.name}: it must return a term or None, not {result!r}")
                yield term, given, result


def check_term_transfers(
    domain: Domain[V], contains: Callable[[V, float], bool], *, context: Any = None, terms: int = 300, seed: int = 0
) -> Counter[TermOp]:
    """Raises AssertionError if the domain's value of a random term, or of its normal form, misses a concrete value.

    The terms read the vectors "x" and "y", which lie within -40..40. Returns, for each op, how many terms had a value
    below top.
    """
    inputs, checked, value_of = _Inputs(seed), Counter[TermOp](), TermValues(domain, _FACTS, context)
    for term in _random_terms((), terms, seed):
        with suppress(TooLarge):
            numbers, points = inputs.value(term), np.flatnonzero(inputs.is_ordinary(term))
            for form in (term, Normaliser(term, _FACTS).normalise(_FACTS, extended(term).real)) if len(points) else ():
                value = value_of(form)
                for point in (point for point in points if not contains(value, float(numbers[point]))):
                    raise AssertionError(
                        f"{domain.name}: {form} has the value {domain.show(value)}, "
                        f"but is {numbers[point]:.9g}\n  at {inputs.at(point)}"
                    )
                checked[form.op] += not domain.leq(domain.top, value)
    return checked
