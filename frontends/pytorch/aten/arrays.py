"""A tensor as a formula of its indices, with torch's broadcasting and type promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from formalera.domains.core.dtypes import BOOL, F32, F64, I64, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, const, equal, integers, reals, select, substitute, var
from formalera.domains.terms.logic import truth, within_box
from formalera.domains.terms.ops import Number
from formalera.domains.terms.polynomials import multiply_out
from formalera.frontends.standins.sizes.symbolic import holds, node_of, number_for, pinned
from formalera.frontends.standins.tensors.memory import DTYPES, TORCH_DTYPES

Index = Sequence[Term]
Fold = Callable[[Sequence[Term], Term, Term, Sort], Term]
Operand = Any  # A Formula, or a Python number, which may be symbolic.


class NoFormula(Exception):
    """The operation, or this use of it, is not modelled."""


def sort_of(dtype: DType) -> Sort:
    return Sort.REAL if dtype.is_float else Sort.INT if dtype.is_integer else Sort.BOOL


def working(dtype: DType) -> DType:
    """torch's arithmetic on floats is never narrower than float32."""
    return F32 if dtype.is_float and dtype != F64 else dtype


def cast(value: Term, source: DType, target: DType) -> Term:
    if source == target:
        return value
    if target == BOOL:
        return ~(reals.compare("==", value, ZERO) if source.is_float else equal(value, 0))
    if source == BOOL:
        return select(value, ONE, ZERO)
    if target.is_float:
        exact = target.holds(source) if source.is_float else source.bits <= target.precision
        return value if exact else reals.rounded(value, target)
    if source.is_float:
        return reals.truncate(value, target)
    fits = target.limits[0] <= source.limits[0] and source.limits[1] <= target.limits[1]
    return value if fits else integers.wrap(value, target.limits)


def undefined(dtype: DType) -> Term:
    """What stands where torch would raise, as for an index out of range."""
    return reals.NAN if dtype.is_float else cast(reals.truncate(reals.NAN, I64), I64, dtype)


def indices_for(rank: int) -> tuple[Term, ...]:
    return tuple(var(f"@{d}") for d in range(rank))


def running_over(sizes: Sequence[Term]) -> tuple[list[Term], list[Term], Term]:
    """(an index into a box, the variables in it, their ranges). They are to be bound at once."""
    index = [ZERO if size is ONE else var(f"@r{d}") for d, size in enumerate(sizes)]
    return index, [i for i in index if i is not ZERO], within_box(index, sizes)


def _operator(operation: Callable[[Term, Term], Term], reflected: bool = False) -> Callable[[Any, Operand], Formula]:
    return lambda a, b: elementwise(operation, floating(a, b), *((b, a) if reflected else (a, b)))


@dataclass(frozen=True, slots=True, eq=False)
class Formula:
    """The operators are for floats. They round nothing, and give the working dtype."""

    sizes: tuple[Term, ...]
    dtype: DType
    element: Term  # Over `indices_for(rank)`.

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Index) -> Term:
        moved = {old: new for old, new in zip(indices_for(self.rank), index, strict=True) if old is not new}
        return substitute(self.element, moved) if moved else self.element

    def axis(self, dim: int, extra: int = 0) -> int:
        rank = max(self.rank + extra, 1)
        if not -rank <= dim < rank:
            raise IndexError(f"dimension {dim} is out of range for a tensor of {self.rank} dimensions")
        return dim % rank

    def axes(self, dims: int | Sequence[int] | None) -> list[int]:
        """No dimensions at all mean every one."""
        named = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return sorted({self.axis(d) for d in named}) if self.rank else []

    def to(self, dtype: DType | None) -> Formula:
        dtype = dtype or self.dtype
        return self if dtype == self.dtype else Formula(self.sizes, dtype, cast(self.element, self.dtype, dtype))

    def spread(self, sizes: Sequence[Term]) -> Formula:
        """Broadcast to `sizes`."""
        if self.sizes == tuple(sizes):
            return self
        skipped = len(sizes) - self.rank
        kept = [n is not ONE and holds(equal(n, full)) for n, full in zip(self.sizes, sizes[skipped:], strict=False)]
        if skipped < 0 or not all(same or holds(equal(own, 1)) for same, own in zip(kept, self.sizes, strict=True)):
            raise RuntimeError(f"the shape {shape_text(self.sizes)} does not broadcast to {shape_text(sizes)}")
        return tabulate(
            sizes, self.dtype, lambda at: self[[i if kept[d] else ZERO for d, i in enumerate(at[skipped:])]]
        )

    def map(self, function: Callable[[Term], Term] | str) -> Formula:
        on_terms = partial(reals.library, function) if isinstance(function, str) else function
        return elementwise(on_terms, floating(self), self)

    def fold(self, fold: Fold, dims: Sequence[int], keep: bool = True) -> Formula:
        index, variables, where = running_over([self.sizes[d] for d in dims])

        def element(at: Index) -> Term:
            outer, inner = iter(i for d, i in enumerate(at) if not (keep and d in dims)), iter(index)
            body = self[[next(inner if d in dims else outer) for d in range(self.rank)]]
            return fold(variables, where, body, sort_of(self.dtype)) if variables else body

        sizes = [ONE if d in dims else size for d, size in enumerate(self.sizes) if keep or d not in dims]
        return tabulate(sizes, working(self.dtype), element)

    def sum(self, dims: Sequence[int], keep: bool = True) -> Formula:
        return self.fold(reals.total, dims, keep)

    def mean(self, dims: Sequence[int], keep: bool = True) -> Formula:
        return self.sum(dims, keep) / exactly(multiply_out(self.sizes[d] for d in dims))

    def __neg__(self) -> Formula:
        return self.map(reals.negative)

    def __pow__(self, exponent: Number) -> Formula:
        return self.map(lambda x: reals.power(x, exponent))

    __add__ = __radd__ = _operator(reals.add)
    __mul__ = __rmul__ = _operator(reals.multiply)
    __sub__, __rsub__ = _operator(reals.subtract), _operator(reals.subtract, reflected=True)
    __truediv__, __rtruediv__ = _operator(reals.divide), _operator(reals.divide, reflected=True)


def shape_text(sizes: Sequence[Term]) -> str:
    return f"({', '.join(map(repr, sizes))})"


def tabulate(sizes: Sequence[Term], dtype: DType, element: Callable[[Index], Term]) -> Formula:
    index = [ZERO if size is ONE else i for i, size in zip(indices_for(len(sizes)), sizes, strict=True)]
    return Formula(tuple(sizes), dtype, element(index))


def exactly(number: Term) -> Formula:
    """A real constant that no float need hold."""
    return Formula((), F32, number)


def scalar(value: Any, dtype: DType) -> Term:
    """A Python number, as an operation in `dtype` sees it."""
    node = node_of(value)
    if node.pytype not in (bool, int, float):
        raise NoFormula
    if dtype.is_float and not node.term.free:
        return reals.literal(float(node.hint), dtype)
    if node.term.free and (node.pytype is int or (node.pytype is float and dtype.is_float)):
        return cast(node.term, I64 if node.pytype is int else F64, dtype)
    return truth(pinned(value) != 0) if dtype == BOOL else cast(const(int(pinned(value))), I64, dtype)


def as_array(value: Operand, dtype: DType) -> Formula:
    return value.to(dtype) if isinstance(value, Formula) else Formula((), dtype, scalar(value, dtype))


def fill_of(tensor: torch.Tensor) -> Any:
    """What every element of a CPU tensor is, if they are alike. It has at least one."""
    first = tensor[(0,) * tensor.dim()]
    return first.item() if not any(tensor.stride()) or bool((tensor == first).all()) else None


def table(tensor: torch.Tensor) -> Formula:
    """A CPU tensor that is small, spelt out; or that is filled with one number."""
    if tensor.numel() > LIMITS.constant_elements and tensor.dtype in DTYPES and (fill := fill_of(tensor)) is not None:
        return Formula(tuple(map(const, tensor.shape)), DTYPES[tensor.dtype], scalar(fill, DTYPES[tensor.dtype]))
    if not 0 < tensor.numel() <= LIMITS.constant_elements or tensor.dtype not in DTYPES:
        raise NoFormula
    dtype = DTYPES[tensor.dtype]

    def element(values: Any, at: Index) -> Term:
        if not at:
            return scalar(values, dtype)
        *rows, result = (element(row, at[1:]) for row in values)
        for number, row in enumerate(rows):
            result = select(equal(at[0], number), row, result)
        return result

    return tabulate([*map(const, tensor.shape)], dtype, lambda at: element(tensor.tolist(), at))


def broadcast(a: Sequence[Term], b: Sequence[Term]) -> list[Term]:
    rank, sizes = max(len(a), len(b)), []
    for m, n in zip([ONE] * (rank - len(a)) + [*a], [ONE] * (rank - len(b)) + [*b], strict=True):
        if m is not ONE and n is not ONE and not holds(equal(m, n)):
            if not holds(equal(m, 1) | equal(n, 1)):
                raise RuntimeError(f"the sizes {number_for(m)} and {number_for(n)} do not broadcast")
            m = ONE if holds(equal(m, 1)) else m
        sizes.append(n if m is ONE else m)
    return sizes


def require(condition: Term, complaint: str) -> None:
    """A check that torch makes too."""
    if condition is not TRUE and not holds(condition):
        raise RuntimeError(complaint)


def _wider(a: DType, b: DType) -> DType:
    return a if a == b else DTYPES[torch.promote_types(TORCH_DTYPES[a], TORCH_DTYPES[b])]


def promoted(*operands: Operand) -> DType:
    """Tensors with dimensions outrank those with none, which outrank numbers, unless of a higher category."""
    arrays = [x for x in operands if isinstance(x, Formula)]
    numbers = [{bool: BOOL, int: I64}.get(node_of(x).pytype, F32) for x in operands if not isinstance(x, Formula)]
    tiers = [x.dtype for x in arrays if x.rank], [x.dtype for x in arrays if not x.rank], numbers
    result, *lower = (reduce(_wider, tier) for tier in tiers if tier)
    for other in lower:
        if not result.is_float and (result == BOOL or other.is_float):
            result = _wider(result, other)
    return result


def floating(*operands: Operand) -> DType:
    dtype = promoted(*operands)
    return dtype if dtype.is_float else F32


def aligned(*arrays: Formula) -> list[Formula]:
    sizes = reduce(broadcast, (x.sizes for x in arrays), list[Term]())
    return [x.spread(sizes) for x in arrays]


def elementwise(function: Callable[..., Term], dtype: DType, *operands: Operand, gives: DType | None = None) -> Formula:
    """`function` of the operands' elements, in the working dtype."""
    arrays = aligned(*(as_array(x, working(dtype)) for x in operands))
    return Formula(arrays[0].sizes, gives or working(dtype), function(*(x.element for x in arrays)))


def where(condition: Formula, then: Operand, otherwise: Operand, dtype: DType | None = None) -> Formula:
    dtype = dtype or promoted(then, otherwise)
    arrays = aligned(condition.to(BOOL), as_array(then, dtype), as_array(otherwise, dtype))
    return Formula(arrays[0].sizes, dtype, select(*(x.element for x in arrays)))
