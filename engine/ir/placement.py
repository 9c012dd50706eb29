"""Where an input lies in memory: the strides of its dimensions of size 1, and its offset in its storage.

A Plan is traced with torch's usual ones. Where others may make a difference, further Plans have them as sizes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from formalera.domains.terms import TRUE, ZERO, Term, all_of, any_of, equal
from formalera.engine.ir.plan import Plan
from formalera.engine.ir.signature import Buffer, Signature

ALIGNMENT = 16  # Of every input, in bytes.
UNUSUAL = "an input with a storage offset, or with an unusual stride on a dimension of size 1"
RULED_OUT = "the code rules out some storage offsets, or strides of a dimension of size 1: "
_LARGEST = 2**40


@dataclass(frozen=True, slots=True)
class Freedom:
    """A stride or an offset that the declaration of an input leaves open."""

    size: Term  # The variable for it.
    usual: Term
    when: Term  # The sizes at which it is open.
    values: Term  # What it may then be.
    unusual: Term  # Holds of every value but the one that it has in an ordinary trace.


def when_free(sizes: Collection[Term], size: Term) -> Term:
    """torch ignores the stride of a dimension of size 1, and every stride of an empty tensor."""
    return equal(size, 1) | any_of(equal(other, 0) for other in sizes)


def _freedoms(tensor: Buffer) -> Iterable[Freedom]:
    empty = any_of(equal(size, 0) for size in tensor.sizes)
    for dim, (size, usual) in enumerate(zip(tensor.sizes, tensor.strides, strict=True)):
        stride = tensor.free_stride(dim)
        values = (stride >= 0) & (stride <= _LARGEST)
        yield Freedom(stride, usual, when_free(tensor.sizes, size), values, ~equal(stride, usual) | empty)
    offset, step = tensor.free_offset, ALIGNMENT // max(tensor.dtype.bits // 8, 1)
    yield Freedom(offset, ZERO, TRUE, (offset >= 0) & (offset <= _LARGEST) & equal(offset % step, 0), offset >= 1)


def freedoms(signature: Signature) -> dict[Term, Freedom]:
    return {freedom.size: freedom for tensor in signature.tensors for freedom in _freedoms(tensor)}


def is_placement(size: Term) -> bool:
    return size.name.endswith(")")


def is_unusual(plan: Plan) -> bool:
    return any(name.endswith(")") for name in plan.example)


def widened(signature: Signature, names: Collection[str]) -> Signature:
    """With the strides and offsets among `names` as further sizes."""
    chosen = [freedom for size, freedom in freedoms(signature).items() if size.name in names]
    sizes = (*signature.sizes, *(freedom.size for freedom in chosen))
    return replace(signature, sizes=sizes, domain=signature.domain & all_of(freedom.values for freedom in chosen))


def by_placement(plans: Iterable[Plan], signature: Signature) -> list[tuple[Signature, tuple[Plan, ...]]]:
    """The unusual Plans, by the signature that they are about. Those that leave least open come first."""
    groups: dict[frozenset[str], list[Plan]] = {}
    for plan in filter(is_unusual, plans):
        groups.setdefault(frozenset(plan.example), []).append(plan)
    return [(widened(signature, names), tuple(groups[names])) for names in sorted(groups, key=len)]
