"""Reads a sandbox's JSON, and checks that each value has the type that its field declares."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Term
from formalera.engine.ir import serial
from formalera.engine.ir.plan import Argument

fields_of: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)


def conforms(value: Any, hint: Any) -> bool:
    """Whether the value has the type, all the way down."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return True
    if isinstance(hint, str | typing.ForwardRef):
        return conforms(value, Argument)  # The one type that is defined by itself.
    if origin in (types.UnionType, typing.Union):
        return any(conforms(value, part) for part in parts)
    if origin is typing.Literal:
        return type(value) is str and value in parts
    if origin is Mapping:
        return type(value) is dict and all(type(k) is str and conforms(v, parts[1]) for k, v in value.items())
    if origin in (tuple, frozenset):
        if type(value) is not origin:
            return False
        each = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(value)
        return len(each) == len(value) and all(map(conforms, value, each))
    if type(value) is not hint:
        return False
    is_record = is_dataclass(hint) and hint is not DType
    return not is_record or all(conforms(getattr(value, name), part) for name, part in fields_of(hint).items())


def read(message: bytes, hint: Any, build: Callable[..., Term], what: str) -> Any:
    """Raises FormatError."""
    try:
        if conforms(sent := serial.loads(message.decode(), object, build), hint):
            return sent
    except (UnicodeError, RecursionError, AttributeError):
        pass
    raise serial.FormatError(f"it is not {what}")
