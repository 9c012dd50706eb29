"""The value of a term at concrete points, in numpy. Floats follow IEEE 754, in float64 or wider."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.dtypes import DTYPES
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms.core import BINDERS, TABLE, Term, bound_variables
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.ops import Number, Sort, TermOp
from formalera.domains.terms.polynomials import monomials
from formalera.domains.terms.rankings import reshuffled

Reader = Callable[[str, Sequence[Any]], Any]
Tap = Callable[[Term, Any], Any]  # Sees the value of each subterm, and gives the one to go on with.
_LEAST_STEP = 1 << 13  # Elements that one step of a scan counts as.
_MANY = 1 << 20  # Products, past which a contraction is the faster way to add them.
_MOST_AXES = 32  # That numpy can broadcast.
_LEAST = -(1 << 62)  # Stands for the greatest of no integers.


class NotEvaluable(Exception):
    """The term has an unknown value in it, or a reduction that is unbounded or too large."""


class _State(NamedTuple):
    elements: Any  # An axis for each index of the state, then those of the points outside the scan.
    rank: int

    def at(self, indices: Sequence[Any]) -> Any:
        """An index out of range belongs to an arm that is not chosen."""
        inside = (np.clip(i, 0, size - 1) for i, size in zip(indices, self.elements.shape, strict=False))
        return self.elements[(*inside, *np.indices(self.elements.shape[self.rank :], sparse=True))]


class Evaluation:
    """Gives each subterm's value once. The rows of `table` call the methods."""

    def __init__(
        self,
        values: Mapping[Term, Any],
        read: Reader | None,
        real: type[np.floating[Any]],
        tap: Tap | None = None,
        states: Mapping[Term, _State] | None = None,
    ) -> None:
        self.values, self.read, self.real, self.tap = values, read, real, tap
        self.states = states or {}  # Of the scans that are running, by counter.
        self.done: dict[Term, Any] = dict(values)

    def __call__(self, term: Term) -> Any:
        if term not in self.done:
            if (function := TABLE[term.op].value) is None:
                raise NotEvaluable(f"no value for {term}")
            value = function(self, term)
            self.done[term] = self.tap(term, value) if self.tap else value
        return self.done[term]

    def number(self, value: Number) -> Any:
        return value if isinstance(value, int) else self.real(value.numerator) / self.real(value.denominator)

    def floats(self, value: Any) -> Any:
        return np.asarray(value, self.real)

    def numpy(self, name: str, *args: Any) -> Any:
        """A function of two arguments takes any number."""
        function = getattr(np, name)
        return reduce(function, args) if getattr(function, "nin", 0) == 2 else function(*args)

    def function(self, term: Term) -> Any:
        name, _, mode = term.name.partition(" ")
        if dtype := DTYPES.get(name):
            largest = dtype.largest if dtype.bits == 8 else math.inf
            return self.floats(dtype.round(np.clip(self.floats(self(term.args[0])), -largest, largest), mode or "rn"))
        function = np.vectorize(math.erf, otypes=[np.float64]) if term.name == "erf" else getattr(np, term.name)
        return function(self.floats(self(term.args[0])))

    def polynomial(self, term: Term) -> Any:
        values = [*map(self, term.args)]
        return sum(self.number(c) * value for value, c in zip(values, term.numbers, strict=True))

    def monomial(self, term: Term, exponents: Sequence[Number]) -> Any:
        bases = [*map(self, term.args)] if term.sort is Sort.INT else [*map(self.floats, map(self, term.args))]
        return math.prod(base ** self.number(e) for base, e in zip(bases, exponents, strict=True))

    def product(self, term: Term) -> Any:
        """A product with a reciprocal is how a quotient is written, and that is rounded once."""
        a, b = (self.floats(self(arg)) for arg in term.args)
        for dividend, inverse in ((a, term.args[1]), (b, term.args[0])):
            if inverse.op is TermOp.POWER and inverse.number == -1 and inverse not in self.values:
                return dividend / self.floats(self(inverse.args[0]))
        return a * b

    def wrap(self, term: Term) -> Any:
        value, (least, greatest) = self(term.args[0]), term.limits
        wide = greatest - least >= 1 << 63 and not isinstance(value, int)  # numpy has wrapped it.
        return value if wide else (value - least) % (greatest - least + 1) + least

    def element(self, term: Term) -> Any:
        if self.read is None:
            raise NotEvaluable(f"no value for {term}")
        found = self.read(term.name, [*map(np.asarray, map(self, term.args))])
        return self.floats(found) if term.sort is Sort.REAL else found

    def segment(self, position: Term, first: Term) -> Any:
        """Outside the range of the offsets, the nearest one."""
        if self.read is None:
            raise NotEvaluable(f"no value for {first}")
        inner = np.arange(1, int(np.max(self(first.args[3]))) - 1)
        return np.searchsorted(np.ravel(self.read(first.args[0].name, [inner])), self(position), "right")

    def located(self, term: Term) -> Any:
        (read, least, greatest, *sizes), (dim, rows, marker) = term.args[1].args, term.data
        value, shape = np.asarray(self(term.args[0]))[..., None], [int(np.max(self(size))) for size in sizes[rows:]]
        row = [np.asarray(self(index))[..., None] for index in read.args[:rows]]
        if self.read is None or np.broadcast(value, *row).size * math.prod(shape) > LIMITS.evaluated_points:
            raise NotEvaluable(f"a search of a tensor is too large {LIMITS.cite('evaluated_points')}")
        places = np.indices(shape).reshape(len(shape), -1)
        counts = value > self(least) if marker < 0 else value < self(greatest) if marker else True
        is_there = (self.read(read.name, [*row, *places]) == value) & counts
        return np.sum(is_there * places[dim - rows], axis=-1)

    def previous(self, counter: Term, *indices: Term) -> Any:
        return self.states[counter].at([*map(self, indices)])

    def extent(self, variable: Term, where: Term, known: Mapping[Term, Any]) -> tuple[int, int] | None:
        """The range that the constraints with no other unknown variable allow, over all outer points."""
        lows, highs = [], []
        for part in conjuncts(where):
            c = monomials(part.args[0]).get(variable) if part.op in (TermOp.NONNEGATIVE, TermOp.ZERO) else None
            if c and (rest := part.args[0] - variable * c).free <= known.keys():
                value = Evaluation(known, self.read, self.real)(rest)  # c * variable + value >= 0
                for scale, offset in ((c, value), (-c, -value))[: 1 + (part.op is TermOp.ZERO)]:
                    if scale > 0:
                        lows.append(int(np.min(-(offset // scale))))
                    else:
                        highs.append(int(np.max(offset // -scale)))
        return (max(lows), min(highs)) if lows and highs else None

    def within(self, values: Mapping[Term, Any], states: Mapping[Term, _State]) -> Self:
        """The same evaluation, at other values of the variables."""
        inner = copy(self)
        inner.values, inner.states, inner.done = values, states, dict(values)
        return inner

    def inside(self, term: Term) -> tuple[Self, tuple[int, ...]]:
        """Gives each variable that a reduction binds an axis, in front of those in use. Also the shape of them all."""
        values = {v: self.values[v] for v in term.free}
        rank = max((np.ndim(value) for value in values.values()), default=0)
        pending = list(bound_variables(term))
        if rank + len(pending) > _MOST_AXES:
            raise NotEvaluable("reductions nest too deeply")
        for axis in range(len(pending)):
            found = next(((v, span) for v in pending if (span := self.extent(v, term.args[0], values))), None)
            if found is None:
                raise NotEvaluable("a reduction has no evident bounds")
            variable, (least, greatest) = found
            pending.remove(variable)
            outer = math.prod(np.broadcast_shapes(*map(np.shape, values.values())))
            if (greatest - least) * outer > LIMITS.evaluated_products or greatest - least > LIMITS.evaluated_points:
                limit = "evaluated_points" if greatest - least > LIMITS.evaluated_points else "evaluated_products"
                raise NotEvaluable(f"a reduction is too large {LIMITS.cite(limit)}")
            values[variable] = np.arange(least, max(least, greatest) + 1).reshape(-1, *[1] * (rank + axis))
        return self.within(values, self.states), np.broadcast_shapes(*map(np.shape, values.values()))

    def reduction(self, term: Term, fold: str, neutral: Any) -> Any:
        """A sum of floats is rounded once, as an accurate one is."""
        (where, body), (inner, shape) = term.args, self.inside(term)
        neutral = np.int64(_LEAST) if term.op is TermOp.MAX_OVER and term.sort is Sort.INT else neutral
        if math.prod(shape) > _MANY and inner.is_contraction(term, shape):
            factors = [*(inner.floats(inner(arg)) for arg in body.args), *inner.masks(term)]
            return self.floats(contraction(factors, term.binder.arity, shape))
        if math.prod(shape) > LIMITS.evaluated_points:
            limit = "evaluated_points" if math.prod(shape) <= LIMITS.evaluated_products else "evaluated_products"
            raise NotEvaluable(f"a reduction is too large {LIMITS.cite(limit)}")
        points = np.broadcast_to(np.where(inner(where), inner(body), neutral), shape)
        axes = tuple(range(term.binder.arity))
        if fold == "sum" and points.dtype == np.float32:
            return np.sum(points, axis=axes, dtype=np.float64).astype(np.float32)
        return getattr(np, fold)(points, axis=axes)

    def place(self, term: Term) -> Any:
        """Where the order is open, it has no one value."""
        (ranked, k, _), (inner, shape) = term.args, self.inside(term.args[0])
        if math.prod(shape) > LIMITS.evaluated_points:
            raise NotEvaluable(f"a sort is too large {LIMITS.cite('evaluated_points')}")
        inside, keys = (np.broadcast_to(inner(part), shape) for part in ranked.args)
        if np.any(inside & (keys != keys)):
            raise NotEvaluable("a NaN is sorted")
        order = np.lexsort((-keys if keys.dtype.kind == "f" else ~keys, ~inside), axis=0)
        k, length = self(k), inside.sum(axis=0)
        if term.data in ("free", "unsorted"):
            falling = _State(np.take_along_axis(keys, order, 0), 1)
            if any(np.any((i >= 1) & (i < length) & (falling.at([i]) == falling.at([i - 1]))) for i in (k, k + 1)):
                raise NotEvaluable("torch may put equal values in any order")
        return _State(order, 1).at([k])

    def is_contraction(self, term: Term, shape: tuple[int, ...]) -> bool:
        """Whether it is a sum of products whose factors and conditions are each small, as a convolution's are."""
        where, body = term.args

        def is_small(part: Term) -> bool:
            own = np.broadcast_shapes(*(np.shape(self.values[v]) for v in part.free))
            return math.prod(own) <= LIMITS.evaluated_points

        is_few = math.prod(shape) <= LIMITS.evaluated_products
        fits = term.op is TermOp.SUM_OVER and body.op is TermOp.MULTIPLY and is_few
        if not (fits and all(map(is_small, (*conjuncts(where), *body.args)))):
            return False
        return not self.masks(term) or all(np.isfinite(self(arg)).all() for arg in body.args)  # 0 * inf is not 0.

    def masks(self, term: Term) -> list[Any]:
        """The conditions of a reduction that fail somewhere. In a contraction, each is one more factor."""
        return [mask for mask in map(self, conjuncts(term.args[0])) if not np.all(mask)]

    def stored(self, term: Term) -> Any:
        """As an element of a scan's state."""
        return self.floats(self(term))

    def scan(self, scanned: Term, count: Term, *indices: Term) -> Any:
        """Steps the whole state, and copies out each element that is asked for as its step goes by."""
        where, (initial, step) = scanned.args[0], scanned.args[1].args
        counter, *variables = bound_variables(scanned)
        values = {v: self.values[v] for v in scanned.free}
        outer = np.broadcast_shapes(*map(np.shape, values.values()))
        lengths = [max((self.extent(v, where, values) or (0, 0))[1], 0) + 1 for v in variables]
        shape = (*lengths, *outer)
        if math.prod(shape) > LIMITS.evaluated_points:
            raise NotEvaluable(f"a scan's state is too large {LIMITS.cite('evaluated_points')}")
        values.update(zip(variables, np.indices(shape, sparse=True), strict=False))

        def advanced(term: Term, number: int, states: Mapping[Term, _State]) -> _State:
            # The counter has the state's axes and outer points, so that a reduction over `previous` has room for them.
            spread = np.broadcast_to(number, (*[1] * len(lengths), *outer))
            known = {**values, counter: spread if term.ops & BINDERS else number}
            found = self.within(known, {**self.states, **states}).stored(term)
            return _State(np.broadcast_to(found, shape), len(variables))

        state = advanced(initial, 0, {})
        positions = _State(np.arange(math.prod(shape)).reshape(shape), len(variables)).at([*map(self, indices)])
        counts, positions = np.broadcast_arrays(np.maximum(self(count), 0), positions)
        order = np.argsort(counts, axis=None)
        ends = np.cumsum(np.bincount(counts.ravel()))
        if len(ends) * max(math.prod(shape), _LEAST_STEP) > LIMITS.scanned_elements:
            raise NotEvaluable(f"a scan is too long {LIMITS.cite('scanned_elements')}")
        result, positions = np.empty(counts.size, state.elements.dtype), positions.ravel()
        for number, (start, end) in enumerate(pairwise([0, *ends])):
            check_deadline()
            state = advanced(step, number - 1, {counter: state}) if number else state
            result[order[start:end]] = state.elements.flat[positions[order[start:end]]]
        return result.reshape(counts.shape)


def contraction(factors: Sequence[Any], summed: int, shape: tuple[int, ...]) -> Any:
    """The product of the factors, broadcast to `shape` and summed over its first axes, without forming it."""
    operands: list[Any] = []
    for factor in map(np.asarray, factors):
        axes = [axis for axis, size in enumerate(factor.shape, len(shape) - factor.ndim) if size != 1]
        operands += [factor.squeeze().astype(np.result_type(factor, np.float64), copy=False), axes]
    seen = {axis for axes in operands[1::2] for axis in axes}
    total = np.einsum(*operands, sorted(axis for axis in seen if axis >= summed), optimize=True)
    repeats = math.prod(shape[axis] for axis in range(summed) if axis not in seen)
    kept = [size if axis in seen else 1 for axis, size in enumerate(shape)][summed:]
    return np.broadcast_to(np.reshape(total * repeats, kept), shape[summed:])


def evaluate(
    term: Term,
    values: Mapping[Term, Any],
    read: Reader | None = None,
    real: type[np.floating[Any]] = np.float64,
    tap: Tap | None = None,
) -> Any:
    """Variables may be arrays, which broadcast. Both arms of a select are read, in bounds or not."""
    if term.op is TermOp.CONST and term.sort is Sort.INT:
        return term.integer
    with np.errstate(all="ignore"):
        result = Evaluation(values, read, real, tap)(term)
        if TermOp.PLACE in term.ops and (other := reshuffled(term)) is not None:
            again = Evaluation(values, read, real, tap)(other)
            if not np.allclose(result, again, rtol=float(np.finfo(real).eps) ** 0.5, atol=0, equal_nan=True):
                raise NotEvaluable("with `sorted=False`, torch may give the greatest values in any order")
    return result.item() if isinstance(result, np.generic | np.ndarray) and np.ndim(result) == 0 else result
