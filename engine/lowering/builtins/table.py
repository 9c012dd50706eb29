"""The table of builtins. An entry takes the Builder, then the arguments under Triton's own names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from formalera.domains.core import tables
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import Value, registers

_Entry = TypeVar("_Entry", bound=Callable[..., Value])
_TABLE: dict[str, Callable[..., Value]] = {}
_COMPILE_TIME: set[str] = set()
_OPAQUE: set[str] = set()


def builtin(
    *names: str, method: bool = False, compile_time: bool = False, opaque: bool = False
) -> Callable[[_Entry], _Entry]:
    """With `method`, `tl.f(x, ...)` is also `x.f(...)`. With `compile_time`, constexpr functions may call it."""
    methods = [name.replace("tl.", "tensor.") for name in names if method and name.startswith("tl.")]
    _COMPILE_TIME.update(names if compile_time else ())
    _OPAQUE.update(names if opaque else ())
    return tables.entry(_TABLE, *names, *methods)


def is_modelled(name: str) -> bool:
    """Whether a call of the builtin lowers, be it to an opaque value."""
    return name in _TABLE


def has_value(name: str) -> bool:
    return name in _TABLE and name not in _OPAQUE


def without_value(prefix: str) -> list[str]:
    return [name for name in _OPAQUE if name.startswith(prefix)]


def is_compile_time(name: str) -> bool:
    return name in _COMPILE_TIME


def call(b: Builder, name: str, positional: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    entry = _TABLE.get(name)
    if entry is None:
        raise Unsupported(f"`{name}` is not modelled")
    b.uses(name)
    try:
        result = entry(b, *positional, **keywords)
    except TypeError:
        # Binding is slow, so it only tells a kernel's wrong call from a fault in the entry.
        try:
            inspect.signature(entry).bind(b, *positional, **keywords)
        except TypeError as error:
            raise Invalid(f"wrong arguments for `{name}`: {error}") from None
        raise
    if isinstance(result, tuple):
        b.results.update(dict.fromkeys(parts := tuple(registers(result)), parts))
    return result
