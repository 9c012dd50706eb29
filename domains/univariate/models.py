"""Encloses shapes that have no branch, on one cell of t: by intervals, and by Taylor models (Makino and Berz, 2003).

A model is a polynomial in h, where t = centre + radius * h and |h| <= 1. Its coefficients are balls, and the
constant one holds the remainder. A difference of models cancels, which a difference of intervals does not.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from flint import arb, arb_poly, arb_series

from formalera.domains.terms import Term, TermOp, reals
from formalera.domains.terms.ops import Number
from formalera.domains.univariate.shapes import T, name_of
from formalera.domains.univariate.spans import Span, Unclear, ball, between, operate

_ORDER = 8
_ANY = arb(0, 1)
_ONE, _NONE = arb_poly([1]), arb_poly([])
_SERIES: dict[str, Callable[[arb_series], arb_series]] = {
    name: getattr(arb_series, name) for name in ("exp", "log", "erf", "sin", "cos")
}
_Scaled = tuple[arb_poly, arb_poly]  # (g, m) stands for exp(g) * m, as no polynomial follows exp far.


def _times(a: arb_poly, b: arb_poly) -> arb_poly:
    full = a * b
    return full if full.length() <= _ORDER else full.truncate(_ORDER) + full.right_shift(_ORDER)(_ANY) * _ANY


def _span(model: arb_poly) -> Span:
    rest = abs(model[1]) + model.right_shift(2)(_ANY).abs_upper()
    return between(model[0] - rest, model[0] + rest)


def _is_better(model: arb_poly, span: Span) -> bool:
    """Whether it is finite, and has less slack than the plain interval."""
    return bool(model(_ANY).is_finite() and model[0].rad() * 2 <= (span.hi - span.lo).upper())


def _series(function: str | Number, at: arb) -> arb_series:
    x = arb_series([at, 1], prec=_ORDER + 1)
    if isinstance(function, str):
        return _SERIES[function](x)
    if function.denominator != 1:
        return (x.log() * ball(function)).exp()
    return (x if function > 0 else x.inv()) ** abs(function.numerator)


def _composed(function: str | Number, model: arb_poly) -> arb_poly:
    """Taylor's theorem about the model's centre, with Lagrange's remainder. A number is an exponent."""
    span = _span(model)
    image = span.image(function) if isinstance(function, str) else span.power(function)
    if model.length() > 1:
        with suppress(ValueError, ZeroDivisionError):  # The ball is wider than the span, and may reach a pole.
            centre = model[0].mid()
            near, step = _series(function, centre), model - centre
            result = arb_poly([_series(function, span.ball)[_ORDER]])
            for k in reversed(range(_ORDER)):
                result = _times(result, step) + near[k]
            if _is_better(result, image):
                return result
    return arb_poly([image.ball])


class RangeCell:
    def __init__(self, lo: float, hi: float) -> None:
        a, b = arb(lo), arb(hi)
        self._spans = {T: Span(a, b)}
        self._scaled: dict[Term, _Scaled] = {T: (_NONE, arb_poly([(a + b) / 2, (b - a) / 2]))}

    def span(self, shape: Term) -> Span:
        found = self._spans.get(shape)
        if found is None:
            if shape.op is TermOp.OPAQUE:  # It is `near_one`.
                found = between(1 - (radius := arb(2) ** -shape.args[0].integer), 1 + radius)
            else:
                found = operate(shape, *map(self.span, shape.args))
            self._spans[shape] = found
        return found

    def size(self, shape: Term) -> Span:
        """Its span, even where a part of it is too large to have one."""
        found = self.span(shape)
        if not found.most.is_finite():
            with suppress(Unclear):
                return self.modelled(shape)
        return found

    def modelled(self, shape: Term) -> Span:
        return _span(self.model(shape))

    def difference(self, a: Term, b: Term) -> Span:
        return _span(self.model(a) - self.model(b))

    def model(self, shape: Term) -> arb_poly:
        scale, model = self._scaled_model(shape)
        with suppress(Unclear):
            model = _times(_composed("exp", scale), model) if scale.length() else model
            if _is_better(model, self.span(shape)) or shape is T:
                return model
        return arb_poly([self.span(shape).ball])

    def _scaled_model(self, shape: Term) -> _Scaled:
        if shape not in self._scaled:
            span, found = self.span(shape), None
            if TermOp.OPAQUE in shape.ops and shape.op is not TermOp.OPAQUE:
                with suppress(Unclear):
                    found = self._operate(shape)
            if found is None or not (found[0].length() or _is_better(found[1], span)):
                found = _NONE, arb_poly([span.ball])
            self._scaled[shape] = found
        return self._scaled[shape]

    def _operate(self, shape: Term) -> _Scaled:
        x = shape.args[0]
        if shape.op is TermOp.FUNCTION and shape.name in reals.COMPOSITE:
            return self._scaled_model(reals.FUNCTIONS[shape.name](x))
        if shape.op is TermOp.EXP and self.span(x).lo > 4:
            return self.model(x), _ONE
        if shape.op in (TermOp.EXP, TermOp.FUNCTION):
            return _NONE, _composed(name_of(shape), self.model(x))
        (g, m), (h, n) = self._scaled_model(x), self._scaled_model(shape.args[-1])
        match shape.op:
            case TermOp.NEGATIVE:
                return g, -m
            case TermOp.MULTIPLY:
                return g + h, _times(m, n)
            case TermOp.POWER:
                return g * ball(shape.number), _composed(shape.number, m)
            case TermOp.LOG:
                return _NONE, g + _composed("log", m)
        if h[0] > g[0]:
            g, m, h, n = h, n, g, m
        return g, m + (_times(n, _composed("exp", h - g)) if g.length() or h.length() else n)
