"""What Python gets from a tensor of a reference: `int(n)`, `.item()`, `bool(mask.any())` and `.tolist()`.

A number becomes a variable that stands for the element's term. A test of it splits the path.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from formalera.domains.core.dtypes import BOOL, I64
from formalera.domains.terms import Term, TermOp, const, equal, reals, var
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.polynomials import multiply_out
from formalera.domains.theories.offsets import with_known_ends
from formalera.frontends.pytorch.aten import views
from formalera.frontends.pytorch.aten.arrays import Formula, require
from formalera.frontends.standins.base.recording import active_recording, refuse
from formalera.frontends.standins.sizes.guards import READ_FLOAT, active_guards
from formalera.frontends.standins.sizes.symbolic import SizeNode, holds, number_for, pinned, wrap

_EXAMPLE = 3
_UNWRITTEN = "a value that Python reads from memory which nothing wrote is not modelled"


def variable_for(term: Term) -> Term:
    """A term over sizes and variables that equals `term`, which may read tensors."""
    guards = active_guards()
    assert guards.path is not None
    if TermOp.UNKNOWN in term.ops:
        refuse(_UNWRITTEN)
    term = with_known_ends(guards.path.facts.simplify(guards.meant(term)))
    if TermOp.READ not in term.ops and term.ops <= {TermOp.CONST, TermOp.VAR, TermOp.POLYNOMIAL, TermOp.MONOMIAL}:
        return term
    return item_for(term)


def item_for(term: Term) -> Term:
    """A variable that stands for it on every path."""
    guards = active_guards()
    guards.reads_data = True
    item = next((item for item, meaning in guards.meanings.items() if meaning is term), None)
    if item is None:
        item = var(f"@item{len(guards.meanings)}")
        guards.items[item], guards.meanings[item] = _example(term), term
    return item


def _example(term: Term) -> int:
    """It decides nothing, but Python computes with it. So it should be no zero divisor, and offsets should rise."""
    with suppress(NotEvaluable, TypeError, ValueError, OverflowError):
        found = evaluate(term, active_guards().values, lambda name, at: _EXAMPLE * (1 + sum(at)))
        return max(int(found), 1)
    return _EXAMPLE


def float_for(term: Term, span: tuple[float, float] | None = None) -> Any:
    """A Python float that stands for a real term, which is known to lie in the `span`."""
    guards = active_guards()
    if TermOp.UNKNOWN in term.ops:
        refuse(_UNWRITTEN)
    node = SizeNode(
        span[1] or span[0] if span else float(_EXAMPLE), reals.opaque(READ_FLOAT, [item_for(guards.meant(term))])
    )
    node.span = span
    return wrap(node)


def number_in(x: Formula, kind: type | None = None) -> Any:
    """The one element of `x`, as `kind` or as its own type."""
    require(equal(multiply_out(x.sizes), 1), "only a tensor of one element is a number")
    x, guards = views.reshaped(x, ()), active_guards()
    guards.reads_data = True
    if kind is bool or (kind is None and x.dtype == BOOL):
        assert guards.path is not None
        if TermOp.UNKNOWN in x.element.ops:
            refuse(_UNWRITTEN)
        return guards.path.take(guards.meant(x.to(BOOL).element))
    if x.dtype.is_float:
        return refuse("`int` of a tensor of floats is not modelled") if kind else float_for(x.element)
    return number_for(variable_for(x.to(I64).element if x.dtype == BOOL else x.element))


class ValueList(Sequence[Any]):
    """What `tolist` gives, for any length. Only Python's own way of going through it needs a plain one."""

    stands_for = list

    def __init__(self, x: Formula, iterate: Callable[[Any], Iterator[Any] | None]) -> None:
        self._x, self._iterate = x, iterate

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    @property
    def length(self) -> Any:
        return number_for(self._x.sizes[0])

    def __getitem__(self, index: Any) -> Any:
        x = self._x
        if not isinstance(index, slice):
            index = _plain(index)
            if not (-self.length <= index < self.length):
                raise IndexError("list index out of range")
            row = views.selected(x, 0, index).read(x)
            return ValueList(row, self._iterate) if row.rank else number_in(row)
        if (step := 1 if index.step is None else pinned(_plain(index.step))) < 1:
            return self.spelt_out()[index]
        return ValueList(views.sliced(x, 0, _plain(index.start), _plain(index.stop), step).read(x), self._iterate)

    def spelt_out(self) -> list[Any]:
        rows = (self[n] for n in range(len(self)))
        return [row.spelt_out() if type(row) is ValueList else row for row in rows]

    def __len__(self) -> int:
        return int(pinned(self.length))

    def __bool__(self) -> bool:
        return holds(self._x.sizes[0] > const(0))

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self) or iter(self.spelt_out())

    def _as_a_whole(self, *others: Any) -> Any:
        refuse("this use of a list from `tolist` is not modelled")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __repr__ = __hash__ = _as_a_whole
    __add__ = __radd__ = __mul__ = __rmul__ = __setitem__ = __delitem__ = __getattr__ = _as_a_whole


class HostCopy:
    """What `.cpu()` gives. It is good only for reading."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tolist, self.item = tensor.tolist, tensor.item

    def _otherwise(self, *others: Any) -> Any:
        refuse("`.cpu()` is not modelled, except just before `.tolist()` or `.item()`")

    __getattr__ = __bool__ = __eq__ = __ne__ = __repr__ = __hash__ = _otherwise
    __class__ = property(_otherwise)


def _plain(index: Any) -> Any:
    """An index that is a tensor, as Python takes it."""
    is_tensor = isinstance(index, torch.Tensor) and active_recording().in_host_code
    return index.__index__() if is_tensor else index
