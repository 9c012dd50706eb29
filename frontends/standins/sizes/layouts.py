"""torch's tests of a memory layout, each as one exact condition, so that it costs at most one guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import permutations

from formalera.domains.terms import FALSE, ONE, TRUE, Term, all_of, any_of, equal
from formalera.domains.terms.polynomials import multiply_out

Test = Callable[[Sequence[Term], Sequence[Term]], Term]


def _packed(sizes: Sequence[Term], strides: Sequence[Term], inner_first: Sequence[int]) -> Term:
    conditions, expected = [], ONE
    for d in inner_first:
        conditions.append(equal(sizes[d], 1) | equal(strides[d], expected))
        expected *= sizes[d]
    return all_of(conditions)


def row_major(sizes: Sequence[Term]) -> list[Term]:
    return [multiply_out(sizes[d + 1 :]) for d in range(len(sizes))]


def memory_order(sizes: Sequence[Term], strides: Sequence[Term]) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost, if they leave no gaps whatever the sizes."""
    order: list[int] = []
    expected = ONE
    while len(order) < len(sizes):
        fitting = [d for d in range(len(sizes)) if d not in order and (sizes[d] is ONE or strides[d] is expected)]
        if not fitting:
            return None
        order.append(max(fitting))
        expected *= sizes[order[-1]]
    return tuple(reversed(order))


def contiguous(sizes: Sequence[Term], strides: Sequence[Term]) -> Term:
    return _packed(sizes, strides, range(len(sizes))[::-1]) | any_of(equal(size, 0) for size in sizes)


def dense(sizes: Sequence[Term], strides: Sequence[Term]) -> Term:
    if memory_order(sizes, strides) is not None:
        return TRUE
    orders = permutations(d for d, size in enumerate(sizes) if size is not ONE)
    return contiguous(sizes, strides) | any_of(_packed(sizes, strides, order) for order in orders)


def _channels_first(rank: int) -> tuple[int, ...]:
    return (1, *range(rank - 1, 1, -1), 0)


def channels_last(rank: int) -> Test:
    return lambda sizes, strides: _packed(sizes, strides, _channels_first(rank)) if len(sizes) == rank else FALSE


def like_channels_last(rank: int) -> Test:
    """Whether the strides grow in that order, gaps allowed. A tie with the usual order is a no."""

    def test(sizes: Sequence[Term], strides: Sequence[Term]) -> Term:
        if len(sizes) != rank:
            return FALSE
        conditions, least = [~equal(strides[1], 0)], strides[1]
        if all(strides[d] is sizes[d + 1] * strides[d + 1] for d in range(rank - 1)) and strides[-1] is ONE:
            return FALSE
        for d in _channels_first(rank):
            conditions += [sizes[d] > 0, strides[d] >= least, ~equal(least, strides[1]) if d == 0 else TRUE]
            least = strides[d] * sizes[d]
        return all_of(conditions)

    return test
