"""What a kernel tells the compiler. The optimiser trusts a hint, so each is an obligation."""

from __future__ import annotations

from functools import partial

from formalera.domains.dtypes import BOOL, I32
from formalera.domains.primitives import Primitive, Register
from formalera.engine.errors import Invalid, Unsupported
from formalera.engine.lowering.builder import Builder
from formalera.engine.lowering.builtins.elementwise import restricted
from formalera.engine.lowering.builtins.shapes import tensor
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.operators import arithmetic
from formalera.engine.lowering.values import Pointer, Value, describe

_BUFFER_ALIGNMENT = 256  # In bytes: what CUDA's allocator guarantees.


def _hinted(b: Builder, input: Value, values: Value, least_rank: int = 0) -> tuple[Register, tuple[int, ...]]:
    tile = input.offset if isinstance(input, Pointer) else tensor(input)
    amounts = b.integers(values if isinstance(values, tuple) else (values,))
    if len(amounts) != max(len(tile.shape), least_rank):
        raise Invalid(f"a hint about {describe(input)} needs one value for each dimension, got {list(amounts)}")
    if not tile.dtype.is_integer or any(amount < 1 for amount in amounts):
        raise Unsupported(f"the hint {list(amounts)} about {describe(input)} is not modelled")
    return tile, amounts


@builtin("tl.multiple_of")
def multiple_of(b: Builder, input: Value, values: Value) -> Value:
    """On a tile, it speaks of the first element of each run of consecutive values. On pointers, of bytes."""
    tile, divisors = _hinted(b, input, values, least_rank=1)
    for axis, divisor in enumerate(divisors):
        amount = tile
        if isinstance(input, Pointer):
            if _BUFFER_ALIGNMENT % divisor:
                raise Unsupported(f"whether an address is a multiple of {divisor} is not modelled")
            amount = arithmetic(b, "*", tile, max(input.element.bits // 8, 1))
        holds = arithmetic(b, "==", arithmetic(b, "%", amount, divisor), 0)
        if tile.shape:
            before = arithmetic(b, "max", arithmetic(b, "-", b.lanes(tile.shape, axis), 1), 0)
            continues = arithmetic(b, "==", tile, arithmetic(b, "+", b.gather(tile, before, axis), 1))
            holds = b.map(Primitive.OR, holds, continues)
        b.promise(holds, f"tl.multiple_of(..., {divisor})")
    return input


def _runs(name: str, rising: bool, b: Builder, input: Value, values: Value) -> Value:
    """Each aligned group of lanes counts up from its first, or repeats it."""
    tile, lengths = _hinted(b, input, values)
    for axis, length in enumerate(lengths):
        lanes = b.lanes(tile.shape, axis)
        within = b.map(Primitive.REMAINDER, lanes, b.number(min(length, tile.shape[axis]), I32))
        expected = b.gather(tile, b.map(Primitive.SUBTRACT, lanes, within), axis)
        if rising:
            expected = b.map(Primitive.ADD, expected, b.cast(within, tile.dtype))
        b.promise(b.map(Primitive.EQUAL, tile, expected), f"{name}(..., {length})")
    return input


builtin("tl.max_contiguous")(partial(_runs, "tl.max_contiguous", True))
builtin("tl.max_constancy")(partial(_runs, "tl.max_constancy", False))


@builtin("tl.assume")
def assume(b: Builder, cond: Value) -> None:
    b.promise(restricted(b, "tl.assume", cond, [BOOL]), "tl.assume(...)")


@builtin("tl.device_assert")
def device_assert(b: Builder, cond: Value, msg: Value = "", mask: Value = None) -> None:
    """It vanishes outside debug mode, so it is neither a fact nor an obligation."""


@builtin("tl.device_print", "tl.static_print", "python.print", compile_time=True)
def show(b: Builder, /, *values: Value, **options: Value) -> None:
    """Printing changes no value and no memory."""


@builtin("cuda.gdc_wait", "cuda.gdc_launch_dependents")
def order_launches(b: Builder) -> None:
    """These matter only to launches that are allowed to overlap, and those of a Plan run one by one."""
