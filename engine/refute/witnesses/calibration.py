"""Inputs at which a wide layer does not saturate the functions after it, which would hide their faults.

A sum of 8192 products of normals is about 90, where every sigmoid is 0 or 1 and every GELU is a ReLU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from formalera.domains.terms import ZERO, Term, TermOp
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.core import BINDERS, bound_variables, rewritten, subterms
from formalera.domains.terms.evaluate import Evaluation, NotEvaluable
from formalera.engine.checks.symptoms import Element
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.verdict import Recipe
from formalera.engine.refute.replay import Pattern
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.witnesses.calls import ConcreteCall
from formalera.engine.refute.witnesses.elements import expected

_WIDE = 16  # Terms of a sum.
_BESIDE_BIAS = 8
_BENDS = frozenset({TermOp.EXP, TermOp.FUNCTION, TermOp.COMPARE, TermOp.REAL_MAX})
_AIM, _REACH = 0.7, 2.0  # Functions bend within that of 0. The aim gets past a ReLU, and a clamp to 1.
_SECANT_STEPS, _FAR = 3, 100


def _unrounded(formula: Term) -> Term:
    return rewritten(formula, TermOp.ROUNDED, lambda cast: cast.args[0])


def _divisors(formula: Term, signature: Signature, sizes: Mapping[Term, int]) -> Iterator[tuple[str, int]]:
    """For the weight of each wide sum of products, which is the later of its two tensors.

    Beside a bias, the sum may be smaller still. Its rounding then excuses less of a fault after it.
    """
    order = [tensor.name for tensor in signature.tensors if tensor.dtype.is_float]
    sums = (t.args for t in subterms(formula, TermOp.ADD) if any(arg.op is TermOp.READ for arg in t.args))
    biased = {arg for args in sums for arg in args}
    for total in subterms(formula, TermOp.SUM_OVER):
        where, body = total.args
        weights = [t.name for t in body.args if t.op is TermOp.READ and t.name in order]
        if body.op is TermOp.MULTIPLY and weights and len(tensors_read(body)) > 1:
            spans = (Evaluation(sizes, None, np.float64).extent(v, where, sizes) for v in bound_variables(total))
            if (count := math.prod(hi - lo + 1 for lo, hi in filter(None, spans))) >= _WIDE:
                yield max(weights, key=order.index), round(count**0.5) * (_BESIDE_BIAS if total in biased else 1)


def widths(formula: Term, signature: Signature, sizes: Mapping[Term, int]) -> dict[str, float]:
    """For the weight of each wide layer with a bias, how far its sum of normal products spreads."""
    return {name: divisor / _BESIDE_BIAS for name, divisor in _divisors(_unrounded(formula), signature, sizes)}


def balanced(formula: Term, signature: Signature, sizes: Mapping[Term, int]) -> Pattern | None:
    """With small weights, so that each layer gives values near 1. None if no layer is wide."""
    if formula.ops.isdisjoint(_BENDS):
        return None
    divisors = dict(_divisors(_unrounded(formula), signature, sizes))
    floats = [tensor for tensor in signature.tensors if tensor.dtype.is_float]
    variances = [t.name for t in floats if t.contents and t.contents.least is ZERO and t.name not in divisors]
    recipes = {tensor.name: Recipe(scale=1 / divisors.get(tensor.name, 1)) for tensor in floats}
    recipes |= dict.fromkeys(variances, Recipe("positive", mean=0.5))
    notes = [*(f"/ {n} in {name}" for name, n in divisors.items()), *(f"|normal| + 0.5 in {v}" for v in variances)]
    text = ", ".join(["normal", *notes])
    return Pattern(text, recipes=tuple(recipes.get(t.name) for t in signature.tensors)) if divisors else None


@lru_cache(maxsize=1 << 8)
def _bent(term: Term) -> Term | None:
    """The first argument of a function, outside all reductions, that has a reduction of a layer in it."""
    if term.op in BINDERS or term.height < 2:
        return None
    own = max(term.args, key=lambda arg: arg.height) if term.op in _BENDS else None
    return next((inner for inner in map(_bent, term.args) if inner is not None), own)


def centred(element: Element, formula: Term, call: ConcreteCall) -> Pattern:
    """The call's inputs, with a bias moved until a pooled value is back where the function of it bends."""
    pattern, tensors = call.pattern, call.analysis.signature.tensors
    if (argument := _bent(formula)) is None:
        return pattern
    read, mesh = tensors_read(argument), np.ix_(*([call.point.get(index, 0)] for index in element.indices))
    counts = {n: math.prod(numbers(t.sizes, call.sizes)) for n, t in enumerate(tensors) if t.name in read}
    sums = (t for t in subterms(_unrounded(argument), TermOp.ADD) if t.height)
    added = {arg.name for total in sums for arg in total.args if arg.op is TermOp.READ}
    if not (biases := [n for n in counts if tensors[n].name in added and pattern.recipes[n]]):
        return pattern
    bias = min(biases, key=counts.__getitem__)

    def shifted(mean: float) -> Pattern:
        recipes = (replace(r, mean=mean) if r and n == bias else r for n, r in enumerate(pattern.recipes))
        text = f"{pattern.description}, {'+-'[mean < 0]} {abs(mean):g} in {tensors[bias].name}"
        return replace(pattern, description=text, recipes=tuple(recipes)) if mean else pattern

    def value(mean: float) -> Any:
        return expected(element, argument, call.redrawn(shifted(mean)), mesh).flat[0]

    with suppress(NotEvaluable), np.errstate(all="ignore"):
        (a, at_a), b = (0.0, value(0.0)), 1.0
        for _ in range(_SECANT_STEPS if abs(at_a) > _REACH else 0):
            if abs((at_b := value(b)) - _AIM) < 1 - _AIM:
                return shifted(b)
            (a, at_a), b = (b, at_b), float(f"{b + (_AIM - at_b) * (b - a) / (at_b - at_a):.4g}")
            if not abs(b) < _FAR:
                break
    return pattern
