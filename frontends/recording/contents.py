"""What is known of an integer tensor's elements, as Contents and as a step that runs before the launch.

A range alone admits values that never occur, and a fault that needs one of them would be a false alarm.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy
import torch

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.terms import ZERO, Sort, Term, TermOp, const, equal, reals, select
from formalera.domains.terms.polynomials import add_up
from formalera.engine.ir.plan import Compute, View
from formalera.engine.ir.signature import Buffer, Contents
from formalera.frontends.pytorch.aten.arrays import indices_for


@dataclass(frozen=True, slots=True)
class Described:
    tensor: Buffer
    steps: tuple[Compute, ...] = ()
    assumptions: tuple[str, ...] = ()


def _rewrite(tensor: Buffer, formula: Term | None, location: Location) -> tuple[Compute]:
    whole = View(tensor.name, ZERO, tensor.sizes, tensor.strides)
    sources = (whole,) if formula is not None and TermOp.READ in formula.ops else ()
    return (
        Compute(
            f"that gives {tensor.name} its values", whole, sources, indices_for(len(tensor.sizes)), formula, location
        ),
    )


def described(tensor: Buffer, values: torch.Tensor | None, location: Location) -> Described:
    """`values` are the elements in memory order, or None if they are not known."""
    if values is None:
        # Unlike an input's, these values are never chosen for a witness.
        return Described(tensor, _rewrite(tensor, None, location))
    numbers = values.numpy() if tensor.dtype.is_integer else values.numpy().astype(int)
    least, greatest = int(numbers.min()), int(numbers.max())
    ranged = replace(tensor, contents=Contents(const(least), const(greatest)))
    if least == greatest:
        return Described(ranged)
    if not tensor.dtype.is_integer and len(numbers) > LIMITS.recorded_elements:
        return described(tensor, None, location)  # A mask says which of the other values count.
    position = add_up(i * stride for i, stride in zip(indices_for(len(tensor.sizes)), tensor.strides, strict=True))
    first, step = int(numbers[0]), int(numbers[1]) - int(numbers[0])
    if abs(step) * (len(numbers) - 1) == greatest - least and len(numpy.unique(numpy.diff(numbers))) == 1:
        return Described(ranged, _rewrite(tensor, position * step + first, location))
    if len(numbers) <= LIMITS.recorded_elements:
        formula = const(int(numbers[-1]))
        for place, number in enumerate(numbers[:-1]):
            formula = select(equal(position, place), const(int(number)), formula)
        return Described(ranged, _rewrite(tensor, formula, location))
    # One negative value among the others is a marker, such as -100 for a label to ignore.
    rest = numbers[numbers >= 0]
    marked = len(rest) and (numbers[numbers < 0] == least).all() and least < 0
    counted = rest if marked else numbers
    distinct = len(numpy.unique(counted)) == len(counted)
    offsets = not marked and len(tensor.sizes) == 1 and bool((numbers[1:] >= numbers[:-1]).all())
    kind = "distinct " * distinct + "rising " * offsets
    claim = f"{tensor.name} holds any {kind}values in {0 if marked else least}..{greatest}"
    if not marked:
        contents = Contents(const(least), const(greatest), offsets, distinct)
        return Described(replace(tensor, contents=contents), (), (claim,))
    # Each marker has a negative value of its own, so that the rest may be distinct.
    lowest = max(len(rest) - len(numbers), tensor.dtype.limits[0]) if distinct else -1
    contents = Contents(const(lowest), const(greatest), distinct=distinct and greatest - lowest + 1 >= len(numbers))
    element = reals.read("0", indices_for(len(tensor.sizes)), Sort.INT)
    steps = _rewrite(tensor, select(element < 0, const(least), element), location)
    return Described(replace(tensor, contents=contents), steps, (f"{claim}, or {least}",))
