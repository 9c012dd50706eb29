"""Sliding windows: convolution and pooling, in any number of dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from formalera.domains.core.dtypes import I64
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, all_of, const, equal, integers, reals, var, within_box
from formalera.domains.terms.polynomials import add_up, multiply_out
from formalera.frontends.pytorch.aten.arrays import Formula, Index, NoFormula, require, running_over, tabulate, working
from formalera.frontends.pytorch.aten.floats import operand, stored
from formalera.frontends.pytorch.aten.table import rule
from formalera.frontends.standins.sizes.symbolic import holds, term_of


@dataclass(frozen=True, slots=True)
class _Window:
    """Tap k of window o lies over the element o * stride - padding + k * dilation."""

    taps: Term
    stride: Term
    padding: Term
    dilation: Term

    @property
    def reach(self) -> Term:
        return self.dilation * (self.taps - 1) + 1

    def under(self, window: Term, tap: Term) -> Term:
        return window * self.stride - self.padding + tap * self.dilation

    def windows(self, size: Term, ceiling: bool = False) -> Term:
        count = (size + 2 * self.padding - self.reach + (self.stride - 1 if ceiling else 0)) // self.stride + 1
        require(count >= 1, "the window is larger than the input")
        return count - 1 if ceiling and holds(self.under(count - 1, ZERO) >= size) else count


def _each(values: Any, rank: int) -> list[Term]:
    terms = [n if isinstance(n, Term) else term_of(n) for n in (values if isinstance(values, Sequence) else [values])]
    return terms * rank if len(terms) == 1 else terms


def _axes(rank: int, *options: Any) -> list[_Window]:
    return [_Window(*parts) for parts in zip(*(_each(option, rank) for option in options), strict=True)]


def _convolve(
    x: Formula, weight: Formula, bias: Formula | None, axes: list[_Window], groups: Term, sizes: Index, back: bool
) -> Formula:
    """`back` transposes it: then `x` has an element for each window, and the result is what they lie over."""
    if not x.dtype.is_float:
        raise NoFormula("on integers")
    rank, x, weight = len(axes), operand(x, "conv"), operand(weight, "conv")
    batch, lengths = x.sizes[: -rank - 1], x.sizes[-rank:]
    inputs, outputs = (weight.sizes[0] // groups, weight.sizes[1])[:: 1 if back else -1]
    require(equal(x.sizes[-rank - 1], inputs * groups), "the input's channels do not match the weight's")
    (c, *taps), variables, box = running_over([inputs, *weight.sizes[2:]])
    channels = outputs * groups if back else weight.sizes[0]

    def element(at: Index) -> Term:
        o, places = at[-rank - 1], at[-rank:]
        group, member = (ZERO, o) if groups is ONE else (o // outputs, o % outputs)
        if back:
            gaps = [i - axis.under(ZERO, k) for axis, i, k in zip(axes, places, taps, strict=True)]
            source = [gap // axis.stride for gap, axis in zip(gaps, axes, strict=True)]
            inside = all_of(equal(gap % axis.stride, 0) for gap, axis in zip(gaps, axes, strict=True))
            inside &= within_box(source, lengths)
        else:
            source = [axis.under(i, k) for axis, i, k in zip(axes, places, taps, strict=True)]
            inside = _inside(axes, source, sizes, lengths)
        tap = weight[[group * inputs + c, member, *taps] if back else [o, c, *taps]]
        body = reals.multiply(x[[*at[: -rank - 1], group * inputs + c, *source]], tap)
        total = reals.total(variables, box & inside, body)
        if bias is None:
            return total
        # The bias is added to cuDNN's result, which has the dtype of `x`.
        return reals.add(stored(Formula((), working(x.dtype), total), x.dtype).element, bias[[o]])

    return tabulate([*batch, channels, *sizes], working(x.dtype), element).to(x.dtype)


def _inside(axes: Sequence[_Window], source: Index, windows: Sequence[Term], lengths: Sequence[Term]) -> Term:
    """That a tap lies over the input, in the dimensions where it may not."""
    return all_of(
        TRUE if axis.padding is ZERO and count is axis.windows(size) else (i >= 0) & (i < size)
        for axis, i, count, size in zip(axes, source, windows, lengths, strict=True)
    )


@rule("convolution", "conv1d", "conv2d", "conv3d")
def _convolution(
    x: Formula,
    weight: Formula,
    bias: Formula | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Formula:
    rank, taps = weight.rank - 2, weight.sizes[2:]
    lengths, same = x.sizes[-rank:], padding == "same"
    if isinstance(padding, str):
        padding = [(axis.reach - 1) // 2 if same else ZERO for axis in _axes(rank, taps, stride, 0, dilation)]
    axes = _axes(rank, taps, stride, padding, dilation)
    if transposed:
        ends = zip(axes, lengths, _each(output_padding, rank), strict=True)
        sizes = [axis.under(n - 1, ZERO) + axis.reach - axis.padding + extra for axis, n, extra in ends]
    else:
        sizes = [n if same else axis.windows(n) for axis, n in zip(axes, lengths, strict=True)]
    return _convolve(x, weight, bias, axes, term_of(groups), sizes, transposed)


@rule("convolution_backward")
def _convolution_gradients(
    gradient: Formula,
    input: Formula,
    weight: Formula,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    output_mask: Sequence[bool],
) -> tuple[Formula | None, ...]:
    rank = weight.rank - 2
    axes = _axes(rank, weight.sizes[2:], stride, padding, dilation)
    of_input = _convolve(gradient, weight, None, axes, term_of(groups), input.sizes[2:], not transposed)
    windows, covered = (operand(x, "conv") for x in ((input, gradient) if transposed else (gradient, input)))
    (n, *places), variables, box = running_over([windows.sizes[0], *windows.sizes[2:]])

    def of_weight(at: Index) -> Term:
        group = ZERO if term_of(groups) is ONE else at[0] // (weight.sizes[0] // term_of(groups))
        source = [axis.under(i, k) for axis, i, k in zip(axes, places, at[2:], strict=True)]
        body = reals.multiply(windows[[n, at[0], *places]], covered[[n, group * weight.sizes[1] + at[1], *source]])
        return reals.total(variables, box & within_box(source, covered.sizes[2:]), body)

    of_bias = gradient.sum([0, *range(2, gradient.rank)], keep=False)
    found = of_input, tabulate(weight.sizes, working(weight.dtype), of_weight), of_bias
    return tuple(x.to(weight.dtype) if wanted else None for x, wanted in zip(found, output_mask, strict=True))


def _pool(
    x: Formula,
    axes: Sequence[_Window],
    ceiling: bool,
    dtype: Any,
    fold: Callable[[Index, list[Term], Term, Term], Term],
) -> Formula:
    rank = len(axes)
    lengths = x.sizes[-rank:]
    sizes = [axis.windows(n, ceiling) for axis, n in zip(axes, lengths, strict=True)]
    taps, variables, box = running_over([axis.taps for axis in axes])
    if not x.dtype.is_float:
        raise NoFormula("on integers")

    def element(at: Index) -> Term:
        source = [axis.under(i, k) for axis, i, k in zip(axes, at[-rank:], taps, strict=True)]
        return fold(at[-rank:], variables, box & _inside(axes, source, sizes, lengths), x[[*at[:-rank], *source]])

    return tabulate([*x.sizes[:-rank], *sizes], dtype, element).to(x.dtype)


def _max_pool(
    rank: int, x: Formula, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Formula:
    axes = _axes(rank, kernel_size, stride or kernel_size, padding, dilation)
    return _pool(x, axes, ceil_mode, x.dtype, lambda _, js, where, x: reals.max_over(js, where, x) if js else x)


def _max_pool_with_indices(
    rank: int, x: Formula, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Formula, Formula]:
    """An index counts the elements of one channel, and is that of the window's first maximum."""
    greatest = _max_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    axes, lengths = _axes(rank, kernel_size, stride or kernel_size, padding, dilation), x.sizes[-rank:]
    taps, variables, box = running_over([axis.taps for axis in axes])

    def element(at: Index) -> Term:
        source = [axis.under(i, k) for axis, i, k in zip(axes, at[-rank:], taps, strict=True)]
        flat = add_up(i * multiply_out(lengths[d + 1 :]) for d, i in enumerate(source))
        wins = box & within_box(source, lengths) & reals.compare("==", x[[*at[:-rank], *source]], greatest[at])
        first = -reals.max_over(variables, wins, -flat, Sort.INT) if variables else flat
        return integers.within(first, 0, multiply_out(lengths) - 1)

    return greatest, tabulate(greatest.sizes, I64, element)


def _average_pool(
    rank: int,
    x: Formula,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Formula:
    axes = _axes(rank, kernel_size, stride or kernel_size, padding, 1)

    def counted(axis: _Window, window: Term, size: Term) -> Term:
        if not ceil_mode and (count_include_pad or axis.padding is ZERO):
            return axis.taps
        margin, start = axis.padding if count_include_pad else ZERO, axis.under(window, ZERO)
        return integers.minimum(start + axis.taps, size + margin) - integers.maximum(start, -margin)

    def average(at: Index, variables: list[Term], where: Term, body: Term) -> Term:
        count = const(divisor_override) if divisor_override else multiply_out(map(counted, axes, at, x.sizes[-rank:]))
        return reals.divide(reals.total(variables, where, body), count)

    return _pool(x, axes, ceil_mode, working(x.dtype), average)


def _adaptive_average(rank: int, x: Formula, output_size: Any) -> Formula:
    sizes, lengths = _each(output_size, rank), x.sizes[-rank:]
    source = [var(f"@r{d}") for d in range(rank)]

    def element(at: Index) -> Term:
        places = list(zip(at[-rank:], lengths, sizes, strict=True))
        starts, ends = [i * n // m for i, n, m in places], [integers.ceildiv((i + 1) * n, m) for i, n, m in places]
        where = all_of((j >= start) & (j < end) for j, start, end in zip(source, starts, ends, strict=True))
        count = multiply_out(end - start for start, end in zip(starts, ends, strict=True))
        return reals.divide(reals.total(source, where, x[[*at[:-rank], *source]]), count)

    return tabulate([*x.sizes[:-rank], *sizes], working(x.dtype), element).to(x.dtype)


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    rule(f"conv_transpose{_rank}d")(partial(_convolution, transposed=True))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average, _rank))
