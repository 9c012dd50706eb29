"""The sizes and strides of an operation's result.

torch's own rules serve for most. They branch on whether each size is 1, which doubles the regions for
every size, and some place a dimension of size 1 otherwise than a GPU does. So the commonest are here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch

from formalera.domains.terms import ONE, ZERO, Term, all_of, equal
from formalera.domains.terms.polynomials import multiply_out
from formalera.engine.ir.placement import is_placement
from formalera.frontends.pytorch.aten.arrays import broadcast
from formalera.frontends.standins.sizes import layouts
from formalera.frontends.standins.sizes.guards import undone_on_error
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, holds, node_of, number_for, term_of
from formalera.frontends.standins.tensors.memory import layout_of, strided, tensors_in

aten = torch.ops.aten


def _is_plain(tensor: torch.Tensor) -> bool:
    sizes, strides = layout_of(tensor)
    return strides == layouts.row_major(sizes) and holds(all_of(size >= 1 for size in sizes))


def regrouped(tensor: torch.Tensor, sizes: Sequence[Term]) -> list[Term] | None:
    """Strides for new sizes: each run of old dimensions with no gap between them takes a run of new ones."""
    if _is_plain(tensor):
        return layouts.row_major(sizes)
    old_sizes, old_strides = layout_of(tensor)
    strides: list[Term] = []
    left, step, run, taken = [*sizes], old_strides[-1], ONE, ONE
    for d in reversed(range(len(old_sizes))):
        run *= old_sizes[d]
        if d and holds(equal(old_sizes[d - 1], 1) | equal(old_strides[d - 1], run * step)):
            continue
        while left and holds((taken < run) | equal(left[-1], 1)):
            strides.insert(0, taken * step)
            taken *= left.pop()
        if not holds(equal(taken, run)):
            return None
        step, run, taken = old_strides[d - 1], ONE, ONE
    return None if left else strides


def _view(func: Any, tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor | None:
    sizes, free = [*map(term_of, shape)], [d for d, size in enumerate(shape) if size == -1]
    known = [size for d, size in enumerate(sizes) if d not in free]
    if len(free) > 1 or not holds(all_of(size >= 1 for size in (*known, *layout_of(tensor)[0]))):
        return None
    total, part = tensor.numel(), number_for(multiply_out(known))
    if (total % part if free else total - part) != 0:
        return None
    for d in free:
        sizes[d] = term_of(total // part)
    strides = regrouped(tensor, sizes)
    if strides is None:
        return None
    return tensor.as_strided([*map(number_for, sizes)], [*map(number_for, strides)], tensor.storage_offset())


def _expand(func: Any, tensor: torch.Tensor, shape: Sequence[Any], **implicit: Any) -> torch.Tensor | None:
    (sizes, strides), added = layout_of(tensor), len(shape) - tensor.dim()
    if not sizes or added < 0 or any(n < (0 if d < added else -1) for d, n in enumerate(shape)):
        return None
    sizes, strides = [ONE] * added + sizes, [ZERO] * added + strides
    for d in reversed(range(len(shape))):
        if d < added:
            strides[d] = sizes[d + 1] * strides[d + 1]
        if shape[d] != -1 and not holds(equal(sizes[d], term_of(shape[d]))):
            if not holds(equal(sizes[d], 1)):
                return None
            sizes[d], strides[d] = term_of(shape[d]), ZERO
    return tensor.as_strided([*map(number_for, sizes)], [*map(number_for, strides)], tensor.storage_offset())


def _following(sizes: Sequence[Term], operands: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor | None:
    """A result without gaps, its dimensions in the order of the operands' strides, as TensorIterator sorts them."""
    if not holds(all_of(size >= 1 for size in sizes)):
        return None
    if all(map(_is_plain, operands)):
        return strided(sizes, layouts.row_major(sizes), dtype)
    aligned = []
    for own, strides in map(layout_of, operands):
        pairs = zip(own, strides, sizes[len(sizes) - len(own) :], strict=True)
        aligned.append(
            [ZERO] * (len(sizes) - len(own)) + [s if holds(equal(n, full)) else ZERO for n, s, full in pairs]
        )

    def is_outer(a: int, b: int) -> bool | None:
        for strides in aligned:
            if holds(equal(strides[a], 0) | equal(strides[b], 0)):
                continue
            if holds(strides[a] < strides[b]):
                return False
            if holds((strides[a] > strides[b]) | (sizes[a] > sizes[b])):
                return True
        return None

    inner_first = list(reversed(range(len(sizes))))
    for moving in range(1, len(sizes)):
        for place in reversed(range(moving)):
            outer = is_outer(inner_first[place], inner_first[moving])
            if outer is False:
                break
            if outer:
                inner_first[place], inner_first[moving], moving = inner_first[moving], inner_first[place], place
    inside = {d: multiply_out(sizes[e] for e in inner_first[:place]) for place, d in enumerate(inner_first)}
    return strided(sizes, [inside[d] for d in range(len(sizes))], dtype)


def _like(func: Any, tensor: torch.Tensor, *fill: Any, **options: Any) -> torch.Tensor | None:
    sizes, strides = layout_of(tensor)
    wanted = options.get("memory_format") or torch.preserve_format
    if options.get("device") not in (None, torch.device("meta")) or options.get("layout") not in (None, torch.strided):
        return None
    if wanted == torch.contiguous_format and holds(all_of(size >= 1 for size in sizes)):
        strides = layouts.row_major(sizes)
    elif wanted != torch.preserve_format:
        return None
    elif not holds(layouts.dense(sizes, strides)):
        return _following(sizes, [tensor], options.get("dtype") or tensor.dtype)
    return strided(sizes, strides, options.get("dtype") or tensor.dtype)


def _miniature(value: Any) -> Any:
    """An operand with the same part in type promotion."""
    if isinstance(value, torch.Tensor):
        return torch.ones([1] * value.dim(), dtype=value.dtype)
    return node_of(value).hint if isinstance(value, SYMBOLIC) else value


def _pointwise(func: Any, *args: Any, **options: Any) -> torch.Tensor | None:
    operands = [*tensors_in((args, options))]
    in_place = func._schema.is_mutable
    if "out" in options or len(func._schema.returns) != 1 or any(t.dim() and not t.is_meta for t in operands):
        return None
    sizes = reduce(broadcast, (layout_of(tensor)[0] for tensor in operands))
    dtype = func(*map(_miniature, args), **{name: _miniature(value) for name, value in options.items()}).dtype
    if in_place:
        return args[0] if sizes == layout_of(args[0])[0] else None
    # TensorIterator takes a short cut if all are contiguous and of one shape, which a number in place of one is not.
    # With the usual strides, sorting them gives the same.
    if any(is_placement(size) for tensor in operands for stride in layout_of(tensor)[1] for size in stride.free):
        count = sum(isinstance(p.type, torch.TensorType) for p in func._schema.arguments)
        alike = len(operands) >= count and all(layout_of(tensor)[0] == sizes for tensor in operands)
        if alike and holds(all_of(layouts.contiguous(*layout_of(tensor)) for tensor in operands)):
            return strided(sizes, layouts.row_major([ONE if size is ZERO else size for size in sizes]), dtype)
    return _following(sizes, operands, dtype)


def _copy(func: Any, target: torch.Tensor, source: torch.Tensor, *blocking: Any) -> torch.Tensor | None:
    sizes = layout_of(target)[0]
    return target if target.is_meta and broadcast(sizes, layout_of(source)[0]) == sizes else None


def _convolution(func: Any, tensor: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor | None:
    """cuDNN puts the channels last if either operand seems to have them so. A meta tensor never does."""
    rank = tensor.dim()
    if rank not in (4, 5) or tensor.dtype == torch.float64:
        return None
    if not any(holds(layouts.like_channels_last(rank)(*layout_of(operand))) for operand in (tensor, weight)):
        return None
    with torch._C._EnablePythonDispatcher():
        batch, channels, *space = layout_of(func(tensor, weight, *args))[0]
    step, *steps, _ = layouts.row_major([batch, *space, channels])
    return strided([batch, channels, *space], [step, ONE, *steps], tensor.dtype)


def _scan(func: Any, tensor: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None) -> torch.Tensor | None:
    """torch's rule builds a square mask, and takes seconds to import what it needs."""
    sizes = layout_of(tensor)[0]
    if not (tensor.is_meta and -len(sizes) <= dim < len(sizes) and holds(all_of(size >= 1 for size in sizes))):
        return None
    return strided(sizes, layouts.row_major(sizes), func(_miniature(tensor), dim, dtype=dtype).dtype)


def _frozen_norm(func: Any, tensor: torch.Tensor, *others: Any) -> tuple[torch.Tensor, ...] | None:
    """torch's rule runs a dozen operators, and a network has a batch norm in every layer."""
    sizes, vectors = layout_of(tensor)[0], [*tensors_in(others)]
    fits = len(vectors) == 4 and len(sizes) > 1 and all(layout_of(v)[0] == sizes[1:2] for v in vectors)
    if not (fits and {t.dtype for t in (tensor, *vectors)} == {torch.float32} and _is_plain(tensor)):
        return None
    return tuple(strided(own, layouts.row_major(own), tensor.dtype) for own in (sizes, sizes[1:2], sizes[1:2]))


_RULES: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit_no_training.default: _frozen_norm,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.expand.default: _expand,
    aten.copy_.default: _copy,
    aten.cumsum.default: _scan,
    aten.cumprod.default: _scan,
    aten.convolution.default: _convolution,
    **{
        getattr(aten, name).default: _like
        for name in ("empty_like", "zeros_like", "ones_like", "full_like", "clone", "_to_copy")
    },
}


def shortcut(name: str, tensor: torch.Tensor, *args: Any) -> Any:
    """The answer of a method that tests the layout before it dispatches, or None to leave it to torch."""
    if name == "is_contiguous" and not args:
        return holds(layouts.contiguous(*layout_of(tensor)))
    if name == "contiguous" and not args:
        return tensor if shortcut("is_contiguous", tensor) else tensor.clone(memory_format=torch.contiguous_format)
    if name == "reshape" and _is_plain(tensor) and all(isinstance(n, int | torch.SymInt | Sequence) for n in args):
        with suppress(RuntimeError):  # torch will raise it again, in its own words.
            return tensor.view(*args)
    return None


def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rule = _RULES.get(func) or (_pointwise if torch.Tag.pointwise in func.tags else None)
    result = rule(func, *args, **kwargs) if rule else None
    if result is not None:
        return result
    if func.is_view:
        # Where it takes symbolic sizes, a view gets the very code that runs on a GPU.
        with suppress(RuntimeError), undone_on_error(), torch._C._DisablePythonDispatcher():
            return func(*args, **kwargs)
    with torch._C._EnablePythonDispatcher():
        return func(*args, **kwargs)
