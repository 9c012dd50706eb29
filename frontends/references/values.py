"""What each tensor of a reference holds. The tensors themselves are stand-ins that carry only a shape and a dtype."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from formalera.domains.terms import ONE, ZERO, Term
from formalera.domains.terms.polynomials import add_up, multiply_out
from formalera.frontends.pytorch.aten.arrays import Formula, Index, NoFormula, table
from formalera.frontends.pytorch.aten.views import Lens
from formalera.frontends.pytorch.steps import shapes
from formalera.frontends.pytorch.steps.legality import Footprint
from formalera.frontends.standins.base.recording import refuse
from formalera.frontends.standins.sizes import layouts
from formalera.frontends.standins.sizes.guards import GUARDS
from formalera.frontends.standins.sizes.symbolic import holds
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES, strided


@dataclass(eq=False)
class SharedMemory:
    """The memory that a tensor and its views share."""

    contents: Formula | str  # Or why they are not known.
    kin: list[SharedMemory] = field(default_factory=list)  # Those that may be the same memory, as the strides decide.
    series: Formula | None = None  # In a list: all that a loop appended, along a first dimension.


def relate(*cells: SharedMemory) -> None:
    """These may be the same memory."""
    family = list(dict.fromkeys(member for cell in cells for member in (cell, *cell.kin)))
    for member in family:
        member.kin = family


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

        return _window(Lens(own.sizes, inward, None), [multiply_out(whole.sizes[d + 1 :]) for d in range(whole.rank)])

    def write(self, array: Formula) -> None:
        for lens, outer in reversed(list(zip(self.lenses, self._along(), strict=False))):
            array = lens.write(outer, array)
        for cell in self.cell.kin:
            cell.contents = "reading a tensor after a write to what may or may not be a view of it is not modelled"
            cell.series = None
        self.cell.contents = array

    def viewed(self, lens: Lens) -> TensorValue:
        return TensorValue(
            self.cell,
            (*self.lenses, lens),
            None if self.strides is None else tuple(_window(lens, self.strides).strides),
        )

    def viewed_or_copied(self, lens: Lens, *, packed: bool = False) -> TensorValue:
        """As `reshape` or, if `packed`, as `contiguous`."""
        if self.strides is not None:
            x = self.read()
            strides = shapes.regrouped(strided(x.sizes, self.strides, TORCH_DTYPES[x.dtype]), lens.sizes)
            if strides is None or (packed and not holds(layouts.contiguous(x.sizes, self.strides))):
                return TensorValue(SharedMemory(lens.read(x)))
            return TensorValue(self.cell, (*self.lenses, lens), tuple(strides))
        self.cell.kin = self.cell.kin or [self.cell]
        self.cell.kin.append(SharedMemory(lens.read(self.read()), self.cell.kin))
        return TensorValue(self.cell.kin[-1])


class Values:
    def __init__(self) -> None:
        self._held: dict[
            int, tuple[TensorValue, torch.UntypedStorage]
        ] = {}  # The storage keeps its key from being reused.

    def of(self, tensor: torch.Tensor) -> TensorValue:
        if (key := tensor.untyped_storage()._cdata) in self._held:
            return self._held[key][0]
        with suppress(NoFormula), torch._C._DisableTorchDispatch():
            if not tensor.is_meta:
                return TensorValue(SharedMemory(table(tensor)))
        refuse("a tensor that is neither an argument, nor made in this call, nor a small constant is not modelled")

    def contents(self) -> dict[SharedMemory, Formula | str]:
        return {value.cell: value.cell.contents for value, _ in self._held.values()}

    def hold(self, tensor: torch.Tensor, value: TensorValue) -> torch.Tensor:
        self._held[tensor.untyped_storage()._cdata] = value, tensor.untyped_storage()
        return tensor

    def tensor(self, array: Formula, strides: tuple[Term, ...] | None = None) -> torch.Tensor:
        return self.hold(
            stand_in(array.sizes, TORCH_DTYPES[array.dtype]), TensorValue(SharedMemory(array), (), strides)
        )


def stand_in(sizes: Sequence[Term], dtype: Any) -> torch.Tensor:
    """What torch asks about the sizes as it makes one bears on no value."""
    guards = GUARDS.get()
    assert guards is not None
    before = dict(guards.conditions), set(guards.pinned)
    tensor = strided(sizes, [multiply_out([ONE, *sizes[d + 1 :]]) for d in range(len(sizes))], dtype)
    guards.conditions, guards.pinned = before
    return tensor
