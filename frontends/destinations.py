"""Calls a function as a benchmark suite does: by position, and perhaps with its outputs as the last arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from formalera.domains.terms import Term, TermOp, substitute
from formalera.engine.ir.signature import Buffer, Scalar
from formalera.engine.ir.verdict import Code
from formalera.frontends.standins.base.recording import refuse
from formalera.frontends.standins.sizes.guards import GUARDS
from formalera.frontends.standins.sizes.symbolic import number_for
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES

_Function = Callable[..., Any]
_Inputs = Sequence[Buffer | Scalar]


def as_called(
    function: _Function, inputs: _Inputs, outputs: Sequence[Buffer], takes_outputs: bool | None, zeroed: bool
) -> _Function:
    """A function of the inputs alone, which returns the outputs in order."""
    fills = _needs_more_than(function, len(inputs)) if takes_outputs is None else takes_outputs
    return _filling(function, inputs, outputs, zeroed=zeroed) if fills else returning(function, outputs)


def _needs_more_than(function: _Function, count: int) -> bool:
    """Whether it cannot be called with only so many arguments."""
    with suppress(TypeError, ValueError):
        formals = inspect.signature(function).parameters.values()
        return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in formals) > count
    return False


def returning(function: _Function, outputs: Sequence[Buffer]) -> _Function:
    """It may return its outputs by name."""

    def call(*values: Any) -> Any:
        result = function(*values)
        if not isinstance(result, Mapping):
            return result
        for name in (y.name for y in outputs if y.name not in result):
            refuse(f"it returns no output named {name!r}", Code.WRONG_OUTPUT_TYPE)
        return [result[y.name] for y in outputs]

    return _in_place_of(function, call)


def _filling(function: _Function, inputs: _Inputs, outputs: Sequence[Buffer], *, zeroed: bool) -> _Function:
    """It is given its outputs, and what it returns is ignored."""
    places: dict[Term, tuple[int, int]] = {}  # For each size, the argument and the dimension that it is read from.
    for number, given in enumerate(inputs):
        if isinstance(given, Buffer):
            places |= {size: (number, dim) for dim, size in enumerate(given.sizes) if size not in places}

    def call(*values: Any) -> Any:
        def size_of(term: Term) -> Any:
            if term in places:
                return values[places[term][0]].shape[places[term][1]]
            if term.op is TermOp.CONST:
                return term.data
            guards = GUARDS.get()
            if not (guards and term.free <= guards.sizes.keys()):
                refuse(f"the inputs do not determine an output's size, {term}")
            return number_for(substitute(term, guards.sizes))

        make = torch.zeros if zeroed else torch.empty
        results = [make([*map(size_of, y.sizes)], dtype=TORCH_DTYPES[y.dtype], device="cuda") for y in outputs]
        function(*values, *results)
        return results

    return _in_place_of(function, call)


def _in_place_of(function: _Function, call: _Function) -> _Function:
    vars(call).update(__signature__=inspect.signature(call), __wrapped__=function)  # For its place in the file.
    return call
