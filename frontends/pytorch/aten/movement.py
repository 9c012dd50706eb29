"""Operations that fill tensors or move elements: factories, joins and padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from formalera.domains.core.dtypes import BOOL, F32, I64, DType
from formalera.domains.terms import ONE, ZERO, Cause, Term, all_of, equal, integers, reals, select, within_box
from formalera.frontends.pytorch.aten import views
from formalera.frontends.pytorch.aten.arrays import (
    Formula,
    Index,
    NoFormula,
    Operand,
    as_array,
    cast,
    promoted,
    require,
    scalar,
    sort_of,
    tabulate,
    where,
)
from formalera.frontends.pytorch.aten.table import rules
from formalera.frontends.pytorch.aten.views import put, reshaped
from formalera.frontends.standins.sizes.symbolic import holds, node_of, number_for, term_of

UNWRITTEN = Cause(reals.UNINITIALISED, "memory that nothing wrote")


def full(size: Sequence[Any], fill_value: Operand, dtype: DType | None = None) -> Formula:
    return as_array(fill_value, dtype or promoted(fill_value)).spread([*map(term_of, size)])


def filled(x: Formula, value: Operand, dtype: DType | None = None) -> Formula:
    return as_array(value, dtype or x.dtype).spread(x.sizes)


def _empty(size: Sequence[Any], dtype: DType | None = None) -> Formula:
    dtype = dtype or F32
    blank = reals.unknown(UNWRITTEN, sort_of(I64 if dtype == BOOL else dtype), ())
    return Formula(tuple(map(term_of, size)), dtype, cast(blank, I64, BOOL) if dtype == BOOL else blank)


def _constant(name: str, value: int) -> dict[str, Callable[..., Formula]]:
    return {
        name: lambda size, dtype=None: full(size, value, dtype or F32),
        f"{name}_like": lambda x, dtype=None: filled(x, value, dtype),
        f"new_{name}": lambda x, size, dtype=None: full(size, value, dtype or x.dtype),
    }


def _arange(first: Any, end: Any = None, step: Any = 1, dtype: DType | None = None) -> Formula:
    ends = (0, first, step) if end is None else (first, end, step)
    whole = [n if node_of(n).pytype is int else int(n) for n in ends if node_of(n).pytype is int or n == int(n)]
    if len(whole) < len(ends):
        raise NoFormula("with fractions")
    start, stop, stride = map(term_of, whole)
    count = (stop - start + stride - 1) // stride if step > 0 else (start - stop - stride - 1) // -stride
    require(count >= 0, "the range runs the wrong way")
    return tabulate([count], I64, lambda at: start + stride * at[0]).to(dtype or promoted(*ends))


def _eye(n: Any, m: Any = None, dtype: DType | None = None) -> Formula:
    return tabulate([term_of(n), term_of(n if m is None else m)], BOOL, lambda at: equal(*at)).to(dtype or F32)


def concatenate(tensors: Sequence[Formula], dim: int = 0) -> Formula:
    dtype, parts = promoted(*tensors), [x for x in tensors if x.sizes != (ZERO,)] or tensors
    axis, starts = parts[0].axis(dim), [ZERO]
    for part in parts:
        others = zip(put(part.sizes, axis), put(parts[0].sizes, axis), strict=True)
        require(all_of(equal(a, b) for a, b in others), "the tensors to be joined differ in shape")
        starts.append(starts[-1] + part.sizes[axis])

    def element(at: Index) -> Term:
        *pieces, result = (x.to(dtype)[put(at, axis, at[axis] - s)] for x, s in zip(parts, starts, strict=False))
        for piece, end in reversed(list(zip(pieces, starts[1:], strict=False))):
            result = select(at[axis] < end, piece, result)
        return result

    return tabulate(put(parts[0].sizes, axis, starts[-1]), dtype, element)


def _stack(tensors: Sequence[Formula], dim: int = 0) -> Formula:
    return concatenate([views.unsqueeze(x, dim).read(x) for x in tensors], dim)


def _moved(x: Formula, sizes: Sequence[Term], source: Callable[[int, Term], Term]) -> Formula:
    return tabulate(sizes, x.dtype, lambda at: x[[source(d, i) for d, i in enumerate(at)]])


def _flip(x: Formula, dims: Sequence[int]) -> Formula:
    return _moved(x, x.sizes, lambda d, i: x.sizes[d] - 1 - i if d in map(x.axis, dims) else i)


def _roll(x: Formula, shifts: Sequence[Any], dims: Sequence[int]) -> Formula:
    if not dims:
        return reshaped(_roll(views.flat(x), shifts, [0]), x.sizes)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _rolled(x, x.axis(dim), term_of(shift))
    return x


def _rolled(x: Formula, axis: int, shift: Term) -> Formula:
    return _moved(x, x.sizes, lambda d, i: (i - shift) % x.sizes[d] if d == axis else i)


def _repeat(x: Formula, repeats: Sequence[Any]) -> Formula:
    x = reshaped(x, [*[ONE] * (len(repeats) - x.rank), *x.sizes])
    counts = [*map(term_of, repeats)]
    sizes = [size * count for size, count in zip(x.sizes, counts, strict=True)]
    return _moved(x, sizes, lambda d, i: i if counts[d] is ONE else i % x.sizes[d])


def interleaved(x: Formula, repeats: Any, dim: int | None = None) -> Formula:
    if isinstance(repeats, Formula):
        raise NoFormula("with a tensor of counts")
    x = views.flat(x) if dim is None else x
    axis, count = x.axis(dim or 0), term_of(repeats)
    return _moved(x, put(x.sizes, axis, x.sizes[axis] * count), lambda d, i: i // count if d == axis else i)


def _pad(x: Formula, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Formula:
    margins = [(ZERO, ZERO)] * x.rank
    for number in range(len(pad) // 2):
        margins[-1 - number] = term_of(pad[2 * number]), term_of(pad[2 * number + 1])
    sizes = [before + size + after for size, (before, after) in zip(x.sizes, margins, strict=True)]
    padded = [d for d in range(x.rank) if margins[d] != (ZERO, ZERO)]
    if mode == "circular" and not holds(all_of(margin >= 0 for pair in margins for margin in pair)):
        raise NoFormula("with a negative circular margin")
    if mode != "constant":
        return _moved(x, sizes, lambda d, i: _BEYOND[mode](i - margins[d][0], x.sizes[d]) if d in padded else i)

    def element(at: Index) -> Term:
        index = [i - before for i, (before, _) in zip(at, margins, strict=True)]
        inside = within_box([index[d] for d in padded], [x.sizes[d] for d in padded])
        return select(inside, x[index], scalar(value or 0, x.dtype))

    return tabulate(sizes, x.dtype, element)


_BEYOND: dict[str, Callable[[Term, Term], Term]] = {
    "reflect": lambda i, n: select(i < 0, -i, select(i < n, i, 2 * n - 2 - i)),
    "replicate": lambda i, n: integers.minimum(integers.maximum(i, 0), n - 1),
    "circular": lambda i, n: i % n,
}


def _triangle(x: Formula, diagonal: Any, *, lower: bool) -> Formula:
    gap = tabulate(x.sizes[-2:], I64, lambda at: at[1] - at[0] - term_of(diagonal))
    return where(Formula(gap.sizes, BOOL, gap.element <= 0 if lower else gap.element >= 0), x, 0, x.dtype)


def _diagonal_matrix(x: Formula) -> Formula:
    blank = scalar(0, x.dtype)
    return tabulate([*x.sizes, x.sizes[-1]], x.dtype, lambda at: select(equal(at[-2], at[-1]), x[at[:-1]], blank))


def _embedded(lens: Callable[..., views.Lens], gradient: Formula, sizes: Sequence[Any], *view: Any) -> Formula:
    """The gradient of a view: zero, except where the view lies."""
    zeros = full(sizes, 0, gradient.dtype)
    return lens(zeros, *view).write(zeros, gradient)


rules(
    {
        **_constant("zeros", 0),
        **_constant("ones", 1),
        "full": full,
        "full_like": lambda x, fill_value, dtype=None: filled(x, fill_value, dtype),
        "new_full": lambda x, size, fill_value, dtype=None: full(size, fill_value, dtype or x.dtype),
        "scalar_tensor": lambda s, dtype=None: full((), s, dtype or F32),
        "empty": _empty,
        "empty_like": lambda x, dtype=None: _empty([*map(number_for, x.sizes)], dtype or x.dtype),
        "new_empty": lambda x, size, dtype=None: _empty(size, dtype or x.dtype),
        "zero": lambda x: filled(x, 0),
        "fill": lambda x, value: filled(x, value),
        "copy": lambda x, src: filled(x, src),
        "arange": _arange,
        "eye": _eye,
        "cat concat concatenate": concatenate,
        "stack": _stack,
        "flip": _flip,
        "roll": _roll,
        "repeat": _repeat,
        "repeat_interleave": lambda x, repeats, dim: interleaved(x, repeats, dim),
        "pad constant_pad_nd": _pad,
        "tril": lambda x, diagonal: _triangle(x, diagonal, lower=True),
        "triu": lambda x, diagonal: _triangle(x, diagonal, lower=False),
        "diag_embed": _diagonal_matrix,
        "slice_backward": lambda g, input_sizes, dim, start, end, step: _embedded(
            views.sliced, g, input_sizes, dim, start, end, step
        ),
        "select_backward": lambda g, input_sizes, dim, index: _embedded(views.selected, g, input_sizes, dim, index),
    },
    arithmetic=False,
)
