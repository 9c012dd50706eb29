"""`torch.tensor([...], device="cuda")` of sizes or of addresses, as for a kernel that takes a list of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ONE, Sort, Term, all_of, const, equal, select
from formalera.engine.ir.plan import HOST_TENSOR, Compute
from formalera.frontends.pytorch.aten.arrays import indices_for
from formalera.frontends.standins.base.recording import Recording, refuse
from formalera.frontends.standins.sizes.symbolic import holds, node_of, term_of
from formalera.frontends.standins.tensors.memory import DTYPES, DataPointer, DeviceMemory

_Make = Callable[[Sequence[int]], torch.Tensor]  # The host's call, with these numbers in place of its own.


def table(
    items: Any, options: Mapping[str, Any], make: _Make, recording: Recording, memory: DeviceMemory
) -> torch.Tensor | None:
    """None for any other data."""
    kinds = set(map(type, items)) if type(items) in (list, tuple, torch.Size) else set()
    dtype = options.get("dtype") or torch.int64
    if kinds == {DataPointer}:
        if dtype not in (torch.int64, torch.uint64) or len(items) > LIMITS.table_entries:
            refuse(f"a table of pointers is modelled only if it is short and of int64 {LIMITS.cite('table_entries')}")
        memory.fill_table(tensor := make([0] * len(items)), items)
        return tensor
    is_of_sizes = torch.SymInt in kinds <= {int, torch.SymInt} and len(items) <= LIMITS.constant_elements
    if not (is_of_sizes and dtype in DTYPES and _fit(entries := [*map(term_of, items)], DTYPES[dtype])):
        return None
    tensor = make([node_of(item).hint for item in items])
    step = recording.steps.pop()
    assert isinstance(step, Compute) and step.call is not None
    call = replace(step.call, arguments={**step.call.arguments, "self": (HOST_TENSOR, tuple(entries), DTYPES[dtype])})
    recording.steps.append(of_sizes(replace(step, call=call), DTYPES[dtype]) or refuse("this table is not modelled"))
    return tensor


def of_sizes(step: Compute, dtype: DType) -> Compute | None:
    """The step with its formula, if its call copies a list with sizes in it to a vector of this dtype."""
    assert step.call is not None
    match step.call.arguments.get("self"):
        case (kind, tuple() as entries, own) if (step.name, kind, own) == ("aten._to_copy", HOST_TENSOR, dtype):
            terms = [entry for entry in entries if isinstance(entry, Term) and entry.sort is Sort.INT]
        case _:
            return None
    if not terms or (step.target.sizes, step.target.strides) != ((const(len(entries)),), (ONE,)):
        return None
    if len(terms) < len(entries) or not _fit(terms, dtype):
        return None
    (index,), formula = indices_for(1), terms[-1]
    for position, entry in reversed(list(enumerate(terms[:-1]))):
        formula = select(equal(index, position), entry, formula)
    return replace(step, sources=(), indices=(index,), formula=formula, arithmetic=False)


def _fit(entries: Sequence[Term], dtype: DType) -> bool:
    return dtype.is_integer and holds(all_of((n >= dtype.limits[0]) & (n <= dtype.limits[1]) for n in entries))
