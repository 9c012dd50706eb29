"""What the interpreter needs of an abstract domain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from formalera.domains.interval import Interval
from formalera.domains.polyhedra import Facts
from formalera.domains.primitives import Op, Primitive, Register
from formalera.domains.terms import Term

V = TypeVar("V")


class Context(Protocol):
    """What a transfer function may ask of the other domains. This is how the product is reduced."""

    @property
    def grid(self) -> tuple[Term, Term, Term]: ...

    @property
    def facts(self) -> Facts:
        """The polyhedral domain's value here: what holds of sizes, program ids and loop counters."""

    def range_of(self, register: Register) -> Interval:
        """The interval domain's value for an integer register, after convergence."""


Transfer = Callable[..., V]  # (context, op, *operand values) -> the value of op.result


@dataclass(frozen=True, slots=True)
class Domain(Generic[V]):
    """A lattice of immutable values, each of which describes every lane of a tile."""

    name: str
    top: V
    bottom: V
    leq: Callable[[V, V], bool]
    join: Callable[[V, V], V]
    widen: Callable[[V, V], V]  # (old, new). Covers both, and every chain of widenings stops.
    strict: bool = False  # Whether top in gives top out, so that no transfer function sees it.
    transfers: dict[Primitive, Transfer[V]] = field(default_factory=dict)

    def transfer(self, *primitives: Primitive) -> Callable[[Transfer[V]], Transfer[V]]:
        def register(function: Transfer[V]) -> Transfer[V]:
            for primitive in primitives:
                if primitive in self.transfers:
                    raise ValueError(f"{self.name} already has a transfer function for {primitive.name}")
                self.transfers[primitive] = function
            return function

        return register

    def apply(self, context: Context, op: Op, operands: Sequence[V]) -> V:
        """Bottom in gives bottom out, and a primitive that the domain lacks gives top."""
        if any(self.leq(operand, self.bottom) for operand in operands):
            return self.bottom
        function = self.transfers.get(op.primitive)
        if function is None or (self.strict and any(self.leq(self.top, operand) for operand in operands)):
            return self.top
        return function(context, op, *operands)
