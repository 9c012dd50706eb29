"""What the interpreter needs of an abstract domain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from formalera.domains.core.dtypes import DType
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

    def contents(self, domain: Domain[V], buffer: str) -> V:
        """A value that covers each element that a load may find in the buffer."""


Transfer = Callable[..., V]  # (context, op, *operand values) -> the value of op.result
Refiner = Callable[..., Sequence[V]]  # (context, op, outcome, *operand values) -> narrower values of the operands
TermTransfer = Callable[[Any, Term], V | None]  # (a `TermValues`, term) -> the value of the term
CheckFunction = Callable[[Any], Iterable[object] | None]  # (subject) -> its findings


@dataclass(frozen=True, eq=False)  # With slots, `Domain[V](...)` raises on Python 3.11.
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
    # Whether a value is a set of numbers, in which each lane lies. Then tests refine it, and it goes through memory.
    lanewise: bool = False
    of_range: Callable[[DType, Interval], V] | None = None  # Covers these integers: an input's, or a fill's.
    implies: Callable[[V, Term], Term] | None = None  # A condition on an integer that has this value.
    transfers: dict[Primitive, Transfer[V]] = field(default_factory=dict, repr=False)
    refiners: dict[Primitive, Refiner[V]] = field(default_factory=dict, repr=False)
    checks: list[CheckFunction] = field(default_factory=list, repr=False)
    term_transfers: dict[TermOp | None, TermTransfer[V]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise TypeError(f"a domain's name must be a string that is not empty, not {self.name!r}")
        given = [name for name in ("of_range", "implies") if getattr(self, name) is not None]
        if given and not self.lanewise:
            raise TypeError(f"`{given[0]}` of {self.name} is about single numbers, so it needs lanewise=True")
        for name in ("leq", "join", "widen", "show", *given):
            if not callable(getattr(self, name)):
                raise TypeError(f"`{name}` of {self.name} must be a function, not {getattr(self, name)!r}")

    def check(self, function: CheckFunction) -> CheckFunction:
        """Registers a function that reads the converged values, and yields findings."""
        self.checks.append(function)
        return function

    def transfer(self, *primitives: Primitive) -> Callable[[Transfer[V]], Transfer[V]]:
        """Registers `function(context, op, *operand values)`, which gives the value of `op.result`."""
        if not primitives or not all(isinstance(primitive, Primitive) for primitive in primitives):
            raise TypeError("`transfer` takes the primitives, as in @DOMAIN.transfer(Primitive.ADD)")
        return partial(self._register, self.transfers, primitives)

    def refine(self, *primitives: Primitive) -> Callable[[Refiner[V]], Refiner[V]]:
        """Registers `function(context, op, outcome, *operand values)` for a comparison.

        It returns a value for each operand, which covers the lanes where the comparison has that outcome.
        """
        if not (self.lanewise and primitives and all(isinstance(primitive, Primitive) for primitive in primitives)):
            raise TypeError("`refine` needs lanewise=True, and the primitives, as in @DOMAIN.refine(Primitive.LESS)")
        return partial(self._register, self.refiners, primitives)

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
