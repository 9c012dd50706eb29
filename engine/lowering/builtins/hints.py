"""What a kernel tells the compiler. The optimiser trusts a hint, so each is an obligation."""

from __future__ import annotations

from functools import partial

from formalera.domains.core.dtypes import BOOL
from formalera.domains.core.primitives import Register
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.lowering.builtins.elementwise import restricted
from formalera.engine.lowering.builtins.shapes import tensor
from formalera.engine.lowering.builtins.table import builtin
from formalera.engine.lowering.emit.builder import Builder, Hint
from formalera.engine.lowering.emit.values import Pointer, Value, as_tuple, describe

_ALLOCATION_ALIGNMENT, _INPUT_ALIGNMENT = 256, 16  # In bytes: CUDA's allocator gives the one, and a view the other.


def _hint(name: str, b: Builder, input: Value, values: Value) -> Value:
    """`promises` states it, once the whole kernel is lowered."""
    tile = input.offset if isinstance(input, Pointer) else tensor(input)
    amounts = b.integers(as_tuple(values))
    if len(amounts) != max(len(tile.shape), name == "tl.multiple_of"):
        raise Invalid(f"a hint about {describe(input)} needs one value for each dimension, got {list(amounts)}")
    if tile in b.formals:
        return input
    if not tile.dtype.is_integer or any(amount < 1 for amount in amounts):
        raise Unsupported(f"the hint {list(amounts)} about {describe(input)} is not modelled")
    unit = 1
    if isinstance(input, Pointer) and name == "tl.multiple_of":
        alignment = _ALLOCATION_ALIGNMENT if input.pointee.buffer in b.allocated else _INPUT_ALIGNMENT
        for divisor in (divisor for divisor in amounts if alignment % divisor):
            base = f"`{input.pointee.parameter}` is known to be aligned only to {alignment} bytes"
            raise Unsupported(f"whether an address is a multiple of {divisor} is not modelled: {base}")
        unit = max(input.element.bits // 8, 1)
    b.effects += 1
    _mark(b, tile, Hint(name, amounts, unit, b.location))
    return input


def _mark(b: Builder, tile: Register, hint: Hint) -> None:
    """The operation has the attribute, so all its results do."""
    for result in b.results.get(tile, (tile,)):
        if hint.amounts and result.shape == tile.shape and result.dtype.is_integer:
            b.hints.setdefault(result, []).append(hint)
    # Triton first visits a loop's body on the values from before the loop, and the hint sticks to those.
    if len(sources := b.copies.get(tile, ())) == 1 and sources[0] not in b.formals:
        _mark(b, sources[0], hint)


for _name in ("tl.multiple_of", "tl.max_contiguous", "tl.max_constancy"):
    builtin(_name)(partial(_hint, _name))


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
