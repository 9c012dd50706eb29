"""Views, as maps between indices. Each is followed dimension by dimension, and never through strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from formalera.domains.terms import ONE, TRUE, ZERO, Term, TermOp, const, equal, integers, select
from formalera.domains.terms.polynomials import add_up, divide, multiply_out
from formalera.frontends.pytorch.aten.arrays import Formula, Index, NoFormula, require, shape_text, tabulate, undefined
from formalera.frontends.pytorch.aten.table import rules
from formalera.frontends.standins.base.recording import users_frames
from formalera.frontends.standins.sizes.guards import GUARDS, active_guards
from formalera.frontends.standins.sizes.symbolic import as_at_example, holds, node_of, number_for, pinned, term_of

_TO_THE_END = 1 << 62  # How torch spells a slice with no end.


@dataclass(frozen=True, slots=True)
class Lens:
    """A view of an array."""

    sizes: tuple[Term, ...]
    inward: Callable[[Index], Index]  # From the view's index to the array's.
    # From the array's index: whether the view has that element, and where. None if it may have it twice.
    outward: Callable[[Index], tuple[Term, Index]] | None
    exists: Term = TRUE  # Elsewhere torch raises, so the view has no values.

    def read(self, x: Formula) -> Formula:
        found = tabulate(self.sizes, x.dtype, lambda at: x[self.inward(at)])
        return (
            found
            if self.exists is TRUE
            else replace(found, element=select(self.exists, found.element, undefined(x.dtype)))
        )

    def write(self, x: Formula, values: Formula) -> Formula:
        """`x`, after its view has been given `values`."""
        if self.outward is None:
            raise NoFormula("into an expanded tensor")
        outward = self.outward

        def element(at: Index) -> Term:
            inside, index = outward(at)
            return select(inside, values[index], x[at])

        return tabulate(x.sizes, x.dtype, element)


def put(items: Sequence[Term], axis: int, *new: Term) -> tuple[Term, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def _runs(old: Sequence[Term], new: Sequence[Term]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new dimensions that evidently hold the same elements."""
    left, right = ([d for d, size in enumerate(sizes) if size is not ONE] for sizes in (old, new))
    runs, i, j = [], 1, 1
    while i < len(left) or j < len(right):
        a, b = multiply_out(old[d] for d in left[:i]), multiply_out(new[d] for d in right[:j])
        if a is b:
            runs.append((left[:i], right[:j]))
            left, right, i, j = left[i:], right[j:], 1, 1
        elif j >= len(right) or (i < len(left) and divide(a, b)[1] is not ZERO):
            i += 1
        else:
            j += 1
    return [*runs, (left, right)]


def _regrouping(old: Sequence[Term], new: Sequence[Term]) -> Callable[[Index], Index]:
    def inward(at: Index) -> Index:
        index = [ZERO] * len(old)
        for sources, targets in _runs(old, new):
            flat = ZERO
            for d in targets:
                flat = flat * new[d] + at[d]
            for d in reversed(sources):
                index[d], flat = (flat, ZERO) if d == sources[0] else (flat % old[d], flat // old[d])
        return index

    return inward


def regroup(x: Formula, sizes: Sequence[Term]) -> Lens:
    back = _regrouping(sizes, x.sizes)
    return Lens(tuple(sizes), _regrouping(x.sizes, sizes), lambda at: (TRUE, back(at)))


def reshaped(x: Formula, sizes: Sequence[Term]) -> Formula:
    return regroup(x, sizes).read(x)


def flat(x: Formula) -> Formula:
    return reshaped(x, [multiply_out(x.sizes)])


def _inferred(total: Term, shape: Sequence[Any]) -> list[Term]:
    sizes = [*map(term_of, shape)]
    if const(-1) in sizes:
        rest = multiply_out(size for size in sizes if size is not const(-1))
        sizes[sizes.index(const(-1))] = term_of(number_for(total) // number_for(rest))
    require(equal(multiply_out(sizes), total), f"the shape {shape_text(sizes)} does not hold {total} elements")
    return sizes


def _view(x: Formula, size: Sequence[Any]) -> Lens:
    return regroup(x, _inferred(multiply_out(x.sizes), size))


def flatten(x: Formula, start_dim: int = 0, end_dim: int = -1) -> Lens:
    first, last = x.axis(start_dim), x.axis(end_dim) + 1
    return regroup(x, [*x.sizes[:first], multiply_out(x.sizes[first:last]), *x.sizes[last:]])


def _unflatten(x: Formula, dim: int, sizes: Sequence[Any]) -> Lens:
    return regroup(x, put(x.sizes, x.axis(dim), *_inferred(x.sizes[dim], sizes)))


def permute(x: Formula, dims: Sequence[int]) -> Lens:
    order = [*map(x.axis, dims)]
    if sorted(order) != list(range(x.rank)):
        raise RuntimeError(f"{list(dims)} is not an order of {x.rank} dimensions")
    sizes = tuple(x.sizes[d] for d in order)
    return Lens(
        sizes, lambda at: [at[order.index(d)] for d in range(x.rank)], lambda at: (TRUE, [at[d] for d in order])
    )


def transpose(x: Formula, dim0: int = 0, dim1: int = -1) -> Lens:
    a, b = x.axis(dim0), x.axis(dim1)
    return permute(x, [b if d == a else a if d == b else d for d in range(x.rank)])


def unsqueeze(x: Formula, dim: int) -> Lens:
    axis = x.axis(dim, 1)
    sizes = (*x.sizes[:axis], ONE, *x.sizes[axis:])
    return Lens(sizes, lambda at: put(at, axis), lambda at: (TRUE, (*at[:axis], ZERO, *at[axis:])))


def _squeeze(x: Formula, dim: int | Sequence[int] | None = None) -> Lens:
    gone = [d for d in (x.axes(dim) if dim != [] else ()) if holds(equal(x.sizes[d], 1))]
    kept = [d for d in range(x.rank) if d not in gone]
    return Lens(
        tuple(x.sizes[d] for d in kept),
        lambda at: [ZERO if d in gone else at[kept.index(d)] for d in range(x.rank)],
        lambda at: (TRUE, [at[d] for d in kept]),
    )


def _expand(x: Formula, size: Sequence[Any]) -> Lens:
    added = len(size) - x.rank
    sizes = tuple(x.sizes[d - added] if holds(equal(n, -1)) else n for d, n in enumerate(map(term_of, size)))
    x.spread(sizes)  # Raises if it does not fit.
    kept = [holds(equal(own, full)) for own, full in zip(x.sizes, sizes[added:], strict=True)]
    return Lens(sizes, lambda at: [i if same else ZERO for i, same in zip(at[added:], kept, strict=True)], None)


def window(x: Formula, axis: int, start: Term, length: Term, step: Term = ONE) -> Lens:
    def outward(at: Index) -> tuple[Term, Index]:
        gap = at[axis] - start
        return (gap >= 0) & (gap < length * step) & equal(gap % step, 0), put(at, axis, gap // step)

    return Lens(put(x.sizes, axis, length), lambda at: put(at, axis, start + step * at[axis]), outward)


def _position(number: Any, size: Term) -> Term:
    """Counted from the end if it is negative."""
    return term_of(number) if holds(term_of(number) >= 0) else term_of(number) + size


def _between(value: Term, least: Term, greatest: Term) -> Term:
    if (value.op is TermOp.CONST and value.number >= _TO_THE_END) or not holds(value <= greatest):
        return greatest
    return value if holds(value >= least) else least


def _bound(number: Any, least: Term, size: Term) -> Term:
    """Of a slice. Data with no declared range would split each path in four, so it is clamped in its term."""
    n = term_of(number)
    if least is ZERO and _is_data(n) and all(active_guards().decide(t) is None for t in (n >= -size, n <= size)):
        return integers.within(integers.minimum(integers.maximum(select(n < 0, n + size, n), 0), size), 0, size)
    return _between(_position(number, size), least, size)


def _is_data(number: Term) -> bool:
    guards = GUARDS.get()
    return bool(guards and guards.meanings and TermOp.READ in guards.meant(number).ops)


def sliced(x: Formula, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Lens:
    size, stride = x.sizes[dim], term_of(step)
    first = ZERO if start is None else _bound(start, ZERO, size)
    last = size if end is None else _bound(end, first, size)
    return window(x, x.axis(dim), first, (last - first + stride - 1) // stride, stride)


def _narrow(x: Formula, dim: int, start: Any, length: Any) -> Lens:
    first = _position(start, x.sizes[dim])
    require((first >= 0) & (first + term_of(length) <= x.sizes[dim]), "the slice runs past the end")
    return window(x, x.axis(dim), first, term_of(length))


def selected(x: Formula, dim: int, index: Any) -> Lens:
    axis, i, exists = x.axis(dim), term_of(index), TRUE
    if _is_unchecked(i, size := x.sizes[axis]):
        i, exists = select(i < 0, i + size, i), (i >= -size) & (i < size)
    else:
        i = _position(index, size)
        require((i >= 0) & (i < size), f"the index {i} is out of range")
    sizes = put(x.sizes, axis)
    return Lens(sizes, lambda at: (*at[:axis], i, *at[axis:]), lambda at: (equal(at[axis], i), put(at, axis)), exists)


def _is_unchecked(index: Term, size: Term) -> bool:
    """Whether it is data that may be out of range, in code that cannot catch the error. It is then as a gather's."""
    is_open = _is_data(index) and active_guards().decide((index >= -size) & (index < size)) is None
    return is_open and not any(frame.f_code.co_exceptiontable for frame in users_frames())


def _pieces(x: Formula, split_sizes: Sequence[Any], dim: int = 0) -> list[Lens]:
    lengths = [*map(term_of, split_sizes)]
    require(equal(add_up(lengths), x.sizes[dim]), "the pieces do not add up to the size")
    return [window(x, x.axis(dim), *piece) for piece in zip(accumulate(lengths, initial=ZERO), lengths, strict=False)]


def _split(x: Formula, split_size: Any, dim: int = 0) -> list[Lens]:
    if isinstance(split_size, Sequence):
        return _pieces(x, split_size, dim)
    size, length = x.sizes[dim], term_of(split_size)
    if size is ZERO:
        return _pieces(x, [0], dim)
    whole = max(node_of(number_for(size)).hint - 1, 0) // node_of(split_size).hint
    as_at_example(holds((whole * length < size) & (size <= (whole + 1) * length)))
    return _pieces(x, [*[split_size] * whole, number_for(size - whole * length)], dim)


def _chunk(x: Formula, chunks: int, dim: int = 0) -> list[Lens]:
    if x.sizes[dim] is ZERO:
        return _pieces(x, [0] * chunks, dim)
    return _split(x, number_for((x.sizes[dim] + chunks - 1) // chunks), dim)


def _diagonal(x: Formula, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Lens:
    a, b = x.axis(dim1), x.axis(dim2)
    starts, others = {a: max(-offset, 0), b: max(offset, 0)}, [d for d in range(x.rank) if d not in (a, b)]
    length = _between(x.sizes[a] - starts[a], ZERO, _between(x.sizes[b] - starts[b], ZERO, x.sizes[b]))
    return Lens(
        (*(x.sizes[d] for d in others), length),
        lambda at: [at[-1] + starts[d] if d in starts else at[others.index(d)] for d in range(x.rank)],
        lambda at: (equal(at[b] - at[a], offset), [*(at[d] for d in others), at[a] - starts[a]]),
    )


def _unfold(x: Formula, dimension: int, size: int, step: int) -> Lens:
    axis = x.axis(dimension)
    require(x.sizes[axis] >= size, "the window is longer than the tensor")
    sizes = (*put(x.sizes, axis, (x.sizes[axis] - size) // step + 1), const(size))
    return Lens(sizes, lambda at: put(at[:-1], axis, at[axis] * step + at[-1]), None)


def _whole(x: Formula) -> Lens:
    return Lens(x.sizes, lambda at: at, lambda at: (TRUE, at))


# Whether these share memory with their argument depends on its strides.
MAY_COPY = frozenset({"reshape", "reshape_as", "flatten", "unflatten", "contiguous"})
rules(
    {
        "alias detach lift_fresh contiguous": _whole,
        "view _unsafe_view": _view,
        "reshape": lambda x, shape: _view(x, shape),
        "view_as reshape_as": lambda x, other: _view(x, [*map(number_for, other.sizes)]),
        "flatten": flatten,
        "unflatten": _unflatten,
        "permute": permute,
        "transpose t": transpose,
        "numpy_T": lambda x: permute(x, range(x.rank)[::-1]),
        "mT": lambda x: transpose(x, -2, -1),
        "unsqueeze": unsqueeze,
        "squeeze": _squeeze,
        "expand broadcast_to": _expand,
        "expand_as": lambda x, other: _expand(x, [*map(number_for, other.sizes)]),
        "slice": sliced,
        "narrow": _narrow,
        "select": selected,
        "unbind": lambda x, dim: [selected(x, dim, i) for i in range(pinned(number_for(x.sizes[dim])))],
        "split unsafe_split": _split,
        "split_with_sizes": _pieces,
        "chunk": _chunk,
        "diagonal": _diagonal,
        "unfold": _unfold,
    },
    arithmetic=False,
)
