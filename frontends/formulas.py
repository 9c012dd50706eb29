"""A torch operation of a wrapper, as the steps that write its results. One with no rule has no formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from formalera.domains.primitives import Location
from formalera.domains.terms import ONE, ZERO, Sort, Term, all_of, equal, reals, select
from formalera.domains.terms.core import subterms
from formalera.engine.plan import Compute, View
from formalera.frontends.aten import RULES, name_of, rewriting
from formalera.frontends.aten.arrays import Array, NoFormula, indices_for, sort_of, table, tabulate
from formalera.frontends.memory import DTYPES, Memory, tensors_in
from formalera.frontends.symbolic import holds


class _Operands:
    """Each tensor on the device is a source, which a formula reads by its number."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.views: list[View] = []

    def lowered(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            if value not in DTYPES:
                raise NoFormula
            return DTYPES[value]
        if not isinstance(value, torch.Tensor):
            return [*map(self.lowered, value)] if isinstance(value, list | tuple) else value
        if not value.is_meta:
            return table(value)
        view, dtype = self._memory.view(value), DTYPES[value.dtype]
        self.views += [view] * (view not in self.views)
        return tabulate(view.sizes, dtype, lambda at: reals.read(str(self.views.index(view)), at, sort_of(dtype)))

    def read_by(self, formula: Term) -> tuple[Term, tuple[View, ...]]:
        """The formula over just the sources that it reads."""
        used = sorted({int(read.data) for read in subterms(formula, "read")})
        if used != list(range(len(used))):
            formula = rewriting.rewritten(
                formula, "read", lambda read: reals.read(str(used.index(int(read.data))), read.args, read.sort)
            )
        return formula, tuple(self.views[number] for number in used)


def _results(func: Any, given: Mapping[str, Any], operands: _Operands) -> Sequence[Array | None]:
    if func.namespace == "aten" and name_of(func) in RULES:
        with suppress(NoFormula, RuntimeError, LookupError, ValueError):  # torch has accepted the call.
            lowered = {name: operands.lowered(value) for name, value in given.items() if name != "out"}
            result = RULES[name_of(func)](func._schema, lowered)
            return [result] if isinstance(result, Array) else result if isinstance(result, tuple) else ()
    return ()


def _is_sound(target: View, result: Array, sources: Sequence[View]) -> bool:
    """On a GPU, the result of a write that overlaps itself or what it reads depends on timing."""
    repeats = any(stride is ZERO and size is not ONE for size, stride in zip(target.sizes, target.strides, strict=True))
    if repeats or any(source.buffer == target.buffer and source != target for source in sources):
        return False
    return result.rank == len(target.sizes) and holds(all_of(map(equal, result.sizes, target.sizes)))


def steps(
    func: Any, given: Mapping[str, Any], result: Any, targets: Sequence[torch.Tensor], memory: Memory, at: Location
) -> list[Compute]:
    """One for each of `targets`: the tensors of `result`, and any others that the operation writes."""
    name, operands = f"aten.{func.overloadpacket.__name__}", _Operands(memory)
    returned = result if isinstance(result, tuple) else (result,)
    arrays = {id(tensor): x for tensor, x in zip(returned, _results(func, given, operands), strict=False) if x}
    found = []
    # Those with formulas go first, since they read what the operation's arguments held before it.
    for tensor in sorted(targets, key=lambda tensor: id(tensor) not in arrays):
        target, x = memory.view(tensor), arrays.get(id(tensor))
        indices = indices_for(len(target.sizes))
        if x is not None and not (func._schema.is_mutable and len(returned) > 1):
            value = rewriting.on_machine(x.to(DTYPES[tensor.dtype]).element)
            formula, sources = operands.read_by(select(value, ONE, ZERO) if value.sort is Sort.BOOL else value)
            if _is_sound(target, x, sources):
                found.append(Compute(name, target, sources, indices, formula, at, RULES[name_of(func)].arithmetic))
                continue
        sources = tuple(memory.view(operand) for operand in tensors_in(given) if operand.is_meta)
        found.append(Compute(name, target, sources, indices, None, at, arithmetic=True))
    return found
