"""What the interpreter needs of an abstract domain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import Op, Primitive, Register
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp

V = TypeVar("V")
F = TypeVar("F")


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
TermTransfer = Callable[[Any, Term], V | None]  # (a `TermValues`, term) -> the value of the term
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
    term_transfers: dict[TermOp | None, TermTransfer[V]] = field(default_factory=dict, repr=False)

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
        return partial(self._register, self.transfers, primitives)

    def term(self, *ops: TermOp) -> Callable[[TermTransfer[V]], TermTransfer[V]]:
        """Registers `function(value_of, term)`, which gives the value of a term with one of these ops.

        With no ops, the function is tried first on every term, and returns None to leave it to the others.
        """
        if not all(isinstance(op, TermOp) for op in ops):
            raise TypeError("`term` takes the ops, as in @DOMAIN.term(TermOp.ADD)")
        return partial(self._register, self.term_transfers, ops or (None,))

    def _register(self, table: dict[Any, F], keys: Iterable[Primitive | TermOp | None], function: F) -> F:
        for key in keys:
            if key in table:
                raise ValueError(f"{self.name} already has a transfer function for {key.name if key else 'any term'}")
            table[key] = function
        return function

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
