"""Enums whose members are quick to read."""

from enum import Enum, EnumType
from typing import TypeVar

E = TypeVar("E", bound=type[Enum])


def quick_members(enum: E) -> E:
    """Makes `Op.MEMBER` cost 17 ns and not 60 on Python 3.11. A proof reads millions of them.

    There `EnumType` has a `__getattr__`, which sends every lookup down a slow path though no member needs it.
    Python 3.12 dropped it, and this gives the class a metaclass that lacks it too.
    """
    if "__getattr__" in (methods := dict(vars(EnumType))):
        del methods["__getattr__"]
        enum.__class__ = type(EnumType.__name__, (type,), methods)  # type: ignore[method-assign]
    return enum
