"""A torch operation of a wrapper, as the steps that write its results. One with no rule has no formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Location
from formalera.domains.terms import ONE, ZERO, Sort, Term, TermOp, all_of, equal, reals, select
from formalera.domains.terms.core import rewritten, subterms
from formalera.engine.ir.plan import Compute, TorchCall, View
from formalera.frontends.pytorch.aten import RULES, layers, name_of, rewriting
from formalera.frontends.pytorch.aten.arrays import Formula, NoFormula, indices_for, sort_of, table, tabulate
from formalera.frontends.pytorch.steps import calls, tables
from formalera.frontends.standins.sizes.symbolic import holds, number_for
from formalera.frontends.standins.tensors.memory import DTYPES, DeviceMemory, tensors_in

_Reading = Callable[[Term], Term]  # One of those in `rewriting`.
_RANDOM_FILLS = frozenset(
    {"normal_", "uniform_", "random_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"}
)


class _Operands:
    """Each tensor on the device is a source, which a formula reads by its number."""

    def __init__(self, view: Callable[[Any], View]) -> None:
        self._view = view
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
        return self.source(self._view(value), DTYPES[value.dtype])

    def source(self, view: View, dtype: DType) -> Formula:
        self.views += [view] * (view not in self.views)
        return tabulate(view.sizes, dtype, lambda at: reals.read(str(self.views.index(view)), at, sort_of(dtype)))

    def read_by(self, formula: Term) -> tuple[Term, tuple[View, ...]]:
        """The formula over just the sources that it reads."""
        used = sorted({int(read.name) for read in subterms(formula, TermOp.READ)})
        if used != list(range(len(used))):
            formula = rewritten(
                formula, TermOp.READ, lambda read: reals.read(str(used.index(int(read.name))), read.args, read.sort)
            )
        return formula, tuple(self.views[number] for number in used)


def _results(func: Any, given: Mapping[str, Any], operands: _Operands) -> dict[int | str | None, Formula | None]:
    """What it returns, by position, and the running statistics that it updates, by name."""
    if func.namespace == "aten" and name_of(func) in RULES:
        with suppress(NoFormula, RuntimeError, LookupError, ValueError):  # torch has accepted the call.
            lowered = {name: operands.lowered(value) for name, value in given.items() if name != "out"}
            result = RULES[name_of(func)](func._schema, lowered)
            returned = [result] if isinstance(result, Formula) else result if isinstance(result, tuple) else ()
            return dict([*enumerate(returned), *layers.running_statistics(lowered).items()])
    return {}


def _role(call: TorchCall, target: View) -> int | str | None:
    """The target's key in `_results`."""
    if call.result is not None:
        return call.result
    return next((name for name, value in call.arguments.items() if value == target), None)


def _is_sound(target: View, result: Formula, sources: Sequence[View]) -> bool:
    """On a GPU, the result of a write that overlaps itself or what it reads depends on timing."""
    repeats = any(stride is ZERO and size is not ONE for size, stride in zip(target.sizes, target.strides, strict=True))
    if repeats or any(source.buffer == target.buffer and source != target for source in sources):
        return False
    return result.rank == len(target.sizes) and holds(all_of(map(equal, result.sizes, target.sizes)))


def _modelled(
    step: Compute,
    func: Any,
    x: Formula | None,
    dtype: DType,
    operands: _Operands,
    read: _Reading = rewriting.on_machine,
) -> Compute:
    """The step with the formula of `x`, where that is sound."""
    if x is not None and sum(p.is_out for p in func._schema.arguments) < 2:
        value = read(x.to(dtype).element)
        formula, sources = operands.read_by(select(value, ONE, ZERO) if value.sort is Sort.BOOL else value)
        if _is_sound(step.target, x, sources):
            return replace(
                step, sources=sources, formula=formula, arithmetic=RULES[name_of(func)].arithmetic, options=()
            )
    is_fill = func.overloadpacket.__name__ in _RANDOM_FILLS and {*step.sources} <= {step.target}
    return replace(step, sources=(), arithmetic=False) if is_fill else step


def derived(step: Compute, dtypes: Mapping[str, DType], read: _Reading = rewriting.on_machine) -> Compute:
    """The step from its name, its target and its call alone, given each buffer's dtype. Raises LookupError."""
    assert step.call is not None
    if listed := tables.of_sizes(step, dtypes[step.target.buffer]):
        return listed
    func, operands = calls.operator_of(step.name, step.call), _Operands(lambda view: view)
    given = calls.revived(step.call, lambda view: operands.source(view, dtypes[view.buffer]), number_for)
    indices = indices_for(len(step.target.sizes))
    blank = replace(step, sources=tuple(operands.views), indices=indices, formula=None, arithmetic=True)
    x = _results(func, given, operands).get(_role(step.call, step.target))
    return _modelled(blank, func, x, dtypes[step.target.buffer], operands, read)


def _read(func: Any, given: Mapping[str, Any]) -> list[Any]:
    """The arguments but those that are only written."""
    unread = {p.name for p in func._schema.arguments if p.is_out}
    unread |= {"self"} if func.overloadpacket.__name__ in _RANDOM_FILLS else set()
    return [value for name, value in given.items() if name not in unread]


def steps(
    func: Any,
    given: Mapping[str, Any],
    result: Any,
    targets: Sequence[torch.Tensor],
    memory: DeviceMemory,
    at: Location,
) -> list[Compute]:
    """One for each of `targets`: the tensors of `result`, and any others that the operation writes."""
    name, operands = f"aten.{func.overloadpacket.__name__}", _Operands(memory.view)
    returned = result if isinstance(result, tuple) else (result,)
    results = _results(func, given, operands)
    modelled = {id(tensor) for position, tensor in enumerate(returned) if results.get(position)}
    found = []
    # Results with formulas go first, since they read what the operation's arguments held before it.
    for tensor in sorted(targets, key=lambda tensor: id(tensor) not in modelled):
        target = memory.view(tensor)
        indices = indices_for(len(target.sizes))
        sources = tuple(memory.view(operand) for operand in tensors_in(_read(func, given)) if operand.is_meta)
        position = next((number for number, other in enumerate(returned) if other is tensor), None)
        call = calls.described(func, given, position, memory)
        step = Compute(name, target, sources, indices, None, at, True, call, call.options)
        found.append(_modelled(step, func, results.get(_role(call, target)), DTYPES[tensor.dtype], operands))
    return found
