"""What the interpreter needs of an abstract domain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import Op, Primitive, Register
from formalera.domains.polyhedra import Facts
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
Check = Callable[[Any], Iterable[object] | None]  # (subject) -> its findings


@dataclass(frozen=True, slots=True, eq=False)
class Domain(Generic[V]):
    """A lattice of immutable values, each of which describes every lane of a tile."""

    name: str
    top: V
    bottom: V
    leq: Callable[[V, V], bool]
    join: Callable[[V, V], V]
    widen: Callable[[V, V], V]  # (old, new). Covers both, and every chain of widenings stops.
    strict: bool = False  # Whether top in gives top out, so that no transfer function sees it.
    show: Callable[[V], str] = str  # For `--dump`.
    transfers: dict[Primitive, Transfer[V]] = field(default_factory=dict, repr=False)
    checks: list[Check] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise TypeError(f"a domain's name must be a string that is not empty, not {self.name!r}")
        for name in ("leq", "join", "widen", "show"):
            if not callable(getattr(self, name)):
                raise TypeError(f"`{name}` of {self.name} must be a function, not {getattr(self, name)!r}")

    def check(self, function: Check) -> Check:
        """Registers a function that reads the converged values, and yields findings."""
        self.checks.append(function)
        return function

    def transfer(self, *primitives: Primitive) -> Callable[[Transfer[V]], Transfer[V]]:
        """Registers `function(context, op, *operand values)`, which gives the value of `op.result`."""
        if not primitives or not all(isinstance(primitive, Primitive) for primitive in primitives):
            raise TypeError("`transfer` takes the primitives, as in @DOMAIN.transfer(Primitive.ADD)")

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
        value = function(context, op, *operands)
        if value is None and self.top is not None and self.bottom is not None:
            raise TypeError(f"the transfer function of {self.name} for {op.primitive.name} returned None")
        return value
