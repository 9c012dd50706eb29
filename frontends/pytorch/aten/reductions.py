"""Sums, extremes, norms and scans along dimensions, each as its plain definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from formalera.domains.core.dtypes import BOOL, F32, I64, U8, DType
from formalera.domains.terms import ONE, ZERO, Sort, Term, all_of, integers, reals, scans, var
from formalera.domains.terms.polynomials import multiply_out
from formalera.frontends.pytorch.aten import pointwise, rewriting, views
from formalera.frontends.pytorch.aten.arrays import (
    Fold,
    Formula,
    Index,
    NoFormula,
    exactly,
    floating,
    require,
    sort_of,
    tabulate,
    where,
    working,
)
from formalera.frontends.pytorch.aten.floats import in_floats, or_infinite, stored
from formalera.frontends.pytorch.aten.table import rule, rules

Dims = int | Sequence[int] | None


def _product(variables: Sequence[Term], where: Term, body: Term, sort: Sort) -> Term:
    if sort is not Sort.REAL:
        raise NoFormula("on integers")
    return scans.product(variables, where, body)


def _accumulated(x: Formula, dtype: DType | None, operation: Callable[[Formula], Formula]) -> Formula:
    dtype = dtype or (x.dtype if x.dtype.is_float else I64)
    if dtype == BOOL:
        raise NoFormula("on booleans")
    result = operation(x.to(dtype)).to(dtype)
    return result if dtype.is_float else Formula(result.sizes, dtype, integers.wrap(result.element, dtype.limits))


def _folding(fold: Fold, x: Formula, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Formula:
    return _accumulated(x, dtype, lambda y: y.fold(fold, y.axes(dim), keepdim))


def _scanning(fold: Fold, x: Formula, dim: int, dtype: DType | None = None) -> Formula:
    return _accumulated(x, dtype, lambda y: _prefixes(y, fold, dim))


def _prefixes(x: Formula, fold: Fold, dim: int) -> Formula:
    axis, j = x.axis(dim), var("@r0")

    def element(at: Index) -> Term:
        return fold([j], (j >= 0) & (j <= at[axis]), x[views.put(at, axis, j)], sort_of(x.dtype))

    return tabulate(x.sizes, working(x.dtype), element) if x.rank else x


def _require_elements(x: Formula, dim: Dims) -> None:
    require(all_of(x.sizes[d] >= 1 for d in x.axes(dim)), "an extreme of no elements has no value")


def _extreme(x: Formula, fold: Fold, dim: Dims, keepdim: bool) -> Formula:
    _require_elements(x, dim)
    numbers = x.to(I64) if x.dtype == BOOL else x
    found = numbers.fold(fold, x.axes(dim), keepdim)
    return Formula(found.sizes, numbers.dtype, found.element).to(x.dtype)


def _position(x: Formula, fold: Fold, dim: int | None, keepdim: bool) -> Formula:
    """Of the first extreme."""
    _require_elements(x, dim)
    if dim is None:
        found = _position(views.flat(x), fold, 0, False)
        return found.spread([ONE] * x.rank) if keepdim else found
    if not x.rank or x.sizes[dim] is ONE:
        return Formula(x.fold(reals.total, x.axes(dim), keepdim).sizes, I64, ZERO)
    x = x if x.dtype.is_float else x.to(I64)
    keys = x if fold is reals.max_over else pointwise.negative(x)
    found = keys.fold(lambda js, where, body, _: scans.first_greatest(js[0], where, body), x.axes(dim), keepdim)
    return Formula(found.sizes, I64, integers.within(found.element, 0, x.sizes[dim] - 1))


def _running_extreme(x: Formula, fold: Fold, dim: int) -> tuple[Formula, Formula]:
    """With the position of each. Of equal ones, torch takes the last."""
    if not x.dtype.is_float or not x.rank:
        raise NoFormula("on integers")
    axis, values, j = x.axis(dim), _prefixes(x, fold, dim), var("@r0")

    def last(at: Index) -> Term:
        wins = (j >= 0) & (j <= at[axis]) & reals.compare("==", x[views.put(at, axis, j)], values[at])
        return integers.within(reals.max_over([j], wins, j, Sort.INT), 0, x.sizes[axis] - 1)

    return Formula(x.sizes, x.dtype, values.element), tabulate(x.sizes, I64, last)


def _extremes(name: str, fold: Fold, pairwise: Callable[..., Formula]) -> dict[str, Callable[..., Any]]:
    def either(x: Formula, other: Formula | None = None, dim: int | None = None, keepdim: bool = False) -> Any:
        if other is not None:
            return pairwise(x, other)
        values = _extreme(x, fold, dim, keepdim)
        return values if dim is None else (values, _position(x, fold, dim, keepdim))

    return {
        name: either,
        f"a{name}": lambda x, dim, keepdim: _extreme(x, fold, dim, keepdim),
        f"cum{name}": lambda x, dim: _running_extreme(x, fold, dim),
        f"arg{name}": lambda x, dim, keepdim: _position(x, fold, dim, keepdim),
    }


def some(x: Formula, dim: Dims = None, keepdim: bool = False) -> Formula:
    if x.dtype == U8:
        raise NoFormula("on uint8, which keeps its dtype,")
    count = x.to(BOOL).to(I64).sum(x.axes(dim) if dim != [] else [], keepdim)
    return Formula(count.sizes, BOOL, count.element >= 1)


@rule("mean")
def _mean(x: Formula, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Formula:
    return x.to(dtype).mean(x.axes(dim), keepdim).to(dtype or x.dtype)


def _spread(
    name: str, x: Formula, dim: Dims = None, unbiased: bool = True, correction: Any = None, keepdim: bool = False
) -> Any:
    """`name` is var, std, var_mean or std_mean."""
    dims, lost = x.axes(dim), int(unbiased) if correction is None else correction
    if lost != int(lost):
        raise NoFormula("with a fractional correction")
    count = multiply_out(x.sizes[d] for d in dims) - int(lost)
    variance = ((x - x.mean(dims)) ** 2).sum(dims, keepdim) / exactly(integers.maximum(count, 0) if lost else count)
    result = (variance.map("sqrt") if name.startswith("std") else variance).to(x.dtype)
    return (result, x.mean(dims, keepdim).to(x.dtype)) if name.endswith("_mean") else result


@rule("linalg_vector_norm")
def norm(x: Formula, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Formula:
    x, dims = x.to(dtype), x.axes(dim)
    size = x.map(reals.absolute)
    if ord in (float("inf"), -float("inf")):
        _require_elements(x, dims)
        return size.fold(reals.max_over if ord > 0 else reals.min_over, dims, keepdim).to(x.dtype)
    p = Fraction(ord)
    if p <= 0 or p.denominator > 2:
        raise NoFormula(f"of order {ord}")
    return ((((x if p % 2 == 0 else size) ** p).sum(dims, keepdim)) ** (1 / p)).to(x.dtype)


def shift(x: Formula, dims: Sequence[int], keep: bool = True) -> Formula:
    """The maximum that torch subtracts before it exponentiates. Over the reals, any number would do."""
    return x.fold(reals.max_over, dims, keep).map(rewriting.shift)


def log_sum_exp(x: Formula, dims: Sequence[int], keep: bool = True) -> Formula:
    """torch composes it of five operators, in the dtype of `x`."""
    kept = partial(stored, dtype=floating(x))
    total = kept(kept(kept(x - shift(x, dims)).map("exp")).sum(dims, keep))
    value = kept(total.map("log")) + shift(x, dims, keep)
    return in_floats(or_infinite(shift(x, dims, keep), value), value)


def _running_log_sum_exp(x: Formula, dim: int) -> Formula:
    """torch scans with `logaddexp`, which subtracts the running maximum."""
    defined = _prefixes(x.map("exp"), reals.total, dim).map("log")
    axis, tops, j = x.axis(dim), _prefixes(x, reals.max_over, dim), var("@r0")

    def total(at: Index) -> Term:
        weight = reals.exp(reals.subtract(x[views.put(at, axis, j)], tops[at]))
        return reals.total([j], (j >= 0) & (j <= at[axis]), weight)

    actual = or_infinite(tops, tabulate(x.sizes, defined.dtype, total).map("log") + tops) if x.rank else x
    return in_floats(actual, defined).to(x.dtype)


def softmax(x: Formula, dim: int) -> Formula:
    weights = (x - shift(x, x.axes(dim))).map("exp")
    return weights / weights.sum(x.axes(dim))


def log_softmax(x: Formula, dim: int) -> Formula:
    shifted = x - shift(x, x.axes(dim))
    return shifted - shifted.map("exp").sum(x.axes(dim)).map("log")


def _safe_softmax(x: Formula, dim: int) -> Formula:
    """A row with nothing above -inf gives zeros."""
    return where(some(pointwise.greater(x, -float("inf")), dim, True), softmax(x, dim), 0)


def _normalising(function: Any, x: Formula, dim: int, dtype: DType | None = None, half_to_float: bool = False) -> Any:
    x = x.to(F32 if half_to_float else dtype)
    return function(x, dim).to(x.dtype)


rules(
    {
        "sum": partial(_folding, reals.total),
        "prod": partial(_folding, _product),
        "cumsum": partial(_scanning, reals.total),
        "cumprod": partial(_scanning, _product),
        "logcumsumexp": _running_log_sum_exp,
        **_extremes("max", reals.max_over, pointwise.maximum),
        **_extremes("min", reals.min_over, pointwise.minimum),
        "any": some,
        "all": lambda x, dim=None, keepdim=False: pointwise.negation(some(pointwise.negation(x), dim, keepdim)),
        **{name: partial(_spread, name) for name in ("var", "std", "var_mean", "std_mean")},
        "norm": lambda x, p=2, dim=None, keepdim=False, dtype=None: norm(x, 2 if p is None else p, dim, keepdim, dtype),
        "frobenius_norm": lambda x, dim, keepdim: norm(x, 2, dim, keepdim),
        "logsumexp": lambda x, dim, keepdim: log_sum_exp(x, x.axes(dim), keepdim).to(floating(x)),
        "softmax _softmax": partial(_normalising, softmax),
        "_safe_softmax": partial(_normalising, _safe_softmax),
        "log_softmax _log_softmax": partial(_normalising, log_softmax),
    }
)
