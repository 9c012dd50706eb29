"""Emits primitives, and turns a kernel's values into what they need."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from formalera.domains.core.dtypes import BOOL, F32, I32, I64, U32, U64, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import PLAIN, Location, Op, Primitive, Register, Routine, Statement
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, equal
from formalera.engine.ir.compiler import Assembly
from formalera.engine.ir.errors import Invalid, Split, Unsupported
from formalera.engine.ir.plan import Function, Plan, Variant
from formalera.engine.lowering.emit.promotion import checked_shape, common_shape, float_dtype
from formalera.engine.lowering.emit.releases import rules_of
from formalera.engine.lowering.emit.values import (
    NUMBERS,
    Pointer,
    Shape,
    TableEntry,
    Unsettled,
    Value,
    map_leaves,
    mismatch,
    plain,
    settled,
)

_LOOSENESS = 64  # How far below a term's least value its lower bound may be, when pinning it.

Inliner = Callable[["Builder", Function, Sequence[Value], Mapping[str, Value]], Value]


class Hint(NamedTuple):
    name: str  # Such as "tl.multiple_of".
    amounts: tuple[int, ...]  # One for each axis.
    unit: int  # What one step of the value counts for: an element's bytes, for the offset of a pointer.
    location: Location

    def text(self, axis: int) -> str:
        return f"{self.name}(..., {self.amounts[axis]})"


class Builder:
    """The state of one lowering. Errors are raised without a location; `lower` adds the current one."""

    def __init__(self, plan: Plan, variant: Variant, facts: Facts, location: Location, inline: Inliner) -> None:
        self.kernels = plan.kernels
        self.rules = rules_of(plan.triton)
        self.target = plan.target
        self.allocated = frozenset(buffer.name for buffer in plan.buffers) - plan.given
        self.grid = variant.grid
        self._options = variant.options
        self.options_read: set[str] = set()
        self.facts = facts
        self.location = location
        self.inline = inline
        self.statements: list[Statement] = []
        self.effects = 0  # Counts the accesses, barriers and promises so far.
        self.depth = 0  # Of calls.
        self.steps = 0  # Of the kernel's statements.
        self.copies: dict[Register, tuple[Register, ...]] = {}  # What control flow may pass into a register.
        self.features: dict[str, Location] = {}  # Each builtin and each rare option, at its first use.
        self.assembly: list[Assembly] = []
        self.hints: dict[Register, list[Hint]] = {}
        self.formals: set[Register] = set()  # Parameters and loop variables. No operation defines them, to hold a hint.
        self.results: dict[Register, tuple[Register, ...]] = {}  # Of a builtin that has several, by each of them.
        self.unspecialised: set[Register] = set()  # Arguments of which the compiler is told nothing.
        self.products: dict[Register, Routine] = {}  # Matrix products that take over an addition to them.
        self.float_ops: dict[Register, Op] = {}  # What defines each float register.
        self.orderings: dict[Register, str] = {}  # The `sem` of each atomic, by its result.
        self.tables: dict[str, tuple[Pointer, ...]] = {}  # The entries of each table of pointers, by its buffer.
        self.entries: dict[str, TableEntry] = {}  # What a pointer from one was loaded as, by the buffer that it names.
        self._registers = 0

    def option(self, name: str, default: int) -> int:
        """One for the back end. The program then stands only for the configs that agree on it."""
        self.options_read.add(name)
        return self._options.get(name, default)

    # Questions about the sizes.

    def holds(self, condition: Term | bool) -> bool:
        """Whether a condition is true. It must have one answer at all the sizes."""
        known = plain(condition)
        answer = self.facts.decide(known) if isinstance(known, Term) else bool(known)
        if answer is None:
            raise Split(known)
        return answer

    def proves(self, condition: Term | bool) -> bool:
        known = plain(condition)
        return self.facts.proves(known) if isinstance(known, Term) else bool(known)

    def fits(self, value: int | Term, dtype: DType) -> bool:
        least, greatest = dtype.limits
        return self.holds(value <= greatest) and self.holds(value >= least)

    def least(self, term: Term) -> int:
        """A lower bound."""
        bound = self.facts.bounds(term).lo
        if not math.isfinite(bound):
            raise Unsupported(f"the compile-time value {term} has no lower bound")
        return math.ceil(bound)

    def pin(self, term: Term) -> int:
        """The one value that a term has."""
        least = self.least(term)
        for candidate in range(least, least + _LOOSENESS):
            if self.holds(term <= candidate):
                return candidate
        raise Unsupported(f"cannot list the values of the compile-time {term}")

    # Compile-time arguments.

    def constant(self, value: Value) -> Value:
        """A compile-time value that no longer depends on the sizes."""
        if not isinstance(value, Term):
            return settled(value)
        if value.sort is Sort.REAL:
            raise Unsupported(f"the float {value} depends on the sizes, and is needed at compile time")
        return self.holds(value) if value.sort is Sort.BOOL else self.pin(value)

    def integer(self, value: Value) -> int:
        number = self.constant(value)
        if not isinstance(number, int):
            raise mismatch("a constexpr integer", value)
        return int(number)

    def flag(self, value: Value) -> bool:
        """Python's truth value."""
        if isinstance(value, Term) and value.sort is Sort.INT:
            return not self.holds(equal(value, 0))
        known = value if isinstance(value, tuple) else self.constant(value)
        if not (known is None or isinstance(known, (int, float, str, tuple, DType))):
            raise mismatch("a constexpr condition", value)
        return bool(known)

    def integers(self, value: Value) -> tuple[int, ...]:
        if not isinstance(value, tuple):
            raise mismatch("a list of constexpr integers", value)
        return tuple(map(self.integer, value))

    def shape(self, value: Value) -> Shape:
        return checked_shape(self.integers(value))

    # Runtime arguments.

    def dtype_of(self, value: Value) -> DType:
        """The dtype that a number has on its own."""
        if isinstance(value, Register):
            return value.dtype
        if isinstance(value, Unsettled):
            return value.register.dtype
        if not isinstance(value, NUMBERS):
            raise mismatch("a number or a tile", value)
        if isinstance(value, float):
            return float_dtype(value)
        if isinstance(value, bool):
            return BOOL
        if isinstance(value, Term) and value.sort is not Sort.INT:
            return BOOL if value.sort is Sort.BOOL else F32
        for dtype in (I32, U32, I64, U64):
            if self.fits(value, dtype):
                return dtype
        raise Invalid(f"the integer {value} does not fit in 64 bits")

    def tile(self, value: Value) -> Register:
        if isinstance(value, Register):
            return value
        return value.register if isinstance(value, Unsettled) else self.number(value, self.dtype_of(value))

    def runtime(self, value: Value) -> Value:
        """The value with every number in it as a register."""
        return map_leaves(lambda leaf: self.tile(leaf) if isinstance(leaf, (*NUMBERS, Unsettled)) else leaf, value)

    def number(self, value: bool | int | float | Term, dtype: DType) -> Register:
        """A compile-time number in a dtype that the caller has checked can take it."""
        known = plain(value)
        if not isinstance(known, Term):
            written = float(known) if dtype.is_float else bool(known) if dtype == BOOL else int(known)
            return self.emit(Primitive.LITERAL, dtype, (), (), written)
        if known.sort is Sort.BOOL:
            native = BOOL
        elif known.sort is Sort.REAL:
            native = dtype if dtype.is_float else F32
        else:
            native = dtype if dtype.is_integer else self.dtype_of(known)
        return self.cast(self.emit(Primitive.SCALAR, native, (), (), known), dtype)

    # Emission.

    def register(self, dtype: DType, shape: Shape) -> Register:
        self._registers += 1
        if self._registers > LIMITS.operations:
            raise Unsupported(f"the kernel unrolls to {LIMITS.more_than('operations', 'operations')}")
        return Register(self._registers, dtype, shape)

    def copy_of(self, *sources: Register) -> Register:
        """A register that control flow fills from one of `sources`."""
        result = self.register(sources[0].dtype, sources[0].shape)
        self.copies[result] = sources
        return result

    def emit(
        self,
        primitive: Primitive,
        dtype: DType,
        shape: Shape,
        operands: tuple[Register, ...],
        attribute: Any = None,
        routine: Routine = PLAIN,
    ) -> Register:
        result = self.register(dtype, shape)
        self.statements.append(op := Op(primitive, result, operands, attribute, self.location, routine))
        if dtype.is_float:
            self.float_ops[result] = op
        return result

    def effect(
        self, primitive: Primitive, operands: tuple[Register, ...], attribute: Any, result: Register | None = None
    ) -> None:
        self.effects += 1
        self.statements.append(Op(primitive, result, operands, attribute, self.location))

    def uses(self, feature: str) -> None:
        self.features.setdefault(feature, self.location)

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collects what is emitted inside, apart from the enclosing block."""
        outer, self.statements = self.statements, []
        yield self.statements
        self.statements = outer

    def map(
        self, primitive: Primitive, *operands: Register, attribute: Any = None, routine: Routine = PLAIN
    ) -> Register:
        """An elementwise primitive on operands that already have the dtypes that it needs."""
        compares = primitive in (Primitive.LESS, Primitive.LESS_EQUAL, Primitive.EQUAL)
        shape = common_shape(*[operand.shape for operand in operands])
        return self.emit(primitive, BOOL if compares else operands[-1].dtype, shape, operands, attribute, routine)

    def opaque(self, what: str, dtype: DType, *operands: Register, shape: Shape | None = None) -> Register:
        shape = common_shape(*[operand.shape for operand in operands]) if shape is None else shape
        return self.emit(Primitive.OPAQUE, dtype, shape, operands, what)

    def promise(self, condition: Register, what: str) -> None:
        self.effect(Primitive.PROMISE, (condition,), what)

    def cast(self, tile: Register, dtype: DType) -> Register:
        if tile.dtype == dtype:
            return tile
        if tile.dtype.is_float != dtype.is_float and (dtype if dtype.is_float else tile.dtype).bits == 8:
            raise Invalid(f"there is no cast from {tile.dtype} to {dtype}")
        return self.emit(Primitive.CAST, dtype, tile.shape, (tile,))

    def broadcast(self, tile: Register, shape: Shape) -> Register:
        if tile.shape == shape:
            return tile
        if common_shape(tile.shape, shape) != shape:
            raise Invalid(f"the shape {list(tile.shape)} does not broadcast to {list(shape)}")
        return self.emit(Primitive.BROADCAST, tile.dtype, shape, (tile,))

    def reshape(self, tile: Register, shape: Shape) -> Register:
        if math.prod(tile.shape) != math.prod(shape):
            raise Invalid(f"cannot reshape {list(tile.shape)} to {list(shape)}")
        return tile if tile.shape == shape else self.emit(Primitive.RESHAPE, tile.dtype, shape, (tile,))

    def lanes(self, shape: Shape, axis: int) -> Register:
        """The i32 index along one axis, ready to broadcast to `shape`."""
        index = self.emit(Primitive.INDEX, I32, (shape[axis],), ())
        return self.reshape(index, tuple(size if d == axis else 1 for d, size in enumerate(shape)))

    def gather(self, tile: Register, index: Register, axis: int) -> Register:
        """`index` has the tile's rank, and is broadcast along the other axes."""
        shape = (*tile.shape[:axis], index.shape[axis], *tile.shape[axis + 1 :])
        return self.emit(Primitive.GATHER, tile.dtype, shape, (tile, self.broadcast(index, shape)), axis)
