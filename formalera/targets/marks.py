"""The decorators. They only leave a note on the function, which is read when it is checked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from formalera.runtime.errors import UsageError, strings

F = TypeVar("F", bound=Callable[..., Any])

_ATTRIBUTE = "_formalera_marks"


class Mark(NamedTuple):
    module: str  # The module that applied the decorator.
    spec: str | None = None  # None for `shapes`.
    args: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    file: str = ""  # Of that module. A spec file is named from its folder.


def implements(spec: str) -> Callable[[F], F]:
    """Marks a function as an implementation of the spec with this id, and returns it unchanged."""
    if not isinstance(spec, str):
        raise UsageError('@formalera.implements needs a spec id: @formalera.implements("MODEL@VERSION:NODE")')
    return _marker(spec, (), ())


def shapes(*args: str, where: str | Sequence[str] = ()) -> Callable[[F], F]:
    """Marks a function with the strings of `--arg` and `--where`, and returns it unchanged."""
    if not all(isinstance(arg, str) for arg in args):
        raise UsageError('@formalera.shapes takes a string for each parameter: @formalera.shapes("x=f32[N]")')
    return _marker(None, args, strings(where, "`where`"))


def _marker(spec: str | None, args: tuple[str, ...], where: tuple[str, ...]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        home = sys._getframe(1).f_globals
        mark = Mark(home.get("__name__", ""), spec, args, where, home.get("__file__") or "")
        holder = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        try:
            setattr(holder, _ATTRIBUTE, (mark, *marks_of(holder)))
        except (AttributeError, TypeError):
            raise UsageError(f"{function!r} cannot be marked; mark a function that calls it") from None
        return function

    return apply


def marks_of(value: object) -> tuple[Mark, ...]:
    """From the top decorator down. It runs no `__getattr__`, which a lazy module would act on."""
    try:
        marks: tuple[Mark, ...] = object.__getattribute__(value, "__dict__").get(_ATTRIBUTE, ())
    except AttributeError:
        return marks_of(value.__func__) if isinstance(value, MethodType) else ()
    return marks
