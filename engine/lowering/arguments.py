"""How a launch's arguments arrive in the kernel."""

from __future__ import annotations

from collections.abc import Mapping

from formalera.domains.core.dtypes import F32, I32, I64, U64, DType
from formalera.domains.core.primitives import Pointee, Register
from formalera.domains.terms import Term, equal
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import HOST_DESCRIPTOR, HOST_FLOAT, HOST_TABLE, Argument, Parameter, View
from formalera.engine.ir.signature import Buffer
from formalera.engine.lowering.builtins.memory import read
from formalera.engine.lowering.builtins.windows import make_tensor_descriptor, require_encodable
from formalera.engine.lowering.emit import constants
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import NUMBERS, Pointer, Unsettled, Value, plain


def receive(b: Builder, parameter: Parameter, argument: Argument, buffers: Mapping[str, Buffer]) -> Value:
    if isinstance(argument, tuple) and argument[:1] == (HOST_DESCRIPTOR,):
        base = receive(b, parameter, argument[1], buffers)
        window = make_tensor_descriptor(b, base, *receive(b, Parameter(parameter.name, True), argument[2:], buffers))
        require_encodable(b, window)  # The launch encodes it, whether or not the kernel uses it.
        return window
    if isinstance(argument, tuple) and argument[:1] == (HOST_FLOAT,):
        return _read_float(b, parameter, receive(b, Parameter(parameter.name), argument[1], buffers))
    if isinstance(argument, tuple) and argument[:1] == (HOST_TABLE,):
        table, entries = receive(b, parameter, argument[1:], buffers)
        b.tables[table.pointee.buffer] = entries
        return table
    if isinstance(argument, tuple):
        # `do_not_specialize` and annotations do not reach a tuple's items.
        item = Parameter(parameter.name, parameter.constexpr)
        return tuple(receive(b, item, part, buffers) for part in argument)
    if isinstance(argument, View):
        if parameter.constexpr or parameter.dtype is not None:
            raise Unsupported(f"`{parameter.name}` is annotated as a scalar, but is given a tensor")
        pointee = Pointee(argument.buffer, parameter.name)
        return Pointer(pointee, buffers[argument.buffer].dtype, b.number(argument.offset, I64))
    value = plain(argument)
    if parameter.constexpr or not isinstance(value, NUMBERS):
        return value
    if parameter.dtype is not None:
        b.unspecialised.add(register := _annotated(b, parameter.name, value, parameter.dtype))
        return register
    if constants.is_real(value):
        return b.number(value, F32)
    if constants.is_condition(value):
        return b.tile(value)
    return _integer(b, parameter, value)


def _read_float(b: Builder, parameter: Parameter, source: Value) -> Register:
    """The host's reading and the launch's conversion, as a load and a cast."""
    dtype = parameter.dtype or F32
    if parameter.constexpr or not (dtype.is_float and isinstance(source, Pointer) and source.element.is_float):
        raise Unsupported(f"`{parameter.name}` is given a float from a tensor, and does not take one at run time")
    return b.cast(read(b, source, None, None), dtype)


def _annotated(b: Builder, name: str, value: Value, dtype: DType) -> Register:
    if not (dtype.is_float or constants.is_condition(value)):
        if constants.is_real(value):
            raise Invalid(f"`{name}` is annotated as {dtype}, but is given a float")
        if not b.fits(value, dtype):
            raise Unsupported(f"`{name}` is annotated as {dtype}, which cannot hold {value}")
    return b.number(value, dtype)


def _integer(b: Builder, parameter: Parameter, value: Value) -> Value:
    is_one: bool | None = False
    if parameter.specialised:
        is_one = b.facts.decide(equal(value, 1)) if isinstance(value, Term) else value == 1
    if is_one:
        return 1
    for dtype in (I32, I64, U64):
        if b.fits(value, dtype):
            register = b.number(value, dtype)
            if not (parameter.specialised and parameter.aligned):
                b.unspecialised.add(register)
            return Unsettled(register, equal(value, 1), 1) if is_one is None and dtype == I32 else register
    raise Invalid(f"the argument `{parameter.name}` does not fit in 64 bits")
