"""What each tensor of a reference holds. The tensors themselves are stand-ins that carry only a shape and a dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from formalera.domains.terms import ONE, ZERO, Term
from formalera.domains.terms.polynomials import add_up
from formalera.frontends.pytorch.aten.arrays import Formula, Index, NoFormula, table
from formalera.frontends.pytorch.aten.views import Lens
from formalera.frontends.pytorch.steps import shapes
from formalera.frontends.pytorch.steps.legality import Footprint
from formalera.frontends.standins.base.recording import refuse
from formalera.frontends.standins.sizes import layouts
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.paths import DataPath
from formalera.frontends.standins.sizes.symbolic import holds
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES, key_of, strided


@dataclass(eq=False)
class SharedMemory:
    """The memory that a tensor and its views share."""

    contents: Formula | str  # Or why they are not known.
    aliases: list[SharedMemory] = field(default_factory=list)  # What may be the same memory, by the strides.
    series: Callable[..., Formula] | None = None  # In a list, it stands for all that a loop appended. This joins those.


def may_alias(*cells: SharedMemory) -> None:
    """These may be the same memory."""
    group = list(dict.fromkeys(member for cell in cells for member in (cell, *cell.aliases)))
    for member in group:
        member.aliases = group


def _window(lens: Lens, outer: Sequence[Term]) -> Footprint:
    """Of a view of a tensor that has the strides `outer`."""

    def address(step: int | None) -> Term:
        at = lens.inward([ONE if d == step else ZERO for d in range(len(lens.sizes))])
        return add_up(i * stride for i, stride in zip(at, outer, strict=True))

    return Footprint(address(None), lens.sizes, tuple(address(d) - address(None) for d in range(len(lens.sizes))))


@dataclass(frozen=True, slots=True)
class TensorValue:
    cell: SharedMemory
    lenses: tuple[Lens, ...] = ()
    strides: tuple[Term, ...] | None = None  # Followed only where they decide whether an argument is written.

    def _along(self) -> list[Formula]:
        if isinstance(self.cell.contents, str):
            refuse(self.cell.contents)
        arrays = [self.cell.contents]
        for lens in self.lenses:
            arrays.append(lens.read(arrays[-1]))
        return arrays

    def read(self) -> Formula:
        return self._along()[-1]

    def window(self) -> Footprint:
        """If the cell's memory is in row-major order."""
        whole, own = TensorValue(self.cell).read(), self.read()

        def inward(at: Index) -> Index:
            return reduce(lambda index, lens: lens.inward(index), reversed(self.lenses), at)

        return _window(Lens(own.sizes, inward, None), layouts.row_major(whole.sizes))

    def write(self, array: Formula) -> None:
        for lens, outer in reversed(list(zip(self.lenses, self._along(), strict=False))):
            array = lens.write(outer, array)
        for cell in self.cell.aliases:
            cell.contents = "reading a tensor after a write to what may or may not be a view of it is not modelled"
            cell.series = None
        self.cell.contents = array

    def viewed(self, lens: Lens) -> TensorValue:
        strides = None if self.strides is None else tuple(_window(lens, self.strides).strides)
        return TensorValue(self.cell, (*self.lenses, lens), strides)

    def viewed_or_copied(self, lens: Lens, *, packed: bool = False) -> TensorValue:
        """As `reshape` or, if `packed`, as `contiguous`."""
        if self.strides is not None:
            x = self.read()
            strides = shapes.regrouped(strided(x.sizes, self.strides, TORCH_DTYPES[x.dtype]), lens.sizes)
            if strides is None or (packed and not holds(layouts.contiguous(x.sizes, self.strides))):
                return TensorValue(SharedMemory(lens.read(x)))
            return TensorValue(self.cell, (*self.lenses, lens), tuple(strides))
        self.cell.aliases = self.cell.aliases or [self.cell]
        self.cell.aliases.append(SharedMemory(lens.read(self.read()), self.cell.aliases))
        return TensorValue(self.cell.aliases[-1])


class Values:
    def __init__(self) -> None:
        self._held: dict[int, tuple[TensorValue, torch.UntypedStorage]] = {}  # A storage keeps its key from reuse.
        self.in_transit: Any = None  # A symbolic float, for which torch has been given a plain one.
        self.reshaped: list[SharedMemory] = []  # Of each tensor whose shape was changed in place.

    def of(self, tensor: torch.Tensor) -> TensorValue:
        if (key := key_of(tensor)) in self._held:
            return self._held[key][0]
        with suppress(NoFormula), torch._C._DisableTorchDispatch():
            if not tensor.is_meta:
                return TensorValue(SharedMemory(table(tensor)))
        refuse("a tensor that is neither an argument, nor made in this call, nor a small constant is not modelled")

    def contents(self) -> dict[SharedMemory, Formula | str]:
        return {value.cell: value.cell.contents for value, _ in self._held.values()}

    def keys(self) -> frozenset[int]:
        return frozenset(self._held)

    def hold(self, tensor: torch.Tensor, value: TensorValue) -> torch.Tensor:
        self._held[key_of(tensor)] = value, tensor.untyped_storage()
        return tensor

    def tensor(self, array: Formula, strides: tuple[Term, ...] | None = None) -> torch.Tensor:
        value = TensorValue(SharedMemory(array), (), strides)
        return self.hold(stand_in(array.sizes, TORCH_DTYPES[array.dtype]), value)


def stand_in(sizes: Sequence[Term], dtype: Any) -> torch.Tensor:
    """What torch asks about the sizes as it makes one bears on no value."""
    guards = active_guards()
    before = dict(guards.conditions), set(guards.pinned), guards.path
    guards.path = guards.path and DataPath(guards.path.facts) if guards.meanings else guards.path
    tensor = strided(sizes, layouts.row_major(sizes), dtype)
    guards.conditions, guards.pinned, guards.path = before
    return tensor
