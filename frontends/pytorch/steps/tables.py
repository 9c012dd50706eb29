"""`torch.tensor([...], device="cuda")` of sizes or of addresses, as for a kernel that takes a list of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import all_of, equal, select
from formalera.engine.ir.plan import HOST_TENSOR, Compute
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
    is_integer = dtype in DTYPES and DTYPES[dtype].is_integer
    if not (torch.SymInt in kinds <= {int, torch.SymInt} and is_integer and len(items) <= LIMITS.constant_elements):
        return None
    entries, (least, greatest) = [*map(term_of, items)], DTYPES[dtype].limits
    if not holds(all_of((entry >= least) & (entry <= greatest) for entry in entries)):
        return None
    tensor = make([node_of(item).hint for item in items])
    step = recording.steps.pop()
    assert isinstance(step, Compute) and step.call is not None
    formula = entries[-1]
    for position, entry in reversed(list(enumerate(entries[:-1]))):
        formula = select(equal(step.indices[0], position), entry, formula)
    call = replace(step.call, arguments={**step.call.arguments, "self": (HOST_TENSOR, tuple(entries), DTYPES[dtype])})
    recording.steps.append(replace(step, formula=formula, call=call))
    return tensor
